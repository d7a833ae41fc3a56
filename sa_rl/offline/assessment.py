"""Assess fixed policies on a dataset: the estimate, the proven bounds, and notes on support."""

import math
from dataclasses import dataclass
from typing import Any

import numpy as np

from sa_rl._util.types import Floats
from sa_rl._util.validation import validate_delta, validate_range
from sa_rl.bounds.betting import compute_betting_lower_bound
from sa_rl.bounds.certificate import Assumptions, bound_start_value
from sa_rl.bounds.transition_counts import TransitionCounts
from sa_rl.offline.approximate import Approximation, approximate_value
from sa_rl.offline.dataset import IndexedDataset
from sa_rl.offline.empirical import EmpiricalModel, Evaluation
from sa_rl.offline.result import PolicyValueEstimate
from sa_rl.offline.returns import (
    compute_return_limits,
    compute_weighted_excesses,
    resolve_value_range,
    validate_rewards,
)

_MIN_NOTED_PROBABILITY, _MIN_NOTED_VARIANCE_FRACTION = 0.005, 0.2
_MIN_EPISODE_COUNT = 30


@dataclass(frozen=True, eq=False)
class Objective:
    """The parameters of a policy value estimate, including the declared return range.

    `start` is the start distribution, or None to use the first states of the episodes.
    """

    gamma: float
    value_range: Any = None
    reward_range: Any = None
    start: Floats | None = None
    delta: float = 0.05

    def __post_init__(self) -> None:
        object.__setattr__(self, "gamma", validate_range("gamma", self.gamma, 0, 1))
        object.__setattr__(self, "delta", validate_delta(self.delta))

    @property
    def limits(self) -> tuple[float, float]:
        """The minimum and maximum return, which may be infinite."""
        return resolve_value_range(self.value_range, self.reward_range, self.gamma)

    def get_start(self, dataset: IndexedDataset) -> Floats:
        """Return `self.start`, or the empirical start distribution of `dataset` if it is None."""
        return dataset.start_distribution if self.start is None else self.start

    def validate_dataset(self, dataset: IndexedDataset) -> None:
        """Raise ValueError if a reward or a return in `dataset` is outside its declared range."""
        validate_rewards(dataset, self.reward_range)
        if self.value_range is not None:  # This raises if a return is out of range.
            compute_return_limits(dataset, self.gamma, self.limits)


def assess_policies(
    dataset: IndexedDataset, policies: list[Floats], objective: Objective
) -> PolicyValueEstimate:
    """Estimate the value of `policies[0]` from `dataset`, minus that of `policies[1]` if given."""
    model, start = EmpiricalModel(dataset, objective.gamma), objective.get_start(dataset)
    evaluations = [model.evaluate_policy(policy) for policy in policies]
    episode_count, limits = len(dataset.first_rows), objective.limits
    sample_count = episode_count if objective.start is None else None
    result = approximate_value(model, evaluations, start, sample_count, limits, objective.delta)
    bounds = [
        bound_value(dataset, model, policy, objective, objective.delta / len(policies))
        for policy in policies
    ]
    lower, upper = bounds[0]
    if len(bounds) == 2:
        lower, upper = lower - bounds[1][1], upper - bounds[1][0]
    values = [float(np.clip(x.compute_start_value(start), *limits)) for x in evaluations]
    probabilities = [model.compute_unsupported_probability(x, start) for x in evaluations]
    notes = _describe_limitations(dataset, objective, result)
    for subject, evaluation, probability in zip(
        ("policy", "baseline"), evaluations, probabilities, strict=False
    ):
        if probability >= _MIN_NOTED_PROBABILITY:
            cause = _describe_main_gap(dataset, model, evaluation, start)
            notes.append(
                f"The {subject} leaves the data with probability {probability:.1%}, most often "
                f"{cause}. The estimate imputes those values, and the intervals are wider for it."
            )
    return PolicyValueEstimate(
        value=result.value,
        approximate_interval=result.interval,
        lower_bound=lower,
        upper_bound=upper,
        standard_error=result.standard_error,
        unsupported_probability=max(probabilities),
        policy_value=values[0],
        baseline_value=values[1] if len(values) == 2 else None,
        gamma=objective.gamma,
        delta=objective.delta,
        episode_count=episode_count,
        step_count=len(dataset.rewards),
        notes=tuple(notes),
    )


