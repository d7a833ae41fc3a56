"""Average-reward TD(λ), tabular or linear. With the gain estimate g and the trace z,

    δ = r − g + V(s') − V(s)        z = λz + φ(s)        w += αδz        g += cα(r − g)

Under a time limit the rewards do not follow the stationary distribution, so r − g would lead to an
incorrect gain. The update of g then uses δ, which has the same mean when there is no time limit.
"""

import math
from dataclasses import dataclass
from typing import Any, NamedTuple

from sa_rl._jit import kernel
from sa_rl._util.types import Floats
from sa_rl._util.validation import validate_range
from sa_rl.agents.algorithms.average import (
    GAIN,
    HAS_TERMINATED,
    AverageAgent,
    AverageAlgorithm,
    AverageMemory,
    compute_average_reward_stepsize,
    create_average_memory,
    validate_model_structure,
)
from sa_rl.agents.algorithms.td import compute_td_error
from sa_rl.engine.sources.batches import TransitionBatch
from sa_rl.engine.update.estimate import UPDATES, EstimateState, compute_stepsize
from sa_rl.engine.update.step import Step
from sa_rl.engine.update.traces import credit, mark
from sa_rl.mdp.sampling_mode import SamplingMode
from sa_rl.sa.operator import Operator
from sa_rl.sa.stepsizes import Stepsize
from sa_rl.training.algorithm import Rule, Task

_INITIAL_GAIN_STEPSIZE = 0.1


class AverageTDParams(NamedTuple):
    lam: float
    gain_rate: float
    may_truncate: bool


@kernel
def update_average_td(
    params: AverageTDParams, estimate: EstimateState, memory: AverageMemory, step: Step
) -> None:
    statistics = memory.statistics
    if step.terminated:
        statistics[HAS_TERMINATED] = 1.0
    error = compute_td_error(1.0, estimate, step) - statistics[GAIN]
    gain_stepsize = params.gain_rate * compute_stepsize(estimate.stepsize, estimate.clock[UPDATES])
    statistics[GAIN] += gain_stepsize * (
        error if params.may_truncate else step.reward - statistics[GAIN]
    )
    mark(estimate, step.state)
    credit(estimate, error, 0.0 if step.last else params.lam)


@dataclass(frozen=True)
class AverageTDLambdaAlgorithm(AverageAlgorithm):
    """The settings, update and operator of `AverageTDLambda`."""

    lam: float = 0.8
    gain_rate: float | None = None

    estimates_action_values = False
    on_policy = True
    uses_trace = True
    sampling_modes = (SamplingMode.TRAJECTORY,)

    def __post_init__(self) -> None:
        object.__setattr__(self, "lam", validate_range("lam", self.lam, 0, 1))
        if self.lam == 1:
            raise ValueError("AverageTDLambda requires lam < 1 for the trace to decay, got lam=1.")
        if self.gain_rate is not None:
            validate_range("gain_rate", self.gain_rate, 0, math.inf, exclusive=True)

    def _compute_gain_rate(self, task: Task) -> float:
        if self.gain_rate is not None:
            return float(self.gain_rate)
        # The gain needs a smaller stepsize than the values. The factors cancel those by which the
        # default stepsize depends on lam and on the features.
        rate = _INITIAL_GAIN_STEPSIZE / (1 - self.lam)
        if task.features is None:
            return rate
        from sa_rl.training.feature_tables import compute_squared_norms

        return rate * float(compute_squared_norms(task.features).max())

    def rule(self, task: Task, estimate: EstimateState) -> Rule:
        validate_model_structure(task, task.policy)
        may_truncate = task.model is None or task.model.time_limit is not None
        return Rule(
            update_average_td,
            AverageTDParams(self.lam, self._compute_gain_rate(task), may_truncate),
            create_average_memory(),
        )

    def compute_default_stepsize(self, task: Task) -> Stepsize:
        return compute_average_reward_stepsize(task, 1 - self.lam, target_length=1 / (1 - self.lam))

    def operator(self, task: Task) -> Operator:
        from sa_rl.operators.average_traces import AverageTraceOperator

        return AverageTraceOperator(
            task.chain, self.lam, self._compute_gain_rate(task), task.features
        )

    def set_gain(
        self,
        task: Task,
        params: Any,
        memory: AverageMemory,
        block: TransitionBatch,
        weights: Floats,
    ) -> None:
        # The offset of tabular values is free, so it can absorb the error of the mean reward.
        offset = 0.0 if task.linear else weights[block.states].mean()
        memory.statistics[..., GAIN] = block.rewards.mean() + offset


class AverageTDLambda(AverageAgent):
    """Average-reward TD(λ), which estimates the gain and bias of `policy`.

    It accepts the keywords of `Agent` and the settings below.

    Args:
        lam: λ, the decay of the trace, at least 0 and less than 1. The default is 0.8.
        gain_rate: c, the stepsize of the gain as a multiple of α. The default is 0.1/(1 − lam)
            times the maximum squared norm of the features.

    Raises:
        ValueError: If an episode can terminate, or the gain depends on the start state, or a
            setting is outside its range.
    """

    algorithm_type = AverageTDLambdaAlgorithm
