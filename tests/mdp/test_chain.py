"""The sampling chain, compared with the explicit chain on (state, elapsed steps)."""

from dataclasses import replace

import numpy as np
import pytest
from chain_problems import (
    CHAIN_TYPES,
    build_problem,
    build_product_chain,
    compute_distribution_and_deviation,
    draw_random_policy,
    enumerate_steps,
)

from sa_rl.envs import garnet
from sa_rl.mdp.chain import SamplingChain
from sa_rl.mdp.model import FiniteMDP
from sa_rl.mdp.policies import build_uniform_policy
from sa_rl.sa import markov
from sa_rl.sa.operator import NotApplicable


def build_uniform_chain(model, sampling="trajectory"):
    return SamplingChain(model, build_uniform_policy(model.legal), sampling)


def build_deterministic_model(targets, **options):
    states = np.arange(len(targets))
    return FiniteMDP.from_outcomes(states, 0, 1.0, targets, 1.0, **options)


@pytest.fixture(params=[(kind, seed) for kind in CHAIN_TYPES for seed in range(3)], ids=str)
def chain(request):
    model = build_problem(*request.param, n_states=6)
    return SamplingChain(model, draw_random_policy(model, request.param[1]))


def test_chain_statistics_match_the_explicit_chain(chain):
    product_states, matrix = build_product_chain(chain.mdp, chain.behavior)
    distribution, deviation = compute_distribution_and_deviation(matrix)
    state_indicators = np.eye(6)[[state for state, _ in product_states]]
    np.testing.assert_allclose(chain.state_frequencies, distribution @ state_indicators, atol=1e-12)
    sizes = np.abs(deviation @ state_indicators)
    assert chain.poisson_constant == pytest.approx(sizes.sum(axis=1).max())
    np.testing.assert_allclose(chain.deviation_peaks, sizes.max(axis=0), atol=1e-10)
    assert chain.period == markov.compute_period(matrix)
    for alpha in (0.25, 1e-3):
        exact = markov.compute_mixing_time(matrix, alpha)
        assert exact <= chain.mixing_time(alpha) <= exact + (chain.time_limit or 0)


@pytest.mark.parametrize("per_pair", [False, True])
def test_hitting_and_return_times_match_a_dense_solve(chain, per_pair):
    product_states, _ = build_product_chain(chain.mdp, chain.behavior)
    entries = np.flatnonzero(chain.visited_pairs if per_pair else chain.visited_states)
    for entry, *actual in zip(
        entries, *chain.compute_hitting_times(entries, per_pair), strict=True
    ):
        miss_matrix, hit_matrix = np.zeros((2, len(product_states), len(product_states)))
        for origin, product_state in enumerate(product_states):
            for probability, (state, action, *_), successor in enumerate_steps(
                chain.mdp, chain.behavior, product_state
            ):
                is_hit = entry == (2 * state + action if per_pair else state)
                (hit_matrix if is_hit else miss_matrix)[
                    origin, product_states.index(successor)
                ] += probability
        hitting_times = np.linalg.solve(
            np.eye(len(product_states)) - miss_matrix, np.ones(len(product_states))
        )
        hit_matrix = hit_matrix[hit_matrix.any(axis=1)]
        returns = hit_matrix @ hitting_times / hit_matrix.sum(axis=1)
        np.testing.assert_allclose(
            actual, [hitting_times.max(), returns.min(), returns.max()], rtol=1e-8
        )


def test_regeneration_time_bounds_the_poisson_constant(chain, monkeypatch):
    exact, peaks = chain.poisson_constant, chain.deviation_peaks
    monkeypatch.setattr(markov, "MAX_DEVIATION_STATES", 2)
    large_chain = SamplingChain(chain.mdp, chain.behavior)
    assert large_chain.deviation_rows == 0
    assert exact < large_chain.poisson_constant < 30 * exact
    assert (large_chain.deviation_peaks >= peaks).all()


@pytest.mark.parametrize("episodic", [False, True])
def test_large_chain_frequencies_are_stationary(episodic):
    model = garnet(900, 2, 4, seed=0)
    model = replace(model, terminated=(model.next_state < 30) & episodic)
    chain = build_uniform_chain(model)
    distribution, moves = chain.state_frequencies, chain.transitions
    restarts = (distribution @ (1 - moves.sum(axis=1))) * model.start
    np.testing.assert_allclose(distribution @ moves + restarts, distribution, atol=1e-14)
    assert distribution.sum() == pytest.approx(1)


def test_visited_states_depend_on_the_sampling_mode():
    model = build_deterministic_model([1, 2, 3, 2, 0], start=0)
    assert build_uniform_chain(model).visited_states.tolist() == [0, 0, 1, 1, 0]
    assert build_uniform_chain(model).period == 2
    limited = replace(model, time_limit=3)
    assert build_uniform_chain(limited).visited_states.tolist() == [1, 1, 1, 0, 0]
    assert build_uniform_chain(limited).period == 3
    assert build_uniform_chain(limited, "iid").state_frequencies == pytest.approx(
        [1 / 3] * 3 + [0] * 2
    )
    assert build_uniform_chain(limited, "synchronous").state_frequencies.tolist() == [1, 1, 1, 1, 0]


def test_multichain_error_names_two_recurrent_states():
    chain = build_uniform_chain(build_deterministic_model([0, 1], state_labels=["left", "right"]))
    assert chain.visited_states.all()
    with pytest.raises(NotApplicable, match="state left and state right never reach"):
        _ = chain.state_frequencies


def test_unreached_time_limit_preserves_the_frequencies():
    model = build_problem("episodic")
    unlimited_chain, limited = (
        build_uniform_chain(model),
        build_uniform_chain(replace(model, time_limit=10**9)),
    )
    np.testing.assert_allclose(limited.pair_frequencies, unlimited_chain.pair_frequencies)
    assert limited.poisson_constant >= unlimited_chain.poisson_constant
