"""The empirical model in which exploration is planned, and value iteration on it.

The model has a row for each pair of the states in which the run has acted, so its size does not
depend on the unvisited states. Two more columns follow those states: the unknown state, which is
worth as much as the best one, and the end of an episode. Each pair has `prior_count` fictitious
transitions to the unknown state, which is all that an untried pair has.
"""

import math
from dataclasses import dataclass
from functools import cached_property

import numpy as np

from sa_rl._jit import compile_cached
from sa_rl._util.types import Bools, Floats, Ints
from sa_rl.bounds.transition_counts import TransitionCounts

_MIN_SWEEP_COUNT = 30


@dataclass(frozen=True, eq=False)
class ExplorationModel:
    """The observed outcomes of one run, sorted by pair.

    Attributes:
        states: The index in the agent's tables of each visited state.
        legal: The (visited states, A) mask of legal actions.
        pair_counts: The number of samples of each pair, in the shape of `legal`.
        pairs: The flat index in `legal` of each outcome's pair.
        columns: The column of each outcome's next state.
        counts: The number of samples of each outcome.
        rewards: The mean reward of each outcome.
        reward_variances: An estimate of the variance of each outcome's reward.
        max_sweep_count: The limit on the sweeps of one value iteration.
    """

    states: Ints
    legal: Bools
    pair_counts: Floats
    pairs: Ints
    columns: Ints
    counts: Floats
    rewards: Floats
    reward_variances: Floats
    max_sweep_count: int

    @classmethod
    def from_counts(
        cls, counts: TransitionCounts, legal: Bools, operation_budget: int
    ) -> ExplorationModel:
        """Build the model, on which a value iteration reads about `operation_budget` outcomes."""
        rows = counts.to_arrays()
        outcome_states, actions = np.divmod(rows["pairs"], counts.n_actions)
        states, state_indices = np.unique(outcome_states, return_inverse=True)
        columns = np.searchsorted(states, rows["next_states"])
        columns[states.take(columns, mode="clip") != rows["next_states"]] = len(states)
        columns[rows["terminated"]] = len(states) + 1
        pairs, legal = state_indices * counts.n_actions + actions, legal[states]
        return cls(
            states=states,
            legal=legal,
            pair_counts=np.bincount(pairs, rows["counts"], legal.size).reshape(legal.shape),
            pairs=pairs,
            columns=columns,
            counts=rows["counts"].astype(np.float64),
            rewards=rows["reward_sum"] / rows["counts"],
            # The counts hold no second moment. A range spans about 4 standard deviations.
            reward_variances=((rows["greatest"] - rows["least"]) / 4) ** 2,
            max_sweep_count=max(_MIN_SWEEP_COUNT, operation_budget // (len(pairs) + legal.size)),
        )

    @cached_property
    def reward_scale(self) -> float:
        """A positive magnitude of the rewards, to which tolerances are relative."""
        return float(np.ptp(self.rewards) or abs(self.rewards[0]) or 1.0)

    def average_outcomes(self, quantity: Floats) -> Floats:
        """Return each pair's sample mean of a `quantity` of the outcomes; 0 if it has no sample."""
        sums = np.bincount(self.pairs, self.counts * quantity, self.legal.size)
        return sums.reshape(self.legal.shape) / np.maximum(self.pair_counts, 1)

    def estimate_start_distribution(self) -> Floats:
        """Return the distribution of the visits to each state that no transition accounts for."""
        arrivals = np.bincount(self.columns, self.counts, len(self.states) + 2)[:-2]
        starts = np.maximum(self.pair_counts.sum(axis=1) - arrivals, 0) + 1e-9
        return starts / starts.sum()

    def iterate_values(
        self,
        rewards: Floats,
        gamma: float,
        tolerance: float,
        *,
        prior_count: float = 1.0,
        max_value: float = math.inf,
        is_soft: bool = False,
        restarts: bool = False,
    ) -> tuple[Floats, Floats]:
        """Approximate the optimal values, up to a constant if no episode ends.

        Args:
            rewards: The reward of each pair, in the shape of `legal`.
            gamma: The discount.
            tolerance: The iteration stops once the span of a sweep's changes is at most this.
            prior_count: The number of fictitious transitions of each pair to the unknown state.
            max_value: If finite, the value of the unknown state and a cap on all state values.
            is_soft: Whether a state's value is the log-sum-exp of its action values.
            restarts: Whether the end of an episode leads to a new one, instead of the value 0.

        Returns:
            The value of each column, and the action values, which are −inf where illegal.
        """
        totals = self.pair_counts.ravel() + prior_count
        offsets = np.searchsorted(self.pairs, np.arange(self.legal.size + 1))
        transitions = offsets, self.columns, self.counts / totals[self.pairs], prior_count / totals
        start = self.estimate_start_distribution() if restarts else np.zeros(len(self.states))
        values = np.full(len(self.states) + 2, max_value if max_value < math.inf else 0.0)
        values[-1] = 0.0
        action_values = np.empty(self.legal.shape)
        settings = float(gamma), float(max_value), is_soft, float(tolerance), self.max_sweep_count
        rewards = np.where(self.legal, rewards, -np.inf)
        _run_sweeps(transitions, rewards, start, settings, values, action_values)
        return values, action_values


@compile_cached
def _run_sweeps(
    transitions: tuple[Ints, Ints, Floats, Floats],
    rewards: Floats,
    start: Floats,
    settings: tuple[float, float, bool, float, int],
    values: Floats,
    action_values: Floats,
) -> None:
    """Apply Jacobi sweeps, whose early termination shifts all values by about one constant."""
    offsets, columns, probabilities, prior_probabilities = transitions
    gamma, max_value, is_soft, tolerance, max_sweep_count = settings
    state_count, action_count = rewards.shape
    for _ in range(max_sweep_count):
        for state in range(state_count):
            for action in range(action_count):
                pair = state * action_count + action
                total = prior_probabilities[pair] * values[state_count]
                for outcome in range(offsets[pair], offsets[pair + 1]):
                    index = np.uint64(outcome)
                    total += probabilities[index] * values[np.uint64(columns[index])]
                action_values[state, action] = rewards[state, action] + gamma * total
        best_value, start_value, min_change, max_change = -math.inf, 0.0, math.inf, -math.inf
        for state in range(state_count):
            state_value = -math.inf
            for action in range(action_count):
                state_value = max(state_value, action_values[state, action])
            if is_soft:
                total = 0.0
                for action in range(action_count):
                    total += math.exp(action_values[state, action] - state_value)
                state_value += math.log(total)
            state_value = min(state_value, max_value)
            change, values[state] = state_value - values[state], state_value
            min_change, max_change = min(min_change, change), max(max_change, change)
            best_value = max(best_value, state_value)
            start_value += start[state] * state_value
        values[state_count + 1] = start_value
        if max_value < math.inf:
            min_change, max_change = min(min_change, 0.0), max(max_change, 0.0)
        else:
            values[state_count] = best_value
        if max_change - min_change <= tolerance:
            break
