"""The convergence, bounds and validation of the average-reward agents."""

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
)

import sa_rl
from sa_rl.agents import AverageTDLambda, RobustAverageTD, RVIQLearning, SynchronousQLearning
from sa_rl.envs import MDPEnv, garnet
from sa_rl.mdp.average import evaluate_average, solve_average

SPARSE, DENSE = garnet(8, 3, 2, seed=1), garnet(5, 2, 5, seed=0)
PERIODIC = build_model_from_table(
    [
        [[(0.5, 1, 0, False), (0.5, 2, 2, False)], build_deterministic_outcome(1, 0.5)],
        [build_deterministic_outcome(0, 1), build_deterministic_outcome(0)],
        [build_deterministic_outcome(0, 3), build_deterministic_outcome(0)],
    ]
)
FEATURES = np.column_stack([np.random.default_rng(0).normal(size=(8, 3)), np.ones(8)])


def compute_rms(errors):
    return np.sqrt(np.mean(errors**2))


@pytest.mark.parametrize(
    "mdp", [SPARSE, PERIODIC, build_forest()], ids=["sparse", "periodic", "forest"]
)
@pytest.mark.parametrize(
    ("agent_class", "options"),
    [(RVIQLearning, {}), (SynchronousQLearning, {}), (SynchronousQLearning, {"j": 3})],
)
def test_control_reaches_the_exact_solution(mdp, agent_class, options):
    agent, optimum = (
        agent_class(mdp, n_runs=24, seed=0, **options).learn(400_000),
        solve_average(mdp),
    )
    errors = np.ptp((agent.all_values - optimum.q).reshape(24, -1), axis=1)
    assert errors.max() < 0.1 * np.ptp(optimum.q)
    np.testing.assert_allclose(agent.errors(), errors, atol=1e-9)
    assert agent.all_gains.mean() == pytest.approx(optimum.gain, rel=0.01)
    assert agent.forecast(400_000) == pytest.approx(compute_rms(errors), rel=0.35)


def test_a_sweep_contracts_by_the_overlap_of_rows_and_has_a_bound():
    agent = SynchronousQLearning(DENSE, stepsize=sa_rl.Polynomial(8, 2000, 1), n_runs=16, seed=0)
    rows = build_dense_arrays(DENSE)[0].reshape(10, 5)
    distance = np.abs(rows[:, None] - rows).sum(axis=-1).max() / 2
    assert agent.operator.contraction_gap == pytest.approx(1 - distance)
    bound = agent.learn(3_000_000).bounds()["lyapunov"]
    assert bound.norm == "span"
    assert compute_rms(agent.errors()) < bound.value < np.ptp(agent.operator.root)


@pytest.mark.parametrize(
    ("create_agent", "message"),
    [
        (lambda: SynchronousQLearning(SPARSE, stepsize=0.01), "no contraction"),
        (lambda: SynchronousQLearning(DENSE, stepsize=0.01, j=2), "Lipschitz"),
        (lambda: RVIQLearning(DENSE, stepsize=0.01), "synchronous"),
    ],
)
def test_a_missing_contraction_is_named(create_agent, message):
    bound = create_agent().bounds(10**6)["lyapunov"]
    assert not bound.applies
    assert message in bound.reason


@pytest.mark.parametrize(
    ("uncertainty", "sampling"),
    [
        (sa_rl.Contamination(0.2), "trajectory"),
        (sa_rl.Contamination(0.2), "synchronous"),
        (sa_rl.TotalVariation(0.2), "synchronous"),
    ],
    ids=str,
)
def test_robust_average_td_converges_to_the_worst_case_gain(uncertainty, sampling):
    agent = RobustAverageTD(SPARSE, uncertainty=uncertainty, sampling=sampling, seed=0)
    exact = evaluate_average(SPARSE, agent.policy, uncertainty=uncertainty)
    assert np.ptp(agent.learn(5_000_000).values - exact.bias) < 0.05
    assert agent.gain == pytest.approx(exact.gain, abs=0.01)
    assert exact.gain < evaluate_average(SPARSE, agent.policy).gain - 0.04
    if sampling == "synchronous":
        operator = agent.operator
        errors = np.random.default_rng(0).normal(size=(500, 8)) ** 5
        next_errors = errors + operator.mean(operator.root + errors)
        assert operator.contraction_gap >= 0.2
        assert (np.ptp(next_errors, 1) <= (1 - operator.contraction_gap) * np.ptp(errors, 1)).all()


@pytest.mark.parametrize("mdp", [SPARSE, PERIODIC, replace(SPARSE, time_limit=3)])
@pytest.mark.parametrize("lam", [0, 0.95])
def test_tabular_td_lambda_converges_to_the_gain_and_bias(mdp, lam):
    agent = AverageTDLambda(mdp, lam=lam, n_runs=4, seed=0).learn(1_000_000)
    exact = evaluate_average(mdp, agent.policy)
    errors = np.ptp(agent.all_values - exact.bias, axis=1)
    assert errors.max() < 0.1 * np.ptp(exact.bias)
    np.testing.assert_allclose(agent.errors(), errors, atol=1e-9)
    np.testing.assert_allclose(agent.all_gains, exact.gain, rtol=0.02)


