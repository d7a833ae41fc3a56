"""Describe a dataset: its empirical model, and its coverage of each state."""

import warnings
from dataclasses import replace
from typing import Any

import numpy as np

from sa_rl._util.validation import DEFAULT_GAMMA, validate_range
from sa_rl.envs.adapters import estimation
from sa_rl.mdp.model import FiniteMDP
from sa_rl.offline.dataset import index_dataset, is_dataset
from sa_rl.offline.empirical import EmpiricalModel
from sa_rl.training.dataset.empirical import build_model


def estimate_mdp(env: Any, steps: int | None = None, **options: Any) -> FiniteMDP:
    """Estimate a model from the transition frequencies of a dataset, or of sampled steps.

    Each state-action pair gets the observed frequency and mean reward of each (next state,
    terminated) outcome. A pair with no sample is illegal in the model, and a state with no sampled
    action is terminal.

    Args:
        env: A `Transitions`, a DataFrame, or anything that an agent accepts as its environment.
        steps: For an environment, the number of steps to sample.
        **options: For an environment: `behavior`, a fixed policy that is uniform by default;
            `seed`; `action_mask` and `reset_options`, as for an agent; and arguments for its
            constructor.

    Returns:
        The model, with `estimated=True`. From a dataset it has the dataset's labels, and starts as
        its episodes do.

    Raises:
        TypeError: If `steps` is missing for an environment, or an option is given for a dataset.
        ValueError: If the environment returns an invalid observation, reward or mask, or if
            `behavior` takes no legal action in a state.
    """
    if not is_dataset(env):
        if steps is None:
            raise TypeError(
                "estimate_mdp requires steps, the number to sample from an environment."
            )
        return estimation.estimate_mdp(env, steps, **options)
    if steps is not None or options:
        raise TypeError(
            f"estimate_mdp does not take {next(iter(options), 'steps')} with a dataset."
        )
    dataset, _ = index_dataset(env)
    model = EmpiricalModel(dataset, 0.0)
    is_dead_end = ~model.is_logged.any(axis=1)[dataset.next_states] & ~dataset.terminated
    if len(states := np.unique(dataset.next_states[is_dead_end])):
        warnings.warn(
            f"No action is observed in {len(states):,} non-terminal next states of the dataset, "
            f"such as {dataset.names.format_state(states[0])}. The estimated model treats them "
            "as terminal.",
            stacklevel=2,
        )
    return replace(
        build_model(model.counts, 0.0, np.zeros(dataset.shape[0])),
        start=dataset.start_distribution,
        state_labels=dataset.state_labels,
        action_labels=dataset.action_labels,
        estimated=True,
        name="dataset (estimated)",
    )


def tabulate_coverage(
    dataset: Any, policy: Any = None, *, gamma: float = DEFAULT_GAMMA
) -> dict[str, Any]:
    """Tabulate how well a dataset covers each state. `pandas.DataFrame` accepts the result.

    Args:
        dataset: A `Transitions` or a DataFrame.
        policy: A policy, in any form that `estimate_policy_value` accepts.
        gamma: The discount of the policy's occupancy.

    Returns:
        The columns `state`, `sample_count`, `start_count` and `logged_action_count`. With a policy
        there are three more: `occupancy`, its discounted number of visits; `unlogged_probability`,
        its probability of an action not observed in that state; and `effective_sample_count`, the
        number of the policy's own samples that would be as precise as those of observed actions.

    Raises:
        ValueError: If `policy` does not fit the dataset.
    """
    rows, tables = index_dataset(dataset, policy=policy)
    model = EmpiricalModel(rows, validate_range("gamma", gamma, 0, 1))
    counts = model.pair_counts.reshape(rows.shape).astype(np.int64)
    columns = {
        "state": list(rows.state_labels),
        "sample_count": counts.sum(axis=1),
        "start_count": np.bincount(rows.states[rows.first_rows], minlength=len(counts)),
        "logged_action_count": model.is_logged.sum(axis=1),
    }
    if tables:
        evaluation, logged_policy = model.evaluate_policy(tables[0]), tables[0] * model.is_logged
        occupancy = evaluation.compute_occupancy(rows.start_distribution)
        variance = (logged_policy**2 / np.maximum(counts, 1)).sum(axis=1)
        columns |= {
            "occupancy": np.where(evaluation.is_recurrent & (occupancy > 0), np.inf, occupancy),
            "unlogged_probability": (tables[0] - logged_policy).sum(axis=1),
            "effective_sample_count": (
                logged_policy.sum(axis=1) ** 2 / np.where(variance > 0, variance, 1)
            ),
        }
    return columns
