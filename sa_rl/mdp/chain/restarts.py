"""The state chain of a trajectory that has no time limit and restarts on termination."""

from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np
from scipy import sparse

from sa_rl._util.types import Bools, Floats, Ints
from sa_rl.mdp.linear_solve import solve_linear
from sa_rl.sa import markov

_MAX_ELIMINATION_SIZE = 500


class Events(NamedTuple):
    """Events of the form: the chain is in `state`, and takes an action with `probability`."""

    state: Ints
    probability: Floats
    transitions: Any
    """The CSR matrix of next-state probabilities after each event, without termination."""


class HittingTimes(NamedTuple):
    """Expected numbers of updates until each of several events."""

    hitting: Floats
    """The maximum over all initial states of the time up to and including the event."""
    return_low: Floats
    """The minimum time between consecutive occurrences."""
    return_high: Floats
    """The maximum time between consecutive occurrences."""


@dataclass(frozen=True, eq=False)
class RestartChain:
    """A Markov chain in which termination is followed by a draw from `start`.

    Attributes:
        transitions: The (S, S) CSR matrix of transition probabilities without termination.
        termination: The probability of termination in each state.
        start: The start distribution.
        closed_class: The mask of the recurrent class that episodes never leave, if one exists.
    """

    transitions: Any
    termination: Floats
    start: Floats
    closed_class: Bools

    @cached_property
    def frequencies(self) -> Floats:
        if self.closed_class.any():
            distribution = np.zeros(len(self.start))
            distribution[self.closed_class] = markov.compute_stationary_distribution(
                self._closed_class_matrix, solve_linear
            )
            return distribution
        if len(self.start) <= _MAX_ELIMINATION_SIZE:
            return markov.compute_stationary_distribution(self._matrix)
        visits = np.maximum(solve_linear(self.transitions.T, self.start), 0.0)
        return visits / visits.sum()

    @cached_property
    def period(self) -> int:
        if self.closed_class.any():
            return markov.compute_period(self._closed_class_matrix)
        depth = markov.compute_distances(self.transitions, self.start > 0)
        lengths = (depth[self.termination > 0] + 1).astype(np.int64)
        return int(
            np.gcd.reduce(lengths, initial=markov.compute_depth_gcd(self.transitions, depth))
        )

    def compute_mixing_time(self, alpha: float) -> float:
        markov.require_size(len(self.start), markov.MAX_MIXING_STATES, "the mixing time")
        return markov.compute_mixing_time(self._matrix, alpha)

    @property
    def deviation_rows(self) -> int:
        """The number of rows of the deviation matrix, or 0 if it is too large to compute."""
        return len(self.start) if len(self.start) <= markov.MAX_DEVIATION_STATES else 0

    def iterate_deviations(self) -> Iterator[Floats]:
        yield self.deviation

    @cached_property
    def deviation(self) -> Floats:
        """The deviation matrix (I − P + 1μᵀ)⁻¹ − 1μᵀ of the chain P with stationary vector μ."""
        markov.require_size(len(self.start), markov.MAX_DEVIATION_STATES, "the Poisson equation")
        return markov.compute_deviation_matrix(self._matrix, self.frequencies)

    @cached_property
    def regeneration_time(self) -> float:
        """The maximum expected number of steps until the chain regenerates."""
        if not self.closed_class.any():
            return float(solve_linear(self.transitions, np.ones(len(self.start))).max())
        # An auxiliary state represents the restart, which keeps the matrix sparse.
        with_restart = sparse.block_array(
            [
                [self.transitions, sparse.csr_array(self.termination[:, None])],
                [self.start[None], None],
            ]
        )
        reference_state = int(self.frequencies.argmax())
        return float(
            markov.compute_hitting_times(with_restart, reference_state, solve_linear).max()
        )

    def compute_hitting_times(self, events: Events) -> HittingTimes:
        # Apply optional stopping to the Poisson solution of each event's indicator.
        state, deviation = events.state, self.deviation
        event_indices, successors = events.transitions.nonzero()
        next_potential = (1 - events.transitions.sum(axis=1)) * (self.start @ deviation)[state]
        successor_terms = events.transitions.data * deviation[successors, state[event_indices]]
        next_potential += np.bincount(event_indices, successor_terms, len(state))
        return_times = 1 / (self.frequencies[state] * events.probability)
        hitting = return_times * (
            1 + events.probability * (next_potential - deviation.min(axis=0)[state])
        )
        return HittingTimes(np.maximum(hitting, return_times), return_times, return_times)

    @property
    def _closed_class_matrix(self) -> Any:
        return (
            self.transitions
            if self.closed_class.all()
            else self.transitions[self.closed_class][:, self.closed_class]
        )

    @property
    def _matrix(self) -> Floats:
        return self.transitions.toarray() + np.outer(self.termination, self.start)
