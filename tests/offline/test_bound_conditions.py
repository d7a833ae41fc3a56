"""Problems on which a proven bound is false unless one of its conditions is enforced."""

import random

import gymnasium as gym
import numpy as np
import pytest

from sa_rl import NotApplicable, Transitions, estimate_policy_value
from sa_rl.agents import QLearning


class CoinGuessEnv(gym.Env):
    """Pays 1 for guessing a coin that is drawn from `random.Random(seed)`."""

    observation_space, action_space = gym.spaces.Discrete(1), gym.spaces.Discrete(2)

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.generator = random.Random(seed)
        return 0, {}

    def step(self, action):
        return 0, float(action == (self.generator.random() >= 0.5)), True, False, {}


def sample_time_limited_episodes(has_next_states):
    """Return episodes of at most 2 steps, each of which terminates and pays 1 half of the time."""
    terminated = np.random.default_rng(0).random((3000, 2)) < 0.5
    is_logged = np.column_stack([np.ones(3000, bool), ~terminated[:, 0]])
    truncated, terminated = (~terminated & [False, True])[is_logged], terminated[is_logged]
    zeros = np.zeros(len(terminated), int)
    next_states = zeros if has_next_states else None
    return Transitions(zeros, zeros, terminated * 1.0, next_states, terminated, truncated)


def test_policy_draws_are_independent_of_the_environment_draws():
    policy = np.full((1, 2), 0.5)
    result = estimate_policy_value(CoinGuessEnv(), policy, value_range=(0, 1), total_timesteps=999)
    assert 0.4 < result.lower_bound <= 0.5 <= result.upper_bound < 0.6


@pytest.mark.parametrize("start", [None, "idle"])
def test_upper_bound_allows_for_an_unlogged_state(start):
    row_count, gamma = 10_000, 0.99
    states = ["idle"] * row_count
    dataset = Transitions(states, ["wait"] * row_count, np.zeros(row_count), states)
    # An exit of this probability, to a state that pays 1 forever, is unobserved in 37% of datasets.
    probability = 1 / row_count
    value = gamma * probability / (1 - gamma) / (1 - gamma * (1 - probability))
    options = {"gamma": gamma, "reward_range": (0, 1), "start": start}
    assert estimate_policy_value(dataset, {"idle": "wait"}, **options).upper_bound >= value


def test_rows_selected_by_outcome_give_only_the_declared_range():
    options = {"gamma": 0.5, "value_range": (0, 1)}
    result = estimate_policy_value(sample_time_limited_episodes(False), [0], **options)
    assert (result.lower_bound, result.upper_bound) == (0, 1)
    assert "Include next_state" in str(result)
    result = estimate_policy_value(sample_time_limited_episodes(True), [0], **options)
    assert 0.6 < result.lower_bound <= 2 / 3 <= result.upper_bound < 0.72


def test_certificate_rejects_rows_selected_by_outcome_after_loading(tmp_path):
    options = {"gamma": 0.5, "value_range": (0, 1), "seed": 0}
    agent = QLearning(CoinGuessEnv(), **options)
    agent.learn_from(sample_time_limited_episodes(False), epochs=1).save(tmp_path / "agent.npz")
    agent = QLearning.load(tmp_path / "agent.npz", CoinGuessEnv())
    agent.learn_from(sample_time_limited_episodes(True), epochs=1, accumulate=True)
    with pytest.raises(NotApplicable, match="Include next_states"):
        agent.certify_policy()
    agent.learn_from(sample_time_limited_episodes(True), epochs=1)
    assert 0.6 < agent.certify_policy(start=0).value_lower_bound <= 2 / 3


def test_policy_certificate_names_a_probed_start_distribution():
    env = CoinGuessEnv()
    env.P = {0: {action: [(0.5, 0, 0.0, True), (0.5, 0, 1.0, True)] for action in range(2)}}
    agent = QLearning(env, gamma=0.5, seed=0)
    assert "probed resets" in agent.certify_policy().target
    assert "probed resets" not in agent.certify_policy(start=0).target


def test_weighted_bound_uses_only_the_episodes_from_the_start_state():
    states = np.arange(2000) % 2
    ones = np.ones(2000)
    dataset = Transitions(states, 0 * states, states, states, ones > 0, behavior_probabilities=ones)
    # At gamma = 1 this range has no maximum return, so only the weighted bound applies.
    options = {"gamma": 1, "reward_range": (0, 1)}
    assert estimate_policy_value(dataset, [0, 0], start=0, **options).lower_bound == 0
    assert 0.98 < estimate_policy_value(dataset, [0, 0], start=1, **options).lower_bound <= 1
