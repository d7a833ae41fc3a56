"""The Markov chain of the samples that a fixed behavior policy draws from a model.

Z denotes the chain's deviation matrix (I − P + 1μᵀ)⁻¹ − 1μᵀ, where P is its transition matrix and μ
is its stationary distribution. `docs/theory/sampling-chain.md` derives each quantity.
"""

from collections.abc import Iterator
from functools import cached_property
from typing import Any

import numpy as np
from scipy import sparse

from sa_rl._util.types import Bools, Floats, Ints
from sa_rl._util.validation import validate_choice
from sa_rl.mdp.chain.restarts import Events, HittingTimes, RestartChain
from sa_rl.mdp.chain.time_limit import TimeLimitChain
from sa_rl.mdp.model import FiniteMDP
from sa_rl.mdp.sampling_mode import SamplingMode
from sa_rl.sa import markov
from sa_rl.sa.operator import NotApplicable

SAMPLING_MODES = tuple(mode.value for mode in SamplingMode)


class SamplingChain:
    """The visit frequencies of a behavior policy, and the dependence between its samples.

    Every quantity is computed on first use.

    Args:
        mdp: The model.
        behavior: The (S, A) action probabilities.
        sampling: "trajectory" restarts on termination and at the time limit. "iid" draws each state
            from that trajectory's stationary distribution. "synchronous" sweeps once over every
            entry that the behavior can reach, ignoring the time limit.

    Raises:
        ValueError: If `sampling` is unknown, or `behavior` has the wrong shape.
    """

    def __init__(
        self, mdp: FiniteMDP, behavior: Floats, sampling: str = SamplingMode.TRAJECTORY
    ) -> None:
        validate_choice("sampling", sampling, SAMPLING_MODES)
        if np.shape(behavior) != mdp.legal.shape:
            raise ValueError(
                f"behavior must be a table of shape {mdp.legal.shape}, with a row for each state, "
                f"got shape {np.shape(behavior)}."
            )
        self.mdp = mdp
        self.behavior = np.asarray(behavior, dtype=np.float64)
        self.sampling = sampling

    @property
    def time_limit(self) -> int | None:
        """The number of steps after which windows and traces are truncated, or None."""
        return self.mdp.time_limit if self.sampling == SamplingMode.TRAJECTORY else None

    @cached_property
    def behavior_matrix(self) -> Any:
        """The (S, S·A) CSR matrix of the behavior policy's action probabilities."""
        return build_state_sum_matrix(self.behavior)

    @cached_property
    def transitions(self) -> Any:
        """The (S, S) CSR matrix of transition probabilities without termination."""
        return self.behavior_matrix @ self.mdp.continuation

    @cached_property
    def termination_probability(self) -> Floats:
        """The probability that each pair terminates the episode, of shape (S·A,)."""
        mdp = self.mdp
        terminating_outcomes = np.flatnonzero(mdp.terminated)
        pairs = np.searchsorted(mdp.offsets, terminating_outcomes, side="right") - 1
        return np.bincount(pairs, mdp.probability[terminating_outcomes], mdp.legal.size).astype(
            np.float64
        )

    @cached_property
    def reachable_states(self) -> Bools:
        """The mask of the states at which at least one sample can start."""
        starts, time_limit = self.mdp.start > 0, self.mdp.time_limit
        if (
            self._has_time_limit
            and time_limit is not None
            and time_limit < len(starts)
            and not starts.all()
        ):
            return markov.compute_distances(self.transitions, starts) < time_limit
        return markov.find_reachable_states(self.transitions, starts)

    @cached_property
    def visited_states(self) -> Bools:
        """The mask of the states that are sampled infinitely often."""
        is_recurrent = self._closed_classes >= 0
        return is_recurrent if is_recurrent.any() else self.reachable_states

    @cached_property
    def visited_pairs(self) -> Bools:
        """The mask of the pairs that are sampled infinitely often, of shape (S·A,)."""
        return (self.visited_states[:, None] & (self.behavior > 0)).ravel()

    @property
    def loses_states(self) -> bool:
        """Whether a trajectory can leave a reachable state permanently."""
        last_class = self._closed_classes.max()
        if last_class != 0:
            return bool(last_class > 0)
        return bool((self.reachable_states & ~self.visited_states).any())

    @cached_property
    def reachable_pairs(self) -> Bools:
        """The (S, A) mask of the pairs that the behavior policy reaches without a time limit."""
        return markov.find_reachable_states(self.transitions, self.mdp.start > 0)[:, None] & (
            self.behavior > 0
        )

    def find_required_pairs(self, policy: Floats | None) -> Bools:
        """Return the (S, A) pairs that errors and bounds cover, whether or not they are sampled.

        Args:
            policy: The evaluated policy, which requires the pairs that the behavior can take and
                those that the policy can take after them. None, in control, requires every legal
                pair of every state that is reachable from the start.
        """
        mdp = self.mdp
        if policy is None:
            return mdp.reachable[:, None] & mdp.legal
        sources = self.reachable_pairs.any(axis=1)
        states = markov.find_reachable_states(
            build_state_sum_matrix(policy) @ mdp.continuation, sources
        )
        return self.reachable_pairs | (states[:, None] & (policy > 0))

    @cached_property
    def state_frequencies(self) -> Floats:
        """The mean number of samples per update that start at each state: 0 or 1 for a sweep."""
        if self.sampling == SamplingMode.SYNCHRONOUS:
            return self.visited_states.astype(np.float64)
        return self._expand_to_all_states(self._process.frequencies)

    @cached_property
    def pair_frequencies(self) -> Floats:
        """The mean number of samples per update that start at each pair, of shape (S·A,)."""
        if self.sampling == SamplingMode.SYNCHRONOUS:
            return self.visited_pairs.astype(np.float64)
        return (self.state_frequencies[:, None] * self.behavior).ravel()

    @cached_property
    def occupancy(self) -> Floats:
        """The stationary distribution of (elapsed steps, state) under `time_limit`."""
        return self._expand_to_all_states(self._time_limit_chain.occupancy)

    @property
    def period(self) -> int:
        """The period of the trajectory's chain, or 1 for the other sampling modes."""
        return self._process.period if self.sampling == SamplingMode.TRAJECTORY else 1

    def mixing_time(self, alpha: float) -> float:
        """Return the number of steps after which the chain is within `alpha` of stationarity.

        Args:
            alpha: The total variation distance from the stationary distribution.

        Returns:
            The mixing time t_α, or an upper bound on it under a time limit. It is infinite for a
            periodic chain, and 0 unless the samples form a trajectory.

        Raises:
            NotApplicable: If the chain is too large, or has several recurrent classes.
        """
        return (
            self._process.compute_mixing_time(alpha)
            if self.sampling == SamplingMode.TRAJECTORY
            else 0.0
        )

    @property
    def poisson_constant(self) -> float:
        """The maximum absolute row sum of the deviation matrix, or 0 without a trajectory.

        For a large chain, this is an upper bound.
        """
        return self._deviation_norms[0]

    @property
    def deviation_peaks(self) -> Floats:
        """The maximum absolute entry in each state's column of the deviation matrix."""
        return self._deviation_norms[1]

    @property
    def deviation_rows(self) -> int:
        """The number of rows of the deviation matrix, or 0 if they are not available."""
        return self._process.deviation_rows if self.sampling == SamplingMode.TRAJECTORY else 0

    def iterate_deviations(self) -> Iterator[Floats]:
        """Yield blocks of rows of the deviation matrix, the expected excess visits per state."""
        return map(self._expand_to_all_states, self._process.iterate_deviations())

    def solve_poisson_equation(self, values: Floats) -> Floats:
        """Return the deviation matrix times `values` (S, k), minus the start-weighted mean.

        Raises:
            ValueError: If the trajectory has a time limit.
        """
        process = self._process
        if not isinstance(process, RestartChain):
            raise ValueError(
                "The Poisson solution depends on the elapsed steps under "
                f"time_limit={self.mdp.time_limit}."
            )
        solution = process.deviation @ values[self._states]
        return self._expand_to_all_states((solution - process.start @ solution).T).T

    def compute_truncation_constant(self, changes: Floats) -> float:
        """Return the term that truncation at the time limit adds to the Poisson constant.

        Args:
            changes: Entry i bounds the relative change of an update with i + 1 steps remaining.
        """
        if self.time_limit is None or not changes.any():
            return 0.0
        changes = changes[: self.time_limit]
        elapsed = self.time_limit - 1 - np.arange(len(changes))
        age_distribution = np.append(self.occupancy.sum(axis=1), 0.0)
        mean_change = changes @ age_distribution[np.minimum(elapsed, len(age_distribution) - 1)]
        return float(changes.sum() + mean_change * self.time_limit)

    def compute_hitting_times(self, entries: Ints, per_pair: bool) -> HittingTimes:
        """Return the hitting and return times of `entries`, which index pairs if `per_pair`."""
        frequencies = (self.pair_frequencies if per_pair else self.state_frequencies)[entries]
        if not frequencies.min() > 0:
            raise NotApplicable(
                f"Entry {entries[frequencies.argmin()]} is visited too rarely: its hitting time "
                f"requires a positive visit frequency, got {frequencies.min():g}."
            )
        if self.sampling != SamplingMode.TRAJECTORY:
            return HittingTimes(1 / frequencies, 1 / frequencies, 1 / frequencies)
        states = entries // self.mdp.n_actions if per_pair else entries
        probability = self.behavior.ravel()[entries] if per_pair else np.ones(len(entries))
        transitions = (self.mdp.continuation if per_pair else self.transitions)[entries][
            :, self._states
        ]
        transitions.sum_duplicates()
        return self._process.compute_hitting_times(
            Events(np.searchsorted(self._states, states), probability, transitions)
        )

    def require_visited_entries(self, unlearned: Bools, per_pair: bool) -> None:
        """Raise `NotApplicable` if the mask `unlearned` selects a state (pair if `per_pair`)."""
        if not unlearned.any():
            return
        entry, count = int(unlearned.argmax()), int(unlearned.sum())
        state = entry // self.mdp.n_actions if per_pair else entry
        if not self.reachable_pairs[state].any():
            cause = "only actions that the behavior never takes lead there. Use one that takes them"
        elif per_pair and not self.reachable_pairs.ravel()[entry]:
            cause = "the behavior never takes that action. Use one that takes it"
        elif not self.reachable_states[state]:
            cause = (
                f"it lies beyond time_limit={self.mdp.time_limit}. Use a longer time limit, or "
                'sampling="synchronous"'
            )
        else:
            cause = "the trajectory leaves it permanently. Give the model a time limit"
        others = f" (one of {count:,} such entries)" if count > 1 else ""
        raise NotApplicable(
            f"The error includes the value of {self.format_entry(entry, per_pair)}{others}, "
            f"which is never visited in the long run: {cause}."
        )

    def format_entry(self, entry: int, per_pair: bool = False) -> str:
        """Return the labels of `entry`, which indexes a pair if `per_pair` and else a state."""
        names = self.mdp.names
        return (
            names.format_pair(*divmod(entry, self.mdp.n_actions))
            if per_pair
            else names.format_state(entry)
        )

    @property
    def _has_time_limit(self) -> bool:
        return self.mdp.time_limit is not None and self.sampling != SamplingMode.SYNCHRONOUS

    @cached_property
    def _states(self) -> Ints:
        return np.flatnonzero(self.reachable_states)

    @cached_property
    def _termination(self) -> Floats:
        return self.behavior_matrix @ self.termination_probability

    @cached_property
    def _closed_classes(self) -> Ints:
        """The index of each state's closed recurrent class, or −1 if it belongs to none."""
        if self._has_time_limit or self.sampling == SamplingMode.SYNCHRONOUS:
            return np.full(self.mdp.n_states, -1)
        can_exit = (self._termination > 0) | ~self.reachable_states
        return markov.label_recurrent_classes(self.transitions, can_exit)

    @cached_property
    def _process(self) -> RestartChain | TimeLimitChain:
        if self._has_time_limit:
            return self._time_limit_chain
        if (count := self._closed_classes.max() + 1) > 1:
            first, second = (
                self.format_entry(int(np.argmax(self._closed_classes == i))) for i in (0, 1)
            )
            raise NotApplicable(
                f"The behavior policy's chain has {count} recurrent classes, but must have one: "
                f"{first} and {second} never reach each other. Add a time limit, use a behavior "
                'policy that connects them, or pass sampling="synchronous".'
            )
        return RestartChain(
            *self._restrict_to_reachable_states(), self._closed_classes[self._states] >= 0
        )

    @cached_property
    def _time_limit_chain(self) -> TimeLimitChain:
        if self.mdp.time_limit is None:
            raise ValueError("The occupancy requires a time limit, got time_limit=None.")
        return TimeLimitChain(*self._restrict_to_reachable_states(), self.mdp.time_limit)

    def _restrict_to_reachable_states(self) -> tuple[Any, Floats, Floats]:
        states, transitions = self._states, self.transitions
        if len(states) < self.mdp.n_states:
            transitions = transitions[states][:, states]
        return transitions, self._termination[states], self.mdp.start[states]

    def _expand_to_all_states(self, values: Floats) -> Floats:
        """Expand the last axis of `values` from the reachable states to all states."""
        if len(self._states) == self.mdp.n_states:
            return values
        expanded = np.zeros((*values.shape[:-1], self.mdp.n_states))
        expanded[..., self._states] = values
        return expanded

    @cached_property
    def _deviation_norms(self) -> tuple[float, Floats]:
        if self.sampling != SamplingMode.TRAJECTORY:
            return 0.0, np.zeros(self.mdp.n_states)
        if not self.deviation_rows:
            # The sum of f − μᵀf until regeneration also solves the Poisson equation.
            regeneration_time = self._process.regeneration_time
            return 2 * regeneration_time, np.full(self.mdp.n_states, regeneration_time)
        constant, peaks = 0.0, np.zeros(len(self._states))
        for block in self._process.iterate_deviations():
            magnitudes = np.abs(block)
            constant = max(constant, float(magnitudes.sum(axis=1).max()))
            peaks = np.maximum(peaks, magnitudes.max(axis=0))
        return constant, self._expand_to_all_states(peaks)


def build_state_sum_matrix(table: Floats) -> Any:
    """Return the (S, S·A) CSR matrix that sums each state's pairs, weighted by `table`."""
    index_dtype = np.int32 if table.size < 2**31 else np.int64
    offsets = np.arange(0, table.size + 1, table.shape[1], dtype=index_dtype)
    parts = (table.astype(np.float64).ravel(), np.arange(table.size, dtype=index_dtype), offsets)
    matrix = sparse.csr_array(parts, shape=(len(table), table.size))
    matrix.eliminate_zeros()
    return matrix
