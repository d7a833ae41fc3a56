"""At gamma = 1, loops of zero gain neither inflate values nor trap the greedy policy."""

import dataclasses

import gymnasium as gym
import numpy as np
import pytest
from toy_envs import OneState, Simulator, WideBox

import sa_rl
from sa_rl import FiniteMDP
from sa_rl.agents import DoubleQLearning, NStepTD, QLearning

LAKE = FiniteMDP.from_env("FrozenLake-v1")
DRY_LAKE = FiniteMDP.from_env("FrozenLake-v1", is_slippery=False)


def build_waiting_model(exit_rewards):
    """Action 0 waits at no cost, and the others terminate with a random one of `exit_rewards`."""
    exits = [(1 / len(exit_rewards), 0, reward, True) for reward in exit_rewards]
    return FiniteMDP.from_function(
        lambda state, action: exits if action else [(1.0, 0, 0.0)], 0, 4, time_limit=10
    )


def test_frozen_lake_values_and_policies_reach_the_optimum():
    agent = QLearning(LAKE, gamma=1, n_runs=2, seed=0).learn(30_000_000)
    np.testing.assert_allclose(agent.all_values[:, 0].max(axis=1), 14 / 17, atol=0.05)
    for policy in agent.all_policies:
        assert sa_rl.evaluate(LAKE, policy, 1).start_value > 0.78


@pytest.mark.parametrize("build_env", [lambda model: model, Simulator])
def test_ties_are_broken_toward_termination(build_env):
    agent = QLearning(build_env(DRY_LAKE), gamma=1, initial=2.0, seed=0).learn(30_000)
    assert sa_rl.evaluate(DRY_LAKE, agent.policy, 1).start_value == 1
    assert sa_rl.evaluate(DRY_LAKE, agent, 1).start_value == 1
    assert agent.values[0].max() == pytest.approx(1, abs=1e-3)


@pytest.mark.parametrize(
    ("agent_type", "build_env"),
    [(QLearning, Simulator), (QLearning, lambda model: model), (DoubleQLearning, lambda m: m)],
)
@pytest.mark.parametrize(("exit_rewards", "expected"), [((0, 2), 1), ((-3, 1), 0)])
def test_zero_reward_loop_has_the_value_of_its_best_exit_or_zero(
    agent_type, build_env, exit_rewards, expected
):
    env = build_env(build_waiting_model(exit_rewards))
    agent = agent_type(env, gamma=1, initial=5.0, seed=0).learn(40_000)
    assert agent.values[0, 0] == pytest.approx(expected, abs=0.15)
    assert (agent.policy[0] == 0) == (expected == 0)


def test_shaped_rewards_that_cancel_around_a_loop_are_deflated():
    potential = np.random.default_rng(0).random(16)
    arrival = np.where(DRY_LAKE.terminated, 0, potential[DRY_LAKE.next_state])
    shaping = arrival - potential[DRY_LAKE.outcome_pair // 4]
    goal_bonus = 5 * DRY_LAKE.reward
    shaped = dataclasses.replace(DRY_LAKE, reward=goal_bonus + shaping)
    agent = QLearning(shaped, gamma=1, initial=9.0, seed=0).learn(100_000)
    assert agent.values[0].max() == pytest.approx(5 - potential[0], abs=1e-3)
    assert sa_rl.evaluate(DRY_LAKE, agent.policy, 1).start_value == 1


def test_deflation_does_not_depend_on_how_learning_is_split(tmp_path):
    expected = QLearning(LAKE, gamma=1, initial=1.0, n_runs=3, seed=0).learn(5000).values
    QLearning(LAKE, gamma=1, initial=1.0, seed=0).learn(1237).save(tmp_path / "agent")
    assert np.array_equal(QLearning.load(tmp_path / "agent").learn(3763).values, expected)


def test_model_with_a_rewarding_loop_raises_value_error():
    outcomes = [[(1.0, 0, 1.0)], [(1.0, 0, 0.0, True)]]
    model = FiniteMDP.from_function(lambda state, action: outcomes[action], 0, 2, time_limit=12)
    for agent in QLearning(model, gamma=1), NStepTD(model, gamma=1, policy=[0]):
        with pytest.raises(ValueError, match=r"never terminates.*gamma < 1"):
            agent.learn(100)


@pytest.mark.parametrize("is_tabular", [True, False])
def test_live_episodes_that_never_terminate_raise_value_error(is_tabular):
    env = gym.wrappers.TimeLimit(OneState() if is_tabular else WideBox(), 3)
    features = None if is_tabular else sa_rl.RandomFeatures(16)
    agent = NStepTD(env, gamma=1, features=features, stepsize=0.1, seed=0)
    with pytest.raises(ValueError, match=r"0 episodes terminated.*truncation bootstraps"):
        agent.learn(3000)
    assert agent.num_timesteps == 3000
