"""How baselines and exact metrics encode, mask, copy and close environments."""

import threading
from pathlib import Path

import gymnasium as gym
import numpy as np
import pytest
import torch
from event_files import Events
from gymnasium import spaces
from stable_baselines3 import A2C, DQN
from stable_baselines3.common.logger import Logger
from stable_baselines3.common.monitor import Monitor

import sa_rl
from sa_rl.envs.adapters.environment import open_environment
from sa_rl.sb3 import (
    ExactMetricsCallback,
    baseline_runs,
    exact_metrics,
    train_baseline,
    training_env,
)
from sa_rl.training.tasks import build_probability_function

BATTERY = f"{Path(__file__).parents[2]}/envs/battery.py:Battery"
LINEAR = {"policy_kwargs": {"net_arch": []}}
STATE_COUNT = 4
SPACES = {
    "zero_based": (spaces.Discrete(4), [0, 1, 2, 3]),
    "one_based": (spaces.Discrete(4, start=1), [1, 2, 3, 4]),
    "tuple": (spaces.Tuple([spaces.Discrete(2)] * 2), [(0, 0), (0, 1), (1, 0), (1, 1)]),
}


class Ring(gym.Env):
    """Action index i pays i and advances around a ring, whatever the action."""

    def __init__(self, observations="zero_based", action_start=0):
        self.observation_space, self.states = SPACES[observations]
        self.action_space = spaces.Discrete(3, start=action_start)
        self.initial_state_distrib = [1.0, 0.0, 0.0, 0.0]
        self.P = {
            state: {
                action_start + i: [(1.0, self.states[(index + 1) % STATE_COUNT], float(i), False)]
                for i in range(3)
            }
            for index, state in enumerate(self.states)
        }
        self.step_count, self.is_closed = 0, False

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.state = self.states[0]
        return self.state, {}

    def step(self, action):
        self.step_count += 1
        _, self.state, reward, _ = self.P[self.state][int(action)][0]
        return self.state, reward, False, False, {}

    def close(self):
        self.is_closed = True


def make_dqn(env, weights):
    model = DQN("MlpPolicy", env, gamma=0.5, buffer_size=10, **LINEAR)
    (layer,) = model.q_net.q_net
    layer.weight.data, layer.bias.data = torch.tensor(weights).float(), torch.zeros(len(weights))
    return model


@pytest.mark.parametrize("observations", SPACES)
@pytest.mark.parametrize("action_start", [0, 1, -1])
def test_model_trained_on_indices_is_evaluated_in_the_original_spaces(observations, action_start):
    env = Ring(observations, action_start)
    model = make_dqn(training_env(env), np.eye(3)[[1, 2, 1, 2]].T)
    expected = (1 + 2 * 0.5) / (1 - 0.25)
    assert sa_rl.evaluate(env, model, 0.5).start_value == pytest.approx(expected)
    for source in env, training_env(env):
        assert exact_metrics(model, source)["policy/return"] == pytest.approx(expected)


def test_model_trained_on_flattened_observations_is_queried_with_them():
    env = Ring(action_start=1)
    env.P = None
    env.observation_space = spaces.Dict(position=spaces.Box(-1, 1, (1,)))
    model = make_dqn(training_env(env), [[-1.0], [0.0], [1.0]])
    get_probabilities = build_probability_function(model, open_environment(env), "policy")
    assert get_probabilities({"position": np.float32([-1])}).tolist() == [1, 0, 0]
    assert get_probabilities({"position": np.float32([1])}).tolist() == [0, 0, 1]


def test_model_with_another_action_count_raises_value_error():
    model = make_dqn(Ring(), np.zeros((3, 4)))
    with pytest.raises(ValueError, match=r"trained on the actions Discrete\(3\)"):
        sa_rl.evaluate(sa_rl.envs.garnet(4, 5, 2, seed=0), model, 0.5)


def test_baseline_rejects_a_simulator_with_masks_unless_they_are_disabled():
    with pytest.raises(ValueError, match="take no action masks"):
        train_baseline("A2C", BATTERY, 10)
    history = train_baseline("A2C", BATTERY, 10, env_kwargs={"action_mask": False}, **LINEAR)
    assert history["step"][-1] == 10


def test_shared_action_mask_applies_to_baselines_in_a_comparison():
    mask = np.tile([True, True, False], (STATE_COUNT, 1))
    with pytest.raises(ValueError, match="take no action masks"):
        sa_rl.compare(["A2C"], 10, environments=[Ring], action_mask=mask)


@pytest.mark.parametrize("pass_instance", [False, True])
def test_exact_metrics_callback_does_not_step_the_training_instance(pass_instance, tmp_path):
    env = Ring()
    env.lock = threading.Lock()  # Neither this nor the monitor's file can be copied.
    monitored = gym.wrappers.TimeLimit(Monitor(env, str(tmp_path)), 100)
    model = A2C("MlpPolicy", monitored, gamma=0.5, seed=0, **LINEAR)
    model.set_logger(Logger(None, []))
    callback = ExactMetricsCallback(env if pass_instance else None)
    model.learn(10, callback)
    monitored.close()
    assert env.step_count == 10
    assert callback.history["policy/optimal_return"][-1] == pytest.approx(4)


def test_illegal_greedy_action_skips_exact_metrics_with_a_warning():
    env = Ring()
    env.action_masks = lambda: np.array([True, True, False])
    for outcomes in env.P.values():
        del outcomes[2]
    model = make_dqn(Ring(), np.eye(3)[[2] * 4].T)
    model.set_logger(Logger(None, []))
    with pytest.warns(UserWarning, match="Exact metrics were skipped.*illegal"):
        model.learn(4, ExactMetricsCallback(env))


def test_baseline_closes_only_the_instances_that_it_creates():
    instances = []

    def make_env():
        instances.append(Ring())
        return instances[-1]

    environment, user_instance = open_environment(make_env), Ring()
    instances.clear()
    train_baseline("A2C", environment, 5, n_runs=2, **LINEAR)
    train_baseline("A2C", user_instance, 5, **LINEAR)
    assert [env.is_closed for env in instances] == [True, True]
    assert not user_instance.is_closed


def test_baselines_write_their_histories_to_tensorboard(tmp_path):
    options = {"n_runs": 2, "log_at": [5], "tensorboard_log": tmp_path, **LINEAR}
    histories = [train_baseline("A2C", Ring, 10, **options)]
    histories += baseline_runs("A2C", Ring, 10, **options)
    assert sorted(path.name for path in tmp_path.iterdir()) == ["A2C_1", "A2C_2", "A2C_3"]
    for number, history in enumerate(histories, 1):
        steps, values = np.transpose(Events(tmp_path / f"A2C_{number}").scalars("policy/return"))
        assert steps.tolist() == [5, 10]
        assert values == pytest.approx(history["policy/return"])


def test_baselines_reject_a_factory_that_draws_random_maps():
    maps = iter(["SFFG", "SFGF", "SGFF", "SHFG", "SFHG"] * 4)
    with pytest.raises(ValueError, match=r"(?i)table|model"):
        train_baseline("A2C", lambda: gym.make("FrozenLake-v1", desc=[next(maps)]), 5, **LINEAR)
