"""Sources that use the model as a generative model: independent samples and synchronous sweeps.

Both produce windows of a fixed number of steps. The cursor is (state, index of the step in its
window, index into `start_rows`).
"""

from typing import NamedTuple

import numpy as np

from sa_rl._jit import kernel
from sa_rl._jit.tiers import register_interpretable_kernel
from sa_rl._jit.trees import share_array
from sa_rl._util.types import Bools, Floats, Ints
from sa_rl.engine.sources.alias import get_item_index
from sa_rl.engine.sources.outcomes import (
    OutcomeTable,
    build_outcome_table,
    build_pair_outcomes,
    build_state_outcomes,
    draw_outcome,
)
from sa_rl.engine.sources.sampler import NOISE_STREAM, Cursor, RandomDraws, Sampler, Source
from sa_rl.engine.update.estimate import UPDATES, EstimateState, get_action_count
from sa_rl.engine.update.random import generate_bits
from sa_rl.engine.update.step import Step
from sa_rl.mdp.model import FiniteMDP


class _WindowData(NamedTuple):
    first_outcomes: OutcomeTable
    start_rows: Ints
    """The rows of `first_outcomes` from which consecutive windows start, cyclically."""
    later_outcomes: OutcomeTable
    behavior: Floats
    length: int


def create_iid_source(
    model: FiniteMDP, behavior: Floats, frequencies: Floats, length: int
) -> Source:
    """Return a source of windows whose first pair is drawn independently from `frequencies`."""
    weights = model.probability * frequencies[model.outcome_pair]
    outcomes = build_outcome_table(model, np.array([0, len(weights)]), weights)
    return _create_window_source(model, behavior, outcomes, np.zeros(1, np.int64), length)


def create_sweep_source(model: FiniteMDP, behavior: Floats, entries: Bools, length: int) -> Source:
    """Return a source that starts a window from each pair or state in the mask `entries`."""
    is_pair_mask = len(entries) == behavior.size
    outcomes = build_pair_outcomes(model) if is_pair_mask else build_state_outcomes(model, behavior)
    return _create_window_source(model, behavior, outcomes, np.flatnonzero(entries), length)


def _create_window_source(
    model: FiniteMDP, behavior: Floats, first_outcomes: OutcomeTable, start_rows: Ints, length: int
) -> Source:
    later_outcomes = build_state_outcomes(model, behavior) if length > 1 else first_outcomes
    data = _WindowData(
        first_outcomes,
        share_array(start_rows),
        later_outcomes,
        share_array(behavior.reshape(-1)),
        length,
    )
    return Source(Sampler(_draw_window_step, finish_step=_finish_window_step), data)


@register_interpretable_kernel
def _draw_window_step(
    data: _WindowData, estimate: EstimateState, cursor: Cursor, draws: RandomDraws
) -> tuple[Step, Cursor, int]:
    # After an early termination, the state is −1 and ignored steps pad the window to its length.
    (state, step_index, row_index), bits = cursor, draws.bits
    if step_index == 0 or state < 0:
        row = data.start_rows[np.uint64(row_index)]
        pair, reward, next_state, terminated, slot = draw_outcome(data.first_outcomes, row, bits)
        outcome = get_item_index(data.first_outcomes.table, slot)
    else:
        pair, reward, next_state, terminated, slot = draw_outcome(data.later_outcomes, state, bits)
        outcome = get_item_index(data.later_outcomes.table, slot)
    is_full = step_index + 1 == data.length
    last = terminated or is_full or (step_index > 0 and state < 0)
    step = Step(
        np.int64(np.uint32(pair) // np.uint32(get_action_count(estimate))),  # type: ignore[arg-type]
        pair,
        reward,
        next_state,
        terminated,
        last,
        data.behavior[np.uint64(pair)],
        step_index == 0,
        generate_bits(bits, NOISE_STREAM),
    )
    if is_full:
        return step, (0, 0, row_index + 1 if row_index + 1 < len(data.start_rows) else 0), outcome
    return step, (-1 if last else next_state, step_index + 1, row_index), outcome


@kernel
def _finish_window_step(
    data: _WindowData, estimate: EstimateState, cursor: Cursor, outcome: int, outcome_counts: Ints
) -> None:
    if len(outcome_counts):
        outcome_counts[outcome] += 1
    if estimate.clock_increment == 0.0 and cursor[1] == 0 and cursor[2] == 0:
        _finish_sweep(estimate)


@kernel
def _finish_sweep(estimate: EstimateState) -> None:
    """Publish a synchronous sweep's updates to `estimate.read`, and increment the sweep count."""
    for index in range(len(estimate.read)):
        estimate.read[index] = estimate.write[index]
    estimate.clock[UPDATES] += 1.0
