"""The outcomes of one step of a multi-step update, and the moments of sums of such steps.

Every multi-step method changes an entry by g_n, where g_0 = 0 and, for the first pair,

    g_m = lead · δ + carry · enter' · g'_{m−1},

with primes for the next step. n-step TD has (1, γ, 1), V-trace (ρ, γc, 1), and the (c, ρ) family
on pairs (1, γ, c). All three are functions of the pair, and g' is 0 after termination.
"""

from dataclasses import dataclass
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np
from scipy import sparse

from sa_rl._util.types import Bools, Floats, Ints
from sa_rl.mdp.chain import build_state_sum_matrix
from sa_rl.operators.base import ChainOperator, scale_rows


class StepOutcomes(NamedTuple):
    """The possible outcomes of one step, one per row, sorted by pair."""

    pair: Ints
    probability: Floats
    reward: Floats
    next_state: Ints
    continues: Bools
    bootstrap_row: Ints
    """The row of `StepModel.bootstrap` that gives the next value."""


class StepModel:
    """The coefficients (lead, carry, enter) and the outcomes of one step.

    `next_weights`, of shape (S, A), combines action values into the value of the next state. With
    `samples_action`, the next value is that of the action that the behavior takes next.
    """

    def __init__(
        self,
        operator: ChainOperator,
        lead: Any = 1.0,
        carry: Any = 0.0,
        enter: Any = 1.0,
        next_weights: Floats | None = None,
        samples_action: bool = False,
    ) -> None:
        self.chain, self.mdp, self.gamma = operator.chain, operator.mdp, operator.gamma
        self.pair_entries, self.n_entries = operator.pair_entries, operator.n_entries
        self.active = operator.active_pairs
        self.lead: Floats = np.where(self.active, np.ravel(lead), 0.0)
        self.carry: Floats = np.where(self.active, np.ravel(carry), 0.0)
        self.enter: Floats = np.where(self.active, np.ravel(enter), 0.0)
        self.next_weights, self.samples_action = next_weights, samples_action

    @cached_property
    def expectation(self) -> Any:
        """The CSR (S, entries) matrix that gives the mean next value at each next state."""
        if self.next_weights is None:
            return sparse.eye_array(self.mdp.n_states, format="csr")
        return build_state_sum_matrix(self.next_weights)

    @property
    def bootstrap(self) -> Any:
        """The CSR matrix that gives the next value of a step as a combination of entries."""
        if self.samples_action:
            return sparse.eye_array(self.n_entries, format="csr")
        return self.expectation

    @cached_property
    def rows(self) -> StepOutcomes:
        mdp = self.mdp
        is_active = self.active[mdp.outcome_pair]
        pair, probability, reward = (
            mdp.outcome_pair[is_active],
            mdp.probability[is_active],
            mdp.reward[is_active],
        )
        next_state, continues = mdp.next_state[is_active], ~mdp.terminated[is_active]
        if not self.samples_action:
            return StepOutcomes(pair, probability, reward, next_state, continues, next_state)
        action_probabilities = np.where(continues[:, None], self.chain.behavior[next_state], 0.0)
        action_probabilities[~continues, 0] = 1.0
        row, action = action_probabilities.nonzero()
        probability, bootstrap_row = (
            probability[row] * action_probabilities[row, action],
            next_state[row] * mdp.n_actions + action,
        )
        return StepOutcomes(
            pair[row], probability, reward[row], next_state[row], continues[row], bootstrap_row
        )

    def compute_mean_errors(self, values: Floats, rewards: bool = True) -> Floats:
        """Return E[lead · δ] for each pair, given columns of `values` for every entry."""
        errors = self.mdp.continuation @ (self.gamma * (self.expectation @ values))
        errors -= values[self.pair_entries]
        if rewards:
            errors += self.mdp.mean_reward[:, None]
        return scale_rows(self.lead, errors)

    def compute_errors(self, values: Floats, next_values: Floats | None = None) -> TDErrors:
        """Return the TD errors at `values`. `next_values` overrides `bootstrap @ values`."""
        rows = self.rows
        next_values = self.bootstrap @ values if next_values is None else next_values
        next_term = np.where(rows.continues, self.gamma * next_values[rows.bootstrap_row], 0.0)
        differences = rows.reward + next_term - values[self.pair_entries[rows.pair]]
        return TDErrors(self, self.lead[rows.pair] * differences)

    def propagate_one_step(self, next_terms: Any, power: int = 1) -> Any:
        """Return each pair's mean of `next_terms` × (carry · enter)^`power` at the next step."""
        next_mean = self.mdp.continuation @ (self.entering[power - 1] @ next_terms)
        return scale_rows(self.carry**power, next_mean)

    @cached_property
    def entering(self) -> tuple[Any, Any]:
        """The CSR (S, S·A) matrices of behavior · enter and of behavior · enter²."""
        behavior, enter = self.chain.behavior, self.enter.reshape(self.mdp.legal.shape)
        return build_state_sum_matrix(behavior * enter), build_state_sum_matrix(behavior * enter**2)

    def average_by_pair(self, per_row: Floats) -> Floats:
        """Return the mean of `per_row` over each pair's outcomes."""
        sums = np.bincount(self.rows.pair, self.rows.probability * per_row, self.mdp.n_pairs)
        return sums.astype(np.float64, copy=False)

    def maximize_by_pair(self, per_row: Floats) -> Floats:
        """Return the maximum of `per_row` over each pair's outcomes, or 0 if it has none."""
        maxima = np.zeros(self.mdp.n_pairs)
        maxima[self.active] = np.maximum.reduceat(per_row, self._first_rows)
        return maxima

    def compute_max_window_sum(self, per_row: Floats, n: int) -> Floats:
        """Return the maximum `n`-step weighted sum of `per_row` over the paths from each pair.

        Under a time limit, the maximum includes shorter windows.
        """
        rows, shape = self.rows, self.mdp.legal.shape
        window_sums = maxima = self.maximize_by_pair(per_row)
        for _ in range(n - 1):
            entry_sums = np.where(self.active, self.enter * window_sums, -np.inf).reshape(shape)
            next_terms = np.where(rows.continues, entry_sums.max(axis=1)[rows.next_state], 0.0)
            window_sums = self.maximize_by_pair(per_row + self.carry[rows.pair] * next_terms)
            maxima = np.maximum(maxima, window_sums) if self.chain.time_limit else window_sums
        return maxima

    @cached_property
    def _first_rows(self) -> Ints:
        return np.searchsorted(self.rows.pair, np.flatnonzero(self.active))


