"""Exact values, against published numbers, QuantEcon and enumeration of policies."""

import itertools
from dataclasses import replace

import gymnasium as gym
import numpy as np
import pytest
from planning_cases import (
    build_dense_arrays,
    build_deterministic_outcome,
    build_forest,
    build_model_from_table,
    build_random_model,
    build_terminal_outcome,
)
from quantecon.markov import DiscreteDP

from sa_rl import evaluate, solve
from sa_rl.envs import garnet, river_swim
from sa_rl.mdp.solvers import discounted


@pytest.mark.parametrize(
    ("name", "options", "gamma", "expected"),
    [
        ("FrozenLake-v1", {}, 0.99, 0.542026),
        ("FrozenLake8x8-v1", {}, 0.99, 0.414640),
        ("CliffWalking-v1", {}, 0.99, -12.247898),
        ("CliffWalkingSlippery-v1", {}, 0.99, -46.352672),
        ("Taxi-v4", {}, 0.99, 6.327464),
        ("Taxi-v4", {"is_rainy": True}, 0.99, 2.247629),
        ("CliffWalking-v1", {}, 1, -13),
        ("Taxi-v4", {}, 1, 7.93),
        ("FrozenLake-v1", {}, 1, 14 / 17),
        ("FrozenLake8x8-v1", {}, 1, 1),
    ],
)
def test_gymnasium_start_values_match_the_reference(name, options, gamma, expected):
    env = gym.make(name, **options)
    solution = solve(env, gamma)
    assert solution.start_value == pytest.approx(expected, abs=1e-6)
    np.testing.assert_allclose(evaluate(env, solution.actions, gamma).q, solution.q, atol=1e-9)


def test_forest_values_match_the_reference():
    np.testing.assert_allclose(solve(build_forest(), 0.9).v, [26.244, 29.484, 33.484])


def test_solution_inherits_the_estimated_flag():
    estimated_model = replace(build_forest(), estimated=True)
    assert solve(estimated_model, 0.9).estimated
    assert evaluate(estimated_model, [0, 0, 0], 0.9).estimated
    assert not solve(build_forest(), 0.9).estimated


def test_gridworld_values_match_sutton_and_barto():
    def apply_move(row, column, down, right):
        if (row, column) in jumps:
            return build_deterministic_outcome(*jumps[row, column])
        inside = 0 <= row + down < 5 and 0 <= column + right < 5
        return (
            build_deterministic_outcome(5 * (row + down) + column + right)
            if inside
            else build_deterministic_outcome(5 * row + column, -1)
        )

    jumps, steps = {(0, 1): (21, 10), (0, 3): (13, 5)}, [(1, 0), (-1, 0), (0, 1), (0, -1)]
    grid = build_model_from_table(
        [[apply_move(*divmod(cell, 5), *step) for step in steps] for cell in range(25)]
    )
    uniform = evaluate(grid, np.full((25, 4), 0.25), 0.9)
    np.testing.assert_allclose(uniform.v[:5], [3.3, 8.8, 4.4, 5.3, 1.5], atol=0.05)
    np.testing.assert_allclose(solve(grid, 0.9).v[:5], [22, 24.4, 22, 19.4, 17.5], atol=0.05)


def test_illegal_actions_are_never_selected():
    mdp = build_model_from_table(
        [
            [[], build_deterministic_outcome(0, -1)],
            [build_terminal_outcome(1), build_deterministic_outcome(0)],
            [],
        ]
    )
    solution = solve(mdp, 0.9)
    np.testing.assert_allclose(solution.v, [-10, 1, 0])
    np.testing.assert_allclose(solution.q, [[-np.inf, -10], [1, -9], [-np.inf, -np.inf]])
    np.testing.assert_array_equal(solution.policy, [[0, 1], [1, 0], [0, 0]])


