"""Small environments and models whose exact values are known."""

import gymnasium as gym
import numpy as np
from gymnasium import spaces

from sa_rl import FiniteMDP
from sa_rl.envs import MDPEnv


class Simulator(gym.Env):
    """An environment that samples a model without exposing its transition table."""

    def __init__(self, mdp):
        self._env = MDPEnv(mdp)
        self.observation_space = self._env.observation_space
        self.action_space = self._env.action_space

    def reset(self, *, seed=None, options=None):
        return self._env.reset(seed=seed)

    def step(self, action):
        return self._env.step(action)


class OneState(gym.Env):
    """A single state with reward 1, whose every step returns the given termination flags."""

    observation_space = action_space = spaces.Discrete(1)

    def __init__(self, terminated=False, truncated=False):
        self._flags = terminated, truncated

    def reset(self, *, seed=None, options=None):
        return 0, {}

    def step(self, action):
        return 0, 1.0, *self._flags, {}


class Shifted(gym.Env):
    """Spaces that start at −1. The reward is 1 if the action equals the observed digit."""

    action_space = spaces.Discrete(3, start=-1)

    def __init__(self, space, observations):
        self.observation_space, self._observations = space, observations

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self._digit = int(self.np_random.integers(3)) - 1
        return self._observations[self._digit + 1], {}

    def step(self, action):
        assert self.action_space.contains(action)
        reward = float(action == self._digit)
        return self.reset()[0], reward, False, False, {}


def build_single_state_mdp(time_limit=None, terminated=False):
    return FiniteMDP.from_outcomes([0], [0], [1.0], [0], [1.0], terminated, time_limit=time_limit)


def build_negative_reward_mdp():
    """Return a single-state model whose only legal action has reward −1."""
    return FiniteMDP.from_outcomes([0], [1], [1.0], [0], [-1.0], n_actions=4)


def draw_random_policy(mdp, seed=0):
    return np.random.default_rng(seed).dirichlet(np.full(mdp.n_actions, 2.0), mdp.n_states)


class WideBox(gym.Env):
    """A `Box` with maximal float32 bounds. The reward is the observation, which alternates ±1."""

    observation_space = gym.spaces.Box(-np.finfo("f4").max, np.finfo("f4").max, (1,))
    action_space = gym.spaces.Discrete(1)

    def reset(self, *, seed=None, options=None):
        self._observation = np.ones(1, np.float32)
        return self._observation, {}

    def step(self, action):
        self._observation = -self._observation
        return self._observation, -float(self._observation[0]), False, False, {}
