"""Off-policy prediction of state values: V-trace (Espeholt and others, 2018).

    V(S_k) += α Σ_i γ^(i−k) (c_k ⋯ c_{i−1}) ρ_i (R_i + γV(S_{i+1}) − V(S_i))

with c = min(c̄, π/π_b) and ρ = min(ρ̄, π/π_b). The fixed point is the value of the policy
proportional to min(ρ̄π_b, π). Without truncation the update is TD with importance sampling.
"""

import math
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from sa_rl._jit.intrinsics import compute_minimum, multiply_add
from sa_rl._jit.tiers import register_interpretable_kernel
from sa_rl._util.types import Floats
from sa_rl.agents.agent import Agent
from sa_rl.agents.algorithms.off_policy import (
    QTraceAlgorithm,
    compute_coefficient_table,
    compute_window_stepsize,
    get_reference_behavior,
    get_target_policy,
)
from sa_rl.agents.algorithms.td import compute_td_error
from sa_rl.engine.update.estimate import EstimateState, add
from sa_rl.engine.update.windows import Window, get_window_size, new_window, over_windows, step_at
from sa_rl.sa.operator import Operator
from sa_rl.sa.stepsizes import Stepsize
from sa_rl.training.algorithm import Rule, Task


class VTraceParams(NamedTuple):
    gamma: float
    c_bar: float
    rho_bar: float
    policy: Floats


@register_interpretable_kernel
def update_vtrace(params: VTraceParams, estimate: EstimateState, window: Window) -> None:
    total_error, weight = -0.0, 1.0
    for index in range(get_window_size(window)):
        step = step_at(window, index)
        ratio = params.policy.flat[np.uint64(step.pair)] / step.chance
        error = compute_td_error(params.gamma, estimate, step)
        total_error = multiply_add(
            weight * compute_minimum(params.rho_bar, ratio), error, total_error
        )
        weight *= params.gamma * compute_minimum(params.c_bar, ratio)
    add(estimate, step_at(window, 0).state, total_error)


@dataclass(frozen=True)
class VTraceAlgorithm(QTraceAlgorithm):
    """The settings, update and operator of `VTrace`."""

    estimates_action_values = False
    uses_importance_ratio = True

    def rule(self, task: Task, estimate: EstimateState) -> Rule:
        params = VTraceParams(
            task.gamma, self.trace_form.cap, self.ratio_form.cap, get_target_policy(task)
        )
        return Rule(over_windows(update_vtrace), params, new_window(self.n))

    def compute_default_stepsize(self, task: Task) -> Stepsize:
        rho, has_action = compute_coefficient_table(self.ratio_form, task), task.legal.any(axis=1)
        gap = (
            task.effective_gap * (get_reference_behavior(task) * rho).sum(axis=1)[has_action].min()
        )
        return compute_window_stepsize(
            task,
            self.n,
            compute_coefficient_table(self.trace_form, task),
            gap,
            max(rho[has_action].max(), 1),
        )

    def operator(self, task: Task) -> Operator:
        from sa_rl.operators.windows import state_window_operator

        c, rho = (
            compute_coefficient_table(self.trace_form, task),
            compute_coefficient_table(self.ratio_form, task),
        )
        return state_window_operator(
            task.chain, task.gamma, self.n, task.features, policy=task.policy, c=c, rho=rho
        )


@dataclass(frozen=True)
class OffPolicyTDAlgorithm(VTraceAlgorithm):
    """The settings, update and operator of `OffPolicyTD`."""

    n: int = 1
    c_bar: float = math.inf
    rho_bar: float = math.inf


class VTrace(Agent):
    """V-trace: off-policy evaluation of state values with truncated importance ratios.

    It accepts the keywords of `Agent` and the settings below.

    Args:
        n: The number of TD errors in one update. The default is 4.
        c_bar: c̄, the truncation level of the trace coefficient. The default is 1.
        rho_bar: ρ̄, the truncation level of the importance ratio. The default is 2.

    Raises:
        ValueError: If `rho_bar` is 0 or less than `c_bar`.
    """

    algorithm_type = VTraceAlgorithm


class OffPolicyTD(Agent):
    """Off-policy TD: evaluation of state values with untruncated importance ratios.

    With features it can diverge. It accepts the keywords of `Agent` and the settings below.

    Args:
        n: The number of TD errors in one update. The default is 1.
        c_bar: c̄, the truncation level of the trace coefficient. The default is infinity.
        rho_bar: ρ̄, the truncation level of the importance ratio. The default is infinity.

    Raises:
        ValueError: If `rho_bar` is 0 or less than `c_bar`.
    """

    algorithm_type = OffPolicyTDAlgorithm
