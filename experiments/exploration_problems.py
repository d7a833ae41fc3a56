"""The problems of the exploration study. Each has a model, which gives a policy's exact loss."""

from bisect import bisect
from itertools import pairwise, product

import gymnasium
import numpy as np
from scipy.stats import binom

import sa_rl


def build_model(outcomes, start, n_actions):
    """Return the model of (state, action, probability, next state, reward, terminated) rows."""
    columns = map(np.array, zip(*outcomes, strict=True))
    return sa_rl.FiniteMDP.from_outcomes(
        *columns, n_states=len(start), n_actions=n_actions, start=start
    )


def build_two_product_inventory(capacity=14, order_sizes=(0, 3, 6)):
    """Two products share a fixed order cost, and their demands are independent and binomial."""
    size, outcomes = capacity + 1, []
    demands = binom.pmf(np.arange(5), 4, 0.5), binom.pmf(np.arange(5), 4, 0.3)
    orders = list(product(order_sizes, repeat=2))
    for state, action in product(range(size**2), range(len(orders))):
        stock = np.minimum(np.add(divmod(state, size), orders[action]), capacity).tolist()
        cost = 3 * any(orders[action]) + 2 * sum(orders[action]) + 0.2 * sum(stock)
        for first, second in product(range(5), repeat=2):
            sold = min(first, stock[0]), min(second, stock[1])
            next_state = (stock[0] - sold[0]) * size + stock[1] - sold[1]
            probability, reward = demands[0][first] * demands[1][second], 5 * sold[0] + 7 * sold[1]
            outcomes.append((state, action, probability, next_state, reward - cost, False))
    return build_model(outcomes, np.eye(size**2)[0], len(orders))


def build_lead_time_inventory(capacity=39, max_order=7):
    """One product with lost sales. An order arrives after two periods, so it is in the state."""
    width, outcomes, demand = max_order + 1, [], binom.pmf(np.arange(11), 10, 0.35)
    for stock, in_transit, order in product(range(capacity + 1), range(width), range(width)):
        for quantity, probability in enumerate(demand):
            sold = min(quantity, stock)
            next_state = min(stock - sold + in_transit, capacity) * width + order
            reward = 8 * sold - 3 * order - 4 * (order > 0) - 0.4 * (stock - sold)
            outcomes.append(
                (stock * width + in_transit, order, probability, next_state, reward, False)
            )
    return build_model(outcomes, np.eye((capacity + 1) * width)[0], width)


def build_queue(capacity=49, arrival=0.45, rates=(0.2, 0.4, 0.6, 0.8)):
    """A queue whose controller pays for a service rate, and for each waiting customer."""
    outcomes = []
    for length, (action, rate) in product(range(capacity + 1), enumerate(rates)):
        for arrives, departs in product((0, 1), repeat=2):
            probability = (arrival if arrives else 1 - arrival) * (rate if departs else 1 - rate)
            next_length = min(max(length - departs, 0) + arrives, capacity)
            outcomes.append(
                (length, action, probability, next_length, -length - 20 * rate**2, False)
            )
    return build_model(outcomes, np.eye(capacity + 1)[0], len(rates))


class TablelessEnv(gymnasium.Env):
    """Simulates a continuing model in Python, and hides it, so that agents must step it live."""

    def __init__(self, model):
        self.observation_space = gymnasium.spaces.Discrete(model.n_states)
        self.action_space = gymnasium.spaces.Discrete(model.n_actions)
        self._start, self._action_count = model.start, model.n_actions
        self._rows = [
            (
                model.probability[first:end].cumsum()[:-1].tolist(),
                model.next_state[first:end].tolist(),
                model.reward[first:end].tolist(),
            )
            for first, end in pairwise(model.offsets)
        ]

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self._state = int(self.np_random.choice(len(self._start), p=self._start))
        return self._state, {}

    def step(self, action):
        thresholds, next_states, rewards = self._rows[self._state * self._action_count + action]
        index = bisect(thresholds, self.np_random.random())
        self._state = next_states[index]
        return self._state, rewards[index], False, False, {}
