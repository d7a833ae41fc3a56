"""The interface between the compiled loop and a source of steps."""

from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

from sa_rl._jit import kernel
from sa_rl._util.types import Ints
from sa_rl.engine.update.estimate import EstimateState

type Cursor = tuple[int, int, int]
"""A learner's position in its source. The three integers start at 0, and stay in registers."""

# Counters that derive independent streams from the random bits of a step.
START_STREAM, NOISE_STREAM, ACTION_STREAM, PRESAMPLE_STREAM = range(1, 5)


class RandomDraws(NamedTuple):
    """The random input of one step.

    Attributes:
        bits: 64 random bits.
        column: The alias table column that `bits` select, if the source precomputes it.
        action_bits: The bits for the behavior policy, if the source precomputes them.
    """

    bits: Any
    column: Any
    action_bits: Any


@kernel
def _wrap_bits(data: Any, bits: Any) -> RandomDraws:
    return RandomDraws(bits, np.uint64(0), np.uint64(0))


@kernel
def _keep_cursor(data: Any, cursor: Cursor, bits: Any) -> Cursor:
    return cursor


@kernel
def _ignore_step(
    data: Any, estimate: EstimateState, cursor: Cursor, outcome: int, counts: Ints
) -> None:
    pass


class Sampler(NamedTuple):
    """The kernels of a source. Only `draw` is required.

    Attributes:
        draw: `draw(data, estimate, cursor, draws)` returns a step, the next cursor, and an integer
            that identifies the outcome to `finish_step`.
        precompute: `precompute(data, bits)` returns the draws of a step. The loop vectorizes it
            over many steps.
        begin: `begin(data, cursor, bits)` returns the cursor from which a call of the loop starts.
            `bits` are those of the next step.
        finish_step: `finish_step(data, estimate, cursor, outcome, outcome_counts)` runs after
            the update.
        predict_state: `predict_state(data, estimate, cursor, two_draws, outcome_counts)` returns
            the probable next state and cursor, without side effects. None disables prefetching.
        has_episodes: False if no episode ever ends, so that the loop need not sum rewards.
    """

    draw: Callable[..., tuple[Any, Cursor, int]]
    precompute: Callable[..., RandomDraws] = _wrap_bits
    begin: Callable[..., Cursor] = _keep_cursor
    finish_step: Callable[..., None] = _ignore_step
    predict_state: Callable[..., tuple[int, Cursor]] | None = None
    has_episodes: bool = True


class Source(NamedTuple):
    """A sampler and its data.

    Attributes:
        sampler: The kernels.
        data: A tree of tuples and arrays, which is the first argument of each kernel.
        is_adaptive: True if the steps depend on the estimate.
        n_states: The number of states, which only the prefetcher needs.
        behavior_table: The table from which `Step.chance` is read, for the prefetcher, or None.
    """

    sampler: Sampler
    data: Any
    is_adaptive: bool = False
    n_states: int = 0
    behavior_table: Any = None
