"""The tail bounds, which hold with probability 1 − δ for independent samples.

docs/theory/tail.md gives the statements and the proofs.
"""

import math
from collections.abc import Iterator
from functools import partial

import numpy as np
from numpy.typing import ArrayLike

from sa_rl._util.types import Floats
from sa_rl._util.validation import validate_delta
from sa_rl.bounds.blocks import build_blocks, split_update_counts
from sa_rl.bounds.bound import Bound
from sa_rl.bounds.preconditions import DriftBound, get_usable_drifts, validate_start
from sa_rl.bounds.search import Suggestion
from sa_rl.bounds.tail.recursion import SquaredTailBounds, solve_tail_recursion
from sa_rl.bounds.worst_case import (
    compute_box_distance,
    compute_initial_distance,
    compute_worst_case_distances,
)
from sa_rl.sa.lyapunov import select_geometries
from sa_rl.sa.operator import BoundedNoise, Drift, NotApplicable, Operator, SubGaussianNoise
from sa_rl.sa.stepsizes import Stepsize, convert_to_stepsize


def tail_bound(
    operator: Operator,
    stepsize: float | Stepsize,
    steps: ArrayLike,
    delta: float,
    start: ArrayLike,
    *,
    all_times: bool = False,
) -> Bound:
    """Return a bound on the error after `steps` that holds with probability 1 − `delta`.

    Args:
        operator: The mean operator.
        stepsize: A constant stepsize or a `Polynomial`.
        steps: A step count, or an array of step counts.
        delta: The failure probability.
        start: The initial estimate, of shape (d,).
        all_times: If True, the bound holds at all steps simultaneously. Otherwise it holds at each
            step separately.

    Returns:
        The bound. It has `applies=False` if a precondition fails.

    Raises:
        ValueError: If `steps`, `delta` or `start` is invalid.
    """
    return _build_drift_bound(operator, delta, start, all_times).compute_bound(
        convert_to_stepsize(stepsize), steps
    )


def suggest_tail_stepsize(
    operator: Operator, target: float, delta: float, start: ArrayLike
) -> Suggestion | None:
    """Search for the stepsize with which the tail bound reaches `target` in the fewest steps.

    The result is None if no candidate needs at most 1e18 steps.
    """
    return _build_drift_bound(operator, delta, start, False).suggest_stepsize(target)


def _build_drift_bound(
    operator: Operator, delta: float, start: ArrayLike, all_times: bool
) -> DriftBound:
    delta = validate_delta(delta)
    start_vector = validate_start(start, operator.dimension)
    scope = "at all steps at once" if all_times else "at any one step"
    description = f"With probability {1 - delta:.12g}, the error is at most this {scope}."
    compute_error = partial(_compute_error, operator, start_vector, delta, all_times)
    return DriftBound(
        "tail",
        description,
        operator,
        start_vector,
        delta,
        compute_error,
        partial(_compute_stable_stepsizes, operator),
    )


def _select_drifts(operator: Operator) -> list[Drift]:
    if operator.rounds or operator.federation:
        structure = "rounds with a target" if operator.rounds else "agents that average"
        raise NotApplicable(f"The tail bound covers one recursion, not {structure}.")
    drifts = [drift for drift in get_usable_drifts(operator) if drift.poisson_constant == 0]
    if operator.update_lag or not drifts:
        raise NotApplicable(
            "The tail bound requires independent samples, but these come from a Markov chain. "
            'For an agent, use sampling="iid" or "synchronous", and a global stepsize.'
        )
    drifts = [drift for drift in drifts if drift.noise or math.isfinite(drift.noise_at_fixed_point)]
    if not drifts:
        raise NotApplicable(
            "The tail bound requires noise that is bounded at the root, or additive and "
            "sub-Gaussian, but the operator states neither."
        )
    return drifts


def _get_noise_bound(drift: Drift) -> BoundedNoise | SubGaussianNoise:
    """Return the stated noise bound, or else a bound on the whole update.

    The latter suffices because Hoeffding's lemma requires only the range of a variable.
    """
    return drift.noise or BoundedNoise(drift.noise_at_fixed_point, drift.lipschitz)


def _compute_stable_stepsizes(operator: Operator) -> list[tuple[float, float]]:
    rates_and_stepsizes = []
    for drift in _select_drifts(operator):
        functions, noise = select_geometries(drift, operator.dimension), _get_noise_bound(drift)
        _, upper, smoothness, rate, _ = functions[2 * len(functions) // 3]
        growth = noise.growth if isinstance(noise, BoundedNoise) else 0.0
        noise_coefficient = (
            2 * smoothness * drift.mean_lipschitz**2 + (growth * (smoothness**0.5 + 4)) ** 2
        )
        rates_and_stepsizes.append((rate, rate / (2 * upper * noise_coefficient)))
    return rates_and_stepsizes


def _compute_error(
    operator: Operator,
    start: Floats,
    delta: float,
    all_times: bool,
    stepsize: Stepsize,
    updates: Floats,
) -> Floats:
    (completed_updates, uncertain_updates), curves = split_update_counts(updates, 0), []
    alpha = stepsize(completed_updates[uncertain_updates > 0])
    for drift, squared_bounds in _generate_candidates(
        operator, start, delta, stepsize, completed_updates
    ):
        for radius in np.sqrt(squared_bounds[1:] if all_times else squared_bounds[:1]):
            # An update that may have been made early is assumed to move away from x*.
            max_update_norm = (
                drift.lipschitz * radius[uncertain_updates > 0] + drift.noise_at_fixed_point
            )
            radius[uncertain_updates > 0] += alpha * max_update_norm
            curves.append(drift.error_scale * radius)
    if all_times and len(updates):
        # Each band can fail on different runs, so their pointwise minimum is not a valid band.
        min_error = min(curves, key=lambda curve: curve[updates.argmax()])
    else:
        min_error = np.min(curves, axis=0)
    return min_error + operator.root_error


def _generate_candidates(
    operator: Operator, start: Floats, delta: float, stepsize: Stepsize, updates: Floats
) -> Iterator[tuple[Drift, SquaredTailBounds]]:
    blocks = build_blocks(stepsize, updates, resolution=1 / 32)
    for drift in _select_drifts(operator):
        initial_distance, noise = (
            compute_initial_distance(operator, drift, start),
            _get_noise_bound(drift),
        )
        max_distance = compute_box_distance(operator, drift, stepsize, start)
        edge_distances = compute_worst_case_distances(
            drift, blocks, initial_distance, max_distance
        )[0]
        mean_lipschitz = drift.mean_lipschitz if drift.noise else 0.0
        for function in select_geometries(drift, operator.dimension)[::2]:
            # Without a stated noise bound, K‖G‖²/2 is bounded directly, not by K‖Ḡ‖² + K‖ξ‖².
            if not drift.noise:
                function = function._replace(smoothness=function.smoothness / 2)
            # ϑ uses a fraction f of the drift. The asymptotic bound is proportional to K/(1 − f) +
            # log(1/δ)/f, and `best_fraction` minimizes it.
            best_fraction = 1 / (1 + math.sqrt(function.smoothness / (1 + math.log(1 / delta))))
            total_rate = function.rate * (2 if isinstance(noise, BoundedNoise) else 1)
            for fraction in best_fraction * np.array([0.15, 0.4, 0.7, 1.0]):
                bounds = solve_tail_recursion(
                    function,
                    mean_lipschitz,
                    noise,
                    blocks,
                    edge_distances,
                    fraction * total_rate,
                    delta,
                )
                yield drift, bounds
