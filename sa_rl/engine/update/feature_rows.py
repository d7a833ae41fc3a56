"""The dense and sparse layouts in which kernels read a feature matrix."""

from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

from sa_rl._jit import kernel
from sa_rl._jit.intrinsics import StaticLength
from sa_rl._jit.kernels import is_integer_type, register_overload
from sa_rl._jit.trees import copy_aligned, share_array
from sa_rl._jit.vectors import add_scaled_row, compute_dot_product, slice_row
from sa_rl._util.types import Floats, Ints


class SparseFeatures(NamedTuple):
    """A feature matrix in compressed sparse row (CSR) format."""

    offsets: Ints
    columns: Ints
    values: Floats


class DenseFeatures(NamedTuple):
    """A feature matrix in which each row is zero outside a band of a fixed width.

    Attributes:
        rows: The bands, as records, which makes the width part of the compiled type.
        start_columns: The first column of each band. None if every band starts at column 0, or
            if `block_count` determines it.
        block_count: The number of consecutive rows that share one band, each in the next block
            of columns. It is the number of actions for features of the state alone, else None.
    """

    rows: np.ndarray
    start_columns: Ints | None
    block_count: StaticLength


class Band(NamedTuple):
    """The nonzero band of one row of dense features."""

    values: Floats
    start_column: Any


def build_dense_features(bands: Floats, start_columns: Ints | None = None) -> DenseFeatures:
    """Return the dense layout of `bands`. A band that repeats for each action is stored once."""
    block_count, width = None, bands.shape[1]
    if start_columns is not None:
        count = int(start_columns.max()) // width + 1
        if _has_repeated_bands(bands, start_columns, count):
            bands, start_columns, block_count = bands[::count], None, (False,) * count
    rows = copy_aligned(bands).view([("values", "f8", (width,))])[:, 0]
    start_columns = None if start_columns is None else share_array(start_columns)
    return DenseFeatures(share_array(rows), start_columns, block_count)


def _has_repeated_bands(bands: Floats, start_columns: Ints, count: int) -> bool:
    row_count, width = bands.shape
    if row_count % count or (start_columns.reshape(-1, count) != width * np.arange(count)).any():
        return False
    groups = bands.reshape(-1, count, width)
    return bool((groups == groups[:, :1]).all())


@kernel
def _get_start_column(start_columns: Ints | None, entry: Any) -> Any:
    return 0 if start_columns is None else start_columns[entry]


@kernel
def _locate_band(block_count: StaticLength, dense: DenseFeatures, entry: Any) -> Band:
    if block_count is None:
        return Band(dense.rows[entry]["values"], _get_start_column(dense.start_columns, entry))
    count = np.uint64(len(block_count))
    values = dense.rows[entry // count]["values"]
    return Band(values, np.int64(entry % count) * len(values))


@kernel
def get_band(dense: DenseFeatures, entry: Any) -> Band:
    return _locate_band(dense.block_count, dense, np.uint64(entry))


@kernel
def compute_feature_product(
    dense: DenseFeatures | None, sparse: SparseFeatures | None, weights: Floats, entry: Any
) -> float:
    """Return the dot product of `weights` and the features of `entry`, by default one-hot."""
    total = 0.0
    if dense is not None:
        values, start_column = get_band(dense, entry)
        total = compute_dot_product(slice_row(weights, start_column, len(values)), values)
    elif sparse is not None:
        for index in range(sparse.offsets[entry], sparse.offsets[entry + np.uint64(1)]):
            total += sparse.values[index] * weights[sparse.columns[index]]
    else:
        total = weights[entry]
    return total


def _add_at_index(weights: Floats, direction: Any, amount: float) -> None:
    weights[direction] += amount


def _add_band(weights: Floats, direction: Any, amount: float) -> None:
    target = slice_row(weights, direction.start_column, len(direction.values))
    add_scaled_row(target, amount, direction.values)


def _select_addition(weights: Any, direction: Any, amount: Any) -> Callable[..., None]:
    return _add_at_index if is_integer_type(direction) else _add_band


@register_overload(_select_addition)
def add_direction(weights: Floats, direction: Band | int, amount: float) -> None:
    """Add `amount` times `direction`, which is a band or the index of one weight, to `weights`."""
    (_add_band if isinstance(direction, Band) else _add_at_index)(weights, direction, amount)
