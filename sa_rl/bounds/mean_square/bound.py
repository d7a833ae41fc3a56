"""The Lyapunov bound on the root mean square error.

docs/theory/mean-square.md gives the statement and the proof.
"""

import math
from functools import partial

import numpy as np
from numpy.typing import ArrayLike

from sa_rl._util.types import Floats
from sa_rl.bounds.blocks import build_blocks, split_update_counts
from sa_rl.bounds.bound import Bound
from sa_rl.bounds.mean_square.federated import compute_federated_distance, compute_staleness
from sa_rl.bounds.mean_square.forms import (
    UpdateMoments,
    compute_first_form,
    compute_variance_form,
    get_variance,
)
from sa_rl.bounds.mean_square.recursion import solve_mean_square_recursion
from sa_rl.bounds.preconditions import DriftBound, get_usable_drifts, validate_start
from sa_rl.bounds.search import Suggestion
from sa_rl.bounds.worst_case import (
    compute_box_distance,
    compute_initial_distance,
    compute_worst_case_distances,
)
from sa_rl.sa.lyapunov import select_geometries
from sa_rl.sa.norms import compute_error_norm
from sa_rl.sa.operator import Drift, NotApplicable, Operator, Rounds
from sa_rl.sa.stepsizes import Stepsize, convert_to_stepsize


def compute_mean_square_bound(
    operator: Operator,
    stepsize: float | Stepsize,
    steps: ArrayLike,
    delta: float | None,
    start: ArrayLike,
) -> Bound:
    """Return an upper bound on the root mean square error after `steps`.

    Args:
        operator: The mean operator.
        stepsize: A constant stepsize or a `Polynomial`.
        steps: A step count, or an array of step counts.
        delta: Unused, because the bound holds in expectation.
        start: The initial estimate, of shape (d,).

    Returns:
        The bound. It has `applies=False` if a precondition fails.

    Raises:
        ValueError: If `steps` or `start` is invalid.
    """
    return _build_drift_bound(operator, start).compute_bound(convert_to_stepsize(stepsize), steps)


def lyapunov_suggestion(operator: Operator, target: float, start: ArrayLike) -> Suggestion | None:
    """Search for the stepsize with which the mean-square bound reaches `target` soonest.

    Args:
        operator: The mean operator.
        target: The target root mean square error.
        start: The initial estimate, of shape (d,).

    Returns:
        The stepsize and its step count, or None if no candidate needs at most 1e18 steps.

    Raises:
        NotApplicable: If `operator` has no drift with finite constants.
        ValueError: If `target` is not positive and finite, or `start` is invalid.
    """
    return _build_drift_bound(operator, start).suggest_stepsize(target)


def _build_drift_bound(operator: Operator, start: ArrayLike) -> DriftBound:
    start_vector = validate_start(start, operator.dimension)
    description = "The root mean square error is at most this, by the drift of a Lyapunov function."
    compute_error, compute_stable_stepsizes = (
        partial(_compute_error, operator, start_vector),
        partial(_compute_stable_stepsizes, operator),
    )
    return DriftBound(
        "lyapunov",
        description,
        operator,
        start_vector,
        None,
        compute_error,
        compute_stable_stepsizes,
    )


def _select_drifts(operator: Operator) -> list[Drift]:
    drifts = [
        drift
        for drift in get_usable_drifts(operator)
        if math.isfinite(sum(vars(get_variance(drift)).values()))
    ]
    if not drifts:
        raise NotApplicable(
            "The mean-square bound requires a finite second moment of the update at the root and "
            "a finite Poisson constant, but no drift of the operator has both."
        )
    return drifts


