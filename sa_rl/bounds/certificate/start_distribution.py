"""Upper bounds on a mean over the start distribution, which is either known or sampled."""

from dataclasses import dataclass

import numpy as np
from numpy.typing import ArrayLike

from sa_rl._util.types import Bools, Floats
from sa_rl.bounds.certificate.confidence_sets import (
    Balls,
    build_polya_balls,
    compute_betting_radius,
)
from sa_rl.bounds.certificate.optimistic_values import compute_optimistic_means
from sa_rl.mdp.columns import is_unit_sum


@dataclass(frozen=True, eq=False)
class StartDistribution:
    """The distribution of the initial state, given as probabilities or as sample counts.

    Attributes:
        weights: The probability of each state, or the number of episodes that started in it.
        is_sampled: Whether `weights` holds counts.
        possible: The mask of the states in which an episode may start.
    """

    weights: Floats
    is_sampled: bool
    possible: Bools

    @classmethod
    def from_arguments(
        cls, counts: ArrayLike | None, distribution: ArrayLike | None, possible: Bools
    ) -> StartDistribution:
        """Build an instance from `counts` or `distribution`. Exactly one must be given."""
        if (counts is None) == (distribution is None):
            raise TypeError(
                "Pass exactly one of start_counts and start_distribution, got "
                f"{'neither' if counts is None else 'both'}."
            )
        is_sampled = distribution is None
        weights = np.asarray(counts if is_sampled else distribution, dtype=np.float64)
        if not (
            weights.shape == possible.shape
            and (weights >= 0).all()
            and (
                not (weights % 1).any() if is_sampled else is_unit_sum(weights.sum(), len(weights))
            )
        ):
            name = "start_counts" if is_sampled else "start_distribution"
            expected = "non-negative integers" if is_sampled else "probabilities that sum to 1"
            raise ValueError(
                f"{name} must be {len(possible):,} {expected}, got shape {weights.shape} and sum "
                f"{weights.sum():.8g}."
            )
        return cls(weights, is_sampled, possible | (weights > 0))

    def bound_mean(self, values: Floats, delta: float, *, is_fixed: bool) -> float:
        """Return an upper bound on the mean of `values`.

        With `is_fixed`, the bound is on a vector below `values` that does not depend on the data.
        Otherwise all calls with the same `delta` hold jointly, for any vectors.
        """
        if not self.is_sampled:
            return float(self.weights @ values / self.weights.sum())
        states, max_value = np.flatnonzero(self.weights), float(values[self.possible].max())
        if not len(states):
            return max_value
        counts, offsets = self.weights[states], np.array([0, len(states)])
        if is_fixed:
            radius = compute_betting_radius(counts.sum(keepdims=True), offsets, delta)
            balls = Balls(counts / counts.sum(), radius)
        else:
            balls = build_polya_balls(counts, offsets, delta)
        return float(
            compute_optimistic_means(
                offsets, balls.center, values[states], max_value, balls.radius
            )[0][0]
        )
