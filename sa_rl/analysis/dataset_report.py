"""The rows of an agent's report that describe what its datasets cover."""

import numpy as np

from sa_rl.training.dataset.state import DatasetState
from sa_rl.training.resolution import ResolvedConfig


def describe_dataset(resolved: ResolvedConfig, dataset: DatasetState) -> dict[str, str]:
    """Return the report's rows by label; none if the agent has counted no dataset."""
    task = resolved.tasks[0]
    if dataset.counts is None or dataset.start_counts is None:
        return {}
    from sa_rl.training.dataset.empirical import compute_unlogged_probability

    is_logged, outcomes = dataset.counts.count_pairs() > 0, dataset.counts.to_arrays()
    has_data = is_logged.any(axis=1)
    rows = {
        "coverage": (
            f"{dataset.counts.samples:,} rows, in {is_logged.sum():,} of {task.legal.sum():,} "
            f"legal pairs and {has_data.sum():,} of {task.legal.any(axis=1).sum():,} states."
        )
    }
    if dataset.action_mask is not None:
        rows["coverage"] += " The greedy policy takes logged actions only."
    leaves_data = ~has_data[outcomes["next_states"]] & ~outcomes["terminated"]
    if leaves_data.any():
        rows["unlogged states"] = (
            f"{outcomes['counts'][leaves_data].sum():,} rows continue into "
            f"{len(np.unique(outcomes['next_states'][leaves_data])):,} states with no logged "
            "action. If episodes end there, mark those rows as terminated."
        )
    if task.policy is not None and not resolved.algorithm.on_policy:
        probability = compute_unlogged_probability(
            dataset.counts, dataset.start_counts, task.policy, task.gamma
        )
        rows["unlogged probability"] = (
            f"{probability:.4g}: the discounted probability that the policy takes a pair that is "
            "not logged, from the dataset's start states. The values are those of the policy "
            "renormalized over the logged actions."
        )
    return rows
