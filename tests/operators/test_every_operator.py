"""The constants and the convergence of every discounted algorithm on every type of chain."""

from itertools import product

import numpy as np
import pytest
from chain_problems import (
    CHAIN_TYPES,
    build_dense_arrays,
    build_problem,
    draw_random_policy,
    run_value_iteration,
)

import sa_rl
from sa_rl import agents

GAMMA = 0.8
POLICY, BEHAVIOR = (draw_random_policy(build_problem("continuing"), seed) for seed in (1, 2))
ON_POLICY, OFF_POLICY = {"policy": POLICY}, {"policy": POLICY, "behavior": BEHAVIOR}
TRUNCATED = np.minimum(POLICY, BEHAVIOR)


def compute_weighted_q(model, weights):
    return run_value_iteration(model, GAMMA, lambda q: (weights * q).sum(axis=1))


def compute_action_values(model):
    return compute_weighted_q(model, POLICY)


def compute_state_values(model, policy=POLICY):
    return (policy * compute_weighted_q(model, policy)).sum(axis=1)


def compute_optimal_values(model):
    return run_value_iteration(model, GAMMA, lambda q: q.max(axis=1))


def compute_vtrace_values(model):
    return compute_state_values(model, TRUNCATED / TRUNCATED.sum(axis=1, keepdims=True))


METHODS = {
    "QLearning": ({"behavior": BEHAVIOR}, compute_optimal_values),
    "NStepTD": (ON_POLICY | {"n": 3}, compute_state_values),
    "TDLambda": (ON_POLICY | {"lam": 0.7}, compute_state_values),
    "SARSA": (ON_POLICY, compute_action_values),
    "ExpectedSARSA": (OFF_POLICY, compute_action_values),
    "ImportanceSampling": (OFF_POLICY | {"n": 2}, compute_action_values),
    "QPiLambda": (OFF_POLICY | {"n": 3, "lam": 0.7}, compute_action_values),
    "TreeBackup": (OFF_POLICY | {"n": 3, "lam": 0.9}, compute_action_values),
    "Retrace": (OFF_POLICY | {"n": 3, "lam": 0.9}, compute_action_values),
    "QTrace": (
        OFF_POLICY | {"n": 2, "c_bar": 0.9, "rho_bar": 1.0},
        lambda m: compute_weighted_q(m, TRUNCATED),
    ),
    "VTrace": (OFF_POLICY | {"n": 3, "c_bar": 0.9, "rho_bar": 1.0}, compute_vtrace_values),
    "OffPolicyTD": (OFF_POLICY, compute_state_values),
}
# test_exact_constants.py covers the linear windows on the chains that never terminate.
LINEAR_CASES = [
    *product(["NStepTD", "TDLambda"], CHAIN_TYPES),
    *product(["Retrace", "VTrace", "SARSA"], ["episodic", "time_limited"]),
]


def build_agent(name, model, **options):
    settings = METHODS[name][0] | {"gamma": GAMMA, "seed": 0, "n_runs": 4} | options
    stepsize = settings.pop("stepsize", sa_rl.Polynomial(150, 1500, 1))
    return getattr(agents, name)(model, stepsize=stepsize, **settings)


def assert_checks_and_converges(agent, fixed_point, steps=1_000_000):
    passed_checks = sa_rl.check_algorithm(agent).passed
    assert {"mean", "root", "noise_covariance"} <= set(passed_checks)
    np.testing.assert_allclose(agent.operator.fixed_point, fixed_point, atol=1e-9)
    agent.learn(steps)
    assert np.abs(agent.all_values.mean(axis=0) - fixed_point).max() < 0.04
    return passed_checks


@pytest.mark.parametrize("chain_type", CHAIN_TYPES)
@pytest.mark.parametrize("name", METHODS)
def test_tabular_constants_hold_and_agent_converges(name, chain_type):
    model = build_problem(chain_type)
    passed_checks = assert_checks_and_converges(build_agent(name, model), METHODS[name][1](model))
    assert {"rate", "lipschitz", "noise_at_fixed_point", "variance"} <= set(passed_checks)