def build_maze(side, slip):
    def apply_move(cell, step):
        row, column = np.clip(np.add(divmod(cell, side), step), 0, side - 1)
        return cell if walls[row, column] else row * side + column

    walls = np.random.default_rng(0).random((side, side)) < 0.15
    steps, goal = [(1, 0), (0, 1), (-1, 0), (0, -1)], np.flatnonzero(~walls)[side * side // 3]
    return build_model_from_table(
        [
            [
                [
                    (
                        probability,
                        apply_move(cell, steps[direction % 4]),
                        float(cell == goal),
                        False,
                    )
                    for probability, direction in [(1 - slip, action), (slip, action + 1)]
                    if probability
                ]
                for action in range(4)
            ]
            for cell in range(side * side)
        ]
    )


@pytest.mark.parametrize("gamma", [0, 0.9, 0.9999])
@pytest.mark.parametrize(
    "build_mdp",
    [
        lambda: garnet(50, 4, 3, seed=0),
        lambda: garnet(1100, 3, 5, seed=1),
        lambda: garnet(1100, 3, 1, seed=2),
        lambda: build_maze(33, 0.3),
        lambda: build_maze(20, 0),
    ],
)
def test_optimal_values_match_quantecon(build_mdp, gamma):
    mdp = build_mdp()
    transition, reward = build_dense_arrays(mdp)
    reference, solution = DiscreteDP(reward, transition, gamma), solve(mdp, gamma)
    # The values are a fixed point of QuantEcon's Bellman operator, and equal its policy evaluation.
    tolerance = 2e-10 * np.abs(solution.v).max()
    np.testing.assert_allclose(
        reference.bellman_operator(solution.v), solution.v, 0, tolerance * (1 - gamma)
    )
    np.testing.assert_allclose(
        reference.evaluate_policy(solution.actions), solution.v, 0, tolerance
    )
    np.testing.assert_allclose(evaluate(mdp, solution.policy, gamma).q, solution.q, 0, tolerance)


def compute_discounted_limit(mdp, policy):
    transition, reward = build_dense_arrays(mdp)
    matrix, policy_reward = (
        np.einsum("sa,sat->st", policy, transition),
        (policy * reward).sum(axis=1),
    )
    gamma = 1 - 2.0**-22  # Closer to 1, rounding error dominates where two gains cancel.
    v = np.linalg.solve(np.eye(len(policy_reward)) - gamma * matrix, policy_reward)
    q = np.where(mdp.legal, reward + gamma * transition @ v, -np.inf)
    return [np.where(np.abs(x) > 1e3, np.copysign(np.inf, x), x) for x in (v, q)]


def list_deterministic_policies(mdp):
    choices = itertools.product(*map(np.flatnonzero, mdp.legal))
    return [np.eye(mdp.n_actions)[list(actions)] for actions in choices]


def test_undiscounted_evaluation_is_the_limit_of_discounted():
    for seed in range(40):
        mdp = build_random_model(seed, n_states=5, ending=0.1)
        for policy in [
            *list_deterministic_policies(mdp)[::9],
            mdp.legal / mdp.legal.sum(1)[:, None],
        ]:
            result, (v, q) = evaluate(mdp, policy, 1), compute_discounted_limit(mdp, policy)
            np.testing.assert_allclose(result.v, v, rtol=1e-4, atol=1e-4)
            np.testing.assert_allclose(result.q, q, rtol=1e-4, atol=1e-4)


def test_undiscounted_optimum_is_the_best_of_all_policies():
    solved_count = 0
    for seed in range(200):
        mdp = build_random_model(seed, rewards=(-np.pi, -np.e, 0, 0, 0, 1))
        values = [compute_discounted_limit(mdp, x)[0] for x in list_deterministic_policies(mdp)]
        expected = np.max(values, axis=0)
        if np.isposinf(expected).any():
            with pytest.raises(ValueError, match="unbounded"):
                solve(mdp, 1)
        elif (
            np.isfinite(expected).all() or mdp.mean_reward.max() <= 0 < np.isfinite(expected).sum()
        ):
            solution, solved_count = solve(mdp, 1), solved_count + 1
            np.testing.assert_allclose(solution.v, expected, atol=1e-4)
            np.testing.assert_allclose(evaluate(mdp, solution.policy, 1).v, solution.v, atol=1e-9)
    assert solved_count > 80


def test_nonterminating_policy_has_the_limit_value():
    assert evaluate("CliffWalking-v1", np.zeros(48, int), 1).start_value == -np.inf
    assert evaluate("FrozenLake-v1", np.full(16, 3), 1).start_value == 0
    assert evaluate("Taxi-v4", np.zeros(500, int), 1).start_value == -np.inf


def test_tiny_probability_of_infinite_cost_gives_infinite_value():
    mdp = build_model_from_table(
        [
            [[(1e-200, 1, 0, False), (1, 0, 5, True)], build_terminal_outcome(1)],
            [build_deterministic_outcome(1, -1e-9)],
        ],
        start=0,
    )
    assert evaluate(mdp, [0, 0], 1).start_value == -np.inf
    np.testing.assert_array_equal(solve(mdp, 1).v, [1, -np.inf])


def test_tied_actions_do_not_create_a_cycle():
    mdp = build_model_from_table(
        [
            [build_deterministic_outcome(0), build_deterministic_outcome(1)],
            [build_deterministic_outcome(0), build_terminal_outcome(1)],
        ]
    )
    np.testing.assert_array_equal(solve(mdp, 1).actions, [1, 1])


def test_long_corridor_value_matches_the_closed_form():
    def list_outcomes(cell, right):
        forward_outcome = (right, min(cell + 1, size - 1), -1, cell == size - 1)
        return [forward_outcome, (1 - right, max(cell - 1, 0), -1, False)]

    size = 3000
    solution = solve(
        build_model_from_table(
            [[list_outcomes(cell, 0.1), list_outcomes(cell, 0.6)] for cell in range(size)]
        ),
        1,
    )
    assert solution.v[0] == pytest.approx(-(size / 0.2 - 0.4 / 0.2**2))  # The gambler's ruin.


@pytest.mark.parametrize(
    ("gamma", "error", "message"),
    [
        (1.01, ValueError, "gamma must lie in"),
        (np.nan, ValueError, "gamma must lie in"),
        ("0.9", TypeError, "number"),
        (1, ValueError, "solve_average"),
    ],
)
def test_invalid_gamma_raises_an_error(gamma, error, message):
    with pytest.raises(error, match=message):
        solve(build_forest(), gamma)


def test_long_river_swim_converges_in_few_iterations(monkeypatch):
    sweeps, run_sweep = [], discounted._run_bellman_sweep
    monkeypatch.setattr(
        discounted,
        "_run_bellman_sweep",
        lambda *arguments: sweeps.append(1) or run_sweep(*arguments),
    )
    river, gamma = river_swim(3000), 0.999
    solution = solve(river, gamma)
    assert len(sweeps) < 100
    assert set(solution.actions) == {0, 1}
    evaluation = evaluate(river, solution.actions, gamma)
    np.testing.assert_allclose(
        evaluation.q.max(axis=1), evaluation.v, rtol=1e-9
    )  # No action improves on it.
    np.testing.assert_allclose(solution.v, evaluation.v, rtol=1e-9)
