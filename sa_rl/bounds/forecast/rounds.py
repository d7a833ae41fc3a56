"""The forecast for rounds that each start from 0 and regress on a fixed target.

A round is a linear recursion with a symmetric matrix, so its mean and covariance have closed forms
in that matrix's eigenbasis. One Gaussian step therefore represents a whole round.
"""

import math

import numpy as np

from sa_rl._util.types import Floats
from sa_rl.bounds.forecast.ensemble import compute_root_mean_square, draw_gaussian_pool
from sa_rl.sa.norms import compute_error_norm
from sa_rl.sa.operator import NotApplicable, Operator
from sa_rl.sa.stepsizes import Stepsize

_PARTICLE_COUNT = 256
# The error is stationary after this many multiples of 1/(1 − γ) rounds.
_HORIZON_COUNT = 30
_MAX_ROUND_COUNT = 20_000


def forecast_round_errors(
    operator: Operator, length: int, stepsize: Stepsize, start: Floats, norm: str
) -> Floats:
    """Return the root mean square error in `norm` after 0, 1, 2, ... rounds of `length` updates.

    The sequence begins at the estimate `start`, and ends when the error is stationary.
    """
    if not stepsize.is_global:
        raise NotApplicable(
            f"A forecast for rounds requires a number or a Polynomial, got stepsize={stepsize}."
        )
    zero, generator = np.zeros(operator.dimension), np.random.default_rng(0)
    drift_matrix = operator.compute_round_mean(zero, zero) - operator.compute_round_mean(
        np.eye(len(zero)), zero
    )
    rates, eigenvectors = np.linalg.eigh(drift_matrix)
    is_positive = rates > 1e-12 * rates.max()
    rates, eigenvectors = rates[is_positive], eigenvectors[:, is_positive]
    if stepsize(length) * rates.max() >= 2:
        raise NotApplicable(f"stepsize={stepsize} is too large for a round to converge.")

    edges = np.unique(np.append(0, np.round(np.geomspace(1, length, 400))))
    alphas, durations = stepsize((edges[:-1] + edges[1:] - 1) / 2), np.diff(edges)
    rate_sums, weights = np.add.outer(rates, rates), np.zeros((len(rates), len(rates)))
    for alpha, duration in zip(alphas, durations, strict=True):
        weights += np.expm1(-alpha * duration * rate_sums) * (weights - alpha / rate_sums)
    covariance = weights * (eigenvectors.T @ operator.noise_covariance @ eigenvectors)
    draws = draw_gaussian_pool(covariance, generator)
    gains = -np.expm1(-(alphas @ durations) * rates) / rates

    fixed_point, targets = (
        operator.compute_readout(operator.root),
        np.tile(start, (_PARTICLE_COUNT, 1)),
    )
    errors = []
    for _ in range(min(math.ceil(_HORIZON_COUNT / operator.contraction_gap), _MAX_ROUND_COUNT)):
        errors.append(
            compute_root_mean_square(
                compute_error_norm(operator.compute_readout(targets) - fixed_point, norm)
            )
        )
        mean_weights = gains * (
            operator.compute_round_mean(np.zeros_like(targets), targets) @ eigenvectors
        )
        targets = (
            mean_weights + draws[generator.integers(len(draws), size=_PARTICLE_COUNT)]
        ) @ eigenvectors.T
    return np.array(errors)