def _compute_stable_stepsizes(operator: Operator) -> list[tuple[float, float]]:
    rates_and_stepsizes = []
    for drift in _select_drifts(operator):
        functions = select_geometries(drift, operator.dimension)
        _, upper, smoothness, rate, _ = functions[2 * len(functions) // 3]
        lipschitz = drift.lipschitz
        noise_coefficient = (
            smoothness * lipschitz + 2 * (smoothness + 1) * get_variance(drift).poisson_lipschitz
        )
        if operator.federation:
            noise_coefficient += (
                8 * lipschitz * compute_staleness(operator.federation, operator.update_lag)
            )
        rates_and_stepsizes.append((rate, rate / (upper * lipschitz * noise_coefficient)))
    return rates_and_stepsizes


def _compute_error(
    operator: Operator, start: Floats, stepsize: Stepsize, updates: Floats
) -> Floats:
    if operator.rounds:
        return _compute_error_over_rounds(operator, operator.rounds, start, stepsize, updates)
    min_error = np.full(updates.shape, np.inf)
    for drift in _select_drifts(operator):
        initial_distance = compute_initial_distance(operator, drift, start)
        max_distance = compute_box_distance(operator, drift, stepsize, start)
        distance = _compute_distance(
            operator, drift, stepsize, updates, initial_distance, max_distance
        )
        min_error = np.minimum(min_error, drift.error_scale * distance)
    return min_error + operator.root_error


def _compute_distance(
    operator: Operator,
    drift: Drift,
    stepsize: Stepsize,
    updates: Floats,
    initial_distance: float,
    max_distance: float,
) -> Floats:
    """Return an upper bound on the root mean square of ‖e‖ in the norm of `drift`."""
    lag, lipschitz = operator.update_lag, drift.lipschitz
    if operator.federation:
        return compute_federated_distance(
            operator.federation, drift, operator.dimension, lag, stepsize, updates, initial_distance
        )
    completed_updates, uncertain_updates = split_update_counts(updates, lag)
    blocks = build_blocks(stepsize, completed_updates)
    functions = select_geometries(drift, operator.dimension)
    edge_distances, distance = compute_worst_case_distances(
        drift, blocks, initial_distance, max_distance
    )

    variance, tau = get_variance(drift), drift.poisson_constant
    sigma = min(variance.noise, drift.noise_at_fixed_point)
    moments = UpdateMoments(
        lipschitz, sigma, sigma, variance.poisson_lipschitz, variance.poisson_noise
    )
    forms = [compute_variance_form(functions, blocks, moments)]
    noise = drift.noise_at_fixed_point if tau else sigma
    if math.isfinite(noise + tau):
        forms.append(compute_first_form(functions, blocks, lipschitz, noise, tau))
    for form in forms:
        distance = np.minimum(
            distance, np.sqrt(solve_mean_square_recursion(functions, blocks, form, edge_distances))
        )

    # The number of further updates depends on the run, so each is assumed to move away from x*.
    growth = np.expm1(uncertain_updates * np.log1p(stepsize(completed_updates) * lipschitz))
    return distance * (1 + growth) + growth * sigma / lipschitz


def _compute_error_over_rounds(
    operator: Operator, rounds: Rounds, start: Floats, stepsize: Stepsize, updates: Floats
) -> Floats:
    """Propagate the error of each round through the outer contraction.

    The result bounds the distance both to the true values and to the root.
    """
    length = np.array([float(rounds.length)])
    round_error = rounds.approximation_error + min(
        drift.error_scale
        * _compute_distance(operator, drift, stepsize, length, initial, math.inf)[0]
        for drift, initial in zip(operator.drifts, rounds.start_distances, strict=True)
    )
    initial, bias = (
        compute_error_norm(operator.compute_readout(x) - operator.true_readout, operator.error_norm)
        for x in (start, operator.root)
    )
    completed_rounds = np.floor(updates / rounds.length)
    contraction = (1 - rounds.gap) ** completed_rounds
    with np.errstate(invalid="ignore"):
        accumulated_error = np.where(
            completed_rounds > 0, round_error * (1 - contraction) / rounds.gap, 0.0
        )
    return contraction * initial + accumulated_error + bias
