"""Compute the gain and bias of a Markov reward process that may be substochastic or multichain.

As γ → 1, the discounted value is gain/(1 − γ) + bias + o(1). The gain and the bias therefore
determine both the average reward and the undiscounted total reward.
"""

from functools import cached_property
from typing import Any

import numpy as np
from scipy import sparse

from sa_rl._util.types import Bools, Floats
from sa_rl.mdp.linear_solve import LinearSystem
from sa_rl.sa.markov import compute_distances, label_recurrent_classes

GAIN_TOLERANCE = 1e-11
"""A gain or an improvement below this fraction of its terms is treated as rounding error."""


def compute_distances_to(matrix: Any, targets: Bools) -> Floats:
    """Return the minimum number of transitions from each state to `targets`, or inf if no path."""
    if not targets.any():
        return np.full(len(targets), np.inf)
    return compute_distances(matrix.T, targets)


class RewardChain:
    """A Markov reward process, which may be periodic.

    Args:
        matrix: The CSR transition matrix, with no stored zeros.
        reward: The mean reward in each state.
        can_terminate: The mask of the states whose row of `matrix` sums to less than 1.
    """

    def __init__(self, matrix: Any, reward: Floats, can_terminate: Bools) -> None:
        self.matrix, self.reward = sparse.csr_array(matrix, copy=True), reward
        # SciPy's connected_components requires distinct entries.
        self.matrix.sum_duplicates()
        self.classes = label_recurrent_classes(self.matrix, can_terminate)
        self.n_classes = int(self.classes.max()) + 1
        self._recurrent = np.flatnonzero(self.classes >= 0)
        self._transient = np.flatnonzero(self.classes < 0)

    @cached_property
    def gain(self) -> Floats:
        """The long-run reward per step, from each state."""
        return self._extend_to_transient_states(
            self._recurrent_solution[0], np.zeros(len(self.reward))
        )

    @cached_property
    def bias(self) -> Floats:
        """The expected sum of reward − gain; in a periodic chain, the mean of its partial sums."""
        return self._extend_to_transient_states(
            self._recurrent_solution[1], self.reward - self.gain
        )

    @cached_property
    def total(self) -> Floats:
        """The sum of all rewards: infinite where the gain is not 0, and otherwise the bias."""
        if not self._recurrent_solution[0].any():
            return self.bias
        gain = np.zeros(len(self.reward))
        gain[self._recurrent] = self._recurrent_solution[0]
        # Reachability determines the sign where possible, so that underflow cannot hide it.
        reaches_positive, reaches_negative = (
            np.isfinite(compute_distances_to(self.matrix, targets))
            for targets in (gain > 0, gain < 0)
        )
        sign = reaches_positive.astype(float) - reaches_negative
        if (reaches_both := reaches_positive & reaches_negative).any():
            absolute_gain = self._extend_to_transient_states(
                np.abs(self._recurrent_solution[0]), np.zeros(len(gain))
            )
            sign[reaches_both] = (
                np.sign(self.gain) * (np.abs(self.gain) > GAIN_TOLERANCE * absolute_gain)
            )[reaches_both]
        if sign.all():
            return np.copysign(np.inf, sign)
        return np.where(sign == 0, self.bias, np.copysign(np.inf, sign))

    @cached_property
    def _recurrent_solution(self) -> tuple[Floats, Floats]:
        """The gain and the bias of the recurrent states."""
        reward, classes = self.reward[self._recurrent], self.classes[self._recurrent]
        if not reward.any():
            return reward, reward
        # Fix the bias of one anchor state per class at 0, and use its unknown for the gain. This
        # system is well conditioned even if the anchor is rarely visited.
        size = len(classes)
        anchors = np.zeros(self.n_classes, dtype=np.int64)
        np.maximum.at(anchors, classes, np.arange(size))
        anchor, is_free = anchors[classes], np.ones(size)
        is_free[anchors] = 0.0
        block = self.matrix[self._recurrent][:, self._recurrent] @ sparse.diags_array(is_free)
        border = sparse.csr_array((is_free, (np.arange(size), anchor)), shape=(size, size))
        system = LinearSystem(block - border)
        solution = system.solve(reward)
        gain, relative_values = solution[anchor], solution * is_free
        absolute_gain = system.solve(np.abs(reward))[anchor]
        has_one_sign = np.bincount(classes, reward > 0) * np.bincount(classes, reward < 0) == 0
        gain[(np.abs(gain) <= GAIN_TOLERANCE * absolute_gain) & ~has_one_sign[classes]] = 0.0
        # If all rewards have one sign, the gain has that sign, even where it underflows.
        sign = np.sign(np.bincount(classes, reward) * has_one_sign)[classes]
        gain = np.where(sign == 0, gain, sign * np.maximum(sign * gain, np.finfo(float).tiny))
        return gain, relative_values - system.solve(relative_values)[anchor]

    @cached_property
    def _transient_system(self) -> LinearSystem:
        is_all_transient = not self.n_classes
        return LinearSystem(
            self.matrix if is_all_transient else self.matrix[self._transient][:, self._transient]
        )

    def _extend_to_transient_states(self, recurrent_values: Floats, reward: Floats) -> Floats:
        """Extend `recurrent_values` to transient states by solving x = `reward` + `matrix` @ x."""
        x = np.zeros(len(reward))
        x[self._recurrent] = recurrent_values
        if (right_hand_side := (reward + self.matrix @ x)[self._transient]).any():
            x[self._transient] = self._transient_system.solve(right_hand_side)
        return x
