"""Inventory control with a table `P`, so that agents train at compiled speed and get bounds.

sa-rl solve envs/inventory.py:Inventory --gamma 0.95
"""

import math

import gymnasium as gym
import numpy as np


class Inventory(gym.Env):
    """A shop orders stock each morning, and meets a Poisson demand during the day.

    The state is the stock, and the action the number of units ordered, which arrive at once. An
    order that would overfill the shelf is masked, and cut to fit if it is placed anyway. Demand
    that finds the shelf empty is lost. The reward is the day's profit.
    """

    def __init__(
        self,
        capacity=20,
        max_order=10,
        mean_demand=4.0,
        price=5.0,
        unit_cost=2.0,
        delivery_cost=6.0,
        holding_cost=0.25,
    ):
        self.capacity, self.mean_demand = capacity, mean_demand
        self.price, self.unit_cost = price, unit_cost
        self.delivery_cost, self.holding_cost = delivery_cost, holding_cost
        self.observation_space = gym.spaces.Discrete(capacity + 1)
        self.action_space = gym.spaces.Discrete(max_order + 1)
        self.stock = 0

        # These two attributes are all that sa_rl needs. An action left out of P is illegal.
        self.initial_state_distrib = np.eye(capacity + 1)[0]
        self.P = {
            stock: {
                order: self._list_outcomes(stock, order)
                for order in range(min(max_order, capacity - stock) + 1)
            }
            for stock in range(capacity + 1)
        }

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.stock = 0
        return self.stock, self._build_info()

    def step(self, action):
        order = min(int(action), self.capacity - self.stock)
        demand = int(self.np_random.poisson(self.mean_demand))
        self.stock, profit = self._simulate_day(self.stock, order, demand)
        return self.stock, profit, False, False, self._build_info()

    def _simulate_day(self, stock, order, demand):
        """Return the stock at the end of the day, and the day's profit."""
        units_sold = min(demand, stock + order)
        units_left = stock + order - units_sold
        cost = (
            self.delivery_cost * (order > 0)
            + self.unit_cost * order
            + self.holding_cost * units_left
        )
        return units_left, self.price * units_sold - cost

    def _list_outcomes(self, stock, order):
        """Return (probability, next state, reward, terminated) for each number of units sold."""
        probabilities, probability = [], math.exp(-self.mean_demand)
        for demand in range(stock + order):
            probabilities.append(probability)
            probability *= self.mean_demand / (demand + 1)
        probabilities.append(max(0.0, 1 - sum(probabilities)))
        return [
            (p, *self._simulate_day(stock, order, demand), False)
            for demand, p in enumerate(probabilities)
        ]

    def _build_info(self):
        is_legal = np.arange(self.action_space.n) <= self.capacity - self.stock
        return {"action_mask": is_legal.astype(np.int8)}
