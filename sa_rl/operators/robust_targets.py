"""The sampled worst-case mean of the next value: its expectation, variance and bias."""

import math

import numpy as np

from sa_rl._util.types import Floats
from sa_rl.mdp.model import FiniteMDP
from sa_rl.mdp.uncertainty import (
    Adversary,
    Contamination,
    TotalVariation,
    UncertaintySet,
    Wasserstein,
)
from sa_rl.sa.operator import NotApplicable

_DISTRIBUTIONS_PER_LEVEL = 20_000  # Summed over all pairs, in the estimate of the variance.
_MAX_WORK = 2e9


class WorstCaseMean:
    """The estimator that replaces V(s') in a robust target. `values` has the shape (..., S)."""

    def __init__(self, mdp: FiniteMDP, uncertainty: UncertaintySet, max_level: int) -> None:
        self._mdp, self._uncertainty, self._max_level = mdp, uncertainty, max_level
        self._adversary = Adversary(mdp, uncertainty)
        self.is_multilevel = not isinstance(uncertainty, Contamination)
        self.sample_count = max_level + 3 if self.is_multilevel else 1
        """The mean number of transitions that one target uses."""
        self.lipschitz = 1 + 2.0 ** (max_level + 1) * self.is_multilevel
        """The sup-norm Lipschitz constant of one sampled target in the values."""
        has_fixed_weight = isinstance(uncertainty, Contamination | TotalVariation)
        self.minimum_weight = min(uncertainty.radius, 1.0) if has_fixed_weight else 0.0
        """The weight that every target gives to the minimum value."""

    def compute_mean(self, values: Floats) -> Floats:
        """Return the exact worst-case mean of `values` for each pair."""
        flat = values.reshape(-1, self._mdp.n_states)
        if self.is_multilevel:
            means = np.array([self._adversary.find_worst_case(row)[0] for row in flat])
        else:
            nominal = (self._mdp.continuation @ flat.T).T
            min_value = self._select_successor_values(flat).min(axis=-1, keepdims=True)
            means = (1 - self.minimum_weight) * nominal + self.minimum_weight * min_value
        return means.reshape(*values.shape[:-1], -1)

    def compute_conditional_mean(self, values: Floats) -> Floats:
        """Return the mean of the estimator given each outcome of the step itself."""
        mdp, successors = self._mdp, self._adversary.destination
        offsets = np.arange(len(successors) + 1)
        outcome_values = self._adversary.find_worst_case_around(
            np.ones(len(successors)), successors, offsets, values
        )[0]
        mean_outcome_values = np.bincount(
            mdp.outcome_pair, mdp.probability * outcome_values, mdp.n_pairs
        )
        return outcome_values + (self.compute_mean(values) - mean_outcome_values)[mdp.outcome_pair]

    def bound_correction(self, span: float) -> float:
        """Bound the deviation from the conditional mean, for values with this `span`."""
        return (1 + 2.0**self._max_level) * span * self.is_multilevel

    def estimate_correction_variance(self, values: Floats) -> Floats:
        """Estimate by simulation the variance of each pair's multilevel correction."""
        mdp = self._mdp
        if not self.is_multilevel:
            return np.zeros(mdp.n_pairs)
        width, repeat_count = np.diff(mdp.offsets), max(2, _DISTRIBUTIONS_PER_LEVEL // mdp.n_pairs)
        cost_per_outcome = mdp.n_states if isinstance(self._uncertainty, Wasserstein) else 30
        if (
            repeat_count * mdp.n_pairs * width.max() * (self._max_level + 1) * cost_per_outcome
            > _MAX_WORK
        ):
            raise NotApplicable(
                f"The model is too large to simulate the multilevel noise: it has {mdp.n_pairs:,} "
                f"pairs with up to {width.max():,} outcomes each."
            )
        is_outcome = np.arange(width.max()) >= width.max() - width[:, None]
        # The padding comes first, because NumPy assigns the rounding remainder to the last cell.
        distributions = np.zeros(is_outcome.shape)
        distributions[is_outcome] = mdp.probability
        offsets = np.append(0, np.cumsum(np.tile(width, repeat_count)))
        successors, rng = (
            np.tile(self._adversary.destination, repeat_count),
            np.random.default_rng(0),
        )

        def compute_worst_means(empirical: Floats) -> Floats:
            flat = empirical[:, is_outcome].ravel()
            return self._adversary.find_worst_case_around(flat, successors, offsets, values)[
                0
            ].reshape(repeat_count, -1)

        first_moment, second_moment = np.zeros(mdp.n_pairs), np.zeros(mdp.n_pairs)
        for level in range(self._max_level + 1):
            odd, even = (
                rng.multinomial(2**level, distributions, (2, repeat_count, len(distributions)))
                / 2**level
            )
            change = (
                compute_worst_means((odd + even) / 2)
                - (compute_worst_means(odd) + compute_worst_means(even)) / 2
            )
            first_moment += change.mean(axis=0)
            second_moment += np.square(change).mean(axis=0) * 2.0 ** min(level + 1, self._max_level)
        return np.maximum(second_moment - first_moment**2, 0.0)

    def compute_span(self, values: Floats) -> float:
        """Return the span of `values` over the successors that the adversary can select."""
        return float(np.ptp(self._select_successor_values(values)))

    def bound_bias(self, values: Floats) -> float:
        """Bound the amount by which the estimator's mean exceeds the exact worst-case mean.

        The bias is never negative. docs/robust.md derives the bounds.
        """
        mdp, sample_count = self._mdp, 2.0 ** (self._max_level + 1)
        if not self.is_multilevel or self._uncertainty.radius == 0:
            return 0.0
        if isinstance(self._uncertainty, TotalVariation):
            spread = 1 / 4
        elif isinstance(self._uncertainty, Wasserstein):
            spread = math.sqrt(np.diff(mdp.offsets).max() - 1) / 2
        else:
            spread = math.sqrt(np.bincount(mdp.outcome_pair, 1 / mdp.probability - 1).max())
        return self.compute_span(values) * min(1.0, spread / math.sqrt(sample_count))

    def _select_successor_values(self, values: Floats) -> Floats:
        terminal_values = np.zeros((*values.shape[:-1], 1))
        return np.concatenate([values, terminal_values], axis=-1)[
            ..., self._adversary.allowed_destinations
        ]
