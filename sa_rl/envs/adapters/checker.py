"""`check_mdp`: find errors in a user's MDP, and the states that cannot be learned."""

from collections.abc import Hashable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

import gymnasium as gym
import numpy as np

from sa_rl._util.types import Bools, Floats
from sa_rl._util.validation import validate_integer
from sa_rl.envs.adapters.discovery import discover_model
from sa_rl.envs.adapters.environment import Environment, open_environment
from sa_rl.envs.adapters.model_comparison import find_model_difference
from sa_rl.envs.adapters.probing import sample_rollouts
from sa_rl.mdp.model import FiniteMDP

_MAX_LISTED_COUNT = 5


@dataclass(frozen=True, repr=False)
class MDPCheck:
    """The result of `check_mdp`. Printing it shows every finding.

    Attributes:
        summary: The environment's name and size, and whether it has a usable model.
        problems: Errors that make the transition table unusable or the results wrong.
        notes: Properties that may be intended, but restrict what can be learned.
    """

    summary: str
    problems: tuple[str, ...]
    notes: tuple[str, ...]

    @property
    def ok(self) -> bool:
        """Whether `problems` is empty."""
        return not self.problems

    def __repr__(self) -> str:
        problems = [f"Problem: {text}" for text in self.problems] or ["No problem was found."]
        return "\n".join([self.summary, *problems, *(f"Note: {text}" for text in self.notes)])


def check_mdp(
    env: Any,
    behavior: Any = None,
    *,
    steps: int = 20_000,
    action_mask: Any = None,
    reset_options: Mapping[str, Any] | None = None,
    **make_kwargs: Any,
) -> MDPCheck:
    """Compare the table `P` with sampled steps, and list unreachable and unvisited states.

    Without a model, the findings are based on the sampled steps alone.

    Args:
        env: Anything that an agent accepts as its environment.
        behavior: A fixed policy. The states and actions that it never visits are listed.
        steps: The number of steps to sample.
        action_mask: The source of the legal actions, as for an agent.
        reset_options: The `options` of every `reset`.
        **make_kwargs: Arguments for the environment's constructor.

    Returns:
        The findings. An invalid table is reported there and does not raise an exception.

    Raises:
        TypeError: If `env` is not a supported environment.
        ValueError: If `steps`, `behavior` or `action_mask` is invalid.
    """
    steps = validate_integer("steps", steps)
    environment = open_environment(
        env, action_mask=action_mask, reset_options=reset_options, **make_kwargs
    )
    observations, actions = environment.observations, environment.actions
    if observations is None:
        return MDPCheck(
            f"{environment.name} was not checked.", (), (environment.non_tabular_reason,)
        )
    # The report may describe any instance, so a factory's random model is a finding, not an error.
    without_model = replace(environment, model=None, declared_model=None)
    with without_model.open_instance() as instance:
        discovery = discover_model(
            instance,
            observations,
            actions,
            action_mask,
            steps,
            reset_options=environment.reset_options,
        )
    model = discovery.model
    disagreements = discovery.disagreements
    problems = [f"P disagrees with step: {text}." for text in disagreements[:_MAX_LISTED_COUNT]]
    if (omitted_count := len(disagreements) - _MAX_LISTED_COUNT) > 0:
        problems.append(f"P disagrees with step in {omitted_count:,} more ways.")
    if model and environment.model and not isinstance(environment.source, gym.Env):
        # A longer check may find a built-in time limit that the first one did not reach.
        first_model = replace(environment.model, time_limit=model.time_limit)
        if difference := find_model_difference(first_model, model):
            problems.append(f"Two instances have different models: {difference}.")
    if behavior is not None:
        legal = model.legal if model else np.ones((observations.size, actions.size), dtype=bool)
        behavior = environment.build_policy_table(behavior, legal, "behavior")

    notes = [environment.hidden_state_reason] if environment.hidden_state_reason else []
    if discovery.live_reason and not discovery.disagreements:
        notes.append(f"Agents step it live, because {discovery.live_reason}.")
    if model is not None:
        notes += _generate_model_notes(model, behavior)
    else:
        sampled_problems, sampled_notes = _check_sampled_steps(without_model, behavior, steps)
        problems, notes = problems + sampled_problems, notes + sampled_notes
    model_status = f"a model that agrees with {steps:,} steps" if model else "no usable model"
    size = f"{observations.size:,} states, {actions.size:,} actions"
    summary = f"{environment.name}: {size}, {model_status}."
    return MDPCheck(summary, tuple(problems), tuple(notes))


