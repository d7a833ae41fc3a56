"""The bound on r = e − w, which the maximum or the minimum in a target causes (Lemma 8)."""

import math
from typing import NamedTuple

import numpy as np

from sa_rl._util.types import Floats
from sa_rl.sa.linearization import Switching

_MAX_POLICY_ITERATIONS = 10


class Comparison(NamedTuple):
    """Bounds −(lower_level + lower_excess) ≤ r ≤ upper_levels + upper_excess on the mean path r.

    Both excesses decay exponentially at `rate` while the bound on the fluctuation is unchanged.
    """

    upper_levels: Floats
    upper_excess: float = 0.0
    lower_level: float = 0.0
    lower_excess: float = 0.0
    rate: float = 0.0

    @property
    def upper(self) -> Floats:
        """The upper bound on each entry of the mean path."""
        return self.upper_levels + self.upper_excess

    @property
    def lower(self) -> float:
        """The upper bound on each entry of the negated mean path."""
        return self.lower_level + self.lower_excess

    def advance(self, duration: float) -> Comparison:
        """Return the bounds after the time `duration`."""
        factor = math.exp(-self.rate * duration)
        return self._replace(
            upper_excess=factor * self.upper_excess, lower_excess=factor * self.lower_excess
        )


def update_comparison(
    switching: Switching, previous: Comparison, rows: Floats, rates: Floats
) -> Comparison:
    """Return the bounds on the mean path r at the beginning of a cell.

    Args:
        switching: The nonlinear part of the target.
        previous: The bounds at the end of the previous cell.
        rows: The bound on each row of the fluctuation throughout the new cell.
        rates: A lower bound on each entry's stepsize times frequency, per unit of time.
    """
    entry_count, min_gap = len(switching.entry_states), switching.contraction_gaps.min()
    upper_levels, lower_level = np.zeros(entry_count), 0.0
    if switching.action_gaps is not None:
        is_greedy = switching.value_weights.any(axis=0)
        advantages = np.where(is_greedy, 0.0, rows[2 * entry_count :] - switching.action_gaps)
        if advantages.max() > 0:
            upper_levels = _find_supersolution(switching, advantages)
    if switching.minimum_weight > 0:
        values, centered = rows[: 2 * entry_count].reshape(2, -1) @ switching.value_weights.T
        # Termination has the exact value 0, and no centered value.
        values, centered = np.append(values, 0.0), np.append(centered, np.inf)
        lowest = switching.state_gaps.argmin()
        differences = np.minimum(values + values[lowest], centered + centered[lowest])
        overlaps = differences - switching.state_gaps
        overlaps[lowest] = 0.0
        lower_level = float(switching.minimum_weight * overlaps.max() / min_gap)
    return Comparison(
        upper_levels,
        max(float((previous.upper - upper_levels).max()), 0.0),
        lower_level,
        max(previous.lower - lower_level, 0.0),
        float((rates * switching.contraction_gaps).min()),
    )


def _find_supersolution(switching: Switching, advantages: Floats) -> Floats:
    """Return v ≥ 0 with v ≥ γP̃ max_a (v + `advantages`), by policy iteration."""
    transitions, state_count = switching.discounted_transitions, len(switching.value_weights)
    is_own_state = switching.entry_states == np.arange(state_count)[:, None]
    policy = np.where(is_own_state, advantages, -np.inf).argmax(axis=1)
    for _ in range(_MAX_POLICY_ITERATIONS):
        values = np.linalg.solve(np.eye(state_count) - transitions[policy], advantages[policy])
        levels = np.maximum(transitions @ values, 0.0)
        scores = np.where(is_own_state, levels + advantages, -np.inf)
        policy, previous = scores.argmax(axis=1), policy
        if np.array_equal(policy, previous):
            break
    # This constant makes the inequality hold even if the iteration has not converged.
    residual = (transitions @ scores.max(axis=1) - levels).max()
    return levels + max(residual, 0.0) / switching.contraction_gaps.min()
