"""The features and policies of a dataset's observations, where those have no index."""

from dataclasses import replace
from typing import Any

import numpy as np
from scipy import sparse

from sa_rl._jit.trees import share_array
from sa_rl._util.types import Floats
from sa_rl.engine.sources.batches import TransitionBatch, concatenate_batches
from sa_rl.engine.sources.observations import FeatureRingBuffer
from sa_rl.training.algorithm import Task


class EncodedRows:
    """Copies each block's rows out of the ring buffer, so that observations are encoded once."""

    def __init__(self, ring: FeatureRingBuffer, task: Task) -> None:
        self._ring, self._task = ring, task
        shape = ring.n_states, -1
        self._sources: dict[str, Any] = {
            "columns": ring.features.columns.reshape(shape),
            "values": ring.features.values.reshape(shape),
            "legal": task.legal,
            "policy": task.policy,
            "behavior": task.behavior,
        }
        self._copies: dict[str, list[Any]] = {
            name: [] for name, table in self._sources.items() if table is not None
        }
        self._blocks: list[TransitionBatch] = []
        self._state_count = 0

    def append_block(self, block: TransitionBatch) -> None:
        """Copy the rows of the ring buffer that `block` refers to."""
        # Within an episode, a next state is the state of the following row.
        needs_copy = block.last.copy()
        needs_copy[-1] = True
        states = np.arange(len(block.states)) + np.cumsum(needs_copy) - needs_copy
        ring_rows = np.empty(states[-1] + 2, np.int64)
        ring_rows[states + 1] = block.next_states
        ring_rows[states] = block.states
        for name, copies in self._copies.items():
            copies.append(self._sources[name][ring_rows])
        states += self._state_count
        action_count = self._task.n_actions
        pairs = states * action_count + block.pairs % action_count
        self._blocks.append(block._replace(states=states, pairs=pairs, next_states=states + 1))
        self._state_count += len(ring_rows)

    def build_task(self) -> tuple[Task, TransitionBatch]:
        """Return a task with a state for each copied observation, and the rows in its indices."""
        tables = {
            name: share_array(np.concatenate(copies)) for name, copies in self._copies.items()
        }
        values: Floats = tables.pop("values").ravel().copy()
        columns, width = tables.pop("columns").ravel().astype(np.int64), self._ring.encoder.width
        offsets = np.arange(0, len(values) + 1, width)
        shape = len(offsets) - 1, self._ring.encoder.size
        features = sparse.csr_array((values, columns, offsets), shape)
        task = replace(self._task, n_states=self._state_count, features=features, **tables)  # type: ignore[arg-type]
        return task, concatenate_batches(self._blocks)
