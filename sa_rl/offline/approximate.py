"""The plug-in estimate of a value or of a difference, and its approximate interval."""

import math
from typing import NamedTuple

import numpy as np
from scipy.special import stdtrit

from sa_rl._util.types import Floats
from sa_rl.offline.empirical import EmpiricalModel, Evaluation

SIGNS = (1.0, -1.0)
"""The coefficients of the policy and of the baseline."""


class Approximation(NamedTuple):
    """The point estimate and approximate uncertainty that `approximate_value` returns."""

    value: float
    interval: tuple[float, float]
    standard_error: float
    rare_variance_fraction: float
    """The fraction of the variance that comes from pairs with at most two samples."""


def approximate_value(
    model: EmpiricalModel,
    evaluations: list[Evaluation],
    start: Floats,
    episode_count: int | None,
    value_range: tuple[float, float],
    delta: float,
) -> Approximation:
    """Estimate the value of one evaluation, or that of the first minus that of the second.

    Args:
        model: The empirical model.
        evaluations: The policy, and optionally the baseline.
        start: The start distribution.
        episode_count: The number of samples of which `start` is the frequency; None if it is exact.
        value_range: The bounds on a return, which may be infinite.
        delta: One minus the nominal coverage.
    """
    signed = list(zip(SIGNS, evaluations, strict=False))
    value = sum(sign * evaluation.compute_start_value(start) for sign, evaluation in signed)
    low, high = get_estimand_range(value_range, len(evaluations))
    if not math.isfinite(value):
        return Approximation(value, (low, high), math.inf, 0.0)
    occupancies = [sign * evaluation.compute_occupancy(start) for sign, evaluation in signed]
    weights = [
        ((occupancy * ~evaluation.is_recurrent)[:, None] * evaluation.logged_policy).ravel()
        for occupancy, evaluation in zip(occupancies, evaluations, strict=True)
    ]
    counts = np.maximum(model.pair_counts, 1)
    terms = model.estimate_target_variances(evaluations, weights) / counts
    rare_variance = terms[counts <= 2].sum()
    if episode_count is not None and episode_count > 1:
        values = sum(sign * evaluation.finite_values for sign, evaluation in signed)
        terms = np.append(terms, start @ (values - value) ** 2 / (episode_count - 1))
        counts = np.append(counts, episode_count - 1)
    margin, variance = 0.0, float(terms.sum())
    if variance > 0:
        degrees_of_freedom = 1 / ((terms / variance) ** 2 / counts).sum()  # Welch–Satterthwaite.
        margin = float(stdtrit(degrees_of_freedom, 1 - delta / 2)) * math.sqrt(variance)
    down, up = _estimate_imputation_errors(model, evaluations, occupancies, value_range)
    value = min(max(value, low), high)
    return Approximation(
        value,
        (max(value - math.hypot(margin, down), low), min(value + math.hypot(margin, up), high)),
        math.sqrt(variance),
        float(rare_variance / variance) if variance > 0 else 0.0,
    )


def get_estimand_range(value_range: tuple[float, float], policy_count: int) -> tuple[float, float]:
    """Return `value_range`, or the range of a difference of two values if `policy_count` is 2."""
    low, high = value_range
    return (low, high) if policy_count == 1 else (low - high, high - low)


def _estimate_imputation_errors(
    model: EmpiricalModel,
    evaluations: list[Evaluation],
    occupancies: list[Floats],
    value_range: tuple[float, float],
) -> tuple[float, float]:
    """Return the first-order decrease and increase of the estimate due to unobserved pairs.

    Their action values are set to the endpoints of `value_range`.
    """
    low, high = value_range
    visits, imputed_total = np.zeros(model.shape), 0.0
    for evaluation, occupancy in zip(evaluations, occupancies, strict=True):
        is_imputed = ~model.is_logged | evaluation.is_exit[:, None]
        policy_visits = occupancy[:, None] * evaluation.policy * is_imputed
        visits += policy_visits
        imputed_total += float(policy_visits.sum(axis=1) @ evaluation.finite_values)
        # Without a declared limit, use the extreme estimate. Unlogged pairs contribute a 0 to it.
        action_values = model.compute_action_values(evaluation)
        if value_range[0] == -math.inf:
            low = min(action_values.min(), low if math.isfinite(low) else math.inf)
        if value_range[1] == math.inf:
            high = max(action_values.max(), high if math.isfinite(high) else -math.inf)
    gained, lost = visits[visits > 0].sum(), visits[visits < 0].sum()
    return (
        max(imputed_total - gained * low - lost * high, 0.0),
        max(gained * high + lost * low - imputed_total, 0.0),
    )