def _generate_model_notes(mdp: FiniteMDP, behavior: Floats | None) -> Iterator[str]:
    labels, time_limit = mdp.state_labels, mdp.time_limit or np.inf
    is_entered = mdp.reachable.copy()
    is_entered[mdp.next_state[mdp.reachable[mdp.outcome_pair // mdp.n_actions]]] = True
    is_within_limit = mdp.compute_start_distances() < time_limit
    yield from _describe_states(
        ~is_entered, labels, "unreachable from the start, whatever the policy"
    )
    yield from _describe_states(
        is_entered & ~mdp.reachable, labels, "entered only as an episode ends"
    )
    yield from _describe_states(
        mdp.reachable & ~is_within_limit, labels, "unreachable within the time limit"
    )
    if behavior is not None:
        is_visited = mdp.compute_start_distances(behavior > 0) < time_limit
        yield from _describe_states(
            is_within_limit & ~is_visited, labels, "never visited by the behavior"
        )
        is_never_taken = is_visited[:, None] & mdp.legal & (behavior == 0)
        yield from _describe_pairs(
            is_never_taken, labels, mdp.action_labels, "never taken by the behavior"
        )
    state = mdp.outcome_pair // mdp.n_actions
    is_exit = (mdp.next_state != state) | mdp.terminated
    is_absorbing = mdp.reachable & (np.bincount(state, is_exit, mdp.n_states) == 0)
    if mdp.time_limit is None and mdp.n_states > 1:
        predicate = "never left once entered, and no termination or time limit restarts the episode"
        yield from _describe_states(is_absorbing, labels, predicate)


def _check_sampled_steps(
    environment: Environment, behavior: Floats | None, steps: int
) -> tuple[list[str], list[str]]:
    observations, actions = environment.require_observations(), environment.actions
    with environment.open_instance() as instance:
        statistics = sample_rollouts(
            instance,
            observations,
            actions,
            steps,
            read_mask=environment.read_mask,
            weights=behavior,
            pool_rewards=True,
            allow_non_finite=True,
        )
    labels, problems = observations.list_labels(), []
    for states, problem in (
        (statistics.dead_end_states, "the episode continues, but no action is legal"),
        (
            statistics.varying_mask_states,
            "the action mask varies, so the observation is not a Markov state",
        ),
    ):
        if states:
            problems.append(f"In state {labels[min(states)]!r} {problem}.")
    if not np.isfinite(list(statistics.mean_rewards.values())).all():
        problems.append("Some rewards are not finite numbers.")

    is_untried = np.ones((observations.size, actions.size), dtype=bool)
    is_entered = np.zeros(observations.size, dtype=bool)
    for outcome in statistics.outcomes:
        is_untried[outcome.state, outcome.action] = False
        is_entered[[outcome.state, outcome.next_state]] = True
    is_untried[is_untried.all(axis=1)] = False
    for state, mask in statistics.masks.items():
        is_untried[state] &= mask
    notes = [
        *_describe_states(
            ~is_entered, labels, f"never visited in {steps:,} steps, and may be unreachable"
        ),
        *_describe_pairs(
            is_untried, labels, actions.list_labels(), f"never tried in {steps:,} steps"
        ),
    ]
    if statistics.has_ignored_masks:
        notes.append('info["action_mask"] is ignored. Return one from reset too.')
    return problems, notes


def _describe_states(states: Bools, labels: Sequence[Hashable], predicate: str) -> Iterator[str]:
    names = [repr(labels[state]) for state in np.flatnonzero(states)[:_MAX_LISTED_COUNT]]
    return _format_finding(int(states.sum()), "state", predicate, names)


def _describe_pairs(
    pairs: Bools, states: Sequence[Hashable], actions: Sequence[Hashable], predicate: str
) -> Iterator[str]:
    names = [
        f"{actions[a]!r} in state {states[s]!r}" for s, a in np.argwhere(pairs)[:_MAX_LISTED_COUNT]
    ]
    return _format_finding(int(pairs.sum()), "legal action", predicate, names)


def _format_finding(count: int, noun: str, predicate: str, names: list[str]) -> Iterator[str]:
    if count:
        subject = f"1 {noun} is" if count == 1 else f"{count:,} {noun}s are"
        suffix = ", ..." if count > _MAX_LISTED_COUNT else "."
        yield f"{subject} {predicate}: {', '.join(names)}{suffix}"
