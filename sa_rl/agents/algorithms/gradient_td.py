"""GTD2 and TDC (Sutton and others, 2009): off-policy TD that is stable with any features.

Let φ and φ' be the features of the state and the next state, δ the TD error and ρ = π/π_b. The
auxiliary weights u track the projected TD error by u += βφ(ρδ − φᵀu), and the weights w follow

    GTD2:  w += α ρ (φ − γφ') φᵀu          TDC:  w += α ρ (δφ − γφ' φᵀu)
"""

import math
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from sa_rl._jit import kernel
from sa_rl._util.types import Floats
from sa_rl._util.validation import validate_range
from sa_rl.agents.agent import Agent
from sa_rl.agents.algorithms.off_policy import compute_coefficient_table, get_target_policy
from sa_rl.agents.algorithms.td import compute_td_error
from sa_rl.agents.algorithms.vtrace import OffPolicyTDAlgorithm
from sa_rl.engine.update.estimate import EstimateState, add, companion, keep_time, nudge, value
from sa_rl.engine.update.step import Step
from sa_rl.sa.operator import Operator
from sa_rl.sa.stepsizes import Polynomial, Stepsize
from sa_rl.training.algorithm import Algorithm, Rule, Task


class GradientTDParams(NamedTuple):
    gamma: float
    policy: Floats
    stepsize_ratio: float
    uses_td_error: bool


@kernel
def update_gradient_td(
    params: GradientTDParams, estimate: EstimateState, auxiliary: EstimateState, step: Step
) -> None:
    rho = params.policy.flat[np.uint64(step.pair)] / step.chance
    error, projected_error = (
        compute_td_error(params.gamma, estimate, step),
        value(auxiliary, step.state),
    )
    keep_time(auxiliary, estimate)
    if not step.terminated:
        nudge(estimate, step.next_state, -rho * params.gamma * projected_error)
    add(estimate, step.state, rho * (error if params.uses_td_error else projected_error))
    add(auxiliary, step.state, params.stepsize_ratio * (rho * error - projected_error))


@dataclass(frozen=True)
class GTD2Algorithm(Algorithm):
    """The settings, update and operator of `GTD2`."""

    stepsize_ratio: float = 1.0

    estimates_action_values = False
    uses_importance_ratio = True
    supports_federation = False
    uses_td_error = False

    def __post_init__(self) -> None:
        validate_range("stepsize_ratio", self.stepsize_ratio, 0, math.inf, exclusive=True)

    def rule(self, task: Task, estimate: EstimateState) -> Rule:
        if estimate.visits is not None:
            raise ValueError(
                "GTD2 and TDC are stable only with one stepsize for all weights, got a PerVisit "
                "stepsize. Pass a number or a Polynomial as stepsize."
            )
        params = GradientTDParams(
            task.gamma, get_target_policy(task), float(self.stepsize_ratio), self.uses_td_error
        )
        return Rule(update_gradient_td, params, companion(estimate))

    def compute_default_stepsize(self, task: Task) -> Stepsize:
        # The objective squares the condition number, so the stepsize must stay large for longer.
        ratios = compute_coefficient_table(OffPolicyTDAlgorithm().ratio_form, task)
        initial_stepsize = 0.5 / (max(ratios.max(), 1.0) * max(self.stepsize_ratio, 1.0))
        h = 20 / max(1 - task.gamma, 0.01) ** 2 * (1 if task.linear else task.n_states)
        return Polynomial(initial_stepsize * h**0.75, h, 0.75)

    def operator(self, task: Task) -> Operator:
        return OffPolicyTDAlgorithm().operator(task)

    def get_bound_unavailable_reason(self, task: Task) -> str | None:
        return (
            "GTD2 and TDC run on two time scales, for which no finite-time bound is implemented. "
            "Their operator is that of off-policy TD, which has the same fixed point. Use "
            "certify()."
        )

    def has_exact_fixed_point(self, task: Task) -> bool:
        return True

    def get_batch_algorithm(self) -> Algorithm:
        return OffPolicyTDAlgorithm()


@dataclass(frozen=True)
class TDCAlgorithm(GTD2Algorithm):
    """The settings, update and operator of `TDC`."""

    stepsize_ratio: float = 2.0

    uses_td_error = True


class GTD2(Agent):
    """GTD2: off-policy evaluation of state values that is stable with any features.

    It accepts the keywords of `Agent` and the settings below.

    Args:
        stepsize_ratio: β/α, the stepsize of the auxiliary weights relative to that of the main
            weights. The default is 1.

    Raises:
        ValueError: If `stepsize_ratio` is not positive, or `stepsize` is a `PerVisit` rule.
    """

    algorithm_type = GTD2Algorithm


class TDC(Agent):
    """TD with gradient correction: off-policy evaluation that is stable with any features.

    It accepts the keywords of `Agent` and the settings below.

    Args:
        stepsize_ratio: β/α, the stepsize of the auxiliary weights relative to that of the main
            weights. The default is 2.

    Raises:
        ValueError: If `stepsize_ratio` is not positive, or `stepsize` is a `PerVisit` rule.
    """

    algorithm_type = TDCAlgorithm
