"""The convergence, operators and validation of the robust agents."""

import gymnasium as gym
import numpy as np
import pytest
from planning_cases import build_deterministic_outcome, build_model_from_table, build_random_model
from scipy.stats import binom

import sa_rl
from sa_rl.agents import QLearning, RobustPolicyMirrorDescent, RobustQLearning, RobustTD
from sa_rl.agents.algorithms.robust.minimum import create_tournament_tree, rebuild_tree, set_leaf
from sa_rl.envs import MDPEnv, garnet

GARNET = garnet(6, 3, 3, seed=1)
EPISODIC = build_random_model(3, n_states=5, ending=0.15, rewards=(1, 2, 3), width=3)
CONTAMINATION = sa_rl.Contamination(0.2)
NONLINEAR = [
    sa_rl.TotalVariation(0.2),
    sa_rl.KullbackLeibler(0.2),
    sa_rl.ChiSquare(0.3),
    sa_rl.Wasserstein(0.5),
]


def compute_distance(values, exact):
    legal = np.isfinite(exact)
    return np.abs(values[..., legal] - exact[legal]).max(axis=-1)


@pytest.mark.parametrize("size", [1, 16, 17, 300])
def test_the_tournament_tracks_the_minimum(size):
    rng, leaves = np.random.default_rng(size), np.zeros(size)
    tree = create_tournament_tree(np.ones(size, bool))
    rebuild_tree(tree)
    for _ in range(3000):
        leaf = leaves.argmin() if rng.random() < 0.7 else rng.integers(size)
        leaves[leaf] += rng.integers(-2, 5)
        set_leaf(tree, leaf, leaves[leaf])
        assert tree.nodes[-1] == leaves.min()


@pytest.mark.parametrize(
    ("mdp", "sampling"), [(GARNET, "trajectory"), (EPISODIC, "trajectory"), (GARNET, "synchronous")]
)
def test_contamination_reaches_the_exact_values_within_its_bound(mdp, sampling):
    options = {"gamma": 0.9, "sampling": sampling, "n_runs": 32, "seed": 0}
    agent = RobustQLearning(mdp, uncertainty=CONTAMINATION, **options).learn(300_000)
    exact = sa_rl.solve(mdp, 0.9, uncertainty=CONTAMINATION).q
    errors = compute_distance(agent.all_values, exact)
    assert errors.max() < 0.1 * compute_distance(sa_rl.solve(mdp, 0.9).q, exact)
    np.testing.assert_allclose(agent.errors(), errors, atol=1e-9)
    assert errors.max() < agent.bounds()["visit"].value < np.inf
    assert agent.forecast(300_000) == pytest.approx(np.sqrt(np.mean(errors**2)), rel=0.3)


def test_zero_contamination_equals_q_learning():
    robust = RobustQLearning(GARNET, uncertainty=sa_rl.Contamination(0), seed=1).learn(10_000)
    np.testing.assert_array_equal(robust.values, QLearning(GARNET, seed=1).learn(10_000).values)


def test_contamination_needs_no_model():
    env = gym.wrappers.TransformReward(MDPEnv(EPISODIC), float)
    uniform = sa_rl.EpsilonGreedy(1.0)  # Directed exploration rarely samples poor actions.
    with pytest.warns(UserWarning):
        agent = RobustQLearning(env, gamma=0.8, uncertainty=CONTAMINATION, behavior=uniform, seed=0)
    agent.learn(60_000)
    assert agent.model is None
    assert (
        compute_distance(agent.values, sa_rl.solve(EPISODIC, 0.8, uncertainty=CONTAMINATION).q)
        < 0.15
    )


@pytest.mark.parametrize("uncertainty", NONLINEAR, ids=str)
def test_multilevel_targets_reach_the_exact_values(uncertainty):
    options = {"gamma": 0.8, "sampling": "iid", "n_runs": 2, "seed": 0}
    agent = RobustQLearning(EPISODIC, uncertainty=uncertainty, **options).learn(6_000_000)
    exact = sa_rl.solve(EPISODIC, 0.8, uncertainty=uncertainty).q
    errors = compute_distance(agent.all_values, exact)
    assert errors.max() < 0.15 * compute_distance(sa_rl.solve(EPISODIC, 0.8).q, exact)


def test_forecast_includes_the_multilevel_noise():
    options = {"gamma": 0.5, "sampling": "iid", "max_level": 8, "n_runs": 60, "seed": 0}
    agent = RobustQLearning(EPISODIC, uncertainty=NONLINEAR[2], **options).learn(500_000)
    assert agent.forecast(500_000) == pytest.approx(np.sqrt(np.mean(agent.errors() ** 2)), rel=0.25)


