"""Convert the `features` setting to one row of features for each entry of the table."""

import copy
from collections.abc import Callable
from typing import Any

import numpy as np
from gymnasium import spaces
from scipy import sparse

from sa_rl._util.types import Floats, Ints
from sa_rl.engine.sources.observations import build_sparse_features
from sa_rl.engine.update.feature_rows import DenseFeatures, SparseFeatures, build_dense_features
from sa_rl.features import MAX_FEATURE_COUNT, Encoder, Features
from sa_rl.mdp.spaces import SpaceIndex

_NORM_SAMPLE_COUNT = 256
_DENSE_FRACTION = 0.2  # The fraction of nonzero features above which dense rows are faster.
_MAX_BLOCK_COUNT = 32  # A trace on dense rows updates every weight, so their count is bounded.


def build_feature_matrix(features: Any, states: SpaceIndex, block_count: int) -> Any:
    """Return a dense or CSR matrix with `block_count` rows per state: one per action, or one.

    Features of the state alone are repeated in a block of columns for each action.
    """
    n_states = states.size
    matrix = features.build_matrix(n_states) if isinstance(features, Features) else features
    if matrix is None or callable(matrix):
        return _tabulate_encoder(
            build_entry_encoder(features, states.space, block_count), states, block_count
        )
    if sparse.issparse(matrix):
        matrix = sparse.csr_array(matrix, dtype=np.float64, copy=True)
        matrix.check_format()
        matrix.sum_duplicates()
    else:
        matrix = _convert_to_floats(
            matrix, "features must be a matrix, or a function of the observation"
        )
        if matrix.ndim == 3 and matrix.shape[:2] == (n_states, block_count):
            matrix = matrix.reshape(n_states * block_count, -1)
        matrix = matrix[:, None] if matrix.ndim == 1 else matrix
    if matrix.ndim != 2 or matrix.shape[0] not in (n_states, n_states * block_count):
        pairs = f", or for each of the {n_states * block_count} pairs" if block_count > 1 else ""
        raise ValueError(
            f"features must have a row for each of the {n_states} states{pairs}, got shape "
            f"{matrix.shape}."
        )
    if matrix.shape[0] < n_states * block_count:
        matrix = _repeat_for_each_action(sparse.csr_array(matrix), block_count)
    return _validate_matrix(matrix)


def _repeat_for_each_action(matrix: Any, block_count: int) -> Any:
    n_states, width = matrix.shape
    states, actions = np.divmod(np.arange(n_states * block_count), block_count)
    rows = matrix[states]
    columns = rows.indices + np.repeat(actions * width, np.diff(rows.indptr))
    return sparse.csr_array((rows.data, columns, rows.indptr), (len(states), block_count * width))


def _validate_matrix(matrix: Any) -> Any:
    if sparse.issparse(matrix):
        matrix = sparse.csr_array(matrix)
        matrix.eliminate_zeros()
    values = matrix.data if sparse.issparse(matrix) else matrix
    if not np.isfinite(values).all():
        raise ValueError(
            "features contains NaN or an infinite value. "
            f"Expected finite numbers, got {values[~np.isfinite(values)][0]}."
        )
    if not values.any():
        raise ValueError(
            "features is zero everywhere, so no value can be represented. "
            f"Expected a nonzero entry in the matrix of shape {matrix.shape}."
        )
    is_dense = np.count_nonzero(values) > _DENSE_FRACTION * matrix.shape[0] * matrix.shape[1]
    if sparse.issparse(matrix):
        return matrix.toarray() if is_dense else matrix
    return np.ascontiguousarray(matrix) if is_dense else sparse.csr_array(matrix)


def _tabulate_encoder(encoder: Encoder, states: SpaceIndex, block_count: int) -> Any:
    shape = states.size, block_count, encoder.width
    if np.prod(shape, dtype=float) > MAX_FEATURE_COUNT:
        raise ValueError(
            f"{states.size:,} states with {block_count * encoder.width:,} features each exceed the "
            f"limit of {MAX_FEATURE_COUNT:,}. Pass a sparse matrix as features."
        )
    columns, values = np.zeros(shape, np.int64), np.zeros(shape)
    for state in range(states.size):
        columns[state], values[state] = encoder.encode(states.get_element(state))
    rows = states.size * block_count
    parts = values.ravel(), columns.ravel(), np.arange(rows + 1) * encoder.width
    return _validate_matrix(sparse.csr_array(parts, shape=(rows, encoder.size)))


