"""The kernels of a behavior policy whose table of weights Python rewrites during learning."""

from typing import Any

import numpy as np

from sa_rl._jit import kernel
from sa_rl._jit.intrinsics import select
from sa_rl._util.types import Floats
from sa_rl.engine.update.estimate import EstimateState, get_action_count, value
from sa_rl.engine.update.exploration import AdaptiveBehavior
from sa_rl.engine.update.random import draw_uniform


def create_planned_behavior(weights: Floats) -> AdaptiveBehavior:
    """Return the policy that takes each legal action in proportion to its entry of `weights`.

    The (n_states, n_actions) weights are positive. They are normalized at each step, because a
    live environment reveals the mask of a state only when that state is visited.
    """
    return AdaptiveBehavior(_choose_by_weight, _average_by_weight, weights)


@kernel
def _get_legal_weight(penalty: Floats | None, weights: Floats, state: int, action: int) -> float:
    weight = weights[np.uint64(state), action]
    if penalty is None:
        return weight
    return select(penalty[np.uint64(state * weights.shape[1] + action)] == 0.0, weight, 0.0)


@kernel
def _sum_legal_weights(weights: Floats, estimate: EstimateState, state: int) -> float:
    total = 0.0
    for action in range(get_action_count(estimate)):
        total += _get_legal_weight(estimate.penalty, weights, state, action)
    return total


@kernel
def _choose_by_weight(
    weights: Floats, estimate: EstimateState, state: int, bits: Any
) -> tuple[int, float]:
    total = _sum_legal_weights(weights, estimate, state)
    remainder, selection = draw_uniform(bits) * total, 0
    for action in range(get_action_count(estimate)):
        weight = _get_legal_weight(estimate.penalty, weights, state, action)
        selection = select((remainder >= 0.0) & (weight > 0.0), action, selection)
        remainder -= weight
    return selection, weights[np.uint64(state), np.uint64(selection)] / total


@kernel
def _average_by_weight(weights: Floats, estimate: EstimateState, state: int) -> float:
    weighted_sum = 0.0
    for action in range(get_action_count(estimate)):
        weight = _get_legal_weight(estimate.penalty, weights, state, action)
        weighted_sum += weight * value(estimate, state * get_action_count(estimate) + action)
    return weighted_sum / _sum_legal_weights(weights, estimate, state)
