"""Off-policy prediction of action values: one update, parameterized by coefficients c and ρ.

    Q(S_k, A_k) += α Σ_i γ^(i−k) (c_{k+1} ⋯ c_i) (R_i + γ Σ_a π_b ρ Q(S_{i+1}, a) − Q(S_i, A_i))

With r = π/π_b, the trace coefficient c is r for importance sampling (Precup, Sutton and Singh,
2000), λπ for Tree-Backup (the same), λ for Q^π(λ) (Harutyunyan and others, 2016), λ min(1, r) for
Retrace (Munos and others, 2016) and min(c̄, r) for Q-trace (Khodadadian, Chen and Maguluri, 2021).
ρ is r, so that the fixed point is Q^π, except in Q-trace, where it is min(ρ̄, r).
"""

import math
from abc import abstractmethod
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from sa_rl._jit import kernel
from sa_rl._jit.intrinsics import compute_minimum, multiply_add
from sa_rl._jit.tiers import register_interpretable_kernel
from sa_rl._jit.trees import share_array
from sa_rl._util.types import Floats
from sa_rl._util.validation import validate_integer, validate_range
from sa_rl.agents.agent import Agent
from sa_rl.engine.update.estimate import EstimateState, add, expected, get_action_count, value
from sa_rl.engine.update.windows import Window, get_window_size, new_window, over_windows, step_at
from sa_rl.mdp.policies import build_uniform_policy
from sa_rl.sa.operator import Operator
from sa_rl.sa.stepsizes import Stepsize
from sa_rl.training.algorithm import (
    MAX_WINDOW_LENGTH,
    Algorithm,
    Rule,
    Task,
    build_per_visit_stepsize,
)


class CoefficientForm(NamedTuple):
    """The coefficient constant + policy_factor·π + min(cap, ratio_factor·π/π_b)."""

    constant: float = 0.0
    policy_factor: float = 0.0
    ratio_factor: float = 0.0
    cap: float = math.inf


@kernel
def compute_coefficient(form: CoefficientForm, policy: Any, behavior: Any) -> Any:
    """Evaluate `form` at the probabilities `policy` and `behavior`, which are scalars or arrays."""
    truncated_ratio = compute_minimum(form.cap, form.ratio_factor * policy / behavior)
    return multiply_add(form.policy_factor, policy, form.constant) + truncated_ratio


def compute_coefficient_table(form: CoefficientForm, task: Task) -> Floats:
    """Return the (S, A) table of `form`, with 0 where the behavior probability is 0."""
    behavior = get_reference_behavior(task)
    return compute_coefficient(form, task.policy, np.where(behavior > 0, behavior, 1.0)) * (
        behavior > 0
    )


def get_target_policy(task: Task) -> Floats:
    """Return the target policy of `task`, which is uniform by default."""
    return build_uniform_policy(task.legal) if task.policy is None else task.policy


def get_reference_behavior(task: Task) -> Floats:
    """Return the behavior policy of `task`, or the uniform policy if it is adaptive."""
    return build_uniform_policy(task.legal) if task.behavior is None else task.behavior


def compute_window_stepsize(
    task: Task, n: int, c: Floats, gap: float, error_scale: float = 1.0
) -> Stepsize:
    """Return the default stepsize of an update that sums `n` TD errors.

    Args:
        task: The learning problem.
        n: The window length.
        c: The (S, A) table of trace coefficients.
        gap: 1 minus the contraction factor of one TD error.
        error_scale: The maximum factor by which the update multiplies one TD error.
    """
    behavior, has_action = get_reference_behavior(task), task.legal.any(axis=1)
    first_moment, second_moment = (
        (behavior * c**power).sum(axis=1)[has_action] for power in (1, 2)
    )
    exponents = np.arange(n)
    # An entry may recur within its own window, and products of ratios have heavy tails.
    growth = max(
        task.gamma * first_moment.max(), task.gamma**2 * np.sqrt(np.mean(second_moment**2))
    )
    with np.errstate(over="ignore"):
        total_weight = np.sum(growth**exponents)
    initial_stepsize = max(1 / (total_weight * error_scale), 1e-12)
    error_count = float(np.sum((task.effective_gamma * first_moment.min()) ** exponents))
    return build_per_visit_stepsize(gap * error_count, initial_stepsize)


class OffPolicyParams(NamedTuple):
    gamma: float
    decay: CoefficientForm
    """The form of γc."""
    policy: Floats
    next_weights: Floats
    """The (S, A) weights π_b·ρ of the next state's actions, or π if `behavior` is set."""
    rho_bar: float
    behavior: Floats | None
    """π_b if the kernel must truncate `next_weights` itself, else None."""


