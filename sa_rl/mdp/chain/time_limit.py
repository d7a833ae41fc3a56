"""The Markov chain on (state, elapsed steps) of a trajectory under a time limit.

This product chain is never constructed. The chain regenerates at the start of every episode, so
each quantity needs one forward or backward pass over the steps of a single episode.
"""

from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np
from scipy import sparse

from sa_rl._util.types import Bools, Floats
from sa_rl.mdp.chain.hitting_times import compute_episode_hitting_times
from sa_rl.mdp.chain.restarts import Events, HittingTimes
from sa_rl.sa import markov

MAX_MULTIPLICATIONS = 5e9
"""The maximum number of multiplications in one pass, which takes a few seconds."""
_MAX_STORED_ENTRIES = 2e7
"""The maximum number of stored (state, elapsed steps) pairs."""

_CALL_COST = 20_000  # The overhead of calling one sparse product, in multiplications.
_MIN_PROBABILITY = 1e-200
_STEP_UNIT = "steps or more in an episode"


@dataclass(frozen=True, eq=False)
class TimeLimitChain:
    """A Markov chain that restarts from `start` on termination and after `time_limit` steps.

    Attributes:
        transitions: The (S, S) CSR matrix of transition probabilities without termination.
        termination: The probability of termination in each state.
        start: The start distribution.
        time_limit: The maximum length of an episode.
    """

    transitions: Any
    termination: Floats
    start: Floats
    time_limit: int

    @cached_property
    def frequencies(self) -> Floats:
        visits = np.zeros(len(self.start))
        for elapsed, distribution in enumerate(self._iterate_distributions()):
            markov.require_size(
                elapsed, self._compute_max_steps(1), "the stationary distribution", _STEP_UNIT
            )
            visits += distribution
        return visits / visits.sum()

    @cached_property
    def occupancy(self) -> Floats:
        """The stationary distribution of (elapsed steps, state), without negligible last rows."""
        max_steps = min(self._compute_max_steps(1), _MAX_STORED_ENTRIES // len(self.start))
        distributions = []
        for elapsed, distribution in enumerate(self._iterate_distributions()):
            markov.require_size(elapsed, max_steps, "the analysis of its time limit", _STEP_UNIT)
            distributions.append(distribution)
        occupancy = np.array(distributions)
        return occupancy / occupancy.sum()

    @cached_property
    def support(self) -> Bools:
        """The mask of the (elapsed steps, state) pairs that can occur."""
        max_steps = min(self._compute_max_steps(1), _MAX_STORED_ENTRIES // len(self.start))
        markov.require_size(
            self.time_limit, max_steps, "the analysis of its time limit", _STEP_UNIT
        )
        support = [self.start > 0]
        for _ in range(self.time_limit - 1):
            support.append(self._transposed @ support[-1] > 0)
        return np.array(support)

    @cached_property
    def period(self) -> int:
        can_end = self.support @ (self.termination > 0)
        can_end[-1] = self.support[-1].any()
        return int(np.gcd.reduce(np.flatnonzero(can_end) + 1))

    def compute_mixing_time(self, alpha: float) -> float:
        """Return an upper bound on the mixing time to the total variation distance `alpha`.

        It is the time to a restart plus the mixing time of the episode's elapsed steps.

        Conditional on the age, the state already has its stationary distribution.
        """
        survival = self.occupancy.sum(axis=1)
        size = len(survival)
        markov.require_size(size, markov.MAX_MIXING_STATES, "the mixing time", _STEP_UNIT)
        ages = np.diag(survival[1:] / survival[:-1], 1)
        ages[:, 0] = self.occupancy @ self.termination / survival
        ages[-1, 0] = 1.0
        initial_age = np.eye(1, size)[0]
        continuation_probability, restart_time = np.ones(len(self.start)), 0
        while restart_time < self.time_limit and continuation_probability.max() > alpha / 2:
            continuation_probability, restart_time = (
                self.transitions @ continuation_probability,
                restart_time + 1,
            )
        return min(
            self.time_limit + markov.compute_mixing_time(ages, alpha, initial_age),
            restart_time + markov.compute_mixing_time(ages, alpha / 2, initial_age),
        )

    @cached_property
    def deviation_rows(self) -> int:
        """The number of rows of the deviation matrix, or 0 if it is too large to compute."""
        size = len(self.start)
        fits = size <= markov.MAX_DEVIATION_STATES and self.time_limit <= self._compute_max_steps(
            size
        )
        return (
            int(self.support.sum()) if fits and self.time_limit * size <= _MAX_STORED_ENTRIES else 0
        )

    def iterate_deviations(self) -> Iterator[Floats]:
        """Yield the deviation matrix's rows by elapsed steps, with columns summed by state."""
        distribution, size = self.frequencies, len(self.start)
        age_weighted_occupancy = np.arange(1, len(self.occupancy) + 1) @ self.occupancy
        center = age_weighted_occupancy - age_weighted_occupancy.sum() * distribution
        excess = np.zeros((size, size))
        for support in self.support[::-1]:
            excess = self.transitions @ excess
            excess -= distribution
            excess.flat[:: size + 1] += 1.0
            if support.any():
                yield excess[support] - center

    @property
    def regeneration_time(self) -> float:
        """An upper bound on the expected number of steps until the chain regenerates."""
        return float(self.time_limit)

    def compute_hitting_times(self, events: Events) -> HittingTimes:
        count = len(events.state)
        markov.require_size(
            self.time_limit, self._compute_max_steps(count), "its hitting times", _STEP_UNIT
        )
        return compute_episode_hitting_times(
            self.transitions, self._transposed, self.start, self.support, events
        )

    def _iterate_distributions(self) -> Iterator[Floats]:
        """Yield, for each step, the probability that an episode is running and in each state."""
        distribution = self.start
        for _ in range(self.time_limit):
            if distribution.sum() < _MIN_PROBABILITY:
                return
            yield distribution
            distribution = self._transposed @ distribution

    def _compute_max_steps(self, column_count: int) -> float:
        return MAX_MULTIPLICATIONS // (
            _CALL_COST + column_count * (self.transitions.nnz + len(self.start))
        )

    @cached_property
    def _transposed(self) -> Any:
        return sparse.csr_array(self.transitions.T)
