"""The source and the update through which the engine runs a `Problem`."""

import math
from collections.abc import Callable
from functools import cache
from typing import Any, NamedTuple

import numpy as np

from sa_rl._jit import kernel, register_allocating_kernel
from sa_rl._util.types import Floats
from sa_rl.engine.sources.alias import AliasTable, build_alias_table, draw_slot
from sa_rl.engine.sources.sampler import Cursor, RandomDraws, Sampler, Source
from sa_rl.engine.update.estimate import (
    EstimateState,
    add_to_weights,
    compute_global_stepsize,
    end_update,
)
from sa_rl.engine.update.random import draw_uniform, generate_bits
from sa_rl.sa.noise import Gaussian, Independent, MarkovChain, Noise


class Sample(NamedTuple):
    """One noise sample Y_k. `reward` and `last` exist because the loop reads them at every step."""

    y: Any
    reward: float
    last: bool


def build_noise_source(noise: Noise) -> Source:
    if isinstance(noise, Independent):
        table = build_alias_table(np.array([0, len(noise.distribution)]), noise.distribution)
        return Source(Sampler(_draw_finite), (table, noise.values, 0))
    if isinstance(noise, MarkovChain):
        distributions = np.vstack([noise.start, noise.transitions])
        rows, states = np.nonzero(distributions)
        offsets = np.searchsorted(rows, np.arange(len(distributions) + 1))
        return Source(
            Sampler(_draw_finite),
            (build_alias_table(offsets, distributions[rows, states], states), noise.values, 1),
        )
    data = np.zeros(noise.dimension), noise.scale
    return Source(Sampler(_draw_gaussian if isinstance(noise, Gaussian) else _draw_uniform), data)


@kernel
def _draw_finite(
    data: tuple[AliasTable, Any, int], estimate: EstimateState, cursor: Cursor, draws: RandomDraws
) -> tuple[Sample, Cursor, int]:
    # Row 0 is the initial distribution. A Markov chain then samples row state + 1.
    table, values, is_markov = data
    state = draw_slot(table, cursor[0], draws.bits)[1]
    return Sample(values[np.uint64(state)], 0.0, False), (is_markov * (state + 1), 0, 0), 0


@kernel
def _draw_uniform(
    data: tuple[Floats, float], estimate: EstimateState, cursor: Cursor, draws: RandomDraws
) -> tuple[Sample, Cursor, int]:
    y, scale = data
    for i in range(len(y)):
        y[i] = scale * (2 * draw_uniform(generate_bits(draws.bits, i)) - 1)
    return Sample(y, 0.0, False), cursor, 0


@kernel
def _draw_gaussian(
    data: tuple[Floats, float], estimate: EstimateState, cursor: Cursor, draws: RandomDraws
) -> tuple[Sample, Cursor, int]:
    """Draw normal variates in pairs with Marsaglia's polar method."""
    y, scale = data
    filled_count = draw_count = 0
    while filled_count < len(y):
        first = 2 * draw_uniform(generate_bits(draws.bits, draw_count)) - 1
        second = 2 * draw_uniform(generate_bits(draws.bits, draw_count + 1)) - 1
        draw_count, squared_radius = draw_count + 2, first * first + second * second
        if 0 < squared_radius < 1:
            factor = scale * math.sqrt(-2 * math.log(squared_radius) / squared_radius)
            y[min(filled_count + 1, len(y) - 1)] = factor * second
            y[filled_count] = factor * first
            filled_count += 2
    return Sample(y, 0.0, False), cursor, 0


@cache
def build_update_kernel(image: Callable[..., Any]) -> Callable[..., None]:
    @register_allocating_kernel
    def update(params: Any, estimate: EstimateState, buffer: Floats, sample: Sample) -> None:
        x = estimate.read
        target = image(buffer, x, sample.y, params)
        alpha, update_size = compute_global_stepsize(estimate.visits, estimate), 0.0
        for i in range(len(x)):
            direction = target[i] - x[i]
            add_to_weights(estimate.lag, estimate, i, alpha * direction)
            update_size += abs(direction)
        end_update(estimate, update_size)

    return update
