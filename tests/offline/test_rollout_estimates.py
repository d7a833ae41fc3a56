"""Estimates from rollouts, against exact values."""

import math

import gymnasium as gym
import numpy as np
import pytest

import sa_rl
from sa_rl import estimate_policy_value


class NoisyEnv(gym.Env):
    """Pays the action plus noise, and never terminates. Action 2 is illegal."""

    observation_space, action_space = gym.spaces.Discrete(1), gym.spaces.Discrete(3)

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        return 0, {}

    def step(self, action):
        assert action != 2
        return 0, action + self.np_random.uniform(-1, 1), False, False, {}

    def action_masks(self):
        return np.array([True, True, False])


def test_frozen_lake_matches_its_known_value():
    solution = sa_rl.solve("FrozenLake-v1", 0.99)
    estimate = estimate_policy_value(
        "FrozenLake-v1", solution, value_range=(0, 1), total_timesteps=20_000
    )
    assert estimate.value == pytest.approx(0.542026, abs=3 * estimate.standard_error)
    assert 0.4 < estimate.lower_bound < 0.542026 < estimate.upper_bound < 0.7
    assert 19_000 < estimate.step_count <= 20_000


def test_common_random_numbers_cancel_the_noise():
    estimate = estimate_policy_value(NoisyEnv, [1], baseline=[0], gamma=0.5, total_timesteps=2000)
    assert estimate.approximate_interval == pytest.approx((2, 2))


def test_truncated_episodes_are_continued_with_their_uncertainty():
    estimate = estimate_policy_value(
        lambda: gym.wrappers.TimeLimit(NoisyEnv(), 5),
        [[0, 0.5, 0.5]],
        gamma=0.9,
        reward_range=(-1, 2),
        total_timesteps=4000,
    )
    # A weighted mean of all rewards cannot be more precise than their plain mean.
    assert 0.95 < estimate.standard_error / (10 / math.sqrt(3 * 4000)) < 1.1
    assert estimate.value == pytest.approx(10, abs=0.3)
    assert estimate.lower_bound < 10 < estimate.upper_bound
    assert "Truncation cut off 59%" in str(estimate)


def test_endless_undiscounted_episodes_need_a_horizon():
    estimate = estimate_policy_value(NoisyEnv, [1], gamma=1, total_timesteps=600)
    assert estimate.value == math.inf and "horizon=" in str(estimate)
    estimate = estimate_policy_value(
        NoisyEnv, [1], horizon=4, reward_range=(-1, 2), total_timesteps=2000
    )
    assert 3.5 < estimate.lower_bound < 4 < estimate.upper_bound < 4.5


def test_seed_determines_the_result():
    first, second, third = (
        estimate_policy_value(NoisyEnv, [[0.5, 0.5, 0]], total_timesteps=300, seed=seed)
        for seed in (1, 1, 2)
    )
    assert first == second != third


def test_policy_without_a_legal_action_raises_value_error():
    with pytest.raises(ValueError, match="policy has no legal action in state 0"):
        estimate_policy_value(NoisyEnv, [2])
