"""Accumulating eligibility traces whose cost per step does not grow with the number of states.

The trace of weight i is stored as height[i] · scale, so decaying all traces changes only `scale`.
The weight is stored as read[i] + height[i] · credit, so applying a TD error to all weights changes
only `credit`. The timed credit does the same for the lag of the Polyak average.

When the scale becomes small, a flush adds the credit to the weights, resets the scale to 1, and
removes negligible traces from the active list. A per-visit stepsize is multiplied into the height,
so that each visit is credited at its own stepsize.
"""

from typing import Any

import numpy as np

from sa_rl._jit import kernel
from sa_rl._jit.intrinsics import select
from sa_rl._util.types import Floats, Ints
from sa_rl.engine.update.estimate import (
    CREDIT,
    SCALE,
    TIMED_CREDIT,
    UPDATES,
    EstimateState,
    build_feature_kernel,
    compute_global_stepsize,
    end_update,
)
from sa_rl.engine.update.feature_rows import add_direction

_MIN_SCALE = 1e-4  # A smaller scale would lose precision in the flush.
_MIN_RELATIVE_HEIGHT = 1e-15  # As a fraction of the maximum height.
_MIN_HEIGHT = 1e-200


@kernel
def _add_height(active: Ints | None, heights: Floats, direction: Any, amount: float) -> None:
    if active is None:
        add_direction(heights, direction, amount)
    else:  # A weight is in the active list exactly if its height is nonzero.
        count, height = active[0], heights[direction]
        active[count + 1], active[0] = direction, count + (height == 0.0)
        heights[direction] = height + amount if height + amount != 0.0 else _MIN_HEIGHT


@kernel
def _increase_trace(lag: Floats | None, estimate: Any, direction: Any, amount: float) -> None:
    """Add `amount` times `direction` to the trace, and leave the effective weights unchanged."""
    trace = estimate.trace
    _add_height(trace.active, trace.height, direction, amount)
    add_direction(estimate.write, direction, -amount * trace.totals[CREDIT])
    if lag is not None:
        add_direction(lag, direction, -amount * trace.totals[TIMED_CREDIT])


_add_features_to_trace = build_feature_kernel(_increase_trace)


@kernel
def _flush_credit(active: Ints | None, lag: Floats | None, estimate: Any, scale: float) -> None:
    heights, totals, _ = estimate.trace
    total_credit, timed_credit = totals[CREDIT], totals[TIMED_CREDIT]
    active_count, threshold = 0, _MIN_HEIGHT
    count = len(heights) if active is None else np.int64(active[0])
    for position in range(count):
        index = np.uint64(position if active is None else active[position + 1])
        height = heights[index]
        estimate.write[index] += height * total_credit
        if lag is not None:
            lag[index] += height * timed_credit
        heights[index] = height * scale if abs(height * scale) > _MIN_HEIGHT else 0.0
        if active is not None:
            threshold = abs(height) if abs(height) > threshold else threshold
    if active is not None:
        threshold *= scale * _MIN_RELATIVE_HEIGHT
        for position in range(count):
            index = active[position + 1]
            is_active = abs(heights[index]) > threshold
            heights[index] = select(is_active, heights[index], 0.0)
            active[active_count + 1] = index
            active_count += is_active
        active[0] = active_count
    totals[CREDIT], totals[TIMED_CREDIT], totals[SCALE] = 0.0, 0.0, 1.0


@kernel
def mark(estimate: Any, entry: int) -> None:
    """Add the features of an entry to the eligibility trace.

    Args:
        estimate: The estimate of an algorithm that sets `uses_trace = True`.
        entry: The index of a state or a pair.
    """
    amount = 1.0 / estimate.trace.totals[SCALE]
    _add_features_to_trace(estimate.dense, estimate.sparse, estimate, np.uint64(entry), amount)


@kernel
def credit(estimate: Any, error: float, decay: float) -> None:
    """Add stepsize × `error` × the trace to the weights, decay the trace, and count one update.

    Args:
        estimate: The estimate of an algorithm that sets `uses_trace = True`.
        error: The TD error.
        decay: The factor that multiplies the trace, usually γλ. Pass 0 if `step.last` is True.
    """
    totals = estimate.trace.totals
    amount = error * compute_global_stepsize(estimate.visits, estimate) * totals[SCALE]
    totals[CREDIT] += amount
    totals[TIMED_CREDIT] += amount * estimate.clock[UPDATES]
    totals[SCALE] *= decay
    if totals[SCALE] < _MIN_SCALE:
        _flush_credit(estimate.trace.active, estimate.lag, estimate, totals[SCALE])
    end_update(estimate, error)


def clear_trace(estimate: EstimateState) -> None:
    """Flush and clear the trace of `estimate` from Python, as at the end of an episode."""
    if estimate.trace is not None:
        _flush_credit(estimate.trace.active, estimate.lag, estimate, 0.0)
