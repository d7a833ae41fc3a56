"""`estimate_mdp`: estimate a model from sampled steps of an environment that has no table."""

import warnings
from collections.abc import Mapping
from typing import Any

import numpy as np

from sa_rl._util.validation import validate_integer
from sa_rl.envs.adapters.environment import open_environment
from sa_rl.envs.adapters.probing import sample_rollouts
from sa_rl.mdp.model import FiniteMDP


def estimate_mdp(
    env: Any,
    steps: int,
    *,
    behavior: Any = None,
    seed: int | None = 0,
    action_mask: Any = None,
    reset_options: Mapping[str, Any] | None = None,
    **make_kwargs: Any,
) -> FiniteMDP:
    """Estimate a model from the transition frequencies of `steps` sampled steps.

    Each state-action pair gets the observed frequency and mean reward of each (next state,
    terminated) outcome. A pair that was never tried is illegal in the model, and a warning
    reports the number of such pairs.

    Args:
        env: Anything that an agent accepts as its environment, with finite observations.
        steps: The number of steps to sample.
        behavior: A fixed policy, which is renormalized over the legal actions of each state.
            The default is uniform.
        seed: The seed of the behavior and of the environment.
        action_mask: The source of the legal actions, as for an agent.
        reset_options: The `options` of every `reset`.
        **make_kwargs: Arguments for the environment's constructor.

    Returns:
        The model, with `estimated=True`.

    Raises:
        ValueError: If the environment returns an invalid observation, reward or mask, or if
            `behavior` takes no legal action in a state.
    """
    steps = validate_integer("steps", steps)
    environment = open_environment(
        env, action_mask=action_mask, reset_options=reset_options, **make_kwargs
    )
    observations, actions = environment.require_observations(), environment.actions
    known_model = environment.model
    if behavior is not None:
        # Masks are applied at each step, so `behavior` may put probability on illegal actions.
        can_act = np.ones(observations.size, bool) if known_model is None else known_model.can_act
        legal = np.repeat(can_act[:, None], actions.size, axis=1)
        behavior = environment.build_policy_table(behavior, legal, "behavior")
    with environment.open_instance() as instance:
        statistics = sample_rollouts(
            instance,
            observations,
            actions,
            steps,
            read_mask=environment.read_mask,
            weights=behavior,
            seed=seed,
            pool_rewards=True,
        )
    if statistics.dead_end_states:
        state_name = environment.names.format_state(min(statistics.dead_end_states))
        raise ValueError(
            f"behavior has no legal action in {state_name}. Give some legal action a positive "
            "probability there."
        )
    state, action, next_state, _, terminated = map(np.array, zip(*statistics.outcomes, strict=True))
    counts = np.array(list(statistics.outcomes.values()))
    pair = state * actions.size + action
    mdp = FiniteMDP.from_outcomes(
        state,
        action,
        counts / np.bincount(pair, counts)[pair],
        next_state,
        [statistics.mean_rewards[outcome] for outcome in statistics.outcomes],
        terminated,
        start=statistics.estimate_start_distribution(observations.size),
        time_limit=statistics.time_limit,
        state_labels=known_model.state_labels if known_model else observations.list_labels(),
        action_labels=known_model.action_labels if known_model else actions.list_labels(),
        estimated=True,
        name=f"{environment.name} (estimated)",
    )
    visited_states = np.union1d(state, next_state[~terminated])
    legal = np.array(
        [
            statistics.masks.get(visited_state, np.ones(actions.size, bool))
            for visited_state in visited_states
        ]
    )
    if untried_count := int((legal & ~mdp.legal[visited_states]).sum()):
        warnings.warn(
            f"{untried_count:,} of the {legal.sum():,} pairs in the visited states were "
            f"never tried in {steps:,} steps. The estimated model treats them as illegal, and a "
            "state with no tried action as terminal. Increase steps, or change behavior.",
            stacklevel=2,
        )
    return mdp
