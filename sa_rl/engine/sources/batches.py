"""Sources of steps that Python supplies, from a dataset or from an environment."""

from typing import Any, NamedTuple

import numpy as np

from sa_rl._jit import kernel
from sa_rl._jit.tiers import register_interpretable_kernel
from sa_rl._jit.trees import share_array
from sa_rl._util.types import Bools, Floats, Ints
from sa_rl.engine.sources.sampler import NOISE_STREAM, Cursor, RandomDraws, Sampler, Source
from sa_rl.engine.update.estimate import EstimateState
from sa_rl.engine.update.random import generate_bits
from sa_rl.engine.update.step import Step

_COLUMN_DTYPES = (np.int64, np.int64, np.float64, np.int64, np.bool_, np.bool_, np.float64)


class TransitionBatch(NamedTuple):
    """Consecutive validated transitions, with one array for each field of `Step`."""

    states: Ints
    pairs: Ints
    rewards: Floats
    next_states: Ints
    terminated: Bools
    last: Bools
    behavior_probabilities: Floats

    def get_start_states(self, starts_episode: bool) -> Ints:
        """Return the states that follow a reset. The first one does if `starts_episode`."""
        return self.states[np.append(starts_episode, self.last)[:-1]]

    def slice_rows(self, rows: slice) -> TransitionBatch:
        """Return a view of the transitions in `rows`."""
        return TransitionBatch._make(column[rows] for column in self)


def allocate_batch(row_count: int) -> TransitionBatch:
    """Return a writable batch of `row_count` rows of zeros."""
    return TransitionBatch._make(np.zeros(row_count, dtype) for dtype in _COLUMN_DTYPES)


def concatenate_batches(batches: list[TransitionBatch]) -> TransitionBatch:
    """Return the transitions of all `batches`, in order."""
    if len(batches) == 1:
        return batches[0]
    return TransitionBatch._make(map(np.concatenate, zip(*batches, strict=True)))


def create_batch_source(batch: TransitionBatch) -> Source:
    """Return a source of the steps of `batch`. Taking all of them returns the cursor to 0."""
    columns = map(share_array, map(np.asarray, batch, _COLUMN_DTYPES, strict=True))
    return Source(Sampler(_draw_from_batch), TransitionBatch(*columns))


@register_interpretable_kernel
def _draw_from_batch(
    batch: TransitionBatch, estimate: EstimateState, cursor: Cursor, draws: RandomDraws
) -> tuple[Step, Cursor, int]:
    row = np.uint64(cursor[2])
    step = Step(
        batch.states[row],
        batch.pairs[row],
        batch.rewards[row],
        batch.next_states[row],
        batch.terminated[row],
        batch.last[row],
        batch.behavior_probabilities[row],
        True,
        generate_bits(draws.bits, NOISE_STREAM),
    )
    return step, (0, 0, cursor[2] + 1 if cursor[2] + 1 < len(batch.pairs) else 0), 0


@kernel
def draw_single_transition(
    transition: tuple[Any, ...], estimate: EstimateState, cursor: Cursor, draws: RandomDraws
) -> tuple[Step, Cursor, int]:
    """Return the step of a source whose data is `transition`, one row of a `TransitionBatch`."""
    state, pair, reward, next_state, terminated, last, probability = transition
    noise = generate_bits(draws.bits, NOISE_STREAM)
    step = Step(state, pair, reward, next_state, terminated, last, probability, True, noise)
    return step, cursor, 0
