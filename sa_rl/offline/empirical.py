"""The values and the occupancy of a policy in the empirical model of a dataset."""

from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np
from scipy import sparse

from sa_rl._util.types import Bools, Floats
from sa_rl.bounds.transition_counts import TransitionCounts
from sa_rl.mdp.linear_solve import solve_linear
from sa_rl.mdp.solvers.policies import build_policy_matrix
from sa_rl.mdp.solvers.reward_chain import RewardChain
from sa_rl.offline.dataset import IndexedDataset
from sa_rl.training.dataset.coverage import normalize_rows

# At gamma = 1, a closed loop with fewer samples than this is attributed to sampling error.
_MIN_LOOP_SAMPLE_COUNT = 20
_SUCCESSOR_DEPTH = 2


@dataclass(frozen=True, eq=False)
class Evaluation:
    """The result of evaluating a policy in the empirical model.

    Attributes:
        policy: The (S, A) probabilities as they were passed.
        logged_policy: `policy` renormalized over observed actions; zero in the `is_exit` states.
        is_exit: The states whose values are imputed, because the data do not determine them.
        is_recurrent: The states that never terminate at gamma = 1.
        matrix: The discounted transition matrix of `logged_policy`, without recurrent rows.
        values: The state values, which may be infinite at gamma = 1.
    """

    policy: Floats
    logged_policy: Floats
    is_exit: Bools
    is_recurrent: Bools
    matrix: Any
    values: Floats

    @cached_property
    def finite_values(self) -> Floats:
        return np.where(np.isfinite(self.values), self.values, 0.0)

    def compute_start_value(self, start: Floats) -> float:
        """Return the mean of the state values under the start distribution `start`."""
        with np.errstate(invalid="ignore"):  # The mean of +inf and −inf is NaN.
            return float(start @ np.where(start > 0, self.values, 0.0))

    def compute_occupancy(self, start: Floats) -> Floats:
        """Return each state's discounted visit count from the start distribution `start`.

        Visits after the first entry into a recurrent state are not counted.
        """
        return np.maximum(solve_linear(self.matrix.T.tocsr(), start), 0.0)


