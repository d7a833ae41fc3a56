"""The linear system that LSTD and Zap Q-learning accumulate from samples, and its solver.

A sample with features φ, next features φ' and a target y adds φ(φ − γφ')ᵀ to the matrix and φy to
the vector.
"""

from typing import Any, NamedTuple

import numpy as np

from sa_rl._jit import kernel
from sa_rl._util.stored_keys import declare_stored_keys
from sa_rl._util.types import Floats
from sa_rl.engine.update.estimate import EstimateState, end_update
from sa_rl.engine.update.feature_rows import (
    Band,
    DenseFeatures,
    SparseFeatures,
    add_direction,
    get_band,
)
from sa_rl.mdp.limits import TooLarge

MAX_WEIGHT_COUNT = 4096
"""The maximum number of weights, at which one matrix takes 134 MB."""

_MIN_SPARSE_SIZE, _MAX_SPARSE_DENSITY = 400, 0.01


@declare_stored_keys(matrix="matrix", vector="vector")
class SampleSums(NamedTuple):
    matrix: Floats
    """The d × d matrix, flattened by rows."""
    vector: Floats


def create_sample_sums(name: str, estimate: EstimateState) -> SampleSums:
    """Return zero sums for `estimate`, after validating that the agent `name` can use it."""
    size = len(estimate.read)
    if size > MAX_WEIGHT_COUNT:
        raise TooLarge(
            f"{name} stores a matrix with a row and a column for each weight, and the limit is "
            f"{MAX_WEIGHT_COUNT:,} weights, got {size:,}. Use fewer features, or an agent such as "
            "TDLambda, QLearning or CertaintyEquivalence."
        )
    if estimate.lag is not None:
        raise ValueError(f"{name} already averages its samples, got polyak=True. Omit polyak.")
    return SampleSums(np.zeros(size * size), np.zeros(size))


@kernel
def _add_outer_product(
    dense: DenseFeatures | None,
    sparse: SparseFeatures | None,
    array: Floats,
    row_length: int,
    entries: tuple[Any, Any],
    amount: float,
) -> None:
    """Add `amount` times the outer product of the features of two `entries` to `array`."""
    row_entry, column_entry = entries
    if dense is not None:
        left, right = get_band(dense, row_entry), get_band(dense, column_entry)
        for index in range(len(left.values)):
            start = (np.int64(left.start_column) + index) * row_length
            band = Band(right.values, start + np.int64(right.start_column))
            add_direction(array, band, amount * left.values[index])
    elif sparse is not None:
        offsets, columns, values = sparse
        for i in range(offsets[row_entry], offsets[row_entry + np.uint64(1)]):
            start, scale = np.int64(columns[i]) * row_length, amount * values[i]
            for j in range(offsets[column_entry], offsets[column_entry + np.uint64(1)]):
                array[start + np.int64(columns[j])] += scale * values[j]
    else:
        array[row_entry * np.uint64(row_length) + column_entry] += amount


@kernel
def _add_features(
    dense: DenseFeatures | None, sparse: SparseFeatures | None, array: Floats, entry: Any, y: float
) -> None:
    if dense is not None:
        add_direction(array, get_band(dense, entry), y)
    elif sparse is not None:
        for index in range(sparse.offsets[entry], sparse.offsets[entry + np.uint64(1)]):
            array[sparse.columns[index]] += y * sparse.values[index]
    else:
        array[entry] += y


@kernel
def add_sample(
    estimate: EstimateState, sums: SampleSums, entry: int, next_entry: int, gamma: float, y: float
) -> None:
    """Add one sample to `sums`, and count an update. `gamma` is 0 after termination."""
    dense, sparse, size, row = estimate.dense, estimate.sparse, len(sums.vector), np.uint64(entry)
    _add_outer_product(dense, sparse, sums.matrix, size, (row, row), 1.0)
    if gamma:
        _add_outer_product(dense, sparse, sums.matrix, size, (row, np.uint64(next_entry)), -gamma)
    _add_features(dense, sparse, sums.vector, row, y)
    end_update(estimate, y)


def solve_regularized(flat_matrix: Floats, vector: Floats, ridge: float) -> Floats:
    """Solve `flat_matrix` · x = `vector`, with the relative diagonal regularization `ridge`.

    The result is 0 for a weight that has no sample, and the scale of each feature has no effect.
    """
    size = len(vector)
    matrix = flat_matrix.reshape(size, size)
    diagonal = np.abs(matrix.diagonal())
    shift = np.where(diagonal > 0, ridge * diagonal, 1.0)
    if size < _MIN_SPARSE_SIZE or np.count_nonzero(matrix) > _MAX_SPARSE_DENSITY * matrix.size:
        return np.asarray(np.linalg.solve(matrix + np.diag(shift), vector), np.float64)
    from scipy import sparse
    from scipy.sparse.linalg import spsolve

    indices = np.flatnonzero(flat_matrix != 0)
    sparse_matrix = sparse.csc_array((flat_matrix[indices], divmod(indices, size)), matrix.shape)
    return np.asarray(spsolve(sparse_matrix + sparse.diags_array(shift), vector))
