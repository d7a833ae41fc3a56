"""Finite horizons in planning, learning, saving, experiments and the command line."""

import json
from dataclasses import replace

import gymnasium as gym
import numpy as np
import pytest
from typer.testing import CliRunner

import sa_rl
from sa_rl import FiniteMDP
from sa_rl.agents import SARSA, QLearning
from sa_rl.cli.commands import app

LAKE = FiniteMDP.from_env("FrozenLake-v1")


def build_period_model(mdp, horizon):
    """Return the equivalent model whose state is `period * S + state`."""
    rows = [
        (
            period * mdp.n_states + state,
            action,
            probability,
            (period + 1) % horizon * mdp.n_states + next_state,
            reward,
            done or period == horizon - 1,
        )
        for period in range(horizon)
        for state, action in np.argwhere(mdp.legal)
        for probability, next_state, reward, done in mdp.outcomes(state, action)
    ]
    columns = zip(*rows, strict=True)
    return FiniteMDP.from_outcomes(*columns, n_states=horizon * mdp.n_states)


def build_corridor(time_limit):
    """Return six states in a row, of which only the last pays. Some actions are illegal."""
    rows = [(state, 0, 1.0, min(state + 1, 5), float(state == 5)) for state in range(6)]
    rows += [(state, 1, 1.0, state, -0.1) for state in range(6)] + [(0, 3, 1.0, 0, 0.2)]
    return FiniteMDP.from_outcomes(*zip(*rows, strict=True), start=0, time_limit=time_limit)


class Machine(gym.Env):
    """Action 0 pays the state, action 1 pays −1 and raises the state, and the others idle."""

    observation_space, action_space = gym.spaces.Discrete(3), gym.spaces.Discrete(4)

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.state = 0
        return 0, {}

    def step(self, action):
        reward = {0: self.state, 1: -1}.get(int(action), 0)
        self.state = min(self.state + 1, 2) if action == 1 else self.state * (action == 0)
        return int(self.state), float(reward), False, False, {}


def test_frozen_lake_has_the_known_optimum():
    solution = sa_rl.solve("FrozenLake-v1", horizon=100)
    assert solution.start_value == pytest.approx(0.7442, abs=5e-5)
    assert (solution.v.shape, solution.actions.shape) == ((100, 16), (100, 16))


@pytest.mark.parametrize("gamma", [0.7, 1.0])
@pytest.mark.parametrize("mdp", [LAKE, build_corridor(None), sa_rl.envs.garnet(5, 4, 2, seed=1)])
def test_values_match_the_model_with_the_period_in_its_state(mdp, gamma):
    solution, reference = sa_rl.solve(mdp, gamma, horizon=7), build_period_model(mdp, 7)
    expected = sa_rl.solve(reference, gamma).q
    np.testing.assert_allclose(solution.q.reshape(expected.shape), expected, atol=1e-9)
    for policy in solution, solution.actions, solution.policy, solution.actions.tolist():
        np.testing.assert_allclose(sa_rl.evaluate(mdp, policy, gamma, horizon=7).v, solution.v)
    policy = np.random.default_rng(0).random(solution.q.shape) * mdp.legal
    policy /= np.maximum(policy.sum(axis=-1, keepdims=True), 1e-300)
    for argument, table in (policy, policy), (policy[0], np.tile(policy[0], (7, 1))):
        expected = sa_rl.evaluate(reference, table.reshape(-1, 4), gamma).v
        values = sa_rl.evaluate(mdp, argument, gamma, horizon=7).v
        np.testing.assert_allclose(values.ravel(), expected, atol=1e-9)


def test_robust_values_approach_those_of_the_infinite_horizon():
    mdp, ball = sa_rl.envs.garnet(5, 4, 2, seed=1), sa_rl.Contamination(0.2)
    solution = sa_rl.solve(mdp, 0.5, horizon=50, uncertainty=ball)
    np.testing.assert_allclose(solution.v[0], sa_rl.solve(mdp, 0.5, uncertainty=ball).v)
    values = sa_rl.evaluate(mdp, solution, 0.5, horizon=50, uncertainty=ball).v
    np.testing.assert_allclose(values, solution.v)


