"""A home battery as a simulator with no table. Agents step it live and certify from samples.

Rewards lie within `Battery.reward_range`, which `certify` requires as `reward_range=`.
"""

import gymnasium as gym
import numpy as np

IDLE, CHARGE, DISCHARGE = range(3)
PRICES = (0.1, 0.25, 0.6)


class Battery(gym.Env):
    """Buy electricity when it is cheap, and use it when it is expensive.

    The observation is the charge in integer units, and the tariff (low, normal or peak), which
    drifts at random. Discharging saves the price of the part of a unit that the house happens to
    use. A full battery cannot charge and an empty one cannot discharge; trying does nothing.
    """

    reward_range = (-PRICES[-1], PRICES[-1])

    def __init__(self, capacity=4, volatility=0.5):
        self.capacity, self.volatility = capacity, volatility
        self.observation_space = gym.spaces.Dict(
            charge=gym.spaces.Discrete(capacity + 1), tariff=gym.spaces.Discrete(len(PRICES))
        )
        self.action_space = gym.spaces.Discrete(3)
        self.charge, self.tariff = 0, 1

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.charge, self.tariff = 0, int(self.np_random.integers(len(PRICES)))
        return self._get_observation(), {}

    def step(self, action):
        # All randomness comes from np_random, so that the seed determines a run.
        reward = 0.0
        if action == CHARGE and self.charge < self.capacity:
            self.charge += 1
            reward = -PRICES[self.tariff]
        elif action == DISCHARGE and self.charge > 0:
            self.charge -= 1
            reward = PRICES[self.tariff] * self.np_random.beta(8, 2)
        if self.np_random.random() < self.volatility:
            drift = 1 if self.np_random.random() < 0.5 else -1
            self.tariff = min(max(self.tariff + drift, 0), len(PRICES) - 1)
        return self._get_observation(), reward, False, False, {}

    def action_masks(self):
        """Return whether idle, charge and discharge are legal in the current state."""
        return np.array([True, self.charge < self.capacity, self.charge > 0])

    def _get_observation(self):
        return {"charge": self.charge, "tariff": self.tariff}
