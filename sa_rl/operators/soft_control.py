"""The operators of SARSA and Expected SARSA.

In control, their fixed point is the value of the exploring policy itself.
"""

from functools import cached_property
from typing import Any

import numpy as np

from sa_rl._util.types import Floats
from sa_rl.mdp.chain import SamplingChain
from sa_rl.mdp.planning import evaluate
from sa_rl.mdp.policies import EpsilonGreedy, Softmax, build_uniform_policy
from sa_rl.operators.base import ChainOperator
from sa_rl.operators.bellman import BellmanOperator, OneStepControl, build_greedy_successors
from sa_rl.operators.windows import SarsaOperator, WindowOperator
from sa_rl.sa.operator import NotApplicable, Successors
from sa_rl.sa.schedules import get_final_value

_MAX_ITERATIONS = 500


def build_sarsa_operator(
    chain: SamplingChain,
    gamma: float,
    policy: Floats | EpsilonGreedy | Softmax,
    features: Any = None,
    *,
    expected: bool,
) -> ChainOperator:
    """Return the operator whose next action follows `policy`, a table or a function of Q.

    `expected` selects Expected SARSA. In control it is ignored, because sampling the next action
    changes the noise but not the fixed point.
    """
    if isinstance(policy, np.ndarray):
        if expected:
            return WindowOperator(chain, gamma, 1, features, policy=policy, next_weights=policy)
        return SarsaOperator(chain, gamma, features)
    if features is not None:
        raise NotApplicable(
            "With features, the fixed point of on-policy control depends on the changing "
            "behavior policy, and it need not exist. Pass a fixed policy, or use QLearning."
        )
    if isinstance(policy, EpsilonGreedy):
        return EpsilonSoftOperator(chain, gamma, get_final_value(policy.epsilon))
    return SoftmaxOperator(chain, gamma, get_final_value(policy.temperature))


class EpsilonSoftOperator(BellmanOperator):
    """The operator with V = (1 − ε) max Q + ε mean Q, whose root is the best ε-greedy Q."""

    def __init__(self, chain: SamplingChain, gamma: float, epsilon: float) -> None:
        super().__init__(chain, gamma)
        self.epsilon = epsilon

    def state_values(self, q: Floats) -> Floats:
        mean = q.mean(axis=-1, where=q != -np.inf)
        return (1 - self.epsilon) * q.max(axis=-1) + self.epsilon * mean

    @cached_property
    def tabular_fixed_point(self) -> Floats:
        """The result of policy iteration over ε-greedy policies, from the uniform policy."""
        legal = self.mdp.legal
        states = np.arange(len(legal))
        uniform = build_uniform_policy(legal)
        # At gamma = 1 a legal action can also have the value −inf.
        q = evaluate(self.mdp, uniform, self.gamma).q.clip(min=np.finfo(np.float64).min)
        actions = np.where(legal, q, -np.inf).argmax(axis=1)
        for _ in range(_MAX_ITERATIONS):
            table = self.epsilon * uniform
            table[states, actions] += (1 - self.epsilon) * legal[states, actions]
            q = evaluate(self.mdp, table, self.gamma).q
            tolerance = 1e-12 * np.abs(q[np.isfinite(q)]).max(initial=0.0)
            improves = q.max(axis=1) > q[states, actions] + tolerance
            if not improves.any():
                return q.ravel()
            actions = np.where(improves, q.argmax(axis=1), actions)
        raise NotApplicable(
            f"Policy iteration did not converge in {_MAX_ITERATIONS} iterations at "
            f"gamma={self.gamma}."
        )

    def _build_successors(self) -> Successors | None:
        return build_greedy_successors(self, self.epsilon)


class SoftmaxOperator(OneStepControl):
    """The operator with V the softmax mean of Q. It need not contract or have a unique root."""

    def __init__(self, chain: SamplingChain, gamma: float, temperature: float) -> None:
        super().__init__(chain, gamma)
        self.temperature = temperature

    def _compute_policy(self, q: Floats) -> Floats:
        weights = np.exp((q - q.max(axis=-1, keepdims=True)) / self.temperature)
        return weights / weights.sum(axis=-1, keepdims=True)

    def state_values(self, q: Floats) -> Floats:
        return (self._compute_policy(q) * q.clip(min=np.finfo(np.float64).min)).sum(axis=-1)

    @cached_property
    def tabular_fixed_point(self) -> Floats:
        """The root that damped policy iteration finds from the uniform policy."""
        legal = self.mdp.legal
        has_action = legal.any(axis=1)
        table = build_uniform_policy(legal).copy()
        damping, previous_size = 1.0, np.inf
        for _ in range(_MAX_ITERATIONS):
            q = evaluate(self.mdp, table, self.gamma).q
            if not np.isfinite(q[legal]).all():
                break
            change = self._compute_policy(q[has_action]) - table[has_action]
            size = np.abs(change).max()
            if size <= 1e-12 * max(1.0, np.abs(q[legal]).max() / self.temperature):
                return q.ravel()
            damping = max(damping / 2, 1 / 16) if size > previous_size else min(1.0, 1.2 * damping)
            table[has_action] += damping * change
            previous_size = size
        raise NotApplicable(
            f"No fixed point was found for Softmax with temperature={self.temperature:g}. Use a "
            "higher temperature, or EpsilonGreedy."
        )
