"""Walker's alias method, which samples any of many discrete distributions in constant time.

A draw uses 64 bits. The high 32 select a column, and the low 32 are compared with its threshold.
On a tie, the position of the high bits within the column is compared with the next 32 bits of the
threshold. In a row of `width` slots, a probability p is therefore sampled with an error of at most
p · width · 2⁻³² + 2⁻⁶³, apart from float64 rounding, and zero stays zero. The first term arises
because 2³² is not a multiple of `width`.
"""

from typing import Any, NamedTuple

import numpy as np

from sa_rl._jit import kernel
from sa_rl._jit.intrinsics import select, unlikely
from sa_rl._jit.tiers import compile_when_hot
from sa_rl._jit.trees import share_array
from sa_rl._util.types import Floats, Ints

_CELL_DTYPE = np.dtype([("threshold", "u4"), ("alias", "u4"), ("labels", "u8")], align=True)
_HIGH_SHIFT, _LOW_MASK = np.uint64(32), np.uint64(2**32 - 1)
_THRESHOLD_SCALE = 2.0**32
_MAX_SLOTS_PER_ITEM = 1.5


class AliasTable(NamedTuple):
    """One row of slots for each distribution. A slot represents one item, or is padding.

    Attributes:
        width: The number of slots in every row, which saves each draw a read of `offsets`. None
            if the rows differ in width.
        offsets: The first slot of each row, followed by the number of slots.
        cells: Each slot's threshold, its alias slot, and the labels of both.
        items: The index of each slot's item.
        threshold_fractions: The fractional part of each threshold, in units of 2⁻³². It is read
            only on a tie.
        is_padded: False if each slot's index equals its item's index.
    """

    width: int | None
    offsets: Ints
    cells: np.ndarray
    items: Ints
    threshold_fractions: Ints
    is_padded: bool


def build_alias_table(offsets: Ints, weights: Floats, labels: Ints | None = None) -> AliasTable:
    """Build the table of the distributions proportional to `weights[offsets[i]:offsets[i + 1]]`.

    Args:
        offsets: The row boundaries, which alone determine the layout of the slots.
        weights: The non-negative weight of each item. Never draw from a row whose sum is 0.
        labels: The integer that a draw returns for each item, by default the item's index.

    Raises:
        ValueError: If the table would have 2³² slots or more.
    """
    offsets = np.array(offsets, dtype=np.int64)
    row_count, width = len(offsets) - 1, int(np.diff(offsets).max())
    has_equal_widths = row_count * width <= _MAX_SLOTS_PER_ITEM * len(weights)
    slot_offsets = np.arange(row_count + 1) * width if has_equal_widths else offsets
    if slot_offsets[-1] >= _THRESHOLD_SCALE:
        raise ValueError(
            f"Sampling {len(weights):,} outcomes requires {slot_offsets[-1]:,} alias table slots, "
            "but the maximum is 2³² − 1."
        )
    labels = np.arange(len(weights)) if labels is None else labels
    cells = np.zeros(slot_offsets[-1], dtype=_CELL_DTYPE)
    items = np.zeros(slot_offsets[-1], dtype=np.uint32)
    fractions = np.zeros_like(items)
    weights, labels = np.array(weights, float), labels.astype(np.uint32)
    _fill_table(offsets, slot_offsets, weights, labels, cells, items, fractions)
    arrays = (
        share_array(slot_offsets),
        share_array(cells),
        share_array(items),
        share_array(fractions),
    )
    return AliasTable(width if has_equal_widths else None, *arrays, len(items) > len(weights))


@kernel
def compute_column(width: int | None, bits: Any) -> Any:
    """Return the column that `bits` select in a row of `width` slots, or 0 if `width` is None."""
    if width is None:
        return np.uint64(0)
    return ((bits >> _HIGH_SHIFT) * np.uint64(np.uint32(width))) >> _HIGH_SHIFT


@kernel
def _compute_slot(width: int | None, offsets: Ints, row: Any, bits: Any, column: Any) -> Any:
    if width is not None:
        return row * np.uint64(width) + column
    start = offsets[row]
    return np.uint64(start) + compute_column(offsets[row + np.uint64(1)] - start, bits)


@kernel
def locate_slot(table: AliasTable, row: int, bits: Any, column: Any) -> Any:
    """Return the slot of `table` whose threshold is read for `row`, `bits` and `column`."""
    return _compute_slot(table.width, table.offsets, np.uint64(row), bits, column)


