"""Bounds on a policy's value and on its suboptimality, from the start distribution.

docs/theory/policy-certificate.md gives the statement and the proof.
"""

from collections.abc import Hashable, Sequence
from dataclasses import dataclass
from functools import cached_property, reduce
from typing import Any

import numpy as np
from numpy.typing import ArrayLike

from sa_rl._util.types import Bools, Floats, Ints
from sa_rl._util.validation import validate_delta
from sa_rl.bounds.certificate.assumptions import Assumptions
from sa_rl.bounds.certificate.backups import OptimisticBackup, build_betting_backup
from sa_rl.bounds.certificate.fixed_points import (
    ExtremalActionRule,
    compute_state_values,
    compute_upper_bounds,
)
from sa_rl.bounds.certificate.intervals import compute_max_action_gaps, validate_policy
from sa_rl.bounds.certificate.robust_backups import build_backups
from sa_rl.bounds.certificate.start_distribution import StartDistribution
from sa_rl.bounds.transition_counts import TransitionCounts
from sa_rl.mdp.labeled_results import Columns, LabeledResult, build_policy_columns
from sa_rl.mdp.solvers.policies import encode_one_hot

# The fractions of δ for the optimal values, for the values of all policies, and for each of the two
# events of a sampled start distribution.
_OPTIMUM_FRACTION, _POLICY_FRACTION, _START_FRACTION = 0.45, 0.5, 0.025
_TIE_TOLERANCE = 1e-9
_FEW_EPISODES = 100


@dataclass(frozen=True, eq=False, repr=False)
class PolicyCertificate(LabeledResult):
    """Guarantees that hold jointly, and at all times, with probability 1 − `delta`.

    A value is an expected discounted return from the start distribution.

    Attributes:
        policy: The certified policy: action indices of shape (S,), or (H, S) with a horizon. A
            stochastic policy that the caller passed is returned as probabilities.
        value_lower_bound: A lower bound on the value of `policy`.
        optimal_value_upper_bound: An upper bound on the value of every policy.
        suboptimality_bound: An upper bound on the optimal value minus the value of `policy`. It can
            be smaller than the difference of the two other bounds.
        delta: The failure probability.
        samples: The number of transitions.
        start_count: The number of sampled start states, or None if their distribution is known.
        target: The values that are bounded, such as "the values" or "the robust values".
        advice: What keeps the bound from converging to 0, and the remedy, or None.
        legal: The (S, A) mask of the legal actions.
        state_labels: The label of each state, if an agent made the certificate.
        action_labels: The label of each action, likewise.
    """

    policy: Any
    value_lower_bound: float
    optimal_value_upper_bound: float
    suboptimality_bound: float
    delta: float
    samples: int
    start_count: int | None
    target: str
    advice: str | None
    legal: Bools
    state_labels: Sequence[Hashable] = ()
    action_labels: Sequence[Hashable] = ()

    def to_columns(self) -> Columns:
        """Return the certified policy's action in each state and period."""
        is_stochastic = self.policy.dtype.kind == "f"
        table = self.policy if is_stochastic else encode_one_hot(self.policy, self.legal)
        return build_policy_columns(table, self.state_labels, self.action_labels)

    def __repr__(self) -> str:
        starts = "" if self.start_count is None else f", {self.start_count:,} episode starts"
        target = "" if self.target == "the values" else f", for {self.target}"
        return (
            f"PolicyCertificate({self.samples:,} samples{starts}, probability "
            f"{1 - self.delta:.12g}{target}: the policy's value is at least "
            f"{self.value_lower_bound:.6g}; the optimal value is at most "
            f"{self.optimal_value_upper_bound:.6g}; the policy loses at most "
            f"{self.suboptimality_bound:.4g}{f'. {self.advice}' if self.advice else ''})"
        )


