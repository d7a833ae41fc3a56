"""Policies that are passed as functions or as objects with `predict`."""

import gymnasium as gym
import pytest

import sa_rl


class ShiftedRing(gym.Env):
    """Observations and actions start at −1. Only the action equal to the observation pays."""

    observation_space = action_space = gym.spaces.Discrete(3, start=-1)

    def __init__(self):
        values = -1, 0, 1
        self.P = {s: {a: [(1, (s + 2) % 3 - 1, a == s, False)] for a in values} for s in values}

    def reset(self, *, seed=None, options=None):
        self.state = -1
        return self.state, {}

    def step(self, action):
        ((_, self.state, reward, _),) = self.P[self.state][action]
        return self.state, reward, False, False, {}


class IdentityPolicy:
    def predict(self, observation):
        return observation, None


class ConstantPolicy:
    def predict(self, observation):
        return 0, None


def test_evaluate_calls_predict_with_environment_observations():
    assert sa_rl.evaluate(ShiftedRing, IdentityPolicy(), 0.5).start_value == pytest.approx(2)
    assert sa_rl.evaluate(ShiftedRing, ConstantPolicy(), 0.5).actions.tolist() == [1, 1, 1]


def test_function_is_accepted_as_a_policy():
    assert sa_rl.evaluate_average(
        ShiftedRing, lambda observation: observation
    ).gain == pytest.approx(1)
    assert sa_rl.evaluate_average(ShiftedRing, lambda _: [0.5, 0.5, 0]).gain == pytest.approx(1 / 3)