@kernel
def _compute_next_value(
    behavior: Floats | None, params: OffPolicyParams, estimate: EstimateState, state: int
) -> float:
    if behavior is None:
        return expected(estimate, params.next_weights, state)
    total, row = -0.0, np.uint64(state)
    for action in range(get_action_count(estimate)):
        weight = compute_minimum(
            params.next_weights[row, action], params.rho_bar * behavior[row, action]
        )
        total = multiply_add(
            weight, value(estimate, state * get_action_count(estimate) + action), total
        )
    return total


@register_interpretable_kernel
def update_action_values(params: OffPolicyParams, estimate: EstimateState, window: Window) -> None:
    total_error, weight = -0.0, 1.0
    for index in range(get_window_size(window)):
        step = step_at(window, index)
        if index > 0:
            policy_probability = params.policy.flat[np.uint64(step.pair)]
            weight *= compute_coefficient(params.decay, policy_probability, step.chance)
        next_value = 0.0
        if not step.terminated:
            next_value = _compute_next_value(params.behavior, params, estimate, step.next_state)
        error = multiply_add(params.gamma, next_value, step.reward) - value(estimate, step.pair)
        total_error = multiply_add(weight, error, total_error)
    add(estimate, step_at(window, 0).pair, total_error)


@dataclass(frozen=True)
class OffPolicyAlgorithm(Algorithm):
    """The base class of the off-policy family. A subclass defines the coefficients."""

    n: int = 4

    def __post_init__(self) -> None:
        object.__setattr__(self, "n", validate_integer("n", self.n, 1, MAX_WINDOW_LENGTH))

    @property
    @abstractmethod
    def trace_form(self) -> CoefficientForm:
        """The form of the trace coefficient c."""

    @property
    def ratio_form(self) -> CoefficientForm:
        """The form of the importance ratio ρ."""
        return CoefficientForm(ratio_factor=1.0)

    @property
    def window(self) -> int:  # type: ignore[override]
        return self.n

    @property
    def uses_importance_ratio(self) -> bool:  # type: ignore[override]
        return (
            self.n > 1 and self.trace_form.ratio_factor > 0
        ) or self.has_behavior_dependent_fixed_point

    @property
    def has_behavior_dependent_fixed_point(self) -> bool:  # type: ignore[override]
        return self.ratio_form.cap < math.inf

    def rule(self, task: Task, estimate: EstimateState) -> Rule:
        if self.has_behavior_dependent_fixed_point and task.behavior is None:
            raise ValueError(
                f"With rho_bar={self.ratio_form.cap:g} the fixed point depends on the behavior "
                f"policy, but behavior={task.exploration} changes during learning. Pass a fixed "
                "behavior, or use Retrace."
            )
        policy = get_target_policy(task)
        weights, behavior = (
            policy,
            task.behavior if self.has_behavior_dependent_fixed_point else None,
        )
        # The weights are precomputed only if the policy is constant. Without a model its rows are
        # filled in as states are visited, and an actor changes the policy of its critic.
        if behavior is not None and task.model is not None and not policy.flags.writeable:
            weights, behavior = share_array(self._compute_next_weights(task)), None
        # The `and` avoids 0 * inf at gamma = 0.
        decay = CoefficientForm(*(task.gamma and task.gamma * term for term in self.trace_form))
        params = OffPolicyParams(task.gamma, decay, policy, weights, self.ratio_form.cap, behavior)
        return Rule(over_windows(update_action_values), params, new_window(self.n))

    def _compute_next_weights(self, task: Task) -> Floats:
        if not self.has_behavior_dependent_fixed_point:
            return get_target_policy(task)
        return get_reference_behavior(task) * compute_coefficient_table(self.ratio_form, task)

    def compute_default_stepsize(self, task: Task) -> Stepsize:
        next_weights = self._compute_next_weights(task)[task.legal.any(axis=1)]
        gap = 1 - task.effective_gamma * min(1.0, next_weights.sum(axis=1).max())
        return compute_window_stepsize(
            task,
            self.n,
            compute_coefficient_table(self.trace_form, task),
            gap * (task.effective_gap > 0),
        )

    def operator(self, task: Task) -> Operator:
        from sa_rl.operators.windows import pair_window_operator

        tables = (
            get_target_policy(task),
            compute_coefficient_table(self.trace_form, task),
            self._compute_next_weights(task),
        )
        return pair_window_operator(task.chain, task.gamma, self.n, *tables, task.features)

    def has_exact_fixed_point(self, task: Task) -> bool:
        return not self.has_behavior_dependent_fixed_point


@dataclass(frozen=True)
class ImportanceSamplingAlgorithm(OffPolicyAlgorithm):
    """The settings, update and operator of `ImportanceSampling`."""

    @property
    def trace_form(self) -> CoefficientForm:
        return CoefficientForm(ratio_factor=1.0)


