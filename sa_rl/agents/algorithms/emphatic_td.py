"""Emphatic TD(0) (Sutton, Mahmood and White, 2016), with the decay β of Hallak and others (2016).

With the TD error δ, the importance ratio ρ and the follow-on trace F, which is 1 at a first step:

    w += α F ρ δ φ(s),   F = 1 + βρF

At β = γ the mean update is stable with any features.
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
from sa_rl.engine.update.estimate import EstimateState, add
from sa_rl.engine.update.step import Step
from sa_rl.mdp.sampling_mode import SamplingMode
from sa_rl.sa.operator import Operator
from sa_rl.sa.stepsizes import Stepsize
from sa_rl.training.algorithm import Algorithm, Rule, Task, build_per_visit_stepsize


class EmphaticParams(NamedTuple):
    gamma: float
    beta: float
    policy: Floats


@kernel
def update_emphatic_td(
    params: EmphaticParams, estimate: EstimateState, follow_on: Floats, step: Step
) -> None:
    weight = follow_on[0] * (params.policy.flat[np.uint64(step.pair)] / step.chance)
    add(estimate, step.state, weight * compute_td_error(params.gamma, estimate, step))
    follow_on[0] = 1.0 if step.last else 1.0 + params.beta * weight


def _compute_ratios(task: Task) -> Floats:
    return compute_coefficient_table(OffPolicyTDAlgorithm().ratio_form, task)


@dataclass(frozen=True)
class EmphaticTDAlgorithm(Algorithm):
    """The settings, update and operator of `EmphaticTD`."""

    beta: float | None = None

    estimates_action_values = False
    uses_importance_ratio = True
    supports_federation = False
    sampling_modes = (SamplingMode.TRAJECTORY,)

    def __post_init__(self) -> None:
        if self.beta is not None:
            object.__setattr__(self, "beta", validate_range("beta", self.beta, 0, 1))

    def _get_beta(self, task: Task) -> float:
        if self.beta is not None or task.linear:
            return task.gamma if self.beta is None else self.beta
        # A table converges to V^π for every β, and F has a finite variance if β²·E[ρ²] < 1.
        second_moment = (get_target_policy(task) * _compute_ratios(task)).sum(axis=1).max()
        return task.gamma / math.sqrt(max(second_moment, 1.0))

    def rule(self, task: Task, estimate: EstimateState) -> Rule:
        params = EmphaticParams(task.gamma, self._get_beta(task), get_target_policy(task))
        return Rule(update_emphatic_td, params, np.ones(1))

    def compute_default_stepsize(self, task: Task) -> Stepsize:
        beta, max_ratio = self._get_beta(task), max(_compute_ratios(task).max(), 1.0)
        # The mean of F multiplies the contraction gap, and is at most 1 / (1 − β).
        gap = task.effective_gap / (1 - min(beta, task.effective_gamma) or 1.0)
        return build_per_visit_stepsize(gap, max(1 - beta, 0.01) / max_ratio**2)

    def operator(self, task: Task) -> Operator:
        from sa_rl.operators.emphatic import EmphaticOperator

        policy, beta = get_target_policy(task), self._get_beta(task)
        return EmphaticOperator(task.chain, task.gamma, beta, policy, task.features)

    def get_bound_unavailable_reason(self, task: Task) -> str | None:
        return (
            "The bounds require bounded updates, but the follow-on trace of EmphaticTD can be "
            "unbounded. Use certify()."
        )

    def has_exact_fixed_point(self, task: Task) -> bool:
        return True


class EmphaticTD(Agent):
    """Emphatic TD: off-policy evaluation of state values, whose mean update is always stable.

    It accepts the keywords of `Agent` and the settings below.

    Args:
        beta: The decay of the follow-on trace, from 0 (off-policy TD) to 1. With features the
            default is γ, which guarantees stability. On a table it is γ/√(max E[ρ²]), which keeps
            the variance of the trace finite.

    Raises:
        ValueError: If a setting is outside its range.
    """

    algorithm_type = EmphaticTDAlgorithm