def bound_value(
    dataset: IndexedDataset,
    model: EmpiricalModel,
    policy: Floats,
    objective: Objective,
    delta: float,
) -> tuple[float, float]:
    """Return lower and upper bounds on the value of `policy`, with failure probability `delta`.

    They are the intersection of the count-based and the importance-weighted bounds.
    """
    lower, upper = limits = objective.limits
    if dataset.is_selected_by_outcome:
        return limits
    has_counts_bound, start = math.isfinite(lower) and math.isfinite(upper), objective.start
    # The episodes sample the logged start distribution, or, conditionally, a single start state.
    has_weights = dataset.propensities is not None and (start is None or start.max() == 1)
    episodes = slice(None) if start is None else start[dataset.states[dataset.first_rows]] == 1
    delta /= max(has_counts_bound + has_weights, 1)
    if has_counts_bound:
        lower, upper = _bound_from_counts(dataset, model, policy, objective, delta)

    def compute_weighted_bound(limit: float, sign: float) -> float:
        if not (has_weights and math.isfinite(limit)):
            return limit
        samples = compute_weighted_excesses(dataset, policy, objective.gamma, limit, sign)
        return limit + sign * compute_betting_lower_bound(samples[episodes], 0.0, delta / 2)

    return (
        float(max(lower, compute_weighted_bound(limits[0], 1.0))),
        float(min(upper, compute_weighted_bound(limits[1], -1.0))),
    )


def _bound_from_counts(
    dataset: IndexedDataset,
    model: EmpiricalModel,
    policy: Floats,
    objective: Objective,
    delta: float,
) -> tuple[float, float]:
    """Return count-based bounds on the value of `policy`, allowing for states not in `dataset`."""
    counts, start = model.counts, objective.start
    if not dataset.has_all_states:
        # The k-th logged pair may fail with delta/(k(k + 1)). The certificate divides delta by the
        # number of the policy's pairs, which exceeds k because one state has no samples.
        delta /= max(int(np.count_nonzero(policy * model.is_logged)), 1)
        if model.is_logged.any(axis=1).all():
            policy = np.vstack([policy, policy[0]])
            counts = TransitionCounts.from_arrays(len(policy), policy.shape[1], counts.to_arrays())
            start = None if start is None else np.append(start, 0.0)
    assumptions = Assumptions(
        legal=np.ones(policy.shape, bool),
        gamma=objective.gamma,
        reward_range=objective.reward_range,
        value_range=objective.limits,
        names=dataset.names,
    )
    start_counts = None
    if start is None:
        start_counts = np.bincount(dataset.states[dataset.first_rows], minlength=len(policy))
    return bound_start_value(
        counts,
        assumptions,
        policy,
        start_counts=start_counts,
        start_distribution=start,
        delta=delta,
    )


def _describe_limitations(
    dataset: IndexedDataset, objective: Objective, result: Approximation
) -> list[str]:
    notes, episode_count = [], len(dataset.first_rows)
    if not math.isfinite(result.standard_error):
        notes.append(
            "In the data, the policy can loop forever with nonzero rewards, so its total reward "
            "is infinite. Mark the ends of episodes as terminated, or use gamma < 1."
        )
    if dataset.is_selected_by_outcome:
        notes.append(
            "Without next_state, the last row of an episode is kept only if it terminated. The "
            "estimate therefore overstates termination, and the proven bounds are only the "
            "declared range. Include next_state."
        )
    if objective.start is None and dataset.discontinuity_count:
        notes.append(
            f"{dataset.discontinuity_count:,} rows do not continue the previous row, and count as "
            "starts of episodes. If they are not, every figure is for the wrong start "
            "distribution: sort the rows by episode and time, or pass start=."
        )
    if objective.start is None and episode_count < _MIN_EPISODE_COUNT:
        notes.append(
            f"The start distribution is estimated from only {episode_count} of the rows. If it is "
            "known, pass start=."
        )
    if result.rare_variance_fraction >= _MIN_NOTED_VARIANCE_FRACTION:
        notes.append(
            f"{result.rare_variance_fraction:.0%} of the variance comes from state-action pairs "
            "with one or two samples, so the approximate interval is less reliable."
        )
    return notes


def _describe_main_gap(
    dataset: IndexedDataset, model: EmpiricalModel, evaluation: Evaluation, start: Floats
) -> str:
    occupancy = evaluation.compute_occupancy(start)
    visits = occupancy[:, None] * evaluation.policy * ~model.is_logged
    exit_visits = occupancy * evaluation.is_exit
    if exit_visits.max() >= visits.max():
        state = dataset.names.format_state(exit_visits.argmax())
        return f"by entering {state}, from which no logged path terminates or continues"
    pair = dataset.names.format_pair(*np.unravel_index(visits.argmax(), visits.shape))
    return f"by taking {pair}, which was never logged"