@dataclass(frozen=True)
class _LambdaAlgorithm(OffPolicyAlgorithm):
    lam: float = 1.0

    def __post_init__(self) -> None:
        super().__post_init__()
        object.__setattr__(self, "lam", validate_range("lam", self.lam, 0, 1))


@dataclass(frozen=True)
class QPiLambdaAlgorithm(_LambdaAlgorithm):
    """The settings, update and operator of `QPiLambda`."""

    lam: float = 0.5

    @property
    def trace_form(self) -> CoefficientForm:
        return CoefficientForm(constant=self.lam)


@dataclass(frozen=True)
class TreeBackupAlgorithm(_LambdaAlgorithm):
    """The settings, update and operator of `TreeBackup`."""

    @property
    def trace_form(self) -> CoefficientForm:
        return CoefficientForm(policy_factor=self.lam)


@dataclass(frozen=True)
class RetraceAlgorithm(_LambdaAlgorithm):
    """The settings, update and operator of `Retrace`."""

    @property
    def trace_form(self) -> CoefficientForm:
        return CoefficientForm(ratio_factor=self.lam, cap=self.lam)


@dataclass(frozen=True)
class QTraceAlgorithm(OffPolicyAlgorithm):
    """The settings, update and operator of `QTrace`."""

    c_bar: float = 1.0
    rho_bar: float = 2.0

    def __post_init__(self) -> None:
        super().__post_init__()
        object.__setattr__(self, "c_bar", validate_range("c_bar", self.c_bar, 0, math.inf))
        object.__setattr__(self, "rho_bar", validate_range("rho_bar", self.rho_bar, 0, math.inf))
        if self.rho_bar < self.c_bar or self.rho_bar == 0:
            raise ValueError(
                f"rho_bar must be positive and at least c_bar={self.c_bar:g} for the update to "
                f"contract, got rho_bar={self.rho_bar:g}."
            )

    @property
    def trace_form(self) -> CoefficientForm:
        return CoefficientForm(ratio_factor=1.0, cap=self.c_bar)

    @property
    def ratio_form(self) -> CoefficientForm:
        return CoefficientForm(ratio_factor=1.0, cap=self.rho_bar)


class ImportanceSampling(Agent):
    """Off-policy evaluation of action values with the trace coefficient c = π/π_b.

    It is unbiased and contracts fastest, but has the highest variance. It accepts the keywords of
    `Agent` and the settings below.

    Args:
        n: The number of TD errors in one update. The default is 4.

    Raises:
        ValueError: If a setting is outside its range.
    """

    algorithm_type = ImportanceSamplingAlgorithm


class QPiLambda(Agent):
    """Q^π(λ): off-policy evaluation of action values with the trace coefficient c = λ.

    It contracts only if π is close to π_b or λ is small. It accepts the keywords of `Agent` and the
    settings below.

    Args:
        n: The number of TD errors in one update. The default is 4.
        lam: λ, from 0 to 1. The default is 0.5.

    Raises:
        ValueError: If a setting is outside its range.
    """

    algorithm_type = QPiLambdaAlgorithm


class TreeBackup(Agent):
    """Tree-Backup(λ): off-policy evaluation of action values with c = λπ.

    It does not need the probabilities of the behavior policy. It accepts the keywords of `Agent`
    and the settings below.

    Args:
        n: The number of TD errors in one update. The default is 4.
        lam: λ, from 0 to 1. The default is 1.

    Raises:
        ValueError: If a setting is outside its range.
    """

    algorithm_type = TreeBackupAlgorithm


class Retrace(Agent):
    """Retrace(λ): off-policy evaluation of action values with c = λ min(1, π/π_b).

    It is unbiased, and its variance is bounded. It accepts the keywords of `Agent` and the settings
    below.

    Args:
        n: The number of TD errors in one update. The default is 4.
        lam: λ, from 0 to 1. The default is 1.

    Raises:
        ValueError: If a setting is outside its range.
    """

    algorithm_type = RetraceAlgorithm


class QTrace(Agent):
    """Q-trace: off-policy evaluation of action values with truncated importance ratios.

    Its fixed point is biased where π/π_b exceeds `rho_bar`. It accepts the keywords of `Agent` and
    the settings below.

    Args:
        n: The number of TD errors in one update. The default is 4.
        c_bar: c̄, the truncation level of the trace coefficient. The default is 1.
        rho_bar: ρ̄, the truncation level of the importance ratio. The default is 2.

    Raises:
        ValueError: If `rho_bar` is 0 or less than `c_bar`, or is finite while `behavior` is
            adaptive.
    """

    algorithm_type = QTraceAlgorithm
