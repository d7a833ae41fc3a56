"""Operators on textbook problems, on problems that cannot be analyzed, and with useful bounds."""

from dataclasses import replace

import numpy as np
import pytest
from chain_problems import build_problem

import sa_rl
from sa_rl import FiniteMDP, NotApplicable, envs
from sa_rl.agents import NStepTD, OffPolicyTD, QLearning, QTrace, Retrace, TDLambda
from sa_rl.mdp.chain import SamplingChain
from sa_rl.operators import build_control_operator, state_window_operator
from sa_rl.operators.target_network import TargetNetworkOperator

TWO_STATES = FiniteMDP.from_outcomes([0, 0, 1, 1], [0, 1, 0, 1], 1.0, [0, 1, 0, 1], [1, 2, 2, 4])
UNIFORM = SamplingChain(TWO_STATES, np.full((2, 2), 0.5))
FEATURE = np.array([[1.0], [2.0], [2.0], [4.0]])


@pytest.mark.parametrize("lam", [0.0, 0.5, 1.0])
def test_boyan_chain_has_the_published_weights(lam):
    agent = TDLambda(envs.boyan_chain(), gamma=1, lam=lam, features=envs.boyan_features())
    np.testing.assert_allclose(agent.operator.root, [-24, -16, -8, 0], atol=1e-9)
    assert agent.operator.limit_bias < 1e-9
    assert agent.operator.stability.stable


def test_baird_star_is_classified_as_unstable():
    policy, behavior = envs.baird_policies()
    options = {"policy": policy, "behavior": behavior, "features": envs.baird_features()}
    agent = OffPolicyTD(envs.baird_star(), gamma=0.99, **options)
    weights = agent.operator.iterate([1, 1, 1, 1, 1, 1, 10, 1], 0.01, 1000)
    assert weights[[7, 6]] == pytest.approx([335.001, 6.850], abs=5e-4)
    assert agent.operator.stability.kind == "unstable"
    assert agent.operator.constants()["stability_margin"] < 0
    assert "Unstable" in agent.bounds(1000)["lyapunov"].reason


def build_target_operator(size, restart=True):
    return TargetNetworkOperator(UNIFORM, 0.9, FEATURE, (-size, size), 50, restart)


@pytest.mark.parametrize("restart", [True, False])
@pytest.mark.parametrize(("clip", "weight"), [(40, 12.295918), (10, 4.030612)])
def test_clipping_stabilizes_the_two_state_problem(clip, weight, restart):
    operator = build_target_operator(clip, restart)
    assert operator.root == pytest.approx([weight], abs=1e-6)
    assert operator.iterate([0.0], 0.1, 5000) == pytest.approx([weight], abs=1e-6)
    assert operator.stability.stable


def test_a_target_network_alone_diverges_on_the_two_state_problem():
    assert build_target_operator(np.inf).iterate([0.0], 0.1, 10_000)[0] > 1e6
    assert build_target_operator(np.inf).stability.kind == "unstable"
    assert not build_control_operator(UNIFORM, 0.9, FEATURE).stability.stable


def test_the_bound_needs_a_clip_around_the_optimal_values():
    assert (
        build_target_operator(40).rounds.approximation_error
        >= 0.1 * build_target_operator(40).limit_bias
    )
    assert build_target_operator(10).rounds is None
    with pytest.raises(NotApplicable, match="cuts off optimal values"):
        _ = build_target_operator(10).drifts


def test_round_constants_hold_for_every_clipped_target():
    model, rng = build_problem("episodic"), np.random.default_rng(0)
    features, chain = rng.normal(size=(8, 3)), SamplingChain(model, np.full((4, 2), 0.5))
    operator = TargetNetworkOperator(chain, 0.8, features, (-5, 10), 100)
    (drift,), rounds, pair = operator.drifts, operator.rounds, model.outcome_pair
    scales, measurements = np.sqrt(chain.pair_frequencies), []
    for corner in np.ndindex(2, 2, 2, 2):
        values = np.where(corner, 10.0, -5.0)
        targets = model.mean_reward + 0.8 * (model.continuation @ values)
        weights = np.linalg.lstsq(scales[:, None] * features, scales * targets)[0]
        samples = model.reward + 0.8 * values[model.next_state] * ~model.terminated
        noise = (samples - features[pair] @ weights)[:, None] * features[pair]
        approximation_error = np.abs(features @ weights - targets).max()
        measurements.append([drift.norm(noise).max(), approximation_error, drift.norm(weights)])
    noise, approximation_error, distance = np.max(measurements, axis=0)
    assert drift.noise_at_fixed_point == pytest.approx(noise)
    assert rounds.approximation_error == pytest.approx(approximation_error)
    assert distance <= rounds.start_distances[0] <= 2 * distance


@pytest.mark.parametrize("n_states", [4, 14])
def test_linear_q_learning_is_dissipative_at_a_small_discount(n_states):
    features = np.random.default_rng(0).normal(size=(2 * n_states, 3))
    model = build_problem("continuing", n_states=n_states)
    agent = QLearning(
        model, gamma=0.4, features=features, stable=False, stepsize=sa_rl.Polynomial(150, 1500, 1)
    )
    assert agent.operator.stability.kind == "dissipative"
    assert "rate" in sa_rl.check_algorithm(agent).passed


