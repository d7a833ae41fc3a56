"""SIMD row operations, and the feature layouts that use them."""

import numpy as np
import pytest
from hypothesis import assume, given, settings
from hypothesis import strategies as st
from scipy import sparse

import sa_rl
from sa_rl._jit import compile_cached
from sa_rl._jit.vectors import add_scaled_row, compute_dot_product, compute_row_maximum, slice_row
from sa_rl.agents import QLearning
from sa_rl.engine.update import feature_rows
from sa_rl.engine.update.feature_rows import (
    DenseFeatures,
    add_direction,
    compute_feature_product,
    get_band,
)
from sa_rl.training.feature_tables import build_kernel_features


@compile_cached
def apply_row_operations(weights, start, operand):
    row = slice_row(weights, start, len(operand))
    product = compute_dot_product(row, operand)
    results = product, compute_row_maximum(row, None), compute_row_maximum(row, operand)
    add_scaled_row(row, 3.0, operand)
    return results


@pytest.mark.parametrize("length", [*range(1, 18), 31, 64, 135])
def test_row_operations_match_numpy_and_stay_within_the_row(length):
    rng = np.random.default_rng(length)
    weights, operand = rng.integers(-99, 0, length + 20) * 1.0, rng.integers(-9, 9, length) * 1.0
    weights[:3] = weights[3 + length :] = 1e6
    row, expected_weights = weights[3 : 3 + length].copy(), weights.copy()
    expected_weights[3 : 3 + length] += 3 * operand
    expected = row @ operand, row.max(), (row + operand).max()
    assert apply_row_operations(weights, 3, operand) == expected
    assert np.array_equal(weights, expected_weights)


@settings(derandomize=True, deadline=None, max_examples=200)
@given(st.integers(1, 6), st.integers(1, 12), st.integers(1, 12), st.integers(0, 2**32))
def test_every_layout_represents_the_feature_matrix_exactly(n_rows, n_columns, width, seed):
    rng = np.random.default_rng(seed)
    offsets = np.arange(n_columns) - rng.integers(n_columns, size=(n_rows, 1))
    matrix = rng.integers(-1, 3, offsets.shape) * ((offsets >= 0) & (offsets < width)) * 1.0
    assume(matrix.any())
    weights = rng.integers(9, size=n_columns) * 1.0
    for convert_matrix in np.asarray, sparse.csr_array:
        layout = build_kernel_features(convert_matrix(matrix), False)
        is_dense = isinstance(layout, DenseFeatures)
        layouts = (layout, None) if is_dense else (None, layout)
        for entry, row in enumerate(matrix):
            assert compute_feature_product(*layouts, weights, np.uint64(entry)) == row @ weights
            if is_dense:
                result = weights.copy()
                add_direction(result, get_band(layout, entry), 2.0)
                assert np.array_equal(result, weights + 2 * row)


@pytest.mark.parametrize("n_actions", [2, 6])
def test_state_features_are_stored_once_for_all_actions(n_actions):
    model, features = sa_rl.envs.garnet(9, n_actions, 2), sa_rl.RandomFeatures(5)
    dense = QLearning(model, features=features).resolved.estimate.dense
    assert dense.rows["values"].shape == (9, 5)


@pytest.mark.parametrize("n_actions", [4, 11], ids=["unrolled", "not unrolled"])
def test_deduplicated_features_give_bitwise_equal_weights(monkeypatch, n_actions):
    def train_agent():
        model = sa_rl.envs.garnet(9, n_actions, 2, seed=0)
        features = sa_rl.RandomFeatures(3, seed=0)
        return QLearning(model, gamma=0.9, features=features, seed=0).learn(3000)

    agent = train_agent()
    monkeypatch.setattr(feature_rows, "_has_repeated_bands", lambda *_: False)
    reference = train_agent()
    row_count = len(agent.resolved.estimate.dense.rows)
    assert len(reference.resolved.estimate.dense.rows) == n_actions * row_count
    assert np.array_equal(agent.weights, reference.weights)


def test_rows_that_differ_by_action_are_not_deduplicated():
    matrix = np.tile(np.kron(np.eye(3), [1.0, 2.0]), (4, 1))
    matrix[7, 3] = 5.0
    layout, weights = build_kernel_features(matrix, False), np.arange(6.0)
    values = [compute_feature_product(layout, None, weights, np.uint64(row)) for row in range(12)]
    assert values == list(matrix @ weights)
