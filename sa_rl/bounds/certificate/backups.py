"""Optimistic Bellman backups: upper bounds on the action values, given the next state values."""

from abc import ABC, abstractmethod
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
from scipy import sparse

from sa_rl._util.types import Bools, Floats
from sa_rl.bounds.certificate.assumptions import Assumptions
from sa_rl.bounds.certificate.confidence_sets import (
    Balls,
    build_polya_balls,
    compute_betting_radius,
)
from sa_rl.bounds.certificate.optimistic_values import (
    EmpiricalDistributions,
    compute_optimistic_means,
)
from sa_rl.mdp.linear_solve import MAX_DENSE_SIZE

# The fractions of δ of a backup that holds for all values at once. Each side has a reward bound.
_OUTCOME_FRACTION, _SUCCESSOR_FRACTION, _REWARD_FRACTION = 0.8, 0.1, 0.05


@dataclass(frozen=True, eq=False)
class Backup(ABC):
    """An upper bound on the Bellman operator, for one sign of the rewards.

    Attributes:
        distributions: The samples.
        assumptions: What is known before the samples.
        balls: The confidence set of each sampled pair.
    """

    distributions: EmpiricalDistributions
    assumptions: Assumptions
    balls: Balls

    @abstractmethod
    def compute_means(self, values: Floats) -> Floats:
        """Return an upper bound on E[r + γ values(s′)] for each sampled pair."""

    def build_action_values(self, means: Floats, period: int = 0) -> Floats:
        """Return the sampled pairs' `means` as an (S, A) table for `period`.

        Entries are clipped at the maximum value, which is also the entry of an unsampled pair.
        """
        max_value = self.assumptions.compute_value_limits(period)[1]
        action_values = np.full(self.assumptions.legal.shape, max_value)
        action_values.flat[self.distributions.pairs] = np.minimum(means, max_value)
        return action_values


@dataclass(frozen=True, eq=False)
class OptimisticBackup(Backup):
    """The maximum mean of the target r + γV(s′) over each pair's ball.

    Attributes:
        mean_rewards: For a pair whose ball covers only the successor, an upper bound on its mean
            reward, and otherwise NaN. None if every ball covers the reward too.
    """

    mean_rewards: Floats | None = None

    def compute_means(self, values: Floats) -> Floats:
        return self.maximize_means(values).means

    def maximize_means(self, values: Floats) -> OptimisticModel:
        """Return the distributions in the balls that maximize the targets of `values`."""
        distributions, assumptions = self.distributions, self.assumptions
        next_values = assumptions.gamma * np.append(values, 0.0)
        best_state = int(np.where(assumptions.destinations, next_values, -np.inf).argmax())
        reward_limit = assumptions.reward_limits[1] + next_values[best_state]
        max_target = min(reward_limit, assumptions.return_limits[1])
        targets = next_values[distributions.successor]
        is_separate, offset = np.zeros(len(distributions.pairs), bool), np.zeros(1)
        if self.mean_rewards is None:
            targets += distributions.reward
        else:
            # A constant reward aligns the best successor with `max_target`, and is then replaced.
            is_separate, shift = ~np.isnan(self.mean_rewards), max_target - next_values[best_state]
            rewards = distributions.reward
            targets += np.where(distributions.expand_to_atoms(is_separate), shift, rewards)
            offset = np.where(is_separate, self.mean_rewards - shift, 0.0)
        center, radius = self.balls
        means, probability = compute_optimistic_means(
            distributions.offsets, center, np.minimum(targets, max_target), max_target, radius
        )
        leak = np.maximum(1 - np.add.reduceat(probability, distributions.offsets[:-1]), 0.0)
        if max_target < reward_limit:  # A target at the end of `value_range` is a constant.
            leak *= is_separate
            probability *= (targets <= max_target) | distributions.expand_to_atoms(is_separate)
        return OptimisticModel(distributions, means + offset, probability, leak, best_state)

    def replace_rewards(self, rewards: Floats, max_value: float) -> OptimisticBackup:
        """Return the backup of known (S, A) `rewards` ≥ 0, whose values are at most `max_value`."""
        ranges: dict[str, Any] = {
            "reward_range": (0.0, rewards.max()),
            "value_range": (0.0, max_value),
        }
        assumptions = replace(self.assumptions, model=None, **ranges)
        pair_rewards = rewards.flat[self.distributions.pairs]
        return replace(self, assumptions=assumptions, mean_rewards=pair_rewards)