def build_entry_encoder(features: Any, space: spaces.Space[Any], block_count: int) -> Encoder:
    """Return an encoder whose columns and values broadcast to the shape (block_count, width)."""
    if isinstance(features, Features):
        return _repeat_encoder(features.build_encoder(space), block_count)
    if not callable(features):
        raise TypeError(
            f"A matrix cannot hold the features of {space}, which has too many observations. Pass "
            "a function of the observation, sa_rl.TileCoding() or sa_rl.RandomFeatures(n)."
        )
    shape = np.shape(_evaluate_features(features, _sample_observations(space, 1)[0]))
    if len(shape) > 2 or (len(shape) == 2 and shape[0] != block_count) or 0 in shape:
        per_action = f", or one for each of the {block_count} actions" if block_count > 1 else ""
        raise ValueError(f"features must return a vector{per_action}, got shape {shape}.")
    columns = np.arange(shape[-1])

    def encode_observation(observation: Any) -> tuple[Ints, Floats]:
        values = _evaluate_features(features, observation)
        if values.shape != shape or not np.isfinite(values).all():
            raise ValueError(
                f"features must always return finite numbers of the shape {shape}, got "
                f"{values} for {observation}."
            )
        return columns, values

    encoder = Encoder(len(columns), len(columns), encode_observation)
    return encoder if len(shape) == 2 else _repeat_encoder(encoder, block_count)


def _repeat_encoder(encoder: Encoder, block_count: int) -> Encoder:
    shifts = np.arange(block_count)[:, None] * encoder.size

    def encode_observation(observation: Any) -> tuple[Ints, Floats]:
        columns, values = encoder.encode(observation)
        return columns + shifts, values

    return Encoder(encoder.size * block_count, encoder.width, encode_observation)


def _evaluate_features(features: Callable[[Any], Any], observation: Any) -> Floats:
    return np.atleast_1d(_convert_to_floats(features(observation), "features must return numbers"))


def _convert_to_floats(candidate: Any, requirement: str) -> Floats:
    try:
        return np.array(candidate, dtype=np.float64)
    except (TypeError, ValueError) as error:
        raise TypeError(f"{requirement}, got {type(candidate).__name__}: {error}") from error


def _sample_observations(space: spaces.Space[Any], count: int) -> list[Any]:
    space = copy.deepcopy(space)  # The user's space must keep its random state.
    space.seed(0)
    return [space.sample() for _ in range(count)]


def compute_squared_norms(matrix: Any) -> Floats:
    """Return the squared Euclidean norm of each row of `matrix`."""
    return np.asarray((matrix * matrix).sum(axis=1)).ravel()


def estimate_max_squared_norm(encoder: Encoder, space: spaces.Space[Any]) -> float:
    """Return the maximum squared feature norm of `encoder` on random samples of `space`."""
    squares = (
        np.square(encoder.encode(sample)[1])
        for sample in _sample_observations(space, _NORM_SAMPLE_COUNT)
    )
    return max(float(square.sum(axis=-1).max()) for square in squares) or 1.0


def build_kernel_features(matrix: Any, per_visit: bool) -> DenseFeatures | SparseFeatures:
    """Return `matrix` in the kernels' format. Only sparse rows count visits for each weight."""
    if not sparse.issparse(matrix):
        if matrix.all() if per_visit else matrix[:, [0, -1]].all(axis=1).any():
            return build_dense_features(matrix)
        matrix = sparse.csr_array(matrix)
    if not per_visit:
        matrix = matrix if matrix.has_sorted_indices else matrix.sorted_indices()
        (n_rows, n_columns), counts = matrix.shape, np.diff(matrix.indptr)
        first_columns = np.full(n_rows, n_columns, np.int64)
        first_columns[counts > 0] = matrix.indices[matrix.indptr[:-1][counts > 0]]
        last_columns = matrix.indices[matrix.indptr[1:][counts > 0] - 1]
        width = int((last_columns - first_columns[counts > 0]).max()) + 1
        if matrix.nnz > _DENSE_FRACTION * n_rows * width and n_columns <= _MAX_BLOCK_COUNT * width:
            first_columns = np.minimum(first_columns, n_columns - width)
            shifted_parts = (
                matrix.data,
                matrix.indices - np.repeat(first_columns, counts),
                matrix.indptr,
            )
            return build_dense_features(
                sparse.csr_array(shifted_parts, (n_rows, width)).toarray(), first_columns
            )
    return build_sparse_features(matrix.indptr, matrix.indices, matrix.data)