@pytest.mark.parametrize(
    ("name", "sampling", "chain_type"),
    [
        ("QLearning", "iid", "time_limited"),
        ("QLearning", "synchronous", "periodic"),
        ("Retrace", "iid", "periodic"),
        ("Retrace", "synchronous", "time_limited"),
        ("VTrace", "iid", "time_limited"),
        ("VTrace", "synchronous", "periodic"),
        ("SARSA", "iid", "periodic"),
        ("SARSA", "synchronous", "time_limited"),
    ],
)
def test_independent_samples_converge_with_zero_poisson_constant(name, sampling, chain_type):
    model = build_problem(chain_type)
    stepsize = sa_rl.Polynomial(*((100, 1000) if sampling == "iid" else (10, 20)), 1)
    agent = build_agent(name, model, sampling=sampling, stepsize=stepsize)
    assert "rate" in assert_checks_and_converges(agent, METHODS[name][1](model), 2_000_000)
    assert agent.operator.drifts[0].poisson_constant == 0


@pytest.mark.parametrize(("name", "chain_type"), LINEAR_CASES)
def test_features_that_span_the_values_converge_to_them(name, chain_type):
    model = build_problem(chain_type)
    fixed_point = METHODS[name][1](model)
    columns = np.random.default_rng(3).normal(size=(fixed_point.size, 1))
    features = np.linalg.qr(np.column_stack([fixed_point.ravel(), columns])).Q
    features = np.column_stack([features, features.sum(axis=1) / 2])  # A redundant column.
    assert "rate" in assert_checks_and_converges(
        build_agent(name, model, features=features), fixed_point
    )


@pytest.mark.parametrize(("name", "chain_type"), LINEAR_CASES)
def test_biased_features_converge_to_the_projected_fixed_point(name, chain_type):
    model = build_problem(chain_type)
    size = METHODS[name][1](model).size
    # The zero column gives the width 3, whose compiled variant the other tests share.
    features = (
        np.column_stack([np.ones(size), np.random.default_rng(4).normal(size=size), np.zeros(size)])
        / 2
    )
    agent = build_agent(name, model, features=features)
    assert agent.operator.limit_bias > 0.01
    assert_checks_and_converges(agent, agent.operator.fixed_point)


@pytest.mark.parametrize("chain_type", CHAIN_TYPES)
@pytest.mark.parametrize("stable", [True, False])
def test_linear_q_learning_converges_to_representable_optimal_values(stable, chain_type):
    model = build_problem(chain_type)
    fixed_point = compute_optimal_values(model)
    features = np.linalg.qr(np.column_stack([fixed_point.ravel(), np.ones(8), np.arange(8)])).Q
    agent = build_agent("QLearning", model, features=features, stable=stable)
    assert "root" in sa_rl.check_algorithm(agent).passed
    np.testing.assert_allclose(agent.operator.fixed_point, fixed_point, atol=1e-8)
    assert np.abs(agent.learn(1_000_000).all_values.mean(axis=0) - fixed_point).max() < 0.04


@pytest.mark.parametrize("chain_type", CHAIN_TYPES)
@pytest.mark.parametrize("behavior", [sa_rl.EpsilonGreedy(0.4), sa_rl.Softmax(1.0)], ids=str)
def test_sarsa_converges_to_the_values_of_its_behavior(behavior, chain_type):
    def compute_behavior_mean(q):
        if isinstance(behavior, sa_rl.EpsilonGreedy):
            return 0.6 * q.max(axis=1) + 0.4 * q.mean(axis=1)
        return (np.exp(q) * q).sum(axis=1) / np.exp(q).sum(axis=1)

    model = build_problem(chain_type)
    fixed_point = run_value_iteration(model, GAMMA, compute_behavior_mean)
    agent = agents.SARSA(model, gamma=GAMMA, behavior=behavior, n_runs=4, seed=0)
    np.testing.assert_allclose(agent.operator.fixed_point, fixed_point, atol=1e-8)
    assert np.abs(agent.learn(1_000_000).all_values.mean(axis=0) - fixed_point).max() < 0.04


@pytest.mark.parametrize("name", ["NStepTD", "TDLambda", "Retrace"])
def test_undiscounted_episodes_have_a_quadratic_drift(name):
    model = build_problem("episodic")
    transitions, rewards = build_dense_arrays(model)
    chain = np.einsum("sa,sat->st", POLICY, transitions)
    v = np.linalg.solve(np.eye(4) - chain, (POLICY * rewards).sum(axis=1))
    agent = build_agent(name, model, gamma=1.0)
    assert "rate" in sa_rl.check_algorithm(agent).passed
    fixed_point = rewards + transitions @ v if name == "Retrace" else v
    np.testing.assert_allclose(agent.operator.fixed_point, fixed_point, atol=1e-9)
