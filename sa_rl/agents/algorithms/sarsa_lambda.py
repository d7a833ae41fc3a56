"""SARSA(λ) with an accumulating trace (Sutton and Barto, 2018):

z = γλz + φ(s, a),   w += α (r + γQ(s', a') − Q(s, a)) z
"""

from collections.abc import Callable
from dataclasses import dataclass
from functools import cache
from typing import Any, NamedTuple

from sa_rl._jit import kernel
from sa_rl._util.validation import validate_range
from sa_rl.agents.agent import Agent
from sa_rl.agents.algorithms.sarsa import SARSAAlgorithm
from sa_rl.agents.algorithms.td import TDLambdaAlgorithm
from sa_rl.engine.update.estimate import EstimateState, value
from sa_rl.engine.update.traces import credit, mark
from sa_rl.engine.update.windows import Window, get_window_size, new_window, over_windows, step_at
from sa_rl.mdp.sampling_mode import SamplingMode
from sa_rl.sa.operator import NotApplicable, Operator
from sa_rl.sa.stepsizes import Stepsize
from sa_rl.training.algorithm import Rule, Task


class SarsaLambdaParams(NamedTuple):
    gamma: float
    decay: float
    policy: Any


@cache
def build_sarsa_lambda_update(compute_mean_value: Callable[..., float]) -> Callable[..., None]:
    @kernel
    def update_sarsa_lambda(
        params: SarsaLambdaParams, estimate: EstimateState, window: Window
    ) -> None:
        step, next_value, decay = step_at(window, 0), 0.0, 0.0
        if get_window_size(window) > 1:
            next_value, decay = value(estimate, step_at(window, 1).pair), params.decay
        elif not step.terminated:  # The last step of a truncated episode has no next action.
            next_value = compute_mean_value(params.policy, estimate, step.next_state)
        error = step.reward + params.gamma * next_value - value(estimate, step.pair)
        mark(estimate, step.pair)
        credit(estimate, error, decay)

    return update_sarsa_lambda


def require_table(task: Task, name: str) -> None:
    """Raise `NotApplicable` if `task` has features, with which `name` has no operator."""
    if task.linear:
        raise NotApplicable(
            f"{name} has no operator with features, so its fixed point is unknown. "
            'errors(to="true") measures the distance to the true values.'
        )


def describe_one_step_operator(name: str, one_step_name: str) -> str:
    """Return why `name`, which uses the operator of `one_step_name`, has no a-priori bound."""
    return (
        f"No finite-time bound is implemented for {name}. On a table its operator is that of "
        f"{one_step_name}, which has the same fixed point. Use certify()."
    )


@dataclass(frozen=True)
class SARSALambdaAlgorithm(SARSAAlgorithm):
    """The settings, update and operator of `SARSALambda`."""

    lam: float = 0.8

    uses_trace = True
    sampling_modes = (SamplingMode.TRAJECTORY,)

    def __post_init__(self) -> None:
        object.__setattr__(self, "lam", validate_range("lam", self.lam, 0, 1))

    def rule(self, task: Task, estimate: EstimateState) -> Rule:
        explorer = self._get_next_action_explorer(task)
        params = SarsaLambdaParams(task.gamma, task.gamma * self.lam, explorer.setting)
        update = over_windows(build_sarsa_lambda_update(explorer.average))
        return Rule(update, params, new_window(2))

    def compute_default_stepsize(self, task: Task) -> Stepsize:
        return TDLambdaAlgorithm(self.lam).compute_default_stepsize(task)

    def operator(self, task: Task) -> Operator:
        require_table(task, "SARSALambda")
        return super().operator(task)

    def get_bound_unavailable_reason(self, task: Task) -> str | None:
        return describe_one_step_operator("SARSALambda", "SARSA")


class SARSALambda(Agent):
    """SARSA(λ): ε-greedy control by default, or on-policy evaluation of `policy`.

    It accepts the keywords of `Agent` and the settings below.

    Args:
        lam: λ, from 0 to 1. The trace decays by γλ at each step. The default is 0.8.

    Raises:
        ValueError: If a setting is outside its range.
    """

    algorithm_type = SARSALambdaAlgorithm