@pytest.mark.parametrize("scale", [0.01, 1, 100])
def test_linear_td_lambda_reaches_the_projected_fixed_point(scale):
    agent = AverageTDLambda(SPARSE, lam=0.6, features=scale * FEATURES, n_runs=32, seed=0)
    transition, reward = (table.mean(axis=1) for table in build_dense_arrays(SPARSE))
    distribution = np.linalg.matrix_power(transition, 1000)[0]
    phi = FEATURES[:, :3]
    projection = phi.T * distribution @ np.linalg.inv(np.eye(8) - 0.6 * transition)
    fixed_point = phi @ np.linalg.solve(
        projection @ (phi - transition @ phi), projection @ (reward - distribution @ reward)
    )
    errors = np.ptp(agent.learn(300_000).all_values - fixed_point, axis=1)
    assert errors.max() < 0.1 * np.ptp(fixed_point)
    np.testing.assert_allclose(agent.errors(), errors, atol=1e-9)
    assert agent.forecast(300_000) == pytest.approx(compute_rms(errors), rel=0.3)


@pytest.mark.parametrize("features", [None, FEATURES])
def test_td_lambda_operator_matches_the_sampled_updates(features):
    options = {"lam": 0.5, "gain_rate": 0.7, "features": features, "n_runs": 400, "seed": 0}
    agent = AverageTDLambda(SPARSE, stepsize=1e-3, **options).learn(2000)
    operator, (drift,) = agent.operator, agent.operator.drifts
    # The runs' mean follows the mean dynamics, and the drift's inequality holds.
    expected = operator.iterate(np.zeros_like(agent.weights), 1e-3, 2000)
    np.testing.assert_allclose(agent.all_weights.mean(axis=0), expected, atol=4e-3)
    errors = np.random.default_rng(0).normal(size=(200, operator.dimension))
    inner_products = np.sum(
        errors @ drift.norm.matrix * operator.mean(operator.root + errors), axis=1
    )
    assert (inner_products <= -drift.rate * drift.norm(errors) ** 2).all()
    assert (
        np.ptp(operator.compute_readout(errors), 1) <= drift.error_scale * drift.norm(errors)
    ).all()
    decaying_agent = agent.variant(stepsize=sa_rl.Polynomial(4 / drift.rate, 1e9, 1))
    assert decaying_agent.bounds(1e15)["lyapunov"].value < 0.1 * np.ptp(
        operator.compute_readout(operator.root)
    )
    # While x stays near x*, the covariance of the runs is the long-run covariance. The gain
    # estimate starts at 0, so the rewards are centered to make that its fixed point.
    centered_model = replace(SPARSE, reward=SPARSE.reward - operator.root[-1])
    static_agent = AverageTDLambda(
        centered_model, stepsize=1e-8, initial=operator.root[:-1], **options
    )
    displacements = np.column_stack([static_agent.learn(3000).all_weights, static_agent.all_gains])
    covariance = operator.noise_covariance
    sample_covariance = np.cov(displacements.T) / 3000 / 1e-16
    np.testing.assert_allclose(sample_covariance, covariance, atol=0.2 * np.abs(covariance).max())


def test_the_checker_accepts_the_constants():
    sa_rl.check_algorithm(SynchronousQLearning(DENSE, seed=0))


def test_termination_without_a_model_raises_value_error():
    env = gym.wrappers.TransformReward(MDPEnv(build_random_model(0, ending=0.5)), float)
    with pytest.warns(UserWarning), pytest.raises(ValueError, match="never end"):
        _ = RVIQLearning(env, seed=0).learn(200).values


@pytest.mark.parametrize(
    ("agent_class", "env", "settings", "message"),
    [
        (RVIQLearning, "FrozenLake-v1", {}, "never end"),
        (
            AverageTDLambda,
            build_model_from_table(
                [[build_deterministic_outcome(0, 1)], [build_deterministic_outcome(1, 2)]]
            ),
            {},
            "multichain",
        ),
        (SynchronousQLearning, PERIODIC, {"j": 4}, "period 2"),
        (AverageTDLambda, SPARSE, {"lam": 1}, "lam < 1"),
        (RVIQLearning, SPARSE, {"gamma": 0.9}, "no gamma"),
    ],
)
def test_invalid_configuration_raises_value_error(agent_class, env, settings, message):
    with pytest.raises(ValueError, match=message):
        agent_class(env, **settings)


def test_errors_are_not_applicable_with_several_optimal_classes():
    model = build_model_from_table(
        [
            [build_deterministic_outcome(0, 1), build_deterministic_outcome(1)],
            [build_deterministic_outcome(1, 1), build_deterministic_outcome(0)],
        ]
    )
    with pytest.raises(sa_rl.NotApplicable, match="more than a constant"):
        RVIQLearning(model).errors()