@dataclass(frozen=True, eq=False)
class TDErrors:
    """The weighted TD error lead · δ of every outcome of `steps`, at a fixed estimate."""

    steps: StepModel
    per_row: Floats

    @cached_property
    def mean(self) -> Floats:
        return self.steps.average_by_pair(self.per_row)

    @cached_property
    def square(self) -> Floats:
        return self.steps.average_by_pair(self.per_row**2)

    @cached_property
    def coupling(self) -> Any:
        """The CSR matrix of E[lead · δ · 1{the step bootstraps from row j}], for each pair."""
        rows, steps = self.steps.rows, self.steps
        data = rows.probability * self.per_row * rows.continues
        shape = (steps.mdp.n_pairs, steps.bootstrap.shape[0])
        return sparse.csr_array((data, (rows.pair, rows.bootstrap_row)), shape=shape)

    def compute_max_magnitude(self, n: int) -> Floats:
        """Return the maximum absolute `n`-step sum of TD errors over the paths from each pair."""
        max_positive, max_negative = (
            self.steps.compute_max_window_sum(sign * self.per_row, n) for sign in (1, -1)
        )
        return np.maximum(max_positive, max_negative)

    def compute_moments(self, n: int) -> tuple[Floats, Floats]:
        """Return each pair's mean and second moment of the `n`-step sum of TD errors.

        The second moment also bounds truncated windows.
        """
        steps, mean = self.steps, self.mean
        square = maxima = self.square
        for _ in range(n - 1):
            square = self.compute_product_moment(2 * mean, square)
            mean = self.mean + steps.propagate_one_step(mean)
            maxima = np.maximum(maxima, square) if steps.chain.time_limit else square
        return mean, maxima

    def compute_product_moment(self, next_means: Floats, next_product: Floats) -> Floats:
        """Return the mean product of two sums of TD errors, each extended by one step.

        `next_means` is the sum of their means from the next step, and `next_product` is the mean of
        their product.
        """
        steps = self.steps
        cross_term = scale_rows(steps.carry, self.coupling @ (steps.entering[0] @ next_means))
        return (self.square + (cross_term + steps.propagate_one_step(next_product, 2)).T).T