@kernel
def _compute_column_position(width: int | None, offsets: Ints, row: Any, bits: Any) -> Any:
    """Return the fraction that `compute_column` discards, in units of 2⁻³²."""
    if width is not None:
        return (bits >> _HIGH_SHIFT) * np.uint64(width) & _LOW_MASK
    return (bits >> _HIGH_SHIFT) * np.uint64(offsets[row + np.uint64(1)] - offsets[row]) & _LOW_MASK


@kernel
def draw_from_column(table: AliasTable, row: int, bits: Any, column: Any) -> tuple[int, int]:
    """Return a random slot of `row` and its label, given `compute_column(table.width, bits)`."""
    slot = locate_slot(table, row, bits, column)
    cell = table.cells[slot]
    low_bits = np.uint32(bits & _LOW_MASK)
    if unlikely(low_bits == cell["threshold"]):
        position = _compute_column_position(table.width, table.offsets, np.uint64(row), bits)
        if position < table.threshold_fractions[slot]:
            return slot, np.int64(cell["labels"] & _LOW_MASK)  # type: ignore[return-value]
    is_primary = low_bits < cell["threshold"]
    # One field holds both labels, so that the result does not wait for a second load.
    label = select(is_primary, cell["labels"] & _LOW_MASK, cell["labels"] >> _HIGH_SHIFT)
    return select(is_primary, slot, np.uint64(cell["alias"])), np.int64(label)  # type: ignore[return-value]


@kernel
def draw_slot(table: AliasTable, row: int, bits: Any) -> tuple[int, int]:
    """Return a random slot of `row`, and the label of its item."""
    return draw_from_column(table, row, bits, compute_column(table.width, bits))


@kernel
def get_item_index(table: AliasTable, slot: Any) -> Any:
    """Return the index of the item in `slot`. A table without padding needs no memory access."""
    return np.int64(table.items[slot]) if table.is_padded else np.int64(slot)


@compile_when_hot(lambda offsets, slot_offsets, *_: 8 * slot_offsets[-1])
def _fill_table(
    offsets: Ints,
    slot_offsets: Ints,
    weights: Floats,
    labels: Ints,
    cells: np.ndarray,
    items: Ints,
    fractions: Ints,
) -> None:
    max_width = 0
    for row in range(len(offsets) - 1):
        max_width = max(max_width, slot_offsets[row + 1] - slot_offsets[row])
    mass, worklist = np.empty(max_width), np.empty(max_width, np.int64)
    for row in range(len(offsets) - 1):
        first_item, item_count = offsets[row], offsets[row + 1] - offsets[row]
        first_slot, width = slot_offsets[row], slot_offsets[row + 1] - slot_offsets[row]
        total, max_index = 0.0, 0
        for i in range(item_count):
            items[first_slot + i] = first_item + i
            total += weights[first_item + i]
            if weights[first_item + i] > weights[first_item + max_index]:
                max_index = i
        if total <= 0:
            continue
        # Slots of mass below 1 fill the worklist from the front, and donors from the back.
        underfull_count, donor_start = 0, width
        for i in range(width):
            mass[i] = weights[first_item + i] * width / total if i < item_count else 0.0
            cells[first_slot + i]["alias"] = first_slot + (i if mass[i] > 0 else max_index)
            if mass[i] < 1:
                worklist[underfull_count] = i
                underfull_count += 1
            else:
                donor_start -= 1
                worklist[donor_start] = i
        while underfull_count > 0 and donor_start < width:
            recipient, donor = worklist[underfull_count - 1], worklist[donor_start]
            scaled_mass = mass[recipient] * _THRESHOLD_SCALE
            threshold = np.floor(scaled_mass)
            cells[first_slot + recipient]["threshold"] = threshold
            fractions[first_slot + recipient] = (scaled_mass - threshold) * _THRESHOLD_SCALE
            cells[first_slot + recipient]["alias"] = first_slot + donor
            mass[donor] -= 1 - mass[recipient]
            if mass[donor] < 1:
                worklist[underfull_count - 1] = donor
                donor_start += 1
            else:
                underfull_count -= 1
        for slot in range(first_slot, first_slot + width):
            label, alias_label = labels[items[slot]], labels[items[cells[slot]["alias"]]]
            cells[slot]["labels"] = np.uint64(label) | np.uint64(alias_label) << _HIGH_SHIFT
