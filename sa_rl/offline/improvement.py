"""`improve_policy`: a policy that departs from a baseline only where a dataset supports it."""

from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from sa_rl._util.types import Bools, Floats
from sa_rl._util.validation import DEFAULT_GAMMA, validate_integer, validate_range
from sa_rl.offline.assessment import Objective, assess_policies
from sa_rl.offline.dataset import IndexedDataset, index_dataset
from sa_rl.offline.empirical import EmpiricalModel
from sa_rl.offline.policy_table import PolicyTable
from sa_rl.offline.result import PolicyValueEstimate
from sa_rl.offline.safe_iteration import estimate_logging_policy, fit_improved_policy

DEFAULT_MIN_COUNT = 5
_MIN_SPLIT_EPISODE_COUNT = 10


@dataclass(frozen=True, eq=False, repr=False)
class PolicyImprovement:
    """The result of `improve_policy`.

    Attributes:
        policy_table: The improved policy, with the dataset's labels.
        baseline: The (S, A) probabilities of the baseline, as given or as estimated.
        improvement: The value of `assessed_policy` minus the baseline's, on held-out episodes.
        assessed_policy: The (S, A) policy that was fitted without the held-out episodes. It is
            `policy` unless `is_refitted`.
        is_refitted: Whether `policy` was fitted again on all the data.
    """

    policy_table: PolicyTable
    baseline: Floats
    improvement: PolicyValueEstimate
    assessed_policy: Floats
    is_refitted: bool

    @property
    def policy(self) -> Floats:
        """The (S, A) probabilities of the improved policy."""
        return self.policy_table.probabilities

    @property
    def changed_states(self) -> Bools:
        """The (S,) mask of the states in which `policy` differs from `baseline`."""
        return np.asarray((np.abs(self.policy - self.baseline) > 1e-12).any(axis=1))

    def __repr__(self) -> str:
        count = int(self.changed_states.sum())
        summary = (
            f"The policy departs from the baseline in {count:,} of {len(self.policy):,} states."
        )
        if not count:
            summary = "The data support no departure from the baseline."
        subject = "Its assessment on held-out episodes:"
        if self.is_refitted:
            subject = (
                "It is fitted on all episodes. The figures below are for a fit that excludes the "
                "held-out episodes, which refit=False returns."
            )
        return f"{summary}\n{subject}\n{self.improvement}"


def improve_policy(
    dataset: Any,
    baseline: Any = None,
    *,
    gamma: float = DEFAULT_GAMMA,
    value_range: tuple[float, float] | None = None,
    reward_range: tuple[float, float] | None = None,
    delta: float = 0.05,
    start: Any = None,
    min_count: int = DEFAULT_MIN_COUNT,
    holdout_fraction: float = 0.3,
    refit: bool = True,
    seed: int | None = 0,
) -> PolicyImprovement:
    """Improve on a baseline policy where the dataset supports it, and assess the result.

    Args:
        dataset: A `Transitions` or a DataFrame.
        baseline: A policy, in any form that `estimate_policy_value` accepts. The default is the
            behavior policy, as estimated by the action frequencies in `dataset`.
        gamma: The discount, in [0, 1].
        value_range: The bounds on the discounted return of every trajectory from every state.
        reward_range: The bounds on every reward. The proven bounds need one of the two ranges.
        delta: The accepted probability of a loss, and the failure probability of the assessment.
        start: The start distribution: a state, a dict of probabilities or an array. The default is
            the distribution of the first states of the episodes.
        min_count: A state-action pair with fewer samples keeps the baseline's probability.
        holdout_fraction: The fraction of the episodes that assess the improvement. With fewer than
            10 episodes, it is that fraction of the rows, from the end.
        refit: Whether to fit the returned policy on all episodes after the assessment. That gives
            a better policy on average, but the proven bounds are then not about it.
        seed: The seed of the split.

    Returns:
        The policy and its estimated improvement. Print it for a summary.

    Raises:
        TypeError: If `dataset` or `baseline` has an unsupported type.
        ValueError: If `baseline` does not fit the data, or the data contradict a declared range.
    """
    min_count = validate_integer("min_count", min_count)
    fraction = validate_range("holdout_fraction", holdout_fraction, 0, 1, exclusive=True)
    rows, tables = index_dataset(dataset, baseline=baseline)
    start = None if start is None else rows.read_start(start)
    objective = Objective(gamma, value_range, reward_range, start, delta)
    objective.validate_dataset(rows)

    def fit_policy(subset: IndexedDataset) -> list[Floats]:
        """Return the improved policy and its baseline, fitted to the dataset `subset`."""
        model = EmpiricalModel(subset, objective.gamma)
        table = tables[0] if tables else estimate_logging_policy(model)
        return [
            fit_improved_policy(model, table, objective.get_start(subset), min_count, delta),
            table,
        ]

    is_held_out, assessed_objective = _split_rows(rows, fraction, seed), objective
    if len(rows.first_rows) < _MIN_SPLIT_EPISODE_COUNT:
        # The held-out rows begin within an episode, so their first state is not a start.
        assessed_objective = replace(objective, start=objective.get_start(rows))
    assessed = fit_policy(rows.select_rows(~is_held_out))
    improvement = assess_policies(rows.select_rows(is_held_out), assessed, assessed_objective)
    if assessed_objective.start is not objective.start:
        note = "The figures treat the logged first states as the exact start distribution."
        improvement = replace(improvement, notes=(*improvement.notes, note))
    policy, baseline_table = fit_policy(rows) if refit else assessed
    table = PolicyTable(policy, rows.state_labels, rows.action_labels)
    return PolicyImprovement(table, baseline_table, improvement, assessed[0], bool(refit))


def _split_rows(dataset: IndexedDataset, fraction: float, seed: int | None) -> Bools:
    """Return the mask of the rows of `dataset` to hold out.

    `fraction` is the held-out fraction, and `seed` determines the random split.
    """
    episode_count, row_count = len(dataset.first_rows), len(dataset.rewards)
    if row_count < 2:
        raise ValueError(
            f"improve_policy requires at least 2 rows in dataset, to hold one out, got {row_count}."
        )
    if episode_count < _MIN_SPLIT_EPISODE_COUNT:
        return np.arange(row_count) >= np.clip(round((1 - fraction) * row_count), 1, row_count - 1)
    held_out_count = np.clip(round(fraction * episode_count), 1, episode_count - 1)
    is_held_out = np.random.default_rng(seed).permutation(episode_count) < held_out_count
    return np.repeat(is_held_out, dataset.episode_lengths)
