"""Prefetching, which hides memory latency on models that do not fit in the CPU cache.

The prefetcher simulates the next steps of several runs, and prefetches the rows that those steps
will read. It changes no state, so results do not depend on it. Its prediction is wrong after a row
of the presample buffer repeats, or after an update changes the next action.
"""

from collections.abc import Callable
from functools import cache
from typing import Any, NamedTuple, cast

import numpy as np

from sa_rl._jit import kernel
from sa_rl._jit.intrinsics import unlikely
from sa_rl._jit.prefetch import prefetch_address
from sa_rl._jit.registers import allocate_frame_buffer
from sa_rl._jit.trees import CACHE_LINE_SIZE, is_stacked, share_array, walk_tree
from sa_rl._util.types import Ints
from sa_rl.engine.loop.inner_loop import get_learner_context
from sa_rl.engine.loop.progress import CURSOR, STEPS
from sa_rl.engine.sources.sampler import Sampler
from sa_rl.engine.update.estimate import has_diverged
from sa_rl.engine.update.random import generate_bits

LOOKAHEAD_STEPS = 16
_LINEAR_GROUP_SIZE = 8
_TABULAR_GROUP_SIZE = 4  # With more runs, their tables evict each other from the cache.


class Prefetcher(NamedTuple):
    """The number of runs to simulate together, and the result of `find_table_addresses`."""

    group_size: int
    addresses: Ints


def create_prefetcher(tree: Any, n_states: int) -> Prefetcher:
    """Return a prefetcher for the arrays of a stacked `tree`."""
    addresses = find_table_addresses(tree, n_states)
    has_run_tables = addresses[:, 1].any()
    return Prefetcher(_TABULAR_GROUP_SIZE if has_run_tables else _LINEAR_GROUP_SIZE, addresses)


def find_table_addresses(tree: Any, n_states: int) -> Ints:
    """Return (address, run stride, state stride), in bytes, of each per-state array of `tree`."""
    rows = set()
    for _, leaf in walk_tree(tree):
        if isinstance(leaf, np.ndarray):
            table, run_stride = (leaf[0, 0], leaf.strides[0]) if is_stacked(leaf) else (leaf, 0)
            if table.size and table.size % n_states == 0:
                rows.add((leaf.ctypes.data, run_stride, table.nbytes // n_states))
    return share_array(np.array(sorted(rows), np.int64).reshape(-1, 3))


@kernel
def _prefetch_state_rows(addresses: Ints, run: int, state: int) -> None:
    for table in range(len(addresses)):
        row_size = addresses[table, 2]
        first_byte = addresses[table, 0] + run * addresses[table, 1] + state * row_size
        last_byte = first_byte + row_size - 1  # A row need not start on a cache line.
        prefetch_address(first_byte)
        prefetch_address(last_byte)
        if unlikely(row_size > CACHE_LINE_SIZE):
            for address in range(first_byte + CACHE_LINE_SIZE, last_byte, CACHE_LINE_SIZE):
                prefetch_address(address)


@cache
def build_prefetch_kernel(sampler: Sampler) -> Callable[..., None]:
    """Return the kernel that prefetches the memory of the next `n_steps` steps of `runs`."""
    precompute_draws = sampler.precompute
    predict_state = cast(Callable[..., Any], sampler.predict_state)

    @kernel
    def prefetch_steps(
        learners: Any, data: Any, outcome_counts: Ints, runs: range, n_steps: int, addresses: Ints
    ) -> None:
        states, elapsed = allocate_frame_buffer(), allocate_frame_buffer()  # The runs' cursors.
        for index, run in enumerate(runs):
            counts = learners.progress.counts[run, 0]
            states[index], elapsed[index] = counts[CURSOR], counts[CURSOR + 1]
        for offset in range(n_steps):
            for index, run in enumerate(runs):
                context = get_learner_context(learners, data, outcome_counts, run, 0)
                (_, estimate, _, progress), run_data, run_counts = context
                if unlikely(has_diverged(estimate)):  # It might choose an action with no outcomes.
                    continue
                key, step_index = progress.key[0], progress.counts[STEPS] + offset
                draws = (
                    precompute_draws(run_data, generate_bits(key, step_index)),
                    precompute_draws(run_data, generate_bits(key, step_index + 1)),
                )
                cursor = np.int64(states[index]), np.int64(elapsed[index]), 0
                state, cursor = predict_state(run_data, estimate, cursor, draws, run_counts)
                states[index], elapsed[index] = cursor[:2]
                _prefetch_state_rows(addresses, run, state)

    return prefetch_steps
