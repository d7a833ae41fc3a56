"""The sufficient statistics of a certificate, in memory that does not grow with the sample count.

There is one row for each observed (state-action pair, next state, terminated). It holds the count
and the sum, minimum and maximum of the rewards.
"""

from collections.abc import Mapping
from functools import partial
from typing import Any

import numpy as np
from numpy.typing import ArrayLike, NDArray

from sa_rl._jit import compile_cached, kernel
from sa_rl._jit.prefetch import prefetch_row
from sa_rl._util.types import Bools, Floats, Ints

_INITIAL_CAPACITY = 256
_ROW_DTYPE = np.dtype(
    [
        ("key", "i8"),
        ("count", "i8"),
        ("reward_sum", "f8"),
        ("min_reward", "f8"),
        ("max_reward", "f8"),
    ]
)
_HASH_SHIFT, _ROW_MASK = np.uint64(32), np.uint64(2**32 - 1)
_ROWS_IN_CACHE, _PREFETCH_DISTANCE = 2**12, 16
# These keys are stored in saved files.
_ARRAY_KEYS = ("pairs", "next_states", "terminated", "counts", "reward_sum", "least", "greatest")


class TransitionCounts:
    """The observed outcomes of each state-action pair, indexed as `state * n_actions + action`."""

    def __init__(self, n_states: int, n_actions: int) -> None:
        self.n_states, self.n_actions = int(n_states), int(n_actions)
        if min(self.n_states, self.n_actions) < 1 or self.n_states**2 * self.n_actions >= 2**62:
            raise ValueError(
                f"Transition counts cannot index n_states={n_states} and n_actions={n_actions}: "
                "both must be at least 1, and n_states² × n_actions must be below 2^62."
            )
        self._size = 0
        self._rows = np.zeros(0, _ROW_DTYPE)
        self._order = np.zeros(0, np.int64)
        """The indices, sorted by key, of the rows that existed at the last export."""
        self._slots = np.zeros(0, np.uint64)
        """An open-addressing hash table. A slot is 0, or a 32-bit hash and a 1-based row index."""

    def __len__(self) -> int:
        """Return the number of rows."""
        return self._size

    @property
    def samples(self) -> int:
        """The total number of counted transitions."""
        return int(self._rows["count"][: self._size].sum())

    def add(
        self,
        pairs: ArrayLike,
        next_states: ArrayLike,
        rewards: ArrayLike,
        terminated: ArrayLike,
        counts: ArrayLike | None = None,
    ) -> None:
        """Count each transition once, or `counts` times. An invalid batch adds nothing."""
        reward = np.ascontiguousarray(rewards, dtype=np.float64)
        count = None if counts is None else _convert_to_integers(counts)
        self._merge_rows(pairs, next_states, terminated, count, None, reward, reward)

    def count_pairs(self) -> Ints:
        """Return the number of transitions from each pair, of shape (S, A)."""
        rows, shape = self._rows[: self._size], (self.n_states, self.n_actions)
        totals = np.bincount(rows["key"] // (2 * self.n_states), rows["count"], shape[0] * shape[1])
        return totals.astype(np.int64).reshape(shape)

    def to_arrays(self) -> dict[str, NDArray]:
        """Return the rows, sorted by pair, in the format that `from_arrays` accepts."""
        if len(self._order) < self._size:  # The sort is fast, because most rows are in order.
            order = np.append(self._order, np.arange(len(self._order), self._size))
            self._order = order[np.argsort(self._rows["key"][order], kind="stable")]
        rows = self._rows.take(self._order)
        keys, *numbers = (rows[field].copy() for field in _ROW_DTYPE.names or ())
        columns = *np.divmod(keys >> 1, self.n_states), (keys & 1).astype(bool), *numbers
        return dict(zip(_ARRAY_KEYS, columns, strict=True))

    @classmethod
    def from_arrays(
        cls, n_states: int, n_actions: int, arrays: Mapping[str, ArrayLike]
    ) -> TransitionCounts:
        """Restore the counts for `n_states` and `n_actions` from `arrays`, a `to_arrays` result."""
        if missing_keys := [name for name in _ARRAY_KEYS if name not in arrays]:
            raise ValueError(f"The arrays of the transition counts lack {', '.join(missing_keys)}.")
        transition_counts = cls(n_states, n_actions)
        transition_counts.add_arrays(arrays)
        return transition_counts

    def add_arrays(self, arrays: Mapping[str, ArrayLike]) -> None:
        """Add the rows in `arrays`, the result of another instance's `to_arrays`."""
        pairs, next_states, terminated, counts, *rewards = (arrays[name] for name in _ARRAY_KEYS)
        reward_sum, min_reward, max_reward = (
            np.ascontiguousarray(x, dtype=np.float64) for x in rewards
        )
        self._merge_rows(
            pairs,
            next_states,
            terminated,
            _convert_to_integers(counts),
            reward_sum,
            min_reward,
            max_reward,
        )

    def _merge_rows(
        self,
        pairs: ArrayLike,
        next_states: ArrayLike,
        terminated: ArrayLike,
        counts: Ints | None,
        reward_sum: Floats | None,
        min_reward: Floats,
        max_reward: Floats,
    ) -> None:
        pair, successor = _convert_to_integers(pairs), _convert_to_integers(next_states)
        is_terminal = np.ascontiguousarray(terminated, dtype=np.bool_)
        columns = pair, successor, is_terminal, counts, reward_sum, min_reward, max_reward
        shapes = {column.shape for column in columns if column is not None}
        if len(shapes) > 1 or pair.ndim != 1:
            raise ValueError(
                f"The transitions must be flat arrays of one length, got shapes {shapes}."
            )
        if reward_sum is None:
            reward_sum = min_reward if counts is None else counts * min_reward
        invalid_index = _find_invalid_transition(
            self.n_states, self.n_actions, pair, successor, counts, reward_sum
        )
        if invalid_index >= 0:
            raise ValueError(
                f"Transition {invalid_index} has pair {pair[invalid_index]}, next state "
                f"{successor[invalid_index]}, reward {min_reward[invalid_index]} and count "
                f"{_get_count(counts, invalid_index)}. The indices must be in range "
                f"for n_states={self.n_states} and n_actions={self.n_actions}, the reward must be "
                "finite, and the count must be at least 0."
            )
        batch, next_index = (pair, successor, is_terminal, reward_sum, min_reward, max_reward), 0
        while next_index < len(pair):
            if self._size == len(self._rows):
                self._grow_table()
            table = self._slots, self._rows, self._size
            next_index, self._size = _insert_transitions(
                table, self.n_states, batch, counts, next_index
            )

    def _grow_table(self) -> None:
        capacity = max(2 * len(self._rows), _INITIAL_CAPACITY)
        self._rows = _extend_rows(self._rows, capacity)
        # A collision costs more than a row update, so a table that fits in the cache is kept
        # sparse.
        slots = np.zeros(max(2 * capacity, min(16 * capacity, 2**16)), np.uint64)
        _rehash_slots(self._slots, slots)
        self._slots = slots


def _extend_rows(rows: NDArray, length: int) -> NDArray:
    """Return a longer copy of `rows`. Unlike np.pad, np.zeros commits memory only on a write."""
    extended_rows = np.zeros(length, rows.dtype)
    # An int64 view is faster to copy, because NumPy copies records field by field.
    extended_rows.view(np.int64)[: rows.nbytes // 8] = rows.view(np.int64)
    return extended_rows


def _convert_to_integers(values: ArrayLike) -> Ints:
    array = np.asarray(values)
    if array.dtype.kind not in "iu" and array.size:
        raise TypeError(f"Indices and counts must be integers, got dtype {array.dtype}.")
    return np.ascontiguousarray(array, dtype=np.int64)


@kernel
def _get_count(counts: Ints | None, i: Any) -> int:
    return 1 if counts is None else counts[i]


@kernel
def _compute_key_and_hash(n_states: int, batch: tuple[Any, ...], i: int) -> tuple[int, Any]:
    """Return the key of transition `i` of `batch`, and a 32-bit hash of that key."""
    index = np.uint64(i)
    key = 2 * (batch[0][index] * n_states + batch[1][index]) + batch[2][index]
    return key, (np.uint64(key) * np.uint64(0x9E3779B97F4A7C15)) >> _HASH_SHIFT


@kernel
def _get_initial_slot(slots: Ints, key_hash: Any) -> Any:
    """Return the first slot to probe. It increases with the hash, so rehashing writes in order."""
    return (key_hash * np.uint64(len(slots))) >> _HASH_SHIFT


@kernel
def _get_next_slot(slots: Ints, slot_index: Any) -> Any:
    return (slot_index + np.uint64(1)) & np.uint64(len(slots) - 1)


@kernel
def _get_row_index(slot: Any) -> Any:
    return (slot & _ROW_MASK) - np.uint64(1)


@compile_cached
def _rehash_slots(old_slots: Ints, slots: Ints) -> None:
    for slot in old_slots:
        if slot:
            slot_index = _get_initial_slot(slots, slot >> _HASH_SHIFT)
            while slots[slot_index]:
                slot_index = _get_next_slot(slots, slot_index)
            slots[slot_index] = slot


@compile_cached
def _find_invalid_transition(
    n_states: int,
    n_actions: int,
    pair: Ints,
    successor: Ints,
    counts: Ints | None,
    reward_sum: Floats,
) -> int:
    for i in range(len(pair)):
        in_range = 0 <= pair[i] < n_states * n_actions and 0 <= successor[i] < n_states
        if not (in_range and _get_count(counts, i) >= 0 and np.isfinite(reward_sum[i])):
            return i
    return -1


@partial(compile_cached, allocates=False)
def _insert_transitions(
    table: tuple[Ints, NDArray, int],
    n_states: int,
    batch: tuple[Ints, Ints, Bools, Floats, Floats, Floats],
    counts: Ints | None,
    start_index: int,
) -> tuple[int, int]:
    """Insert transitions from `start_index` until the table is full.

    Return the index of the next transition to insert, and the new row count.
    """
    slots, rows, size = table
    reward_sum, min_reward, max_reward = batch[3:]
    for i in range(start_index, len(reward_sum)):
        if size > _ROWS_IN_CACHE and i + 2 * _PREFETCH_DISTANCE < len(reward_sum):
            prefetch_row(
                slots,
                _get_initial_slot(
                    slots, _compute_key_and_hash(n_states, batch, i + 2 * _PREFETCH_DISTANCE)[1]
                ),
            )
            prefetched_slot = slots[
                _get_initial_slot(
                    slots, _compute_key_and_hash(n_states, batch, i + _PREFETCH_DISTANCE)[1]
                )
            ]
            prefetched_row = _get_row_index(prefetched_slot)
            prefetch_row(rows, prefetched_row)
            prefetch_row(rows, prefetched_row + np.uint64(1))  # A row may span two cache lines.
        index = np.uint64(i)
        if _get_count(counts, index) == 0:
            continue
        key, key_hash = _compute_key_and_hash(n_states, batch, i)
        slot_index = _get_initial_slot(slots, key_hash)
        slot = slots[slot_index]
        while slot and (
            slot >> _HASH_SHIFT != key_hash or rows[_get_row_index(slot)]["key"] != key
        ):
            slot_index = _get_next_slot(slots, slot_index)
            slot = slots[slot_index]
        if not slot:
            if size == len(rows):
                return i, size
            row = rows[size]
            row["key"], row["min_reward"], row["max_reward"] = (
                key,
                min_reward[index],
                max_reward[index],
            )
            size += 1
            slots[slot_index] = slot = key_hash << _HASH_SHIFT | np.uint64(size)
        row = rows[_get_row_index(slot)]
        row["count"] += _get_count(counts, index)
        row["reward_sum"] += reward_sum[index]
        row["min_reward"] = min(row["min_reward"], min_reward[index])
        row["max_reward"] = max(row["max_reward"], max_reward[index])
    return len(reward_sum), size
