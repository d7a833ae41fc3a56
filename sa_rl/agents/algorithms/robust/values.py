"""Robust Q-learning and robust TD, which learn the values under the worst model in a set:

    Q(s, a) += α (r + γ min_q Σ q(s') V(s') − Q(s, a))

The minimum is over the distributions q in the uncertainty set of (s, a). V(s') is the maximum of
Q(s', ·) in control, and its mean under the policy in evaluation.
"""

import math
from dataclasses import dataclass

from sa_rl._util.validation import validate_integer
from sa_rl.agents.agent import Agent
from sa_rl.agents.algorithms.robust.update import build_robust_rule
from sa_rl.engine.update.estimate import EstimateState
from sa_rl.mdp.uncertainty import (
    ChiSquare,
    Contamination,
    KullbackLeibler,
    TotalVariation,
    UncertaintySet,
    validate_uncertainty,
)
from sa_rl.sa.operator import Operator
from sa_rl.sa.stepsizes import Stepsize
from sa_rl.training.algorithm import Algorithm, Rule, Task, build_per_visit_stepsize

_MAX_LEVEL = 24  # An update at this level draws 2²⁵ samples, in less than a second.


def _bound_total_variation(uncertainty: UncertaintySet) -> float:
    """Return an upper bound on the total variation radius of the set `uncertainty`."""
    match uncertainty:
        case Contamination() | TotalVariation():
            return uncertainty.radius
        case KullbackLeibler():
            return math.sqrt(uncertainty.radius / 2)
        case ChiSquare():
            return math.sqrt(uncertainty.radius) / 2
    return 1.0


@dataclass(frozen=True)
class RobustAlgorithm(Algorithm):
    """The base class of the robust algorithms."""

    uncertainty: UncertaintySet = None  # type: ignore[assignment]  # None raises TypeError.
    max_level: int = 16

    takes_features = False

    def __post_init__(self) -> None:
        validate_uncertainty(self.uncertainty)
        level = validate_integer("max_level", self.max_level, 0, _MAX_LEVEL)
        object.__setattr__(self, "max_level", level)

    @property
    def is_multilevel(self) -> bool:
        return not isinstance(self.uncertainty, Contamination)

    @property
    def supports_federation(self) -> bool:  # type: ignore[override]
        return not self.is_multilevel

    @property
    def window(self) -> int:  # type: ignore[override]
        return self.max_level + 3 if self.is_multilevel else 1

    @property
    def initial_stepsize(self) -> float:
        """The initial stepsize. It is small for multilevel targets, which can be very large."""
        return 0.1 if self.is_multilevel else 1.0

    def rule(self, task: Task, estimate: EstimateState) -> Rule:
        self.validate_discount(task)
        return build_robust_rule(
            task, self.uncertainty, self.max_level, self.estimates_action_values, task.policy
        )

    def validate_discount(self, task: Task) -> None:
        if self.discounted and task.gamma == 1:
            raise ValueError(
                "Robust values require gamma < 1, because an adversary can prevent termination, "
                f"got gamma={task.gamma}."
            )

    def compute_default_stepsize(self, task: Task) -> Stepsize:
        # The adversary can redirect at most `shift` of each step's probability of termination.
        shift = _bound_total_variation(self.uncertainty)
        gap = max(1 - task.gamma, task.effective_gap - shift)
        return build_per_visit_stepsize(gap, self.initial_stepsize)

    def operator(self, task: Task) -> Operator:
        from sa_rl.operators.robust import RobustOperator

        settings = self.uncertainty, self.max_level, task.policy, self.estimates_action_values
        return RobustOperator(task.chain, task.gamma, *settings)


@dataclass(frozen=True)
class RobustQLearningAlgorithm(RobustAlgorithm):
    """The settings, update and operator of `RobustQLearning`."""

    control = True
    supports_optimism = True


class RobustQLearning(Agent):
    """Robust Q-learning, which finds the policy with the best worst-case value.

    It accepts the keywords of `Agent` and the settings below.

    Args:
        uncertainty: The set around each transition distribution. It is required. `Contamination`
            runs on one trajectory. The other sets require `sampling="iid"` or `"synchronous"`.
        max_level: The maximum level of the multilevel estimator that those other sets use. The bias
            is that of 2^(max_level + 1) samples per target. The default is 16.

    Raises:
        TypeError: If `uncertainty` is not an uncertainty set.
        ValueError: If `gamma` is 1, if `sampling` does not suit the set, or if the behavior does
            not visit every state that the adversary can select.
    """

    algorithm_type = RobustQLearningAlgorithm


@dataclass(frozen=True)
class RobustTDAlgorithm(RobustAlgorithm):
    """The settings, update and operator of `RobustTD`."""

    action_values: bool = False

    @property
    def estimates_action_values(self) -> bool:  # type: ignore[override]
        return bool(self.action_values)

    @property
    def on_policy(self) -> bool:  # type: ignore[override]
        return not self.action_values


class RobustTD(Agent):
    """Robust TD, which estimates the worst-case values of `policy`.

    It accepts the keywords of `Agent` and the settings below.

    Args:
        uncertainty: The set around each transition distribution. It is required. `Contamination`
            runs on one trajectory. The other sets require `sampling="iid"` or `"synchronous"`.
        max_level: The maximum level of the multilevel estimator that those other sets use. The bias
            is that of 2^(max_level + 1) samples per target. The default is 16.
        action_values: Whether to estimate Q instead of V, which allows a `behavior` other than
            `policy`. The default is False.

    Raises:
        TypeError: If `uncertainty` is not an uncertainty set.
        ValueError: If `gamma` is 1, if `sampling` does not suit the set, or if the behavior does
            not visit every state that the adversary can select.
    """

    algorithm_type = RobustTDAlgorithm
