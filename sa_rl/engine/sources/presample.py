"""A buffer of outcomes drawn one visit early, for models that do not fit in the L1 cache.

A step cannot start before the previous step's next state is known, and reading that from a large
alias table is slow. Each run therefore buffers one outcome for each row of the table. A visit uses
the buffered outcome, and draws a replacement for which no step waits. A buffered outcome is
independent of all the outcomes used so far, so the trajectory has the same distribution.
"""

from typing import Any

import numpy as np

from sa_rl._jit import kernel
from sa_rl._jit.prefetch import prefetch_row
from sa_rl.engine.sources.alias import AliasTable, draw_from_column, draw_slot, locate_slot
from sa_rl.engine.sources.sampler import RandomDraws
from sa_rl.engine.update.random import generate_bits
from sa_rl.mdp.model import FiniteMDP

MAX_UNBUFFERED_OUTCOMES = 2**12  # Changing this changes seeded results.
_SLOT, _NEXT_STATE = range(2)  # The columns of a buffer.


def create_presample_buffer(model: FiniteMDP, is_adaptive: bool) -> np.ndarray | None:
    """Return an empty presample buffer, or None if `model` is too small to need one.

    It has a row for each state, or for each pair if the behavior `is_adaptive`. An additional
    last row records whether the buffer has been filled.
    """
    if len(model.reward) <= MAX_UNBUFFERED_OUTCOMES:
        return None
    return np.zeros((model.n_states * (model.n_actions if is_adaptive else 1) + 1, 2), np.uint32)


@kernel
def fill_buffer(buffer: np.ndarray | None, table: AliasTable, bits: Any) -> None:
    """Draw an outcome from each row of `table` into `buffer`, unless it is already filled."""
    if buffer is not None:  # noqa: SIM102  (Numba resolves only a separate test for None.)
        if not buffer[-1, 0]:
            for row in range(len(buffer) - 1):
                if table.offsets[row + 1] > table.offsets[row]:
                    outcome = draw_slot(table, row, generate_bits(bits, row))
                    buffer[row, _SLOT], buffer[row, _NEXT_STATE] = outcome
            buffer[-1, 0] = 1


@kernel
def prefetch_state(buffer: np.ndarray | None, state: int, rows_per_state: int) -> None:
    """Prefetch the buffer rows of `state`, which may span two cache lines."""
    if buffer is not None:
        prefetch_row(buffer, state * rows_per_state)
        prefetch_row(buffer, (state + 1) * rows_per_state - 1)


@kernel
def prefetch_outcome(
    buffer: np.ndarray | None, table: AliasTable, row: int, draws: RandomDraws
) -> None:
    """Prefetch the memory that `peek_outcome(buffer, table, row, draws)` reads."""
    if buffer is None:
        prefetch_row(table.cells, locate_slot(table, row, draws.bits, draws.column))
    else:
        prefetch_row(buffer, row)


@kernel
def _read_buffer(buffer: Any, row: int) -> tuple[Any, Any]:
    outcome = buffer[np.uint64(row)]
    return np.uint64(outcome[_SLOT]), np.int64(outcome[_NEXT_STATE])


@kernel
def take_outcome(
    buffer: np.ndarray | None, table: AliasTable, row: int, draws: RandomDraws
) -> tuple[int, int]:
    """Return a random slot of `row` and its next state, through `buffer` unless it is None."""
    new_outcome = draw_from_column(table, row, draws.bits, draws.column)
    if buffer is None:
        return new_outcome
    buffered_outcome = _read_buffer(buffer, row)
    buffer[np.uint64(row), _SLOT], buffer[np.uint64(row), _NEXT_STATE] = new_outcome
    return buffered_outcome


@kernel
def peek_outcome(
    buffer: np.ndarray | None, table: AliasTable, row: int, draws: RandomDraws
) -> tuple[int, int]:
    """Return the result of `take_outcome` without changing `buffer`, and prefetch its reads."""
    if buffer is None:
        return draw_from_column(table, row, draws.bits, draws.column)
    prefetch_row(table.cells, locate_slot(table, row, draws.bits, draws.column))
    return _read_buffer(buffer, row)
