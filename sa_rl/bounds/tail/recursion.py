"""The recursion of the tail bounds, which maintains E exp(M_k/μ_k) ≤ exp(m_k/μ_k).

The mean m and the scale μ follow μ ← max(rμ, floor) and m ← rm + forcing, where r_k = ρ_k +
v_k/floor_{k+1} and the floor is αb²/ϑ. If the noise grows with the error, its bound b is computed
from the band that holds at all times.
"""

import math
from typing import NamedTuple

import numpy as np

from sa_rl._jit import compile_cached, kernel
from sa_rl._util.types import Floats, Ints
from sa_rl.bounds.blocks import UpdateBlocks, advance_recursion
from sa_rl.sa.lyapunov import Geometry
from sa_rl.sa.operator import BoundedNoise, SubGaussianNoise

# Block i may fail with probability δ·S/((i + S)(i + S + 1)), where S is this offset. These
# probabilities sum to δ for any S.
_UNION_OFFSET = 1000.0


class SquaredTailBounds(NamedTuple):
    """Upper bounds on ‖e‖² at the queried counts. Each array holds with probability 1 − δ.

    Attributes:
        fixed_time: Holds at each count separately.
        blockwise_band: Holds at all counts simultaneously, by a union bound over blocks.
        global_band: Holds at all counts simultaneously, by one maximal inequality.
    """

    fixed_time: Floats
    blockwise_band: Floats
    global_band: Floats


def solve_tail_recursion(
    function: Geometry,
    mean_lipschitz: float,
    noise: BoundedNoise | SubGaussianNoise,
    blocks: UpdateBlocks,
    edge_distances: Floats,
    tilt: float,
    delta: float,
) -> SquaredTailBounds:
    """Return the tail bounds for the Lyapunov `function` and the exponential parameter `tilt`.

    `edge_distances` holds deterministic bounds on the error norm at the edges of `blocks`.
    """
    lower, upper, smoothness, rate, _ = function
    alpha, stepsize_ratio = blocks.stepsize, 1 - blocks.decay
    # Until the scan, the floor and the forcing are in units of b², or of σ².
    floor, forcing = alpha * stepsize_ratio / tilt, smoothness * alpha**2
    if isinstance(noise, BoundedNoise):
        size, growth, variance = noise.size, noise.growth, alpha
    else:
        size, growth, variance = noise.scale, 0.0, 2 * alpha
        floor = np.maximum(floor, 8 * forcing)  # Keeps the logarithm finite.
        forcing = -floor * noise.dimension / 4 * np.log1p(-4 * forcing / floor)
    decay_rate = 2 * rate - 2 * smoothness * mean_lipschitz**2 * upper * alpha - variance / floor
    change = np.maximum(-decay_rate * np.where(decay_rate > 0, blocks.last_stepsize, alpha), -1.0)
    # Multiplicative noise allocates δ/2 to the band on which its fixed-time bound depends.
    log_confidence = math.log((2 if growth else 1) / delta)
    index = np.arange(len(alpha)) + _UNION_OFFSET
    block_confidence = np.log(index * (index + 1) / _UNION_OFFSET) + log_confidence
    constants = (
        float(lower),
        float(upper),
        float(size),
        float(growth),
        log_confidence,
        alpha[0] / tilt,
    )
    block_arrays = blocks.length, blocks.query_blocks, blocks.query_offsets
    return SquaredTailBounds(
        *_scan_blocks(
            constants, change, floor, forcing, block_confidence, edge_distances, *block_arrays
        )
    )


@kernel
def _solve_radius(base: float, slope: float, size: float, growth: float) -> float:
    """Return the minimum T with base + slope·(size + growth·T)² ≤ T², or inf if there is none."""
    quadratic = 1 - slope * growth**2
    if not (quadratic > 0 and base < math.inf):
        return math.inf
    half_linear = slope * size * growth
    return (
        half_linear + math.sqrt(half_linear**2 + quadratic * (base + slope * size**2))
    ) / quadratic