@dataclass(frozen=True, eq=False)
class OptimisticModel:
    """The result of a backup, with its derivative in the next state values.

    Attributes:
        distributions: The samples.
        means: The maximum mean of each sampled pair.
        probability: The probability of each atom.
        leak: The probability with which each pair has an unobserved outcome.
        best_state: The successor of those outcomes.
    """

    distributions: EmpiricalDistributions
    means: Floats
    probability: Floats
    leak: Floats
    best_state: int

    def build_transitions(self, weights: Floats) -> Floats | sparse.coo_array:
        """Return the (S, S) transition matrix under the (S, A) action probabilities `weights`."""
        distributions, (n_states, n_actions) = self.distributions, weights.shape
        pair_weights = weights.flat[distributions.pairs]
        is_selected, sizes = pair_weights > 0, np.diff(distributions.offsets)
        atoms = np.repeat(is_selected, sizes)
        pair_weights, sizes = pair_weights[is_selected], sizes[is_selected]
        states = distributions.pairs[is_selected] // n_actions
        data = np.append(
            np.repeat(pair_weights, sizes) * self.probability[atoms],
            pair_weights * self.leak[is_selected],
        )
        rows = np.append(np.repeat(states, sizes), states)
        columns = np.append(distributions.successor[atoms], np.full(len(states), self.best_state))
        is_nonzero = (data > 0) & (columns < n_states)
        data, rows, columns = data[is_nonzero], rows[is_nonzero], columns[is_nonzero]
        if n_states > MAX_DENSE_SIZE:
            return sparse.coo_array((data, (rows, columns)), (n_states, n_states))
        matrix = np.zeros((n_states, n_states))
        np.add.at(matrix, (rows, columns), data)
        return matrix


def build_betting_backup(
    distributions: EmpiricalDistributions, assumptions: Assumptions, delta: float
) -> OptimisticBackup:
    """Return an upper bound on the Bellman operator of `distributions` at fixed values.

    It fails with probability at most `delta` for each pair and period.
    """
    delta /= assumptions.horizon or 1
    radius = compute_betting_radius(distributions.counts, distributions.offsets, delta)
    return OptimisticBackup(distributions, assumptions, Balls(distributions.probability, radius))


def build_uniform_backups(
    distributions: EmpiricalDistributions, assumptions: Assumptions, delta: float
) -> tuple[OptimisticBackup, OptimisticBackup]:
    """Return backups of the rewards and of their negation, which hold at all values at once.

    Both together fail with probability at most `delta`.
    """
    delta /= int(assumptions.usable.sum())
    is_separate = distributions.has_mixed_rewards | (assumptions.uncertainty is not None)
    deltas = delta * np.where(is_separate, _SUCCESSOR_FRACTION, _OUTCOME_FRACTION)
    balls = build_polya_balls(distributions.successor_counts, distributions.offsets, deltas)

    def build_backup(samples: EmpiricalDistributions, known: Assumptions) -> OptimisticBackup:
        rewards = _bound_mean_rewards(samples, known, is_separate, delta * _REWARD_FRACTION)
        return OptimisticBackup(samples, known, balls, rewards)

    return (
        build_backup(distributions, assumptions),
        build_backup(distributions.negate_rewards(), assumptions.negate_rewards()),
    )


def _bound_mean_rewards(
    distributions: EmpiricalDistributions, assumptions: Assumptions, pairs: Bools, delta: float
) -> Floats | None:
    if not pairs.any():
        return None
    radius = compute_betting_radius(distributions.counts, distributions.offsets, delta)
    means, _ = compute_optimistic_means(
        distributions.offsets,
        distributions.probability,
        distributions.reward,
        assumptions.reward_limits[1],
        radius,
    )
    return np.where(pairs, means, np.nan)
