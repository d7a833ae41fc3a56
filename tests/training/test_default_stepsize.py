"""The default stepsize follows the effective horizon, from the model or from a run's samples."""

from concurrent.futures import ThreadPoolExecutor

import gymnasium as gym
import numpy as np
import pytest

import sa_rl
from sa_rl import FiniteMDP, PerVisit, Transitions, agents, envs
from sa_rl.agents import Federated, QLearning


class CoinEnv(gym.Env):
    """One-step episodes with a reward of −1 or 1, and no model."""

    observation_space, action_space = gym.spaces.Discrete(1), gym.spaces.Discrete(2)

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        return 0, {}

    def step(self, action):
        return 0, 1.0 if self.np_random.random() < 0.5 else -1.0, True, False, {}


def build_coin_model():
    outcomes = [(0.5, 0, 1.0, True), (0.5, 0, -1.0, True)]
    return FiniteMDP.from_function(lambda state, action: outcomes, 0, 2)


def compute_rms(values):
    return np.sqrt(np.mean(np.square(values)))


@pytest.mark.parametrize("gamma", [0.9, 0.99, 1.0])
def test_one_step_error_is_near_that_of_the_sample_mean(gamma):
    agent = QLearning(build_coin_model(), gamma=gamma, n_runs=32, seed=0).learn(2000)
    assert compute_rms(agent.all_values) < 1.5 / np.sqrt(1000)


def test_one_step_error_without_a_model_is_near_that_of_the_sample_mean():
    agent = QLearning(CoinEnv, gamma=0.99, n_runs=16, seed=0).learn(2000)
    assert compute_rms(agent.all_values) < 1.6 / np.sqrt(1000)
    assert agent.stepsize == PerVisit(2, 2, 1)
    assert agent.settings()["stepsize"] == "adaptive, currently PerVisit(2, 2, 1)"


@pytest.mark.parametrize("gamma", [0.99, 1.0])
@pytest.mark.parametrize(
    "name",
    ["DoubleQLearning", "SARSA", "ExpectedSARSA", "NStepTD", "TDLambda", "Retrace", "VTrace"],
)
def test_other_algorithms_use_the_short_horizon(name, gamma):
    stepsize = getattr(agents, name)(build_coin_model(), gamma=gamma).stepsize
    assert stepsize.z == 1
    assert stepsize.a <= 4


def test_visit_bound_holds_under_the_short_horizon():
    agent = QLearning(build_coin_model(), gamma=0.9, n_runs=32, seed=0).learn(10_000)
    assert np.abs(agent.all_values).max() <= agent.bounds()["visit"].value < 0.5


@pytest.mark.parametrize("gamma", [0.9, 0.99])
def test_noisy_continuing_model_keeps_the_discount_horizon(gamma):
    stepsize = QLearning(envs.garnet(10, 4, 3), gamma=gamma).stepsize
    assert (stepsize.a, stepsize.h, stepsize.z) == pytest.approx((2 / (1 - gamma),) * 2 + (1,))


def test_deterministic_model_converges_like_value_iteration():
    model = envs.sutton_barto_gridworld()
    agent = QLearning(model, gamma=0.9, seed=0).learn(30_000)
    np.testing.assert_allclose(agent.values, sa_rl.solve(model, 0.9).q, atol=1e-3)


def test_overestimates_decay_in_a_loop_that_the_optimal_policy_avoids():
    outcomes = [[(1.0, 0, 0.0, False)], [(0.6, 0, 1.0, True), (0.4, 0, -1.0, True)]]
    model = FiniteMDP.from_function(lambda state, action: outcomes[action], 0, 2)
    agent = QLearning(model, gamma=0.99, n_runs=8, seed=0).learn(1_000_000)
    assert np.abs(agent.all_values - [0.198, 0.2]).max() < 0.03


def test_undiscounted_frozen_lake_converges_despite_loops_of_zero_reward():
    agent = QLearning("FrozenLake-v1", gamma=1, seed=0).learn(1_000_000)
    assert agent.values[0].max() == pytest.approx(14 / 17, abs=0.08)


def test_adaptation_does_not_depend_on_splits_or_other_runs():
    split_agent = QLearning(CoinEnv, n_runs=2, seed=0).learn(130).learn(470)
    np.testing.assert_array_equal(split_agent.values, QLearning(CoinEnv, seed=0).learn(600).values)


def test_loaded_agent_keeps_its_stepsize_and_continues_to_adapt(tmp_path):
    for step_count in 50, 500:
        agent = QLearning(CoinEnv, seed=0).learn(step_count)
        agent.save(tmp_path / "agent.npz")
        loaded_agent = QLearning.load(tmp_path / "agent.npz", CoinEnv)
        assert loaded_agent.stepsize == agent.stepsize
        assert loaded_agent.learn(500).stepsize == PerVisit(2, 2, 1)


def test_explicit_stepsize_does_not_adapt():
    stepsize = PerVisit(50, 50, 1)
    assert QLearning(CoinEnv, stepsize=stepsize, seed=0).learn(500).stepsize == stepsize


def test_stepsize_adapts_to_a_dataset():
    rewards = np.random.default_rng(0).normal(size=2000)
    zeros, actions = np.zeros(2000, int), np.arange(2000) % 2
    dataset = Transitions(zeros, actions, rewards, zeros, np.ones(2000, bool))
    agent = QLearning(envs.SpacesOnly(1, 2), gamma=0.99).learn_from(dataset)
    np.testing.assert_allclose(agent.values[0], rewards.reshape(-1, 2).mean(axis=0), atol=0.04)


def test_federation_adapts_identically_on_workers():
    local_agent = Federated(QLearning(CoinEnv, seed=0), 2).learn(600)
    with ThreadPoolExecutor(1) as executor:
        remote_agent = Federated(QLearning(CoinEnv, seed=0), 2, executor=executor).learn(600)
    assert local_agent.stepsize == remote_agent.stepsize == PerVisit(2, 2, 1)
    np.testing.assert_array_equal(local_agent.values, remote_agent.values)
