"""Compute hitting and return times under a time limit, by a forward and a backward pass."""

from typing import Any

import numpy as np

from sa_rl._jit import compile_cached, kernel
from sa_rl._util.types import Bools, Floats, Ints
from sa_rl.mdp.chain.restarts import Events, HittingTimes
from sa_rl.mdp.linear_kernels import CsrArrays
from sa_rl.mdp.linear_solve import get_csr_arrays

# A block of this many columns fits in the CPU cache and fills the SIMD registers.
_BLOCK_SIZE = 128


def compute_episode_hitting_times(
    transitions: Any, transposed: Any, start: Floats, support: Bools, events: Events
) -> HittingTimes:
    """Return the hitting and return times of `events`.

    Args:
        transitions: The (S, S) CSR matrix of transition probabilities without termination.
        transposed: Its transpose, also in CSR format.
        start: The start distribution.
        support: The mask of the (elapsed steps, state) pairs that can occur.
        events: The events to wait for.
    """
    blocks = []
    for first in range(0, len(events.state), _BLOCK_SIZE):
        state, probability, next_states = (part[first : first + _BLOCK_SIZE] for part in events)
        block = state.astype(np.int64), np.array(probability), get_csr_arrays(next_states)
        tables = np.zeros((2, len(start), len(state)))
        expected_steps, hit_probability, max_excess, max_return = np.zeros((4, len(state)))
        tables[0] = start[:, None]
        _run_forward_pass(
            get_csr_arrays(transposed), len(support), block, tables, expected_steps, hit_probability
        )
        start_times, min_return = expected_steps / hit_probability, np.full(len(state), np.inf)
        tables[0] = 0.0
        _run_backward_pass(
            get_csr_arrays(transitions),
            support,
            block,
            tables,
            start_times,
            (max_excess, min_return, max_return),
        )
        blocks.append((start_times + max_excess, np.maximum(min_return, 1.0), max_return))
    return HittingTimes(*(np.concatenate(parts) for parts in zip(*blocks, strict=True)))


@kernel
def _multiply_table(rows: CsrArrays, table: Floats, constant: float, out: Floats) -> None:
    """Set `out` to `constant` plus the product of the matrix `rows` and `table`."""
    indptr, indices, data = rows
    for row in range(len(out)):
        for column in range(out.shape[1]):
            out[row, column] = constant
        for entry in range(indptr[row], indptr[row + 1]):
            weight, source_row = data[entry], np.uint32(indices[entry])
            for column in range(out.shape[1]):
                out[row, column] += weight * table[source_row, column]


@compile_cached
def _run_forward_pass(
    transposed: CsrArrays,
    time_limit: int,
    events: tuple[Ints, Floats, CsrArrays],
    tables: Floats,
    expected_steps: Floats,
    hit_probability: Floats,
) -> None:
    """Accumulate each event's expected steps and hit probability within one episode.

    `tables[0]` holds the start distribution. The pass propagates the state distribution of the
    episodes in which the event has not yet occurred.
    """
    state, probability, (indptr, successors, weights) = events
    for elapsed in range(time_limit):
        distribution, next_distribution = tables[elapsed % 2], tables[1 - elapsed % 2]
        for row in range(len(distribution)):
            for event in range(len(state)):
                expected_steps[event] += distribution[row, event]
        _multiply_table(transposed, distribution, 0.0, next_distribution)
        for event in range(len(state)):
            hit_mass = distribution[state[event], event] * probability[event]
            hit_probability[event] += hit_mass
            for entry in range(indptr[event], indptr[event + 1]):
                next_distribution[successors[entry], event] -= hit_mass * weights[entry]


@compile_cached
def _run_backward_pass(
    transitions: CsrArrays,
    support: Bools,
    events: tuple[Ints, Floats, CsrArrays],
    tables: Floats,
    start_times: Floats,
    extremes: tuple[Floats, Floats, Floats],
) -> None:
    """Write the extreme hitting times of `events` to `extremes`, relative to `start_times`."""
    state, probability, (indptr, successors, weights) = events
    max_excess, min_return, max_return = extremes
    for remaining in range(len(support)):
        next_excess, excess, can_occur = (
            tables[remaining % 2],
            tables[1 - remaining % 2],
            support[len(support) - 1 - remaining],
        )
        _multiply_table(transitions, next_excess, 1.0, excess)
        for event in range(len(state)):
            return_time = start_times[event]
            for entry in range(indptr[event], indptr[event + 1]):
                return_time += weights[entry] * next_excess[successors[entry], event]
            if can_occur[state[event]]:
                min_return[event] = min(min_return[event], return_time)
                max_return[event] = max(max_return[event], return_time)
            excess[state[event], event] -= probability[event] * return_time
        for row in range(len(excess)):
            if can_occur[row]:
                for event in range(len(state)):
                    max_excess[event] = max(max_excess[event], excess[row, event])
