"""Q-learning over H periods. The dynamics are stationary, so a sample updates every period t:

Q_t(s, a) += α (r + γ max_a' Q_{t+1}(s', a') − Q_t(s, a)),   Q_H = 0
"""

from typing import NamedTuple

from sa_rl._jit import kernel
from sa_rl._jit.intrinsics import multiply_add
from sa_rl._jit.vectors import compute_row_maximum, slice_row
from sa_rl._util.types import Floats
from sa_rl.engine.update.estimate import EstimateState, add, get_action_count, nudge, value
from sa_rl.engine.update.step import Step
from sa_rl.sa.stepsizes import PerVisit, Stepsize


class FiniteHorizonParams(NamedTuple):
    gamma: float
    horizon: int
    pair_count: int
    """S·A, the distance between the entries of one pair in consecutive periods."""


@kernel
def _compute_period_maximum(
    penalty: Floats | None, estimate: EstimateState, offset: int, state: int
) -> float:
    """Return the maximum action value of `state` in the period whose table starts at `offset`."""
    count = get_action_count(estimate)
    row = slice_row(estimate.read, offset + state * count, count)
    if penalty is None:
        return compute_row_maximum(row, None)
    return compute_row_maximum(row, slice_row(penalty, state * count, count))


@kernel
def update_all_periods(
    params: FiniteHorizonParams, estimate: EstimateState, memory: None, step: Step
) -> None:
    # In this order, each target reads a period that this sample has not yet changed.
    offset = 0
    for _ in range(params.horizon - 1):
        entry, next_value = offset + step.pair, 0.0
        offset += params.pair_count
        if not step.terminated:
            next_value = _compute_period_maximum(
                estimate.penalty, estimate, offset, step.next_state
            )
        target = multiply_add(params.gamma, next_value, step.reward)
        nudge(estimate, entry, target - value(estimate, entry))
    add(estimate, offset + step.pair, step.reward - value(estimate, offset + step.pair))


def build_period_stepsize(gamma: float, horizon: int) -> Stepsize:
    """Return the stepsize a / (n + a) at update count n, with a from `gamma` and `horizon`.

    Its first n terms sum to about a·ln(1 + n/a), and a reward reaches period 0 once that sum
    exceeds the horizon. A larger a reaches that sum in fewer updates, with more variance.
    """
    a = 1 + (horizon - 1) / 3
    if gamma < 1:
        a = min(a, 2 / (1 - gamma))
    return PerVisit(a, a, 1.0)
