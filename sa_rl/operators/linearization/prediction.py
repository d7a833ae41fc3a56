"""The linearization of prediction methods: windows and traces, on a table or with features."""

import numpy as np

from sa_rl._util.types import Floats
from sa_rl.operators.affine import AffineOperator
from sa_rl.operators.base import densify_matrix
from sa_rl.operators.linearization.mixing import compute_mixing_constants, validate_sampling
from sa_rl.operators.steps import StepModel
from sa_rl.sa.linearization import Linearization, ReturnConstants, sum_powers
from sa_rl.sa.operator import NotApplicable

_MAX_TOTAL_WEIGHT = 1e12


def linearize_prediction(operator: AffineOperator, window: int | None) -> Linearization:
    """Build the linearization of a method whose mean update is affine.

    Args:
        operator: The method's operator.
        window: The number of TD errors in a return, or None for an eligibility trace.

    Raises:
        NotApplicable: If a condition of the instance bound fails.
    """
    validate_sampling(operator)
    if operator.steps.samples_action:
        raise NotApplicable(
            "The instance bound does not cover a target that samples the next action. "
            "ExpectedSARSA has the same fixed point and is covered."
        )
    if not operator.stability.stable:
        raise NotApplicable(operator.stability.reason)
    returns = _compute_return_constants(operator, window)
    mixing = compute_mixing_constants(operator, window, returns.decay)
    jacobian, covariance = operator.matrix, operator.noise_covariance
    covariance = np.diag(covariance) if covariance.ndim == 1 else covariance
    if operator.features is None:
        sensitivities = np.abs(jacobian) / mixing.entry_frequencies[:, None]
        return Linearization(
            jacobian, covariance, None, returns, mixing, sensitivities if window == 1 else None
        )
    basis = operator.basis
    features = densify_matrix(operator.features[operator.covered_entries]) @ basis
    return Linearization(
        basis.T @ jacobian @ basis, basis.T @ covariance @ basis, features, returns, mixing
    )


def _compute_return_constants(operator: AffineOperator, window: int | None) -> ReturnConstants:
    steps, covered = operator.steps, operator.covered_entries
    decay = 0.0 if window == 1 else float(steps.carry.max() * steps.enter.max())
    if window is None and decay >= 1:
        raise NotApplicable(
            "The instance bound requires gamma * lam < 1, got 1. Use a smaller gamma or lam."
        )
    with np.errstate(over="ignore"):
        total_weight = sum_powers(decay, window)
    if total_weight > _MAX_TOTAL_WEIGHT:
        raise NotApplicable(
            f"The weights of one return can sum to {total_weight:.3g}, and the instance bound "
            f"allows {_MAX_TOTAL_WEIGHT:.0e}. Use a smaller n or truncated importance ratios."
        )
    errors, rows = steps.compute_errors(operator.design_matrix @ operator.root), steps.rows
    max_td_error = float(np.abs(errors.per_row).max())

    def average_by_entry(by_pair: Floats) -> Floats:
        return (by_pair if operator.per_pair else operator.chain.behavior_matrix @ by_pair)[covered]

    deviations = np.full(len(covered), np.sqrt(errors.square.max()))
    if window == 1 and operator.features is None:
        deviations = np.sqrt(average_by_entry(errors.square))
    max_mean = 0.0
    if operator.features is not None:
        max_mean = total_weight * float(np.abs(average_by_entry(errors.mean)).max())
    discounts = steps.gamma * rows.continues * steps.expectation.sum(axis=1)[rows.next_state]
    path, mean, innovation = _compute_lipschitz_constants(steps, window, total_weight)
    episodes_end = operator.chain.time_limit is not None or not rows.continues.all()
    return ReturnConstants(
        window=window,
        decay=decay,
        max_updates_per_step=window if window and episodes_end else 1,
        path_lipschitz=path,
        mean_lipschitz=mean,
        innovation_lipschitz=innovation,
        shift_lipschitz=total_weight * float((steps.lead[rows.pair] * np.abs(1 - discounts)).max()),
        max_size=float(errors.compute_max_magnitude(window).max())
        if window
        else total_weight * max_td_error,
        max_td_error=max_td_error,
        td_deviations=deviations,
        max_mean=max_mean,
    )


def _compute_lipschitz_constants(
    steps: StepModel, window: int | None, total_weight: float
) -> tuple[float, float, float]:
    """Return the three Lipschitz constants of a return of `window` TD errors of `steps`.

    They also hold for the shorter returns at the end of an episode.
    """
    gamma = steps.gamma
    if steps.next_weights is None:
        by_td_errors = total_weight * float(steps.lead.max()) * (1 + gamma)
        if window is None:
            return by_td_errors, 1 + gamma, gamma
        lead, carry = steps.lead[steps.active], steps.carry[steps.active]
        telescopes = (lead == 1).all() and (carry == gamma).all()
        return (1 + gamma, 1 + gamma, gamma) if telescopes else (by_td_errors,) * 3

    # Each next value is grouped with the term −Q(s′, a′) of the following TD error.
    shape = steps.mdp.legal.shape
    is_visited = steps.active.reshape(shape).any(axis=1)
    weights, coefficients = steps.next_weights[is_visited], steps.enter.reshape(shape)[is_visited]
    mean_coefficients = steps.chain.behavior[is_visited] * coefficients
    totals = weights.sum(axis=1, keepdims=True)
    path_residuals = totals - weights + np.abs(weights - coefficients)
    mean_residuals = np.abs(weights - mean_coefficients).sum(axis=1)
    path = mean = float(totals.max())
    for _ in range((window or 1) - 1):
        path = max(path, float((path_residuals + gamma * path * coefficients).max()))
        mean = max(mean, float((mean_residuals + gamma * mean * mean_coefficients.sum(1)).max()))
    return 1 + gamma * max(path, mean), 1 + gamma * mean, 1 + gamma * mean
