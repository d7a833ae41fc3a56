"""Geometrically growing blocks of updates.

A recursion advances over a whole block in closed form, with the block's worst-case coefficients.
"""

import math
from dataclasses import dataclass

import numpy as np

from sa_rl._jit import kernel
from sa_rl._util.types import Floats, Ints
from sa_rl.sa.stepsizes import Stepsize

DEFAULT_RESOLUTION = 1 / 64
"""The maximum relative decrease of the stepsize in a block. A bound loosens by about as much."""


@dataclass(frozen=True, eq=False)
class UpdateBlocks:
    """Consecutive blocks of updates, up to the largest queried count. The stepsize sets the edges.

    Attributes:
        first_index: The index k of each block's first update.
        length: The number of updates in each block.
        stepsize: α_k, the maximum stepsize in each block.
        last_stepsize: The minimum stepsize in each block.
        decay: (α_k − α_{k+1})/α_k, which is also maximal at a block's first update.
        query_blocks: The index of the block that contains each queried count.
        query_offsets: The number of that block's updates that the queried count includes.
    """

    first_index: Floats
    length: Floats
    stepsize: Floats
    last_stepsize: Floats
    decay: Floats
    query_blocks: Ints
    query_offsets: Floats


def build_blocks(
    stepsize: Stepsize, updates: Floats, resolution: float = DEFAULT_RESOLUTION
) -> UpdateBlocks:
    """Partition the updates up to `updates.max()` into blocks over which `stepsize` varies little.

    `updates` is a flat array of update counts. With `resolution=0`, each block has length 1.
    """
    max_update_count = float(updates.max(initial=0.0))
    if resolution == 0:
        edges = np.arange(max_update_count + 2)
    else:
        # A constant stepsize needs edges too: there a recursion can restart from the deterministic
        # bound.
        edges = _build_geometric_edges(1.0, 12 * resolution, max_update_count)
        if not stepsize.is_constant:
            fine_edges = _build_geometric_edges(
                max(stepsize.h, 1.0), min(resolution / stepsize.z, 1.0), max_update_count
            )
            edges = np.concatenate([edges, fine_edges])
        edges = np.unique(edges)
        edges = edges[: np.searchsorted(edges, max_update_count, side="right") + 1]
    first_index = edges[:-1]
    query_blocks = np.searchsorted(first_index, updates, side="right") - 1
    decay = -np.expm1(-stepsize.z * np.log1p(1 / (first_index + (stepsize.h or 1.0))))
    max_stepsizes, min_stepsizes = stepsize(first_index), stepsize(edges[1:] - 1)
    return UpdateBlocks(
        first_index,
        np.diff(edges),
        max_stepsizes,
        min_stepsizes,
        decay,
        query_blocks,
        updates - first_index[query_blocks],
    )


def split_update_counts(updates: Floats, lag: int) -> tuple[Floats, Floats]:
    """Split `updates` into the count that every run has completed and the maximum remainder."""
    completed_updates = np.maximum(np.floor(updates) - lag, 0.0)
    return completed_updates, np.minimum(np.ceil(updates), lag + (updates % 1 > 0))


def _build_geometric_edges(scale: float, growth: float, max_update_count: float) -> Floats:
    """Return block edges k from 0 past `max_update_count`, with k + `scale` growing by `growth`."""
    count = math.log1p((max_update_count + 1) / scale) / growth + 3
    return np.floor(scale * np.expm1(growth * np.arange(count)))


@kernel
def advance_recursion(x: float, rate: float, offset: float, n: float) -> float:
    """Return x after n steps of x ← (1 + rate)x + offset, for rate ≥ −1 and offset ≥ 0."""
    if n == 0 or x == math.inf or (x == 0 and offset == 0):
        return x
    if n == 1 or rate == 0:
        return (1 + rate) * x + n * offset if rate < math.inf else math.inf
    exponent = n * math.log1p(rate)
    if exponent > 700:
        return math.inf
    change = math.expm1(exponent)
    factor = 1 + change if exponent > -1 else math.exp(exponent)
    return factor * x + offset * (change / rate)
