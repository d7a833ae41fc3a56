"""Gain and bias, against published numbers, linear programming and closed forms."""

from math import comb

import numpy as np
import pytest
from planning_cases import (
    build_dense_arrays,
    build_deterministic_outcome,
    build_forest,
    build_model_from_table,
    build_random_model,
)
from scipy.optimize import linprog

import sa_rl
from sa_rl.envs import garnet
from sa_rl.mdp.average import compute_start_gain, evaluate_average, solve_average


@pytest.mark.parametrize(
    ("table", "message"),
    [
        (
            [[build_deterministic_outcome(0, 1)], [build_deterministic_outcome(1, 2)]],
            r"multichain.*state 0 and state 1",
        ),
        (
            [
                [build_deterministic_outcome(0, 2), build_deterministic_outcome(1)],
                [build_deterministic_outcome(1, 1)],
            ],
            "multichain: the gain is 2 from state 0 but 1",
        ),
    ],
)
def test_multichain_model_raises_value_error(table, message):
    with pytest.raises(ValueError, match=message):
        solve_average(build_model_from_table(table))


def test_multichain_policy_raises_value_error():
    with pytest.raises(ValueError, match="multichain: under this policy"):
        evaluate_average(
            build_model_from_table(
                [
                    [build_deterministic_outcome(0, 1), build_deterministic_outcome(1)],
                    [build_deterministic_outcome(1, 2), build_deterministic_outcome(0)],
                ]
            ),
            [0, 0],
        )


def test_episodic_model_raises_value_error():
    with pytest.raises(ValueError, match="never end"):
        solve_average("FrozenLake-v1")


def test_forest_gain_matches_the_closed_form():
    assert solve_average(build_forest()).gain == pytest.approx(3.24)


def test_access_control_gain_matches_the_published_value():
    def list_outcomes(free_count, reward):
        busy_count = 10 - free_count
        return [
            (
                comb(busy_count, k) * 0.06**k * 0.94 ** (busy_count - k) / 4,
                4 * (free_count + k) + rank,
                reward,
                False,
            )
            for k in range(busy_count + 1)
            for rank in range(4)
        ]

    queue = [
        [list_outcomes(free_count, 0), list_outcomes(free_count - 1, 2**rank) if free_count else []]
        for free_count in range(11)
        for rank in range(4)
    ]
    assert solve_average(build_model_from_table(queue)).gain == pytest.approx(2.747642, abs=1e-6)


def test_periodic_chain_has_exact_gain_and_bias():
    solution = solve_average(
        build_model_from_table(
            [
                [build_deterministic_outcome(1, 3)],
                [build_deterministic_outcome(2)],
                [build_deterministic_outcome(0), build_deterministic_outcome(2, 0.9)],
            ]
        )
    )
    assert solution.gain == pytest.approx(1)
    np.testing.assert_allclose(solution.bias, [1, -1, 0], atol=1e-12)


def test_optimal_gain_matches_a_linear_program():
    solved_count = 0
    for seed in range(120):
        mdp = build_random_model(seed, n_states=6, ending=0)
        transition, reward = build_dense_arrays(mdp)
        drift, legal = (transition - np.eye(6)[:, None])[mdp.legal], mdp.legal
        states = np.eye(6)[np.nonzero(legal)[0]]
        # Minimize g in each state, subject to g ≥ Pg and g + h ≥ R + Ph.
        constraints = np.block([[drift, 0 * drift], [-states, drift]])
        upper_bounds = np.concatenate([0 * reward[legal], -reward[legal]])
        gain = linprog([1] * 6 + [0] * 6, constraints, upper_bounds, bounds=(None, None)).x[:6]
        try:
            solution = solve_average(mdp)
        except ValueError as error:
            assert "multichain" in str(error)
            reach = np.linalg.matrix_power(np.eye(6) + transition.sum(axis=1), 6) > 0
            assert np.ptp(gain) > 1e-6 or not reach.all(axis=0).any()
            continue
        solved_count += 1
        np.testing.assert_allclose(gain, solution.gain, atol=1e-8)
        np.testing.assert_allclose(solution.q.max(axis=1), solution.bias, atol=1e-9)
        assert compute_start_gain(mdp, solution.policy) == pytest.approx(solution.gain)
    assert solved_count > 80


@pytest.mark.parametrize("size", [30, 400])
def test_bias_is_the_sum_of_excess_rewards(size):
    mdp, policy = garnet(size, 3, 4, seed=1), np.full((size, 3), 1 / 3)
    transition, reward = (table.mean(axis=1) for table in build_dense_arrays(mdp))
    result = evaluate_average(mdp, policy)
    expected, next_reward = np.zeros(size), reward
    for _ in range(200):
        expected, next_reward = expected + next_reward - result.gain, transition @ next_reward
    np.testing.assert_allclose(result.bias, expected, atol=1e-9)


def test_gain_is_accurate_with_rarely_visited_states():
    size = 2000
    transitions = [[(0.25, min(n + 1, size - 1)), (0.75, max(n - 1, 0))] for n in range(size)]
    queue = build_model_from_table(
        [[[(*move, -n, False) for move in transitions[n]]] for n in range(size)]
    )
    # The length is geometric with ratio 1/3.
    assert solve_average(queue).gain == pytest.approx(-0.5)


@pytest.mark.parametrize(
    "uncertainty",
    [
        sa_rl.Contamination(0.2),
        sa_rl.TotalVariation(0.2),
        sa_rl.KullbackLeibler(0.1),
        sa_rl.ChiSquare(0.1),
        sa_rl.Wasserstein(0.3),
    ],
    ids=str,
)
def test_the_robust_gain_is_the_limit_of_robust_discounted_values(uncertainty):
    mdp, gap = garnet(8, 3, 5, seed=2), 1e-6
    solution = solve_average(mdp, uncertainty=uncertainty)
    discounted = sa_rl.solve(mdp, 1 - gap, uncertainty=uncertainty)
    np.testing.assert_allclose(gap * discounted.v, solution.gain, atol=1e-5)
    assert np.ptp(discounted.v - solution.bias) < 1e-4
    evaluation = evaluate_average(mdp, solution.policy, uncertainty=uncertainty)
    assert evaluation.gain == pytest.approx(solution.gain)
    assert evaluate_average(evaluation.worst_model, solution.policy).gain == pytest.approx(
        solution.gain
    )
