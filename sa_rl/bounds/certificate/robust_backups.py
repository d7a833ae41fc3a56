"""Bounds on the robust Bellman operator, over every nominal distribution in a confidence set.

The worst-case mean over a set other than a Wasserstein ball depends only on the distribution of
V(s′), and increases with it in the stochastic order. The edge of a confidence band for that
distribution therefore bounds it. For a Wasserstein ball it is Lipschitz in total variation.
"""

from dataclasses import dataclass

import numpy as np

from sa_rl._util.types import Bools, Floats, Ints
from sa_rl.bounds.certificate.assumptions import Assumptions
from sa_rl.bounds.certificate.backups import Backup, OptimisticBackup, build_uniform_backups
from sa_rl.bounds.certificate.optimistic_values import EmpiricalDistributions
from sa_rl.mdp.uncertainty import Adversary, UncertaintySet, Wasserstein, compute_worst_case_means
from sa_rl.mdp.uncertainty_kernels import Ball
from sa_rl.sa.operator import NotApplicable


@dataclass(frozen=True, eq=False)
class RobustBackup(Backup):
    """An upper bound on `sign` times the robust backup of `sign` times the values.

    Attributes:
        mean_rewards: An upper bound on `sign` times each sampled pair's mean reward.
        sign: 1 for the upper bound, and −1 for the negated lower bound.
        uncertainty: The adversary's set.
        ball: The parameters of its kernel.
        destinations: The (S + 1,) mask of the adversary's destinations: a subset of the true ones
            for the upper bound, and a superset for the lower bound.
    """

    mean_rewards: Floats
    sign: int
    uncertainty: UncertaintySet
    ball: Ball
    destinations: Bools

    def compute_means(self, values: Floats) -> Floats:
        signed_values, distributions = np.append(values, 0.0), self.distributions
        if not len(distributions.pairs):
            return self.mean_rewards
        is_possible = self.assumptions.destinations | self.destinations
        best_index = int(np.where(is_possible, signed_values, -np.inf).argmax())
        if isinstance(self.uncertainty, Wasserstein):
            mass, successors = self.balls.center, distributions.successor
            offsets, span = distributions.offsets, np.ptp(signed_values[is_possible])
            margin = span * np.sqrt(self.balls.radius / 2)
        else:
            mass, successors, offsets = self._build_dominating_atoms(signed_values, best_index)
            margin = 0.0
        has_mass, true_values = mass > 0, self.sign * signed_values
        worst_means = compute_worst_case_means(
            self.uncertainty,
            self.ball,
            mass[has_mass],
            successors[has_mass],
            np.append(0, np.cumsum(has_mass))[offsets],
            true_values,
            self.destinations,
        )[0]
        next_means = np.minimum(self.sign * worst_means + margin, signed_values[best_index])
        return self.mean_rewards + self.assumptions.gamma * next_means

    def _build_dominating_atoms(self, values: Floats, best_index: int) -> tuple[Floats, Ints, Ints]:
        """Return the mass, successors and offsets of distributions that dominate each ball."""
        distributions = self.distributions
        first_atoms, pair_indices = distributions.offsets[:-1], np.arange(len(distributions.pairs))
        keys = -values[distributions.successor], distributions.expand_to_atoms(pair_indices)
        order, offsets = np.lexsort(keys), distributions.offsets + np.arange(len(first_atoms) + 1)
        successors = np.insert(distributions.successor[order], first_atoms, best_index)
        tail = np.cumsum(np.insert(self.balls.center[order], first_atoms, 0.0))
        tail = np.clip(tail - np.repeat(tail[offsets[:-1]], np.diff(offsets)), 0.0, 1.0)
        radius = np.repeat(self.balls.radius, np.diff(offsets))
        width = np.minimum(
            radius + np.sqrt(radius * (radius + 2 * tail)),
            np.sqrt(2 * radius * np.minimum(1 - tail, 0.25)),
        )
        tail = np.minimum(tail + width, 1.0)
        tail[offsets[1:] - 1] = 1.0
        mass = np.diff(tail, prepend=0.0)
        mass[offsets[:-1]] = tail[offsets[:-1]]
        return mass, successors, offsets


def build_backups(
    distributions: EmpiricalDistributions, assumptions: Assumptions, delta: float
) -> tuple[Backup, Backup]:
    """Return the backups of `build_uniform_backups`, for the robust values if there is a set.

    Raises:
        NotApplicable: If the set is a Wasserstein ball, and there is no exact model.
    """
    upper, lower = build_uniform_backups(distributions, assumptions, delta)
    if (uncertainty := assumptions.uncertainty) is None:
        return upper, lower
    known = np.zeros_like(assumptions.destinations)
    if assumptions.model is not None:
        adversary = Adversary(assumptions.model, uncertainty)
        ball, known = adversary.ball, adversary.allowed_destinations
        possible = known
    elif isinstance(uncertainty, Wasserstein):
        raise NotApplicable(
            "A certificate over a Wasserstein set requires a model, which defines the distance to "
            "termination, got model=None. Pass a FiniteMDP, or use another uncertainty set."
        )
    else:
        known[distributions.successor] = True
        known[distributions.pairs // assumptions.legal.shape[1]] = True
        possible = assumptions.destinations | known
        ball = uncertainty.build_ball(possible, np.empty(0, np.int64))

    def convert_backup(backup: OptimisticBackup, sign: int, destinations: Bools) -> Backup:
        rewards = np.empty(0) if backup.mean_rewards is None else backup.mean_rewards
        samples = backup.distributions, backup.assumptions, backup.balls
        return RobustBackup(*samples, rewards, sign, uncertainty, ball, destinations)

    return convert_backup(upper, 1, known), convert_backup(lower, -1, possible)
