"""The recursion of the mean-square bounds, which computes w_k ≥ E W_k and B_k ≥ E‖e_k‖²."""

import math
from collections.abc import Sequence

import numpy as np

from sa_rl._jit import compile_cached, kernel
from sa_rl._util.types import Floats, Ints
from sa_rl.bounds.blocks import UpdateBlocks, advance_recursion
from sa_rl.bounds.mean_square.forms import RecursionCoefficients
from sa_rl.sa.lyapunov import Geometry


def solve_mean_square_recursion(
    functions: Sequence[Geometry],
    blocks: UpdateBlocks,
    coefficients: RecursionCoefficients,
    edge_distances: Floats,
) -> Floats:
    """Return the minimum recursion bound over `functions`, at the queried counts of `blocks`.

    `edge_distances` bounds the root mean square error at the block edges, and that bound must be
    monotone within each block.
    """
    lower, upper = np.array(functions).T[:2].copy()
    block_arrays = blocks.stepsize, blocks.last_stepsize, blocks.length
    return _scan_blocks(
        lower,
        upper,
        *coefficients,
        *block_arrays,
        edge_distances**2,
        blocks.query_blocks,
        blocks.query_offsets,
    )


@kernel
def _advance_in_block(w: float, n: float, block: tuple[float, ...]) -> float:
    """Return the recursion variable `w` after the first `n` updates of `block`."""
    (
        lower,
        upper,
        decay_rate,
        forcing,
        eta,
        zeta,
        first_stepsize,
        last_stepsize,
        start_square,
        end_square,
    ) = block
    if n == 0 or w == math.inf:
        return w
    # Below ζ the recursion increases, and the block's minimum rate would underestimate it.
    if n > 1 and first_stepsize > last_stepsize:
        w = max(w, zeta)
    if decay_rate >= 0:
        return zeta + advance_recursion(
            w - zeta, -min(last_stepsize * decay_rate / (1 + eta), 1.0), forcing, n
        )
    growth_rate = -first_stepsize * decay_rate / (2 * lower)
    max_square = start_square if n == 1 else max(start_square, end_square)
    next_w = w + n * (growth_rate * max_square + forcing)
    if eta < 1:
        next_w = min(
            next_w,
            advance_recursion(w + zeta, growth_rate * 2 * upper / (1 - eta), forcing, n) - zeta,
        )
    return next_w


@compile_cached
def _scan_blocks(
    lower: Floats,
    upper: Floats,
    decay_rate: Floats,
    forcing: Floats,
    eta: Floats,
    zeta: Floats,
    first_stepsize: Floats,
    last_stepsize: Floats,
    length: Floats,
    edge_squares: Floats,
    query_blocks: Ints,
    query_offsets: Floats,
) -> Floats:
    min_squares = np.full(len(query_blocks), np.inf)
    edge_values = np.empty(len(length))
    for f in range(len(lower)):
        w = math.inf
        # The first len(length) iterations advance over whole blocks. The others advance from a
        # block's edge to a queried count.
        for iteration in range(len(length) + len(query_blocks)):
            j = iteration - len(length)
            i = iteration if j < 0 else query_blocks[j]
            block = (
                *(lower[f], upper[f], decay_rate[f, i], forcing[f, i], eta[f, i], zeta[f, i]),
                *(first_stepsize[i], last_stepsize[i], edge_squares[i], edge_squares[i + 1]),
            )
            if j < 0:
                edge_values[i] = min(
                    w, (1 + eta[f, i]) * edge_squares[i] / (2 * lower[f]) + zeta[f, i]
                )
            w = _advance_in_block(edge_values[i], length[i] if j < 0 else query_offsets[j], block)
            if j >= 0 and eta[f, i] < 1:
                min_squares[j] = min(
                    min_squares[j], 2 * upper[f] * max(w + zeta[f, i], 0.0) / (1 - eta[f, i])
                )
    return min_squares
