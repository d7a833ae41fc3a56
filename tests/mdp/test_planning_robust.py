"""Robust planning, compared with Bellman backups that take one pair's worst case at a time."""

import numpy as np
import pytest
from planning_cases import (
    build_dense_arrays,
    build_deterministic_outcome,
    build_model_from_table,
    build_random_model,
    build_terminal_outcome,
)

import sa_rl
from sa_rl import evaluate, solve
from sa_rl.envs import garnet

SETS = [
    sa_rl.Contamination(0.2),
    sa_rl.TotalVariation(0.3),
    sa_rl.KullbackLeibler(0.2),
    sa_rl.ChiSquare(0.5),
    sa_rl.Wasserstein(0.4),
]


def compute_robust_backup(mdp, uncertainty, gamma, v):
    transition, reward = build_dense_arrays(mdp)
    if mdp.terminated.any():
        termination = np.maximum(1 - transition.sum(axis=2, keepdims=True), 0)
        transition, v = (
            np.concatenate([transition, termination * (termination > 1e-9)], 2),
            np.append(v, 0),
        )
    q = np.full(reward.shape, -np.inf)
    for pair in zip(*np.nonzero(mdp.legal), strict=True):
        q[pair] = reward[pair] + gamma * uncertainty.worst_case(transition[pair], v)[0]
    return q


@pytest.mark.parametrize("uncertainty", SETS, ids=str)
@pytest.mark.parametrize("ending", [0, 0.2])
def test_robust_values_satisfy_the_equation_and_match_the_worst_model(uncertainty, ending):
    if isinstance(uncertainty, sa_rl.Wasserstein) and ending:
        uncertainty = sa_rl.Wasserstein(0.4, np.abs(np.arange(7)[:, None] - np.arange(7)))
    for seed in range(8):
        mdp = build_random_model(seed, n_states=6, ending=ending, width=4)
        uniform = mdp.legal / mdp.legal.sum(axis=1, keepdims=True)
        solution = solve(mdp, 0.95, uncertainty=uncertainty)
        for result in (solution, evaluate(mdp, uniform, 0.95, uncertainty=uncertainty)):
            q = compute_robust_backup(mdp, uncertainty, 0.95, result.v)
            np.testing.assert_allclose(result.q, q, atol=1e-9)
            policy_values = (result.policy * np.where(mdp.legal, q, 0)).sum(axis=1)
            np.testing.assert_allclose(result.v, policy_values, atol=1e-9)
            nominal = evaluate(result.worst_model, result.policy, 0.95)
            np.testing.assert_allclose(nominal.q, result.q, atol=1e-9)
        np.testing.assert_allclose(solution.v, solution.q.max(axis=1))


@pytest.mark.parametrize("uncertainty", SETS, ids=str)
def test_radius_zero_is_nominal(uncertainty):
    robust = solve("FrozenLake-v1", 0.9, uncertainty=type(uncertainty)(0))
    np.testing.assert_allclose(robust.q, solve("FrozenLake-v1", 0.9).q, atol=1e-12)


@pytest.mark.parametrize("uncertainty", SETS, ids=str)
def test_large_model_solution_matches_its_evaluation(uncertainty):
    mdp = garnet(1100, 2, 4, seed=0)
    solution = solve(mdp, 0.99, uncertainty=uncertainty)
    np.testing.assert_allclose(
        evaluate(mdp, solution.policy, 0.99, uncertainty=uncertainty).v, solution.v
    )


def test_termination_receives_mass_only_in_episodic_models():
    uncertainty = sa_rl.Contamination(0.5)
    assert solve(
        build_model_from_table([[build_deterministic_outcome(0, 1)]]), 0.9, uncertainty=uncertainty
    ).v == pytest.approx(10)
    episodic = build_model_from_table(
        [[build_deterministic_outcome(0, 1), build_terminal_outcome()]]
    )
    assert solve(episodic, 0.9, uncertainty=uncertainty).v == pytest.approx(1 / (1 - 0.45))


def test_the_robust_policy_beats_the_nominal_one_in_the_worst_model():
    risky_outcomes = [(0.9, 0, 1.5, False), (0.1, 1, 1.5, False)]
    mdp, uncertainty = (
        build_model_from_table(
            [
                [build_deterministic_outcome(0, 1), risky_outcomes],
                [build_deterministic_outcome(0, -2)],
            ],
            start=0,
        ),
        sa_rl.KullbackLeibler(0.5),
    )
    nominal, robust = solve(mdp, 0.9), solve(mdp, 0.9, uncertainty=uncertainty)
    assert (nominal.actions[0], robust.actions[0]) == (1, 0)
    assert evaluate(robust.worst_model, nominal.policy, 0.9).start_value < robust.start_value - 1


def test_invalid_uncertainty_raises_type_error():
    with pytest.raises(TypeError, match="Contamination"):
        solve("FrozenLake-v1", 0.9, uncertainty=0.1)


def test_uncertainty_without_discount_raises_value_error():
    with pytest.raises(ValueError, match="gamma < 1"):
        solve("FrozenLake-v1", 1, uncertainty=SETS[0])
