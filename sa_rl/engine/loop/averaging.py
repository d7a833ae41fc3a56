"""Federated averaging, which replaces the weights of a run's agents by their mean.

If the estimates count recent visits, each agent's weight has the importance (1 − α)^(−n), where α
is that weight's stepsize and n is the number of its updates since the last average.
"""

import math
from typing import Any, NamedTuple

from sa_rl._jit import kernel
from sa_rl._jit.trees import get_learner_view
from sa_rl._util.types import Floats
from sa_rl.engine.update.estimate import (
    CREDIT,
    UPDATES,
    EstimateState,
    Trace,
    add_to_weights,
    compute_stepsize,
)

_SUM, _IMPORTANCE, _MAX_LOG = range(3)  # The rows of `AveragingState.buffer`.


class AveragingState(NamedTuple):
    """The state of federated averaging. It is stacked by run.

    Attributes:
        period: The number of steps between averages.
        buffer: For each weight, the weighted sum, the total importance, and the maximum log
            importance, by which the first two are scaled to avoid overflow.
        spread: The maximum distance of any agent's weight from the last average.
    """

    period: int
    buffer: Floats
    spread: Floats


@kernel
def _get_weight(trace: Trace | None, estimate: EstimateState, index: int) -> float:
    if trace is None:
        return estimate.write[index]
    return estimate.write[index] + trace.height[index] * trace.totals[CREDIT]


@kernel
def _compute_log_importance(
    recent: Floats, visits: Floats | None, estimate: EstimateState, index: int
) -> float:
    count = estimate.clock[UPDATES] if visits is None else visits[index]
    return -recent[index] * math.log1p(-min(compute_stepsize(estimate.stepsize, count), 1 - 1e-12))


@kernel
def _accumulate_weights(recent: Floats | None, estimate: EstimateState, buffer: Floats) -> None:
    for index in range(len(estimate.write)):
        importance = 1.0
        if recent is not None:
            log_importance = _compute_log_importance(recent, estimate.visits, estimate, index)
            recent[index] = 0.0
            if log_importance > buffer[_MAX_LOG, index]:
                scale = math.exp(buffer[_MAX_LOG, index] - log_importance)
                buffer[_SUM, index] *= scale
                buffer[_IMPORTANCE, index] *= scale
                buffer[_MAX_LOG, index] = log_importance
            importance = math.exp(log_importance - buffer[_MAX_LOG, index])
        buffer[_SUM, index] += importance * _get_weight(estimate.trace, estimate, index)
        buffer[_IMPORTANCE, index] += importance


@kernel
def average_weights(averaging: Any, estimates: EstimateState, run: int) -> None:
    """Replace the weights of each agent of `run` in the stacked `estimates` by their mean."""
    _, buffer, spread = get_learner_view(averaging, run, 0)
    max_distance = 0.0
    for index in range(buffer.shape[1]):
        buffer[_SUM, index], buffer[_IMPORTANCE, index], buffer[_MAX_LOG, index] = 0.0, 0.0, 0.0
    for agent in range(estimates.write.shape[1]):
        estimate = get_learner_view(estimates, run, agent)
        _accumulate_weights(estimate.recent, estimate, buffer)
    for index in range(buffer.shape[1]):
        buffer[_SUM, index] /= buffer[_IMPORTANCE, index]
    for agent in range(estimates.write.shape[1]):
        estimate = get_learner_view(estimates, run, agent)
        for index in range(buffer.shape[1]):
            change = buffer[_SUM, index] - _get_weight(estimate.trace, estimate, index)
            add_to_weights(estimate.lag, estimate, index, change)
            max_distance = abs(change) if abs(change) > max_distance else max_distance
        if estimate.clock_increment == 0.0:
            for index in range(buffer.shape[1]):
                estimate.read[index] = estimate.write[index]
    spread[0] = max_distance
