"""On-policy prediction of state values: n-step TD and TD(λ) (Sutton and Barto, 2018).

With the TD error δ = r + γV(s') − V(s), the updates are

    n-step TD:  V(S_k) += α (Σ_{i<n} γ^i R_{k+i} + γ^n V(S_{k+n}) − V(S_k))
    TD(λ):      z = γλz + φ(s),  w += αδz

where z is the eligibility trace, φ(s) the feature vector of state s, and w the weights.
"""

from dataclasses import dataclass
from typing import NamedTuple

from sa_rl._jit import kernel
from sa_rl._jit.intrinsics import multiply_add
from sa_rl._jit.tiers import register_interpretable_kernel
from sa_rl._util.validation import validate_integer, validate_range
from sa_rl.agents.agent import Agent
from sa_rl.engine.update.estimate import EstimateState, add, value
from sa_rl.engine.update.step import Step
from sa_rl.engine.update.traces import credit, mark
from sa_rl.engine.update.windows import Window, get_window_size, new_window, over_windows, step_at
from sa_rl.mdp.sampling_mode import SamplingMode
from sa_rl.sa.operator import Operator
from sa_rl.sa.stepsizes import Stepsize
from sa_rl.training.algorithm import (
    MAX_WINDOW_LENGTH,
    Algorithm,
    Rule,
    Task,
    build_per_visit_stepsize,
)


@kernel
def compute_td_error(gamma: float, estimate: EstimateState, step: Step) -> float:
    """Return the TD error r + `gamma`·V(s') − V(s) of `step`. V(s') is 0 after termination."""
    future = 0.0 if step.terminated else value(estimate, step.next_state)
    return multiply_add(gamma, future, step.reward) - value(estimate, step.state)


@register_interpretable_kernel
def update_one_step_td(gamma: float, estimate: EstimateState, memory: None, step: Step) -> None:
    add(estimate, step.state, compute_td_error(gamma, estimate, step))


@register_interpretable_kernel
def update_n_step_td(gamma: float, estimate: EstimateState, window: Window) -> None:
    size = get_window_size(window)
    last_step, state = step_at(window, size - 1), step_at(window, 0).state
    target = 0.0 if last_step.terminated else value(estimate, last_step.next_state)
    for index in range(size - 1, -1, -1):
        target = multiply_add(gamma, target, step_at(window, index).reward)
    add(estimate, state, target - value(estimate, state))


@dataclass(frozen=True)
class NStepTDAlgorithm(Algorithm):
    """The settings, update and operator of `NStepTD`."""

    n: int = 1

    estimates_action_values = False
    on_policy = True

    def __post_init__(self) -> None:
        object.__setattr__(self, "n", validate_integer("n", self.n, 1, MAX_WINDOW_LENGTH))

    @property
    def window(self) -> int:  # type: ignore[override]
        return self.n

    def rule(self, task: Task, estimate: EstimateState) -> Rule:
        if self.n == 1:
            return Rule(update_one_step_td, task.gamma)
        return Rule(over_windows(update_n_step_td), task.gamma, new_window(self.n))

    def compute_default_stepsize(self, task: Task) -> Stepsize:
        time_limit = task.model.time_limit if task.model else None
        return build_per_visit_stepsize(
            1 - task.effective_gamma ** min(self.n, time_limit or self.n)
        )

    def operator(self, task: Task) -> Operator:
        from sa_rl.operators.windows import state_window_operator

        return state_window_operator(task.chain, task.gamma, self.n, task.features)

    def has_exact_fixed_point(self, task: Task) -> bool:
        return True


class NStepTD(Agent):
    """n-step TD, which estimates the state values of the policy that it follows.

    It accepts the keywords of `Agent` and the settings below.

    Args:
        n: The number of rewards in one target. The default, 1, is TD(0).

    Raises:
        ValueError: If a setting is outside its range.
    """

    algorithm_type = NStepTDAlgorithm


class TraceParams(NamedTuple):
    gamma: float
    decay: float


@register_interpretable_kernel
def update_td_lambda(
    params: TraceParams, estimate: EstimateState, memory: None, step: Step
) -> None:
    error = compute_td_error(params.gamma, estimate, step)
    mark(estimate, step.state)
    credit(estimate, error, 0.0 if step.last else params.decay)


@dataclass(frozen=True)
class TDLambdaAlgorithm(Algorithm):
    """The settings, update and operator of `TDLambda`."""

    lam: float = 0.8

    estimates_action_values = False
    on_policy = True
    uses_trace = True
    sampling_modes = (SamplingMode.TRAJECTORY,)

    def __post_init__(self) -> None:
        object.__setattr__(self, "lam", validate_range("lam", self.lam, 0, 1))

    def rule(self, task: Task, estimate: EstimateState) -> Rule:
        return Rule(update_td_lambda, TraceParams(task.gamma, task.gamma * self.lam))

    def compute_default_stepsize(self, task: Task) -> Stepsize:
        # The trace of a repeatedly visited state grows to at most 1 / (1 − γλ).
        initial_stepsize = 1 - task.gamma * self.lam or 0.01
        gap = task.effective_gap / (1 - task.effective_gamma * self.lam or 1.0)
        return build_per_visit_stepsize(gap, initial_stepsize)

    def operator(self, task: Task) -> Operator:
        from sa_rl.operators.traces import build_trace_operator

        return build_trace_operator(task.chain, task.gamma, self.lam, task.features)

    def has_exact_fixed_point(self, task: Task) -> bool:
        return True


class TDLambda(Agent):
    """TD(λ) with an accumulating trace, which estimates state values on-policy.

    It accepts the keywords of `Agent` and the settings below.

    Args:
        lam: λ, from 0 to 1. The trace decays by γλ at each step. The default is 0.8.

    Raises:
        ValueError: If a setting is outside its range.
    """

    algorithm_type = TDLambdaAlgorithm
