"""An example of a custom algorithm: Q-learning with a soft maximum. Run this file, or copy it.

The target is r + γ log(mean_a exp(βQ(s', a)))/β. This function, mellowmax, is non-expansive in Q,
so the update contracts, and `BellmanOperator` derives the fixed point and every constant from it.
"""

import math
from dataclasses import dataclass

import numpy as np

import sa_rl
from sa_rl.agents import Agent, Algorithm, Rule
from sa_rl.engine import add, best, legal_value, value
from sa_rl.operators import BellmanOperator


@sa_rl.kernel
def update_mellowmax(params, estimate, memory, step):
    gamma, beta = params
    next_value = 0.0
    if not step.terminated:
        max_value, total, legal_count = best(estimate, step.next_state), 0.0, 0
        for action in range(estimate.n_actions):
            q = legal_value(estimate, step.next_state * estimate.n_actions + action)
            total += math.exp(beta * (q - max_value))
            legal_count += q > -math.inf
        next_value = max_value + math.log(total / legal_count) / beta
    target = step.reward + gamma * next_value
    add(estimate, step.pair, target - value(estimate, step.pair))


class MellowmaxOperator(BellmanOperator):
    """The mean of the update, from which the errors and bounds are computed."""

    def __init__(self, chain, gamma, beta):
        super().__init__(chain, gamma)
        self.beta = beta

    def state_values(self, q):
        max_value = q.max(axis=-1)
        weights = np.exp(self.beta * (q - max_value[..., None]))
        return max_value + np.log(weights.mean(axis=-1, where=q > -np.inf)) / self.beta


@dataclass(frozen=True)
class Mellowmax(Algorithm):
    """The algorithm. `beta` is the inverse temperature: mellowmax tends to max as it grows."""

    beta: float = 10.0

    control = True
    takes_features = False

    def __post_init__(self):
        if not self.beta > 0:
            raise ValueError(f"beta must be positive, got beta={self.beta}.")

    def rule(self, task, estimate):
        return Rule(update_mellowmax, (task.gamma, float(self.beta)))

    def operator(self, task):
        return MellowmaxOperator(task.chain, task.gamma, self.beta)


class MellowmaxQLearning(Agent):
    """The agent, which accepts `beta` and the keywords of `Agent`."""

    algorithm_type = Mellowmax


if __name__ == "__main__":
    print(sa_rl.check_algorithm(Mellowmax()))
    agent = MellowmaxQLearning(sa_rl.envs.garnet(10, 3, 3, seed=0), gamma=0.9, n_runs=4, seed=0)
    agent.learn(10_000_000)
    print(f"error {agent.errors().max():.4f}, forecast {agent.forecast(10**7):.4f}")
    print(f"proven, with probability 0.95: {agent.bounds(10**7)['visit'].value:.4f}")