def test_fixed_point_is_invariant_to_feature_scale_and_rank():
    chain = SamplingChain(build_problem("episodic"), np.full((4, 2), 0.5))
    features = np.random.default_rng(0).normal(size=(4, 2))
    fixed_point = state_window_operator(chain, 0.9, 2, features).fixed_point
    for equivalent_features in (
        features * [1e6, 1e-6],
        np.hstack([features, features, np.zeros((4, 1))]),
    ):
        np.testing.assert_allclose(
            state_window_operator(chain, 0.9, 2, equivalent_features).fixed_point, fixed_point
        )


def test_unvisited_required_entry_is_named_in_the_reason():
    agent = QLearning(TWO_STATES, gamma=0.9, behavior=np.array([[0.5, 0.5], [1.0, 0.0]]))
    assert agent.operator.fixed_point[1, 1] == pytest.approx(40)
    for bound in agent.bounds(1000).values():
        assert not bound.applies
    assert "action 1 in state 1" in agent.bounds(1000)["visit"].reason
    cycle = FiniteMDP.from_outcomes([0, 1, 2], 0, 1.0, [1, 2, 0], 1.0, start=0, time_limit=2)
    with pytest.raises(NotApplicable, match="state 2, which is never visited"):
        _ = NStepTD(cycle, gamma=0.9).operator.drifts


def test_a_transient_start_state_is_covered():
    model = FiniteMDP.from_outcomes([0, 1, 2], 0, 1.0, [1, 2, 1], [5.0, 1.0, 1.0], start=0)
    for features in (None, np.eye(3)):
        agent = NStepTD(model, gamma=0.5, n=1, features=features)
        assert agent.operator.compute_readout(agent.operator.root) == pytest.approx([6, 2, 2])
        start_frequency = agent.operator.frequencies[0]
        assert start_frequency == pytest.approx(1 / agent.settings()["restart_limit"])
    assert NStepTD(model, gamma=0.5).operator.fixed_point == pytest.approx([6, 2, 2])


def test_nonterminating_episode_has_no_undiscounted_fixed_point():
    model = replace(TWO_STATES, terminated=np.array([False, False, False, True]))
    with pytest.raises(NotApplicable, match="state 0 is not finite"):
        _ = NStepTD(model, gamma=1, policy=np.array([0, 0])).operator.root


def test_large_problem_has_a_root_and_a_sup_norm_drift():
    operator = NStepTD(envs.garnet(4000, 2, 3, seed=0), gamma=0.9, n=2).operator
    assert np.abs(operator.mean(operator.root)).max() < 1e-12
    assert len(operator.drifts) == 1
    with pytest.raises(NotApplicable, match=r"too large .* the limit is 3,000"):
        _ = operator.noise_covariance


GARNET = envs.garnet(10, 3, 3, seed=0)
POLICY = np.random.default_rng(0).dirichlet(np.ones(3), 10)


@pytest.mark.parametrize(
    ("agent_class", "settings", "stepsize"),
    [
        (NStepTD, {"n": 4}, 1e-5),
        (TDLambda, {"lam": 0.8}, 1e-5),
        (Retrace, {"n": 4, "policy": POLICY}, 2e-5),
        (QTrace, {"n": 4, "policy": POLICY}, 2e-5),
        (NStepTD, {"n": 1, "features": np.random.default_rng(0).normal(size=(10, 4))}, 1e-6),
    ],
)
def test_the_mean_square_bound_falls_below_a_tenth_of_the_range(agent_class, settings, stepsize):
    agent = agent_class(GARNET, gamma=0.9, stepsize=stepsize, seed=0, **settings)
    steps = np.array([10**7, 10**8])
    bound = agent.bounds(steps)["lyapunov"].value
    assert bound[-1] < np.ptp(agent.operator.value_range) / 10
    for step_bound, step_count in zip(bound, np.diff(steps, prepend=0), strict=True):
        assert agent.learn(int(step_count)).errors()[0] < step_bound


def test_a_window_that_ends_early_is_not_bounded_as_if_it_were_pending():
    model = FiniteMDP.from_outcomes([0, 0], 0, 0.5, [0, 0], [-1.0, 1.0], True)
    agent = NStepTD(model, gamma=0.9, n=4, sampling="iid", stepsize=0.5, seed=0).learn(1)
    assert agent.errors()[0] == 0.5
    assert agent.bounds(1)["lyapunov"].value >= 0.5


def test_the_mean_dynamics_start_from_a_number_a_table_or_the_coordinates():
    agent = QLearning("FrozenLake-v1", gamma=0.5)
    operator = agent.operator
    table = operator.iterate(0, 1, 50)
    np.testing.assert_array_equal(table, operator.iterate(agent.values, 1, 50))
    np.testing.assert_array_equal(
        table.flat[operator.entries], operator.iterate(agent.start, 1, 50)
    )
    assert 0 < table.max() < operator.fixed_point.max()
    with pytest.raises(ValueError, match=r"shape \(16, 4\)"):
        operator.iterate(np.zeros(3), 1, 1)
