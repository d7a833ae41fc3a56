"""Double Q-learning (van Hasselt, 2010). Each step updates one of two tables, chosen at random:

    Q_A(s, a) += α (r + γ Q_B(s', argmax_a' Q_A(s', a')) − Q_A(s, a))

The estimate holds the mean of the two tables and the memory holds half their difference, so the
reported values, the behavior policy and the certificate all use the mean.
"""

import math
from dataclasses import dataclass

import numpy as np

from sa_rl._jit.intrinsics import select
from sa_rl._jit.tiers import register_interpretable_kernel
from sa_rl.agents.agent import Agent
from sa_rl.agents.algorithms.q_learning import QLearningAlgorithm
from sa_rl.engine.update.estimate import (
    EstimateState,
    add,
    companion,
    get_action_count,
    keep_time,
    legal_value,
    value,
)
from sa_rl.engine.update.step import Step
from sa_rl.sa.operator import Operator
from sa_rl.sa.stepsizes import Stepsize
from sa_rl.training.algorithm import Algorithm, Rule, Task, build_per_visit_stepsize


@register_interpretable_kernel
def update_double_q_learning(
    gamma: float, mean: EstimateState, half_difference: EstimateState, step: Step
) -> None:
    sign = select(step.noise >> np.uint64(63) == 0, 1.0, -1.0)
    next_value, max_value = 0.0, -math.inf
    if not step.terminated:
        for action in range(get_action_count(mean)):
            pair = step.next_state * get_action_count(mean) + action
            mean_value, offset = legal_value(mean, pair), sign * value(half_difference, pair)
            next_value = select(mean_value + offset > max_value, mean_value - offset, next_value)
            max_value = max(max_value, mean_value + offset)
    current_value = value(mean, step.pair) + sign * value(half_difference, step.pair)
    target = step.reward + gamma * next_value
    error = target - current_value
    keep_time(half_difference, mean)
    add(mean, step.pair, error / 2)
    add(half_difference, step.pair, sign * error / 2)


@dataclass(frozen=True)
class DoubleQLearningAlgorithm(Algorithm):
    """The settings, update and operator of `DoubleQLearning`."""

    control = True
    maximizes = True
    supports_federation = False

    def rule(self, task: Task, estimate: EstimateState) -> Rule:
        return Rule(update_double_q_learning, task.gamma, companion(estimate))

    def compute_default_stepsize(self, task: Task) -> Stepsize:
        return build_per_visit_stepsize(
            task.effective_gap / 2
        )  # Each table gets half of the visits.

    def operator(self, task: Task) -> Operator:
        from sa_rl.operators.control import build_control_operator

        return build_control_operator(task.chain, task.gamma, task.features)

    def get_bound_unavailable_reason(self, task: Task) -> str | None:
        return (
            "Every bound requires a Lipschitz update, but the target of Double Q-learning is "
            "discontinuous where the greedy action of one table changes. Use certify(), or "
            "QLearning."
        )

    def has_exact_fixed_point(self, task: Task) -> bool:
        return True

    def get_batch_algorithm(self) -> Algorithm:
        return QLearningAlgorithm(stable=False)


class DoubleQLearning(Agent):
    """Double Q-learning, which avoids the upward bias of a maximum over noisy values.

    `values` is the mean of its two tables. It accepts the keywords of `Agent`, and has no further
    settings.
    """

    algorithm_type = DoubleQLearningAlgorithm
