"""SARSA and Expected SARSA (Sutton and Barto, 2018):

    SARSA:           Q(s, a) += α (r + γ Q(s', a') − Q(s, a))
    Expected SARSA:  Q(s, a) += α (r + γ Σ_a' π(a'|s') Q(s', a') − Q(s, a))

Without a `policy` to evaluate they perform control: π is then the exploring behavior policy.
"""

from collections.abc import Callable
from dataclasses import dataclass
from functools import cache
from typing import Any, NamedTuple

from sa_rl._jit.tiers import register_interpretable_kernel
from sa_rl._util.types import Floats
from sa_rl.agents.agent import Agent
from sa_rl.engine.update.estimate import EstimateState, add, value
from sa_rl.engine.update.exploration import AdaptiveBehavior, create_table_behavior
from sa_rl.engine.update.step import Step
from sa_rl.engine.update.windows import Window, get_window_size, new_window, over_windows, step_at
from sa_rl.mdp.policies import EpsilonGreedy, Optimistic, Softmax
from sa_rl.sa.operator import Operator
from sa_rl.training.algorithm import Algorithm, Rule, Task


class SarsaParams(NamedTuple):
    gamma: float
    policy: Any
    """The parameter of the next action's distribution: a table, ε or a temperature."""


@cache
def build_expected_sarsa_update(compute_mean_value: Callable[..., float]) -> Callable[..., None]:
    @register_interpretable_kernel
    def update_expected_sarsa(
        params: SarsaParams, estimate: EstimateState, memory: None, step: Step
    ) -> None:
        next_value = (
            0.0 if step.terminated else compute_mean_value(params.policy, estimate, step.next_state)
        )
        target = step.reward + params.gamma * next_value
        add(estimate, step.pair, target - value(estimate, step.pair))

    return update_expected_sarsa


@cache
def build_sarsa_update(compute_mean_value: Callable[..., float]) -> Callable[..., None]:
    update_last_step = build_expected_sarsa_update(compute_mean_value)

    @register_interpretable_kernel
    def update_sarsa(params: SarsaParams, estimate: EstimateState, window: Window) -> None:
        step = step_at(window, 0)
        if get_window_size(window) == 1:  # The last step of an episode has no next action.
            update_last_step(params, estimate, None, step)
        else:
            next_value = value(estimate, step_at(window, 1).pair)
            target = step.reward + params.gamma * next_value
            add(estimate, step.pair, target - value(estimate, step.pair))

    return update_sarsa


@dataclass(frozen=True)
class ExpectedSARSAAlgorithm(Algorithm):
    """The settings, update and operator of `ExpectedSARSA`."""

    control = True
    prediction = True
    default_behavior = EpsilonGreedy(0.1)

    def _get_next_action_explorer(self, task: Task) -> AdaptiveBehavior:
        return task.explorer if task.policy is None else create_table_behavior(task.policy)

    def rule(self, task: Task, estimate: EstimateState) -> Rule:
        _, compute_mean_value, setting, _ = self._get_next_action_explorer(task)
        return Rule(
            build_expected_sarsa_update(compute_mean_value), SarsaParams(task.gamma, setting)
        )

    def get_bootstrap_policy(self, task: Task) -> Floats | EpsilonGreedy | Softmax | None:
        assert not isinstance(task.exploration, Optimistic)  # On-policy agents reject it.
        return (task.exploration or task.behavior) if task.policy is None else task.policy

    def operator(self, task: Task) -> Operator:
        from sa_rl.operators.soft_control import build_sarsa_operator

        policy: Any = self.get_bootstrap_policy(task)
        is_expected = self.window == 1
        return build_sarsa_operator(
            task.chain, task.gamma, policy, task.features, expected=is_expected
        )

    def has_exact_fixed_point(self, task: Task) -> bool:
        return task.policy is not None


@dataclass(frozen=True)
class SARSAAlgorithm(ExpectedSARSAAlgorithm):
    """The settings, update and operator of `SARSA`."""

    on_policy = True
    window = 2

    def rule(self, task: Task, estimate: EstimateState) -> Rule:
        _, compute_mean_value, setting, _ = self._get_next_action_explorer(task)
        return Rule(
            over_windows(build_sarsa_update(compute_mean_value)),
            SarsaParams(task.gamma, setting),
            new_window(2),
        )

    def has_exact_fixed_point(self, task: Task) -> bool:
        return True


class ExpectedSARSA(Agent):
    """Expected SARSA: ε-greedy control by default, or off-policy evaluation of `policy`.

    It accepts the keywords of `Agent`, and has no further settings.
    """

    algorithm_type = ExpectedSARSAAlgorithm


class SARSA(Agent):
    """SARSA: ε-greedy control by default, or on-policy evaluation of `policy`.

    It accepts the keywords of `Agent`, and has no further settings.
    """

    algorithm_type = SARSAAlgorithm
