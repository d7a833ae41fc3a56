"""Deterministic error bounds, which hold on every sample path.

A probabilistic bound is informative only where it is below these.
"""

import math

import numpy as np

from sa_rl._jit import compile_cached
from sa_rl._util.types import Bools, Floats, Ints
from sa_rl.bounds.blocks import UpdateBlocks, advance_recursion, build_blocks
from sa_rl.sa.norms import QuadraticNorm, SupNorm, compute_error_norm
from sa_rl.sa.operator import BoundedNoise, Drift, Operator
from sa_rl.sa.stepsizes import Stepsize

_RELATIVE_RESOLUTION = 1e-8


def compute_initial_distance(operator: Operator, drift: Drift, start: Floats) -> float:
    """Return an upper bound on the distance from `start` to the root, in the norm of `drift`."""
    return float(drift.norm(start - operator.root)) + operator.root_error


def compute_initial_error(operator: Operator, start: Floats) -> float:
    """Return the error of `start`, in `operator.error_norm`."""
    error = operator.compute_readout(start) - operator.limit_readout
    return float(compute_error_norm(error, operator.error_norm))


def compute_rounding_floor(operator: Operator) -> float:
    """Return the minimum value of any bound. Below it, rounding can cancel a run's updates."""
    return _RELATIVE_RESOLUTION * float(np.abs(operator.compute_readout(operator.root)).max())


def compute_box_distance(
    operator: Operator, drift: Drift, stepsize: Stepsize, start: Floats
) -> float:
    """Return the maximum distance from x* to a point of the operator's invariant box.

    The distance is in the norm of `drift`. It is infinite if there is no invariant box.
    """
    box = operator.box(start) if stepsize(0) <= 1 else None
    if box is None or not np.isfinite(box).all():
        return math.inf
    low, high = box[0] - operator.root, box[1] - operator.root
    max_deviation = np.maximum(np.abs(low), np.abs(high))
    if isinstance(drift.norm, QuadraticNorm):
        distance = math.sqrt(max_deviation @ (abs(drift.norm.matrix) @ max_deviation))
    else:
        distance = (
            max_deviation.max() if isinstance(drift.norm, SupNorm) else (high.max() - low.min()) / 2
        )
    return float(distance) + operator.root_error


def compute_worst_case_distances(
    drift: Drift, blocks: UpdateBlocks, initial_distance: float, max_distance: float
) -> tuple[Floats, Floats]:
    """Return deterministic bounds s_k ≥ ‖e_k‖ at the block edges and at the queried counts.

    The sequence s_k is monotone within each block.
    """
    alpha = blocks.stepsize
    if isinstance(drift.noise, BoundedNoise):
        # The rate is convex in α, so its maximum lies at an endpoint of the block.
        endpoint_stepsizes = np.stack([alpha, blocks.last_stepsize])
        rate = (
            _compute_mean_growth(drift, endpoint_stepsizes)
            + endpoint_stepsizes * drift.noise.growth
        ).max(axis=0)
        offset = alpha * drift.noise.size
    else:
        rate, offset = alpha * drift.lipschitz, alpha * drift.noise_at_fixed_point
    return _scan_blocks(
        initial_distance,
        max_distance,
        rate,
        offset,
        blocks.length,
        blocks.query_blocks,
        blocks.query_offsets,
    )


def compute_worst_case_error(
    operator: Operator, stepsize: Stepsize, updates: Floats, start: Floats
) -> Floats:
    """Return the error that no run exceeds after each count in the flat array `updates`."""
    min_error = np.full(updates.shape, np.inf)
    if operator.rounds is not None:
        return min_error
    # Rounding up is valid, because the bound is nondecreasing for operators that update early.
    blocks = build_blocks(stepsize, np.ceil(updates))
    for drift in operator.drifts:
        initial_distance = compute_initial_distance(operator, drift, start)
        max_distance = compute_box_distance(operator, drift, stepsize, start)
        # With a lag the update count is unknown, so the bound must be nondecreasing in it.
        if operator.update_lag and (operator.federation or drift.noise):
            distance = np.where(updates > 0, max_distance, initial_distance)
        else:
            distance = compute_worst_case_distances(drift, blocks, initial_distance, max_distance)[
                1
            ]
        min_error = np.minimum(min_error, drift.error_scale * distance + operator.root_error)
    return min_error


def compute_trivial_error(operator: Operator, start: Floats) -> float:
    """Return the width of the value range, or the initial error if no range is known."""
    if operator.value_range is not None:
        width = operator.value_range[1] - operator.value_range[0]
        if 0 < width < math.inf:
            return width
    return compute_initial_error(operator, start) or math.inf


def is_informative(
    operator: Operator, start: Floats, value: Floats, baseline_error: float | Floats
) -> Bools:
    """Return where a bound's `value` is below both `baseline_error` and the initial error."""
    return value < compute_informative_threshold(operator, start, baseline_error)


def compute_informative_threshold(
    operator: Operator, start: Floats, baseline_error: float | Floats
) -> Floats:
    """Return the minimum of `baseline_error` and the initial error."""
    # The relative margin excludes a value that differs from either by rounding alone.
    return np.minimum(baseline_error, compute_initial_error(operator, start)) * (1 - 1e-9)


def _compute_mean_growth(drift: Drift, alpha: Floats) -> Floats:
    """Return r such that a mean update with stepsize `alpha` scales the error by at most 1 + r."""
    if isinstance(drift.norm, QuadraticNorm):
        change = np.maximum(alpha * (drift.mean_lipschitz**2 * alpha - 2 * drift.rate), -1.0)
        return change / (1 + np.sqrt(1 + change))
    return 2 * np.maximum(alpha - 1, 0.0) - alpha * drift.rate


@compile_cached
def _scan_blocks(
    initial_distance: float,
    max_distance: float,
    rate: Floats,
    offset: Floats,
    length: Floats,
    query_blocks: Ints,
    query_offsets: Floats,
) -> tuple[Floats, Floats]:
    edge_distances, query_distances = np.empty(len(length) + 1), np.empty(len(query_blocks))
    edge_distances[0] = initial_distance
    for i in range(len(length)):
        edge_distances[i + 1] = min(
            advance_recursion(edge_distances[i], rate[i], offset[i], length[i]), max_distance
        )
    for j, i in enumerate(query_blocks):
        query_distances[j] = min(
            advance_recursion(edge_distances[i], rate[i], offset[i], query_offsets[j]), max_distance
        )
    return edge_distances, query_distances