def test_multilevel_bias_matches_its_sample_size():
    # The next value is 0 or 2 with equal probability, where f is not differentiable.
    outcomes = [(0.5, 1, 0, True), (0.5, 1, 0, False)]
    mdp = build_model_from_table([[outcomes, [], []], [[(1, 0, 2, True)]]])
    options = {"gamma": 0.5, "sampling": "iid", "n_runs": 8, "seed": 0}
    agent = RobustQLearning(mdp, uncertainty=sa_rl.TotalVariation(0.5), max_level=2, **options)
    success_counts = np.arange(9)
    fixed_point = (
        0.5 * 2 * binom.pmf(success_counts, 8, 0.5) @ np.maximum(success_counts / 8 - 0.5, 0)
    )
    assert agent.learn(2_000_000).all_values[:, 0, 0].mean() == pytest.approx(fixed_point, abs=2e-3)
    assert agent.operator.fixed_point[0, 0] == 0
    assert fixed_point < agent.operator.root_error < 3 * fixed_point
    agent = agent.variant(stepsize=sa_rl.Polynomial(20, 1e6, 1))
    assert fixed_point < agent.bounds(1e18)["lyapunov"].value < 4 * fixed_point


@pytest.mark.parametrize(
    "options",
    [
        {"uncertainty": CONTAMINATION},
        {"uncertainty": CONTAMINATION, "action_values": True, "policy": np.zeros(6, int)},
    ],
)
def test_robust_td_converges_to_the_worst_case_values(options):
    agent = RobustTD(GARNET, gamma=0.9, seed=0, **options).learn(1_000_000)
    exact = sa_rl.evaluate(GARNET, agent.policy, 0.9, uncertainty=options["uncertainty"])
    target = exact.q if "action_values" in options else exact.v
    assert compute_distance(agent.values, target) < 0.03
    np.testing.assert_allclose(agent.operator.fixed_point, target)
    np.testing.assert_allclose(agent.operator.mean(agent.operator.root), 0, atol=1e-12)


@pytest.mark.parametrize("agent_class", [RobustQLearning, RobustTD])
def test_the_checker_accepts_the_constants(agent_class):
    sa_rl.check_algorithm(agent_class(EPISODIC, gamma=0.9, uncertainty=CONTAMINATION, seed=0))


def test_mirror_descent_finds_the_robust_policy_and_not_the_nominal_one():
    # Action 0 gives a small reward at once. Action 1 gives a larger one after three steps.
    mdp = build_model_from_table(
        [
            [build_deterministic_outcome(0, 1), build_deterministic_outcome(1), []],
            [build_deterministic_outcome(2)],
            [build_deterministic_outcome(0, 4)],
        ]
    )
    agent = RobustPolicyMirrorDescent(mdp, gamma=0.9, uncertainty=sa_rl.Contamination(0.5), seed=0)
    exact = sa_rl.solve(mdp, 0.9, uncertainty=sa_rl.Contamination(0.5))
    assert exact.actions[0] != sa_rl.solve(mdp, 0.9).actions[0]
    np.testing.assert_allclose(agent.learn(200_000).policy, exact.policy, atol=1e-6)
    assert agent.errors()[0] < 0.01
    assert "two time scales" in agent.bounds()["lyapunov"].reason


def test_mirror_descent_follows_its_stepsize_schedule():
    # At gamma = 0 the first stepsize is 1, so Q is the reward once both actions have been tried.
    options = {"gamma": 0, "eta": 0.1, "growth": 2, "improve_every": 50, "seed": 0}
    agent = RobustPolicyMirrorDescent(
        build_model_from_table(
            [[build_deterministic_outcome(0, 1), build_deterministic_outcome(0, 2), []]]
        ),
        uncertainty=CONTAMINATION,
        **options,
    )
    odds = np.divide(*agent.learn(150).policy[0, [1, 0]])
    assert odds == pytest.approx(np.exp(0.1 + 0.2 + 0.4))


def test_split_learn_calls_are_bitwise_reproducible():
    def create_agent():
        return RobustQLearning(EPISODIC, uncertainty=NONLINEAR[0], sampling="iid", seed=3)

    np.testing.assert_array_equal(
        create_agent().learn(5000).values, create_agent().learn(1234).learn(3766).values
    )


@pytest.mark.parametrize("uncertainty", NONLINEAR, ids=str)
def test_nonlinear_set_on_a_trajectory_raises_value_error(uncertainty):
    with pytest.raises(ValueError, match=r"would bias the target.*iid"):
        RobustQLearning(GARNET, uncertainty=uncertainty)


def test_missing_uncertainty_raises_type_error():
    with pytest.raises(TypeError, match="Contamination"):
        RobustTD(GARNET)


def test_undiscounted_problem_raises_value_error():
    with pytest.raises(ValueError, match="gamma < 1"):
        RobustQLearning(EPISODIC, gamma=1, uncertainty=CONTAMINATION)


def test_unvisited_adversary_state_raises_value_error():
    model = build_model_from_table(
        [
            [build_deterministic_outcome(0, 1), build_deterministic_outcome(1)],
            [build_deterministic_outcome(0)],
        ],
        start=0,
    )
    with pytest.raises(ValueError, match="may lead to state 1"):
        RobustTD(model, policy=[0, 0], uncertainty=CONTAMINATION)