def test_default_q_learning_is_near_optimal_and_resumes_bitwise(tmp_path):
    agent = QLearning("FrozenLake-v1", horizon=100, seed=0).learn(100_000)
    agent.save(tmp_path / "agent")
    loaded = QLearning.load(tmp_path / "agent").learn(900_000)
    np.testing.assert_array_equal(agent.learn(900_000).values, loaded.values)
    assert (agent.gamma, agent.values.shape) == (1, (100, 16, 4))
    assert sa_rl.evaluate(LAKE, agent, horizon=100).start_value > 0.73
    solution = sa_rl.solve(LAKE, horizon=100)
    expected_error = np.abs(agent.values[:, LAKE.reachable] - solution.q[:, LAKE.reachable]).max()
    assert agent.errors()[0] == pytest.approx(expected_error)
    assert expected_error < 0.1
    np.testing.assert_allclose(agent.operator.mean(agent.operator.root), 0, atol=1e-14)
    assert agent.predict(np.arange(16), period=97)[0].tolist() == agent.policy[97].tolist()
    assert "horizon=100" in agent.report()


def test_short_time_limit_hides_no_state_of_a_model():
    agent = QLearning(build_corridor(2), horizon=12, seed=0).learn(300_000)
    assert agent.values[0, 0].max() == pytest.approx(7, abs=1e-3)
    assert agent.errors()[0] < 1e-2
    assert (agent.policy[0, 0], agent.policy[-1, 0]) == (0, 3)


def test_live_truncation_bootstraps_and_warns():
    with pytest.warns(UserWarning, match="after 5 steps, got horizon=8"):
        agent = QLearning(gym.wrappers.TimeLimit(Machine(), 5), horizon=8, seed=0)
    agent.learn(60_000)
    np.testing.assert_allclose(agent.values[:, 0].max(axis=1), [10, 8, 6, 4, 2, 1, 0, 0], atol=0.01)


def test_dataset_values_use_logged_actions_and_charge_unlogged_states():
    rows = [(0, 0, -1.0, 0, False), (0, 1, -4.0, 0, True), (1, 0, -1.0, 2, False)]
    agent = QLearning(Machine, horizon=6).learn_from(sa_rl.Transitions(*zip(*rows, strict=True)))
    np.testing.assert_allclose(agent.values[:, 0].max(axis=1), [-4, -4, -4, -3, -2, -1])
    assert agent.policy[:2, 0].tolist() == [1, 1]
    assert agent.policy[3:, 0].tolist() == [0, 0, 0]
    # The mean reward is −2, and two thirds of the rows continue.
    np.testing.assert_allclose(agent.values[3:, 1, 0], [-1 - 2 - 4 / 3, -1 - 2, -1])


def test_comparison_measures_the_finite_horizon_return():
    comparison = sa_rl.compare(
        ["QLearning"], 100_000, environments=LAKE, horizon=100, n_runs=1, metric="policy/return"
    )
    assert "0.7" in str(comparison)


def test_command_line_lists_a_policy_for_each_period():
    arguments = ["solve", "FrozenLake-v1", "--horizon", "100"]
    output = json.loads(CliRunner().invoke(app, [*arguments, "--json"]).stdout)
    assert (output["gamma"], np.shape(output["policy"])) == (1, (100, 16))
    assert "start: 0.7441" in CliRunner().invoke(app, arguments).stdout


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: sa_rl.solve(LAKE, horizon=0), "horizon must be an integer of at least 1"),
        (lambda: sa_rl.solve(LAKE, horizon=10**6), "limit is 50,000,000"),
        (lambda: QLearning(LAKE, horizon=10**6), "limit is 50,000,000"),
        (lambda: SARSA(LAKE, horizon=3), "SARSA takes no horizon"),
        (lambda: QLearning(LAKE, horizon=3, features=np.eye(16)), "with features takes no"),
        (lambda: QLearning(LAKE, horizon=3).predict(0, period=3), "from 0 to 2"),
        (lambda: QLearning(replace(LAKE, time_limit=3)).predict(0, period=1), "horizon=None"),
        (lambda: sa_rl.evaluate(LAKE, np.zeros((2, 16), int), horizon=3), "has 2 periods"),
        (lambda: sa_rl.evaluate(LAKE, sa_rl.solve(LAKE, horizon=3), 1), "Pass horizon=3"),
        (lambda: sa_rl.evaluate(LAKE, np.full((3, 16), 9), horizon=3), "In period 0"),
    ],
)
def test_invalid_arguments_raise_value_error(call, message):
    with pytest.raises(ValueError, match=message):
        call()