class ValueBounds:
    """Optimistic and pessimistic action values, which are computed on first use.

    Their shape is (S, A), or (H, S, A) with a horizon. `compute_value_bounds` creates an instance.
    """

    def __init__(self, counts: TransitionCounts, assumptions: Assumptions, delta: float) -> None:
        self.assumptions, self._delta = assumptions, validate_delta(delta)
        self._distributions = assumptions.build_distributions(counts)
        self._best_action = ExtremalActionRule(assumptions.usable, 1)

    @property
    def upper(self) -> Floats:
        """Action values whose maximum in each state is at least V*. Illegal actions have −inf."""
        return np.where(self.assumptions.legal, self._upper, -np.inf)

    @property
    def lower(self) -> Floats:
        """Lower bounds on Q*, and on the action values of the policy that is greedy for them."""
        return np.where(self.assumptions.legal, self._lower, -np.inf)

    @cached_property
    def optimal_state_values(self) -> Floats:
        """An upper bound on V*."""
        return compute_state_values(self._upper, self._best_action)

    def bound_policy_values(self, policy: Floats, sign: int) -> Floats:
        """Return an upper (`sign=1`) or lower (`sign=-1`) bound on V^π, for any `policy`."""
        bounds = compute_upper_bounds(self._backups[sign < 0], policy)
        return sign * compute_state_values(bounds, policy)

    def select_actions(self, scores: Floats | None) -> Ints:
        """Return the actions that maximize `lower`. Among ties they maximize `scores`."""
        lower = self.lower
        tolerance = _TIE_TOLERANCE * np.abs(self._lower).max()
        is_best = self.assumptions.legal & (lower >= lower.max(axis=-1, keepdims=True) - tolerance)
        scores = np.nan_to_num(self._lower if scores is None else scores)
        return np.where(is_best, scores, -np.inf).argmax(axis=-1)

    def bound_losses(self, policy: Floats, policy_values: Floats) -> Floats:
        """Return an upper bound on V* − V^π, given the lower bound `policy_values` on V^π."""
        assumptions, backup = self.assumptions, self._backups[0]
        losses = np.maximum(self.optimal_state_values - policy_values, 0.0)
        is_discounted = assumptions.gamma < 1 and assumptions.horizon is None
        if not (is_discounted and isinstance(backup, OptimisticBackup)):
            return losses
        gaps = compute_max_action_gaps(self._lower, self._upper, assumptions.usable)
        gaps = np.where(policy > 0, np.maximum(gaps, 0.0), 0.0)
        # One action of a stochastic policy can lose its gap in addition to the loss of a state.
        gap_backup = backup.replace_rewards(gaps, losses.max() + gaps.max())
        gap_sums = compute_state_values(compute_upper_bounds(gap_backup, policy), policy)
        return np.minimum(losses, gap_sums)

    @cached_property
    def _backups(self) -> tuple[Any, Any]:
        return build_backups(self._distributions, self.assumptions, self._delta * _POLICY_FRACTION)

    @cached_property
    def _upper(self) -> Floats:
        assumptions, backups = self.assumptions, []
        if assumptions.uncertainty is None:
            # Only the optimal action of each state needs a valid bound.
            delta = self._delta * _OPTIMUM_FRACTION / int(assumptions.usable.any(axis=1).sum())
            backups.append(build_betting_backup(self._distributions, assumptions, delta))
        # The uniform sets need no union bound over the periods, so either may be the narrower.
        if assumptions.uncertainty is not None or assumptions.horizon is not None:
            backups.append(self._backups[0])
        bounds = (compute_upper_bounds(each, self._best_action) for each in backups)
        return reduce(np.minimum, bounds)

    @cached_property
    def _lower(self) -> Floats:
        rule = ExtremalActionRule(self.assumptions.usable, -1)
        return 0.0 - compute_upper_bounds(self._backups[1], rule)


def compute_value_bounds(
    counts: TransitionCounts, assumptions: Assumptions, delta: float = 0.05
) -> ValueBounds:
    """Return the action values from which `certify_policy` derives its bounds.

    Args:
        counts: The transition counts.
        assumptions: What is known before the samples.
        delta: The failure probability.

    Returns:
        The optimistic and the pessimistic action values.

    Raises:
        NotApplicable: If a sample contradicts `assumptions`.
    """
    return ValueBounds(counts, assumptions, delta)


