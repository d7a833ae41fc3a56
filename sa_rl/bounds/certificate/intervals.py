"""Confidence intervals for Q* or Q^π, valid at all times and under any behavior policy.

They use only the samples. docs/theory/certificate.md gives the statement and the proof.
"""

import math
from collections.abc import Hashable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import ArrayLike

from sa_rl._util.types import Bools, Floats
from sa_rl._util.validation import validate_delta
from sa_rl.bounds.certificate.assumptions import Assumptions
from sa_rl.bounds.certificate.backups import Backup, OptimisticBackup
from sa_rl.bounds.certificate.confidence_sets import Balls
from sa_rl.bounds.certificate.fixed_points import (
    ExtremalActionRule,
    compute_state_values,
    compute_upper_bounds,
)
from sa_rl.bounds.certificate.optimistic_values import EmpiricalDistributions
from sa_rl.bounds.certificate.robust_backups import build_backups
from sa_rl.bounds.transition_counts import TransitionCounts
from sa_rl.mdp.labeled_results import Columns, LabeledResult, build_label_array, build_state_columns

POLICY_DELTA_FRACTION = 0.05
"""The fraction of δ allocated to evaluating the greedy policy, if a state has several actions."""


@dataclass(frozen=True, eq=False, repr=False)
class Certificate(LabeledResult):
    """Guarantees that hold jointly, and at all times, with probability 1 − `delta`.

    Attributes:
        error: An upper bound on the sup-norm distance from the estimate to the target, over the
            states in `covered`.
        lower: Lower bounds on the target, with the shape of the estimate. Illegal actions have
            −inf.
        upper: Upper bounds on the target, in the same format.
        optimal_actions: A mask of the actions that are proven optimal, of shape (S, A) or
            (H, S, A), or None for prediction.
        policy_loss: An upper bound on V* − V^π over the states in `covered`, for every policy π
            that is greedy for the estimate. It is None unless the target is Q*.
        target: The bounded quantity: "Q*", "V*", "Q^π" or "V^π".
        delta: The failure probability.
        informative: Whether `error` is below the bound that the declared ranges alone imply.
        seen: An (S,) mask of the states in which an action was sampled.
        samples: The number of transitions.
        covered: An (S,) mask of the states that `error` and `policy_loss` cover.
        covers_reachable: Whether `covered` includes every reachable state. If False, `covered` is
            `seen`.
        state_labels: The label of each state, if an agent made the certificate.
        action_labels: The label of each action, likewise.
    """

    error: float
    lower: Floats
    upper: Floats
    optimal_actions: Bools | None
    policy_loss: float | None
    target: str
    delta: float
    informative: bool
    seen: Bools
    samples: int
    covered: Bools
    covers_reachable: bool
    state_labels: Sequence[Hashable] = ()
    action_labels: Sequence[Hashable] = ()

    def to_columns(self) -> Columns:
        """Return the interval of each state, or of each legal action in it, in each period."""
        lower, upper = self.lower.flatten(), self.upper.flatten()
        shape = self.lower.shape if self.lower.ndim == 1 else self.lower.shape[:-1]
        rows, actions = np.divmod(np.arange(lower.size), lower.size // math.prod(shape))
        states = build_state_columns(shape, self.state_labels)
        columns = {name: column[rows] for name, column in states.items()}
        if self.lower.ndim > 1:
            columns["action"] = build_label_array(self.action_labels, self.lower.shape[-1])[actions]
        columns |= {"lower": lower, "upper": upper, "is_covered": self.covered[rows % shape[-1]]}
        if self.optimal_actions is not None:
            columns["is_proven_optimal"] = self.optimal_actions.ravel()
        return {name: column[upper > -np.inf] for name, column in columns.items()}

    def describe_coverage(self) -> str:
        """Return a noun phrase that says how many states `error` and `policy_loss` cover."""
        covered_count, seen_count = int(self.covered.sum()), int(self.seen.sum())
        if self.covers_reachable:
            scope = " under the policy and the behavior" if self.optimal_actions is None else ""
            return (
                f"all {covered_count:,} reachable states{scope} ({seen_count:,} of them acted in)"
            )
        if covered_count == len(self.covered):
            return f"all {covered_count:,} states ({seen_count:,} of them acted in)"
        return f"only {covered_count:,} of {len(self.covered):,} states ({seen_count:,} acted in)"

    def count_solved_states(self) -> int:
        """Return the number of covered states with an action proven optimal, in every period."""
        if self.optimal_actions is None:
            return 0
        is_solved = self.optimal_actions.any(axis=-1).reshape(-1, len(self.covered)).all(axis=0)
        return int(is_solved[self.covered].sum())

    def __repr__(self) -> str:
        claims = [f"the distance to {self.target} is at most {self.error:.4g}"]
        if not self.informative:
            claims[0] += " (no more than the reward range implies)"
        if self.policy_loss is not None:
            claims.append(f"the greedy policy loses at most {self.policy_loss:.4g}")
        if self.optimal_actions is not None:
            solved_state_count = self.count_solved_states()
            claims.append(f"{solved_state_count} states have an action proven optimal")
        return (
            f"Certificate({self.samples:,} samples, probability {1 - self.delta:.12g}, over "
            f"{self.describe_coverage()}: {'; '.join(claims)})"
        )


def certify(
    counts: TransitionCounts,
    values: ArrayLike,
    *,
    delta: float,
    policy: Floats | None = None,
    reachable: Bools | None = None,
    action_scores: Floats | None = None,
    **facts: Any,
) -> Certificate:
    """Bound the error of `values` relative to the optimal values, or to the values of `policy`.

    Args:
        counts: The transition counts.
        values: The estimate, of shape (S,) or (S, A), with a leading axis if there is a horizon.
        delta: The failure probability.
        policy: The policy to evaluate, fixed before the data. None certifies the optimal values.
        reachable: An (S,) mask of the reachable states. The error covers these and the states
            acted in. With None it covers only the latter.
        action_scores: The table that the greedy policy maximizes, if it is not `values`.
        **facts: The fields of `Assumptions`, of which `legal`, `gamma` and a range are required.

    Returns:
        The intervals, the certified error and the states that it covers.

    Raises:
        NotApplicable: If the ranges do not bound the values, or a sample contradicts `facts`.
        ValueError: If an argument has an invalid shape or value.
    """
    delta, assumptions = validate_delta(delta), Assumptions(**facts)
    distributions, samples = assumptions.build_distributions(counts), counts.samples
    # Free the counts: an agent builds them for this call, and they are twice as large as the
    # distributions.
    del counts
    estimate, all_legal, legal = np.asarray(values, float), assumptions.legal, assumptions.usable
    shape = legal.shape if assumptions.horizon is None else (assumptions.horizon, *legal.shape)
    if estimate.shape not in (shape, shape[:-1]):
        raise ValueError(f"values must have shape {shape} or {shape[:-1]}, got {estimate.shape}.")
    has_actions = estimate.shape == shape
    policy = None if policy is None else validate_policy(policy, assumptions)

    seen = np.bincount(distributions.pairs // shape[-1], minlength=len(legal)) > 0
    if reachable is not None:
        covered = seen | (reachable & all_legal.any(axis=1))
    else:
        covered = seen if seen.any() else legal.any(axis=1)
    policy_delta = delta * POLICY_DELTA_FRACTION * (policy is None and legal.sum(axis=1).max() > 1)
    rules = (
        (ExtremalActionRule(legal, 1), ExtremalActionRule(legal, -1))
        if policy is None
        else (policy, policy)
    )
    backups = _build_interval_backups(distributions, assumptions, delta - policy_delta)
    upper = compute_upper_bounds(backups[0], rules[0])
    lower = 0.0 - compute_upper_bounds(backups[1], rules[1])

    optimal = loss = None
    if policy is None:
        action_gaps = compute_max_action_gaps(lower, upper, legal)
        optimal = legal & (action_gaps <= 0)
    if policy is None and has_actions:
        greedy = _find_greedy_actions(estimate if action_scores is None else action_scores, legal)
        loss = _sum_action_gaps(np.where(greedy, action_gaps, 0.0), assumptions)
        if not policy_delta:  # There is only one policy.
            loss = 0.0
        elif loss > 0:
            # The greedy policy depends on the data, so this backup must hold for all values.
            cost_backup = backups[1]
            if assumptions.uncertainty is None:
                cost_backup = build_backups(distributions, assumptions, policy_delta)[1]
            worst_rule = ExtremalActionRule(greedy, 1)
            costs = compute_state_values(compute_upper_bounds(cost_backup, worst_rule), worst_rule)
            gaps = compute_state_values(upper, rules[0]) + costs
            loss = min(loss, float(gaps[..., covered].max(initial=0.0)))

    limits = np.array([*map(assumptions.compute_value_limits, range(assumptions.horizon or 1))])
    min_value, max_value = limits[:, 0].min(), limits[:, 1].max()
    if has_actions:
        entries, excluded = covered[:, None] & all_legal, all_legal & ~legal
        lower[..., ~all_legal] = upper[..., ~all_legal] = -np.inf
    else:
        lower, upper = compute_state_values(lower, rules[0]), compute_state_values(upper, rules[0])
        entries, excluded = covered, all_legal.any(axis=1) & ~legal.any(axis=1)
    lower[..., excluded], upper[..., excluded] = min_value, max_value
    estimate = estimate[..., entries]
    error = _compute_max_distance(estimate, lower[..., entries], upper[..., entries])
    prior_error = min(_compute_max_distance(estimate, min_value, max_value), max_value - min_value)
    target = "VQ"[has_actions] + ("*" if policy is None else "^π")
    return Certificate(
        error=error,
        lower=lower,
        upper=upper,
        optimal_actions=optimal,
        policy_loss=loss,
        target=target if assumptions.uncertainty is None else f"the robust {target}",
        delta=delta,
        informative=bool(error < prior_error),
        seen=seen,
        samples=samples,
        covered=covered,
        covers_reachable=reachable is not None,
    )


def _build_interval_backups(
    distributions: EmpiricalDistributions, assumptions: Assumptions, delta: float
) -> tuple[Backup, Backup]:
    """Return upper and negated lower backups of `distributions`, valid at the true values."""
    if assumptions.uncertainty is not None:
        return build_backups(distributions, assumptions, delta)
    event_count = 2 * int(assumptions.usable.sum()) * (assumptions.horizon or 1)
    threshold = math.log(event_count) - math.log(delta) + np.log1p(distributions.counts)
    balls = Balls(distributions.probability, threshold / distributions.counts)
    return (
        OptimisticBackup(distributions, assumptions, balls),
        OptimisticBackup(distributions.negate_rewards(), assumptions.negate_rewards(), balls),
    )


def _sum_action_gaps(gaps: Floats, assumptions: Assumptions) -> float:
    """Return the loss of a policy that incurs the maximum of `gaps` at every step."""
    max_gaps = gaps.max(axis=(-2, -1), initial=0.0)
    if assumptions.horizon is not None:
        return float(max_gaps.sum())
    # At gamma = 1, a policy with no gap may still loop forever.
    return float(max_gaps) / (1 - assumptions.gamma) if assumptions.gamma < 1 else math.inf


def _compute_max_distance(estimate: Floats, lower: Floats | float, upper: Floats | float) -> float:
    distance = float(np.maximum(upper - estimate, estimate - lower).max())
    return math.inf if math.isnan(distance) else distance


def _find_greedy_actions(estimate: Floats, legal: Bools) -> Bools:
    """Return a mask of all `legal` actions that maximize `estimate`, including ties."""
    scores = np.where(legal, estimate, -np.inf)
    return legal & ~(scores < scores.max(axis=-1, keepdims=True))


def compute_max_action_gaps(lower: Floats, upper: Floats, legal: Bools) -> Floats:
    """Bound each `legal` action's gap to the best other action, or return −inf if it has none.

    `lower` and `upper` are the confidence bounds on the action values.
    """
    upper_bounds = np.where(legal, upper, -np.inf)
    is_best = upper_bounds.argmax(axis=-1, keepdims=True) == np.arange(legal.shape[-1])
    second_best = upper_bounds.max(axis=-1, keepdims=True, where=~is_best, initial=-np.inf)
    return np.where(is_best, second_best, upper_bounds.max(axis=-1, keepdims=True)) - lower


def validate_policy(policy: Floats, assumptions: Assumptions) -> Floats:
    """Return `policy` without the rows of impossible states, or raise ValueError."""
    legal = assumptions.usable
    if np.shape(policy) in (legal.shape, (assumptions.horizon, *legal.shape)):
        table = np.where(legal, policy, 0.0)
        if (table >= 0).all() and np.abs(table.sum(axis=-1) - legal.any(axis=1)).max() <= 1e-9:
            return table
    raise ValueError(
        f"policy must have shape {legal.shape}, and each row must be a probability distribution "
        f"on the legal actions, got shape {np.shape(policy)}."
    )
