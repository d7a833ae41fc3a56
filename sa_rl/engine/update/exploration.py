"""Kernels of the behavior policies that depend on the estimate, such as ε-greedy and softmax."""

import math
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

from sa_rl._jit import kernel
from sa_rl._jit.intrinsics import compute_minimum, multiply_add, select, unlikely
from sa_rl._util.types import Floats
from sa_rl.engine.update.estimate import (
    EstimateState,
    best,
    expected,
    get_action_count,
    legal_value,
)
from sa_rl.engine.update.random import draw_integer, draw_uniform, generate_bits

_MIN_LEGAL_VALUE = -1.7e308  # Only an illegal action has a lower value.
_EXPLORE_BIT = np.uint64(1)


@kernel
def _forward_bits(setting: Any, bits: Any) -> Any:
    return bits


class AdaptiveBehavior(NamedTuple):
    """A behavior policy that the compiled loop evaluates at each step.

    Attributes:
        choose: `choose(setting, estimate, state, bits)` returns an action and its probability.
        average: `average(setting, estimate, state)` returns the expected action value.
        setting: The policy's parameter, such as ε.
        precompute: `precompute(setting, bits)` does the work that does not depend on the state,
            and returns the bits for `choose`.
    """

    choose: Callable[..., tuple[int, float]]
    average: Callable[..., float]
    setting: Any
    precompute: Callable[..., Any] = _forward_bits


def create_epsilon_greedy(epsilon: float) -> AdaptiveBehavior:
    """Return the ε-greedy policy, which breaks ties between greedy actions at random."""
    return AdaptiveBehavior(
        _choose_epsilon_greedy, _average_epsilon_greedy, float(epsilon), _draw_exploration_bit
    )


def create_softmax(temperature: float) -> AdaptiveBehavior:
    """Return the policy whose probabilities are proportional to exp(Q / temperature)."""
    return AdaptiveBehavior(_choose_softmax, _average_softmax, float(temperature))


def create_table_behavior(policy: Floats) -> AdaptiveBehavior:
    """Return the policy given by an (n_states, n_actions) table, which the update may change."""
    return AdaptiveBehavior(_choose_from_table, _average_table, policy)


@kernel
def _has_action_mask(penalty: Floats | None) -> bool:
    return penalty is not None


@kernel
def _count_actions(estimate: EstimateState, first_pair: int, min_value: float) -> int:
    """Return the number of actions whose value is at least `min_value`."""
    count = 0
    for action in range(get_action_count(estimate)):
        count += legal_value(estimate, first_pair + action) >= min_value
    return count


@kernel
def _find_action(estimate: EstimateState, first_pair: int, min_value: float, rank: int) -> int:
    """Return the action at index `rank` among those whose value is at least `min_value`."""
    selection, count = 0, 0
    for action in range(get_action_count(estimate)):
        is_candidate = legal_value(estimate, first_pair + action) >= min_value
        selection = select(is_candidate & (count <= rank), action, selection)
        count += is_candidate
    return selection


@kernel
def _count_legal_actions(estimate: EstimateState, first_pair: int) -> int:
    if _has_action_mask(estimate.penalty):
        return _count_actions(estimate, first_pair, _MIN_LEGAL_VALUE)
    return get_action_count(estimate)


@kernel
def _draw_exploration_bit(epsilon: float, bits: Any) -> Any:
    """Return new random bits, whose lowest bit is 1 with probability `epsilon`."""
    return (generate_bits(bits, 1) & ~_EXPLORE_BIT) | np.uint64(draw_uniform(bits) < epsilon)


@kernel
def _choose_epsilon_greedy(
    epsilon: float, estimate: EstimateState, state: int, bits: Any
) -> tuple[int, float]:
    first_pair = state * get_action_count(estimate)
    max_value, second_value, selection = legal_value(estimate, first_pair), -math.inf, 0
    for action in range(1, get_action_count(estimate)):
        action_value = legal_value(estimate, first_pair + action)
        selection = select(action_value > max_value, action, selection)
        lower_value = compute_minimum(action_value, max_value)
        second_value = second_value if second_value > lower_value else lower_value
        max_value = action_value if action_value > max_value else max_value
    legal_count, tie_count = _count_legal_actions(estimate, first_pair), 1
    if unlikely(second_value >= max_value):
        tie_count = _count_actions(estimate, first_pair, max_value)
        selection = _find_action(estimate, first_pair, max_value, draw_integer(bits, tie_count))
    if unlikely(bits & _EXPLORE_BIT):
        selection = draw_integer(bits, legal_count)
        if _has_action_mask(estimate.penalty):
            selection = _find_action(estimate, first_pair, _MIN_LEGAL_VALUE, selection)
    is_greedy = legal_value(estimate, first_pair + selection) == max_value
    return selection, epsilon / legal_count + is_greedy * (1.0 - epsilon) / tie_count


@kernel
def _average_epsilon_greedy(epsilon: float, estimate: EstimateState, state: int) -> float:
    first_pair, total = state * get_action_count(estimate), -0.0
    for action in range(get_action_count(estimate)):
        action_value = legal_value(estimate, first_pair + action)
        is_illegal = _has_action_mask(estimate.penalty) and action_value < _MIN_LEGAL_VALUE
        total += select(is_illegal, 0.0, action_value)
    greedy_term = (1.0 - epsilon) * best(estimate, state)
    return multiply_add(epsilon / _count_legal_actions(estimate, first_pair), total, greedy_term)


@kernel
def _compute_softmax_weight(temperature: float, action_value: float, max_value: float) -> float:
    # Subtracting 1 avoids an unpredictable branch that `exp` takes at 0, and cancels in the ratio.
    return math.exp((action_value - max_value) / temperature - 1.0)


@kernel
def _choose_softmax(
    temperature: float, estimate: EstimateState, state: int, bits: Any
) -> tuple[int, float]:
    # Reservoir sampling: each action replaces the selection with probability weight / total.
    max_value, total, selection, selection_weight = best(estimate, state), 0.0, 0, 0.0
    for action in range(get_action_count(estimate)):
        action_value = legal_value(estimate, state * get_action_count(estimate) + action)
        weight = _compute_softmax_weight(temperature, action_value, max_value)
        total += weight
        is_selected = draw_uniform(generate_bits(bits, action)) * total < weight
        selection = select(is_selected, action, selection)
        selection_weight = select(is_selected, weight, selection_weight)
    return selection, selection_weight / total


@kernel
def _average_softmax(temperature: float, estimate: EstimateState, state: int) -> float:
    max_value, total, weighted_sum = best(estimate, state), 0.0, 0.0
    for action in range(get_action_count(estimate)):
        action_value = legal_value(estimate, state * get_action_count(estimate) + action)
        if action_value > -math.inf:
            weight = _compute_softmax_weight(temperature, action_value, max_value)
            total += weight
            weighted_sum += weight * action_value
    return weighted_sum / total


@kernel
def _choose_from_table(
    policy: Floats, estimate: EstimateState, state: int, bits: Any
) -> tuple[int, float]:
    remainder, selection = draw_uniform(bits), 0
    for action in range(get_action_count(estimate)):
        probability = policy[np.uint64(state), action]
        selection = select((remainder >= 0.0) & (probability > 0.0), action, selection)
        remainder -= probability
    return selection, policy[np.uint64(state), np.uint64(selection)]


@kernel
def _average_table(policy: Floats, estimate: EstimateState, state: int) -> float:
    return expected(estimate, policy, state)