@kernel
def _advance_scale(scale: float, change: float, floor: float, n: float) -> float:
    if n == 0:
        return scale
    return max(
        advance_recursion(scale, change, 0.0, n),
        advance_recursion(floor, max(change, 0.0), 0.0, n - 1),
    )


@compile_cached
def _scan_blocks(
    constants: tuple[float, ...],
    change: Floats,
    floor: Floats,
    forcing: Floats,
    block_confidence: Floats,
    edge_distances: Floats,
    length: Floats,
    query_blocks: Ints,
    query_offsets: Floats,
) -> tuple[Floats, Floats, Floats]:
    lower, upper, size, growth, log_confidence, first_floor = constants
    edge_values = np.empty((len(length), 5))
    mean, scale = edge_distances[0] ** 2 / (2 * lower), first_floor * size**2
    total_log_mgf = mean / scale if growth == 0 and scale > 0 else math.inf
    for i, n in enumerate(length):
        if mean > edge_distances[i] ** 2 / (2 * lower):
            mean, scale, total_log_mgf = edge_distances[i] ** 2 / (2 * lower), 0.0, math.inf
        # The maximal inequality adds `block_log_mgf` over a block. Splitting the block into that
        # many segments, J, adds 1 + log J instead.
        block_log_mgf = n * forcing[i] / floor[i]
        maximal_term = math.log(n)
        if change[i] <= 0:
            maximal_term = min(
                maximal_term,
                block_log_mgf if block_log_mgf <= 1 else 1 + math.log(block_log_mgf + 1),
            )
        level = block_confidence[i] + maximal_term
        # The band is 2u²(m + level·μ) at the block's maximum m and μ. Each maximum has two
        # candidates, which gives four combinations.
        decayed_mean, forcing_sum = (
            advance_recursion(mean, change[i], 0.0, n),
            advance_recursion(0.0, change[i], forcing[i], n),
        )
        scale_term = level * advance_recursion(scale, max(change[i], 0.0), 0.0, n)
        floor_term = level * _advance_scale(0.0, change[i], floor[i], n)
        radius = 0.0
        for base, slope in (
            (mean + scale_term, 0.0),
            (mean, floor_term),
            (decayed_mean + scale_term, forcing_sum),
            (decayed_mean, forcing_sum + floor_term),
        ):
            candidate_radius = _solve_radius(2 * upper * base, 2 * upper * slope, size, growth)
            radius = max(radius, candidate_radius)
        radius = min(radius, max(edge_distances[i], edge_distances[i + 1]))
        noise = (size + growth * radius) ** 2 if growth > 0 else size**2
        edge_values[i, 0], edge_values[i, 1], edge_values[i, 2] = mean, scale, total_log_mgf
        edge_values[i, 3], edge_values[i, 4] = radius, noise
        mean = advance_recursion(mean, change[i], noise * forcing[i], n)
        scale = _advance_scale(scale, change[i], noise * floor[i], n)
        total_log_mgf += block_log_mgf

    fixed_time, blockwise_band, global_band = np.empty((3, len(query_blocks)))
    for j, i in enumerate(query_blocks):
        mean, scale, total_log_mgf = edge_values[i, 0], edge_values[i, 1], edge_values[i, 2]
        radius, noise, n = edge_values[i, 3], edge_values[i, 4], query_offsets[j]
        mean = advance_recursion(mean, change[i], noise * forcing[i], n)
        scale = _advance_scale(scale, change[i], noise * floor[i], n)
        total_log_mgf += n * forcing[i] / floor[i]
        fixed_time[j] = 2 * upper * (mean + log_confidence * scale)
        blockwise_band[j] = radius**2
        global_band[j] = (
            2 * upper * scale * (total_log_mgf + log_confidence)
            if total_log_mgf < math.inf
            else math.inf
        )
    return fixed_time, blockwise_band, global_band