def certify_policy(
    counts: TransitionCounts,
    assumptions: Assumptions,
    *,
    start_counts: ArrayLike | None = None,
    start_distribution: ArrayLike | None = None,
    delta: float = 0.05,
    policy: Floats | None = None,
    action_scores: Floats | None = None,
) -> PolicyCertificate:
    """Bound the value and the suboptimality of a policy, which may depend on the samples.

    Args:
        counts: The transition counts.
        assumptions: What is known before the samples.
        start_counts: The number of episodes that started in each state.
        start_distribution: The known start distribution, in place of `start_counts`.
        delta: The failure probability.
        policy: Action probabilities of shape (S, A) or (H, S, A). By default the policy is the one
            with the maximum lower bound.
        action_scores: Action values that break the ties of that default.

    Returns:
        The policy and its bounds.

    Raises:
        NotApplicable: If a sample contradicts `assumptions`.
        ValueError: If an argument has an invalid shape or value.
    """
    bounds, usable = ValueBounds(counts, assumptions, delta), assumptions.usable
    start = StartDistribution.from_arguments(start_counts, start_distribution, usable.any(axis=1))
    if policy is None:
        result: Any = bounds.select_actions(action_scores)
        policy = encode_one_hot(result, usable)
    else:
        result = policy.argmax(axis=-1) if np.isin(policy, (0, 1)).all() else policy
        policy = validate_policy(policy, assumptions)
    policy_values = bounds.bound_policy_values(policy, -1)
    losses = bounds.bound_losses(policy, policy_values)
    optimal_values = bounds.optimal_state_values
    if assumptions.horizon is not None:
        optimal_values, policy_values, losses = optimal_values[0], policy_values[0], losses[0]
    start_delta = delta * _START_FRACTION
    upper = start.bound_mean(optimal_values, start_delta, is_fixed=True)
    lower = 0.0 - start.bound_mean(-policy_values, start_delta, is_fixed=False)
    loss = min(upper - lower, start.bound_mean(losses, start_delta, is_fixed=False))
    return PolicyCertificate(
        policy=result,
        value_lower_bound=lower,
        optimal_value_upper_bound=upper,
        suboptimality_bound=max(loss, 0.0),
        delta=float(delta),
        samples=counts.samples,
        start_count=int(start.weights.sum()) if start.is_sampled else None,
        target="the values" if assumptions.uncertainty is None else "the robust values",
        advice=_find_advice(assumptions, start, counts.samples, upper),
        legal=assumptions.legal,
    )


def _find_advice(
    assumptions: Assumptions, start: StartDistribution, sample_count: int, upper: float
) -> str | None:
    is_undiscounted = assumptions.gamma == 1 and assumptions.horizon is None
    min_value, max_value = assumptions.compute_value_limits()
    if is_undiscounted and sample_count and upper >= max_value - 1e-3 * (max_value - min_value):
        return (
            "The upper bound is still the maximum value. At gamma=1 it stays there if a policy can "
            "loop at zero reward, because samples cannot exclude a rare exit. Pass horizon= to "
            "bound the length of an episode."
        )
    if start.is_sampled and start.weights.sum() < min(_FEW_EPISODES, sample_count / 10**4):
        return (
            "Few episodes have started, so the bounds allow for almost any start state. Truncate "
            "the episodes with a time limit, or pass start= to certify_policy()."
        )
    return None


def bound_start_value(
    counts: TransitionCounts,
    assumptions: Assumptions,
    policy: Floats,
    *,
    start_counts: ArrayLike | None = None,
    start_distribution: ArrayLike | None = None,
    delta: float = 0.05,
    is_fixed: bool = True,
) -> tuple[float, float]:
    """Return a confidence interval for the value of `policy` from the start distribution.

    Args:
        counts: The transition counts.
        assumptions: What is known before the samples.
        policy: Action probabilities of shape (S, A) or (H, S, A).
        start_counts: The number of episodes that started in each state.
        start_distribution: The known start distribution, in place of `start_counts`.
        delta: The failure probability of the interval, at all times at once.
        is_fixed: Whether `policy` is independent of the samples, which narrows the interval.

    Returns:
        The lower and the upper bound.

    Raises:
        NotApplicable: If a sample contradicts `assumptions`.
        ValueError: If an argument has an invalid shape or value.
    """
    delta, distributions = validate_delta(delta), assumptions.build_distributions(counts)
    possible: Bools = assumptions.usable.any(axis=1)
    start = StartDistribution.from_arguments(start_counts, start_distribution, possible)
    policy, start_delta = validate_policy(policy, assumptions), 2 * _START_FRACTION * delta
    delta -= 2 * start_delta
    if is_fixed and assumptions.uncertainty is None:
        delta /= 2 * np.count_nonzero(policy.reshape(-1, assumptions.legal.size).any(axis=0))
        backups: tuple[Any, Any] = (
            build_betting_backup(distributions, assumptions, delta),
            build_betting_backup(
                distributions.negate_rewards(), assumptions.negate_rewards(), delta
            ),
        )
    else:
        backups = build_backups(distributions, assumptions, delta)
    values = (compute_state_values(compute_upper_bounds(each, policy), policy) for each in backups)
    upper, cost = (
        start.bound_mean(v[0] if assumptions.horizon else v, start_delta, is_fixed=is_fixed)
        for v in values
    )
    return 0.0 - cost, upper
