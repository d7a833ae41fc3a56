import numpy as np
import pytest
import quantecon
from hypothesis import given, settings
from hypothesis import strategies as st
from scipy import sparse

from sa_rl.sa import markov
from sa_rl.sa.operator import NotApplicable


def build_two_state_chain(p, q):
    return np.array([[1 - p, p], [q, 1 - q]])


@settings(derandomize=True, deadline=None, max_examples=60)
@given(st.integers(0, 10**6), st.integers(1, 8))
def test_classes_period_and_distribution_match_quantecon(seed, size):
    rng = np.random.default_rng(seed)
    matrix = np.zeros((size, size))
    for row in matrix:
        row[rng.choice(size, rng.integers(1, 3))] = rng.uniform(0.1, 1)
    matrix /= matrix.sum(axis=1, keepdims=True)
    reference, labels = quantecon.MarkovChain(matrix), markov.label_recurrent_classes(matrix)
    classes = {tuple(np.flatnonzero(labels == label)) for label in range(labels.max() + 1)}
    assert classes == {tuple(states) for states in reference.recurrent_classes}
    if len(classes) > 1:
        with pytest.raises(NotApplicable, match="never reach each other"):
            markov.compute_stationary_distribution(matrix)
    else:
        distribution = markov.compute_stationary_distribution(matrix)
        np.testing.assert_allclose(distribution @ matrix, distribution, atol=1e-14)
        assert distribution.sum() == pytest.approx(1)
        assert markov.compute_period(matrix) == reference.period


def test_two_state_chain_matches_closed_forms():
    matrix = build_two_state_chain(0.03, 0.01)
    np.testing.assert_allclose(markov.compute_stationary_distribution(matrix), [0.25, 0.75])
    assert markov.compute_poisson_constant(matrix) == pytest.approx(2 * 0.75 / 0.04)
    np.testing.assert_allclose(markov.compute_hitting_times(matrix, 0), [0, 100])
    for alpha in (0.5, 0.25, 1e-3, 1e-20):
        assert markov.compute_mixing_time(matrix, alpha) == np.ceil(
            np.log(alpha / 0.75) / np.log(0.96)
        )


def test_cycle_has_infinite_mixing_time_and_finite_poisson_constant():
    cycle = np.roll(np.eye(8), 1, axis=1)
    assert markov.compute_period(cycle) == 8
    assert markov.compute_mixing_time(cycle, 0.25) == np.inf
    assert markov.compute_poisson_constant(cycle) == pytest.approx(2)


@pytest.mark.parametrize("size", [100, 700])
def test_queue_has_geometric_stationary_distribution(size):
    arrival_probability = 0.1 if size == 100 else 0.49
    matrix = sparse.diags_array(
        [1 - arrival_probability, arrival_probability], offsets=[-1, 1], shape=(size, size)
    ).tolil()
    matrix[0, 0], matrix[-1, -1] = 1 - arrival_probability, arrival_probability
    distribution = (arrival_probability / (1 - arrival_probability)) ** np.arange(size)
    np.testing.assert_allclose(
        markov.compute_stationary_distribution(matrix), distribution / distribution.sum(), rtol=1e-8
    )
