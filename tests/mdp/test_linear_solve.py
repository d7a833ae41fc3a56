"""The sparse solver, compared with LAPACK on chains that exercise each of its methods."""

from functools import cache

import numpy as np
import pytest
from scipy import sparse

from sa_rl.mdp.linear_solve import LinearSystem, solve_linear


def build_transition_matrix(successors, seed=0):
    size, width = successors.shape
    weights = np.random.default_rng(seed).dirichlet(np.full(width, 5.0), size)
    rows = weights.ravel(), successors.ravel(), np.arange(size + 1) * width
    return sparse.csr_array(rows, shape=(size, size))


@cache
def build_chains(side=30):
    size, rng = side * side, np.random.default_rng(0)
    state = np.arange(size)[:, None]
    ring = build_transition_matrix((state + np.array([-1, 0, 1])) % size)
    order = rng.permutation(size)
    row, column = np.divmod(state, side)
    grid = (row + np.array([0, 0, 1, -1])) % side * side + (column + np.array([1, -1, 0, 0])) % side
    clusters = build_transition_matrix(state // 100 * 100 + rng.integers(100, size=(size, 4)))
    return {
        "random": build_transition_matrix(rng.integers(size, size=(size, 5))),
        "ring": ring,
        "shuffled ring": ring[order][:, order],
        "cycle": build_transition_matrix(order[:, None]),
        "restart": build_transition_matrix(np.hstack([np.minimum(state + 1, size - 1), 0 * state])),
        "torus": build_transition_matrix(grid),
        "clusters": 0.9999 * clusters
        + 0.0001 * build_transition_matrix(rng.integers(size, size=(size, 1))),
        "empty": sparse.csr_array((size, size)),
    }


@pytest.mark.parametrize("name", build_chains())
@pytest.mark.parametrize("gamma", [0.5, 0.99, 0.999999])
@pytest.mark.parametrize("transposed", [False, True])
def test_solution_matches_a_dense_solve(name, gamma, transposed):
    matrix = gamma * (build_chains()[name].T if transposed else build_chains()[name])
    size = matrix.shape[0]
    b = np.column_stack([np.random.default_rng(1).random(size), np.eye(size)[7], np.zeros(size)])
    expected = np.linalg.solve(np.eye(size) - matrix.toarray(), b)
    tolerance = 1e-12 / (1 - gamma) * np.abs(expected).max(axis=0)
    assert (np.abs(solve_linear(matrix, b) - expected) <= tolerance).all()


def test_noncontractive_system_is_solved():
    rng = np.random.default_rng(2)
    matrix = 3 * sparse.random_array((300, 300), density=0.02, rng=rng) + sparse.eye_array(300, k=1)
    b = rng.normal(size=300)
    expected = np.linalg.solve(np.eye(300) - matrix.toarray(), b)
    np.testing.assert_allclose(solve_linear(matrix, b), expected, rtol=1e-7, atol=1e-9)


@pytest.mark.parametrize("size", [3, 300])
def test_singular_system_raises_linalg_error(size):
    with pytest.raises(np.linalg.LinAlgError):
        solve_linear(sparse.eye_array(size), np.ones(size))


def test_tolerance_bounds_the_residual_and_guess_is_unchanged():
    matrix, b, guess = 0.99 * build_chains()["random"], np.linspace(0, 1, 900), np.ones(900)
    x = LinearSystem(matrix).solve(b, guess, tolerance=1e-3)
    assert 1e-8 < np.abs(b + matrix @ x - x).max() <= 1e-3
    assert (guess == 1).all()