class EmpiricalModel:
    """The outcome frequencies of each state-action pair in a dataset.

    Arrays over pairs are flat, with one entry for each state and action.
    """

    def __init__(self, dataset: IndexedDataset, gamma: float) -> None:
        self.gamma, self.shape = gamma, dataset.shape
        self.counts = TransitionCounts(*dataset.shape)
        self.counts.add(dataset.pairs, dataset.next_states, dataset.rewards, dataset.terminated)
        outcomes, self._size = self.counts.to_arrays(), dataset.shape[0] * dataset.shape[1]
        self._pairs, self._next_states = outcomes["pairs"], outcomes["next_states"]
        self._weights, self._continues = outcomes["counts"].astype(float), ~outcomes["terminated"]
        self.pair_counts = self._sum_over_outcomes(1.0)
        self.is_logged: Bools = (self.pair_counts > 0).reshape(self.shape)
        self._divisors = np.maximum(self.pair_counts, 1)
        outcome_rewards = outcomes["reward_sum"] / self._weights
        self.rewards = self._sum_over_outcomes(outcome_rewards) / self._divisors
        self._reward_deviations = outcome_rewards - self.rewards[self._pairs]
        self._reward_noise = np.zeros(self._size)
        """The sum of squared deviations of the rewards from the mean of their outcome."""
        if (outcomes["least"] < outcomes["greatest"]).any():
            squares = (dataset.rewards - self.rewards[dataset.pairs]) ** 2
            explained = self._sum_over_outcomes(self._reward_deviations**2)
            totals = np.bincount(dataset.pairs, squares, self._size)
            self._reward_noise = np.maximum(totals - explained, 0.0)
        kept = self._continues
        self._continuation = sparse.csr_array(
            (
                (self._weights / self._divisors[self._pairs])[kept],
                self._next_states[kept],
                np.append(0, np.bincount(self._pairs[kept], minlength=self._size).cumsum()),
            ),
            shape=(self._size, self.shape[0]),
        )
        self._can_terminate = (self._sum_over_outcomes(~kept) > 0).reshape(self.shape)
        stop_count = (1 - gamma) * len(dataset.rewards) + gamma * dataset.terminated.sum()
        self._exit_value = float(dataset.rewards.sum() / stop_count) if stop_count else 0.0
        """The return of a process with the dataset's mean reward and termination rate."""

    def evaluate_policy(self, policy: Floats) -> Evaluation:
        """Return the values of `policy`, renormalized over the observed actions.

        In a state where `policy` takes no observed action, the empirical action frequencies are
        used instead.
        """
        counts, weights = self.pair_counts.reshape(self.shape), policy * self.is_logged
        weights = normalize_rows(np.where(weights.any(axis=1, keepdims=True), weights, counts))
        is_exit, is_recurrent = ~self.is_logged.any(axis=1), np.zeros(self.shape[0], bool)
        if self.gamma < 1:
            matrix, rewards = self._build_chain(weights, is_exit)
            values = solve_linear(matrix, rewards)
            return Evaluation(policy, weights, is_exit, is_recurrent, matrix, values)
        while True:
            can_stop = is_exit | (self._can_terminate & (weights > 0)).any(axis=1)
            chain = RewardChain(*self._build_chain(weights, is_exit), can_stop)
            is_recurrent = chain.classes >= 0
            # A loop is only as certain as its least sampled state.
            is_rare = (counts * (weights > 0)).sum(axis=1) < _MIN_LOOP_SAMPLE_COUNT
            if not (self._can_terminate.any() and (is_spurious := is_recurrent & is_rare).any()):
                break
            is_exit, weights = is_exit | is_spurious, weights * ~is_spurious[:, None]
        matrix = chain.matrix
        if is_recurrent.any():
            matrix = sparse.diags_array(1.0 - is_recurrent) @ matrix
        return Evaluation(policy, weights, is_exit, is_recurrent, matrix, chain.total)

    def compute_action_values(self, evaluation: Evaluation) -> Floats:
        """Return each pair's action value under `evaluation`, or 0 for an unobserved pair."""
        return self.rewards + self.gamma * (self._continuation @ evaluation.finite_values)

    def compute_unsupported_probability(self, evaluation: Evaluation, start: Floats) -> float:
        """Return the discounted probability of reaching an unobserved state-action pair.

        The policy is that of `evaluation`, and `start` is the start distribution.
        """
        mass = np.where(evaluation.is_exit, 1.0, (evaluation.policy * ~self.is_logged).sum(axis=1))
        if not mass.any():
            return 0.0
        continuing_mass = np.maximum(1 - mass, 0.0)
        matrix = sparse.diags_array(continuing_mass) @ evaluation.matrix
        mass = np.where(evaluation.is_recurrent, mass > 0, mass)
        return float(np.clip(start @ solve_linear(matrix, mass), 0.0, 1.0))

    def estimate_target_variances(
        self, evaluations: list[Evaluation], weights: list[Floats], prior_count: float = 1.0
    ) -> Floats:
        """Return each pair's variance of the sum of TD targets, weighted by `weights`.

        Each of `evaluations` has one target: reward + gamma * value of the next state.

        The pooled covariance of all pairs counts as `prior_count` more samples. That defines the
        variance of a pair with one sample, and keeps a few equal samples from implying 0.
        """
        deviations = [self._compute_target_deviations(evaluation) for evaluation in evaluations]
        degrees = np.maximum(self.pair_counts - 1, 0)
        pool = sum(map(np.abs, weights)) * (degrees > 0)
        pool = normalize_rows(pool if pool.any() else degrees) / np.maximum(degrees, 1)
        total = np.zeros(self._size)
        for first, first_weights in zip(deviations, weights, strict=True):
            for second, second_weights in zip(deviations, weights, strict=True):
                products = self._sum_over_outcomes(first * second) + self._reward_noise
                total += (
                    first_weights * second_weights * (products + prior_count * (pool @ products))
                )
        return np.maximum(total, 0.0) / (degrees + prior_count)

    def estimate_action_value_variances(self, evaluation: Evaluation, prior_count: float) -> Floats:
        """Return the variance of each estimated action value of `evaluation`.

        It includes the sampling noise of the pair and of its successors. `prior_count` is passed to
        `estimate_target_variances`.
        """
        weights = self.is_logged.ravel().astype(float)
        own = self.estimate_target_variances([evaluation], [weights], prior_count) / self._divisors
        variances, squared_probabilities = own, (self.gamma * self._continuation).power(2)
        for _ in range(_SUCCESSOR_DEPTH):
            by_state = (evaluation.logged_policy**2 * variances.reshape(self.shape)).sum(axis=1)
            variances = own + squared_probabilities @ by_state
        return variances

    def _compute_target_deviations(self, evaluation: Evaluation) -> Floats:
        """Return each outcome's TD target minus its pair's action value under `evaluation`."""
        values = self.gamma * evaluation.finite_values
        next_values = np.where(self._continues, values[self._next_states], 0.0)
        return self._reward_deviations + next_values - (self._continuation @ values)[self._pairs]

    def _build_chain(self, weights: Floats, is_exit: Bools) -> tuple[Any, Floats]:
        rewards = (weights * self.rewards.reshape(self.shape)).sum(axis=1)
        matrix = build_policy_matrix(self._continuation, self.gamma * weights)
        return matrix, np.where(is_exit, self._exit_value, rewards)

    def _sum_over_outcomes(self, terms: Any) -> Floats:
        """Return each pair's sum over its samples of `terms`, which has an entry per outcome."""
        return np.bincount(self._pairs, self._weights * terms, self._size)
