"""Updates from a window of n steps: n-step TD, V-trace, the (c, ρ) family, and SARSA.

The mean is Ḡ = Σ_{i<n} D⁽ⁱ⁾ (γP_c)^i δ̄, where δ̄ is the mean TD error and D⁽ⁱ⁾ counts the visits
with more than i steps before the time limit.
"""

from functools import cached_property
from typing import Any

import numpy as np
from scipy import sparse

from sa_rl._util.types import Floats, Ints
from sa_rl.mdp.chain import SamplingChain
from sa_rl.mdp.linear_solve import solve_linear
from sa_rl.mdp.planning import evaluate
from sa_rl.mdp.sampling_mode import SamplingMode
from sa_rl.operators.affine import AffineOperator
from sa_rl.operators.base import scale_rows
from sa_rl.operators.covariance import compute_window_covariance
from sa_rl.operators.linearization.prediction import linearize_prediction
from sa_rl.operators.norm_evaluators import NormEvaluator, SampleConstants, SupNormEvaluator
from sa_rl.operators.steps import StepModel, TDErrors
from sa_rl.operators.visits import build_visit_constants, compute_invariant_interval
from sa_rl.sa.linearization import Linearization
from sa_rl.sa.operator import NotApplicable, Successors, Visits

_TOLERANCE = 1e-12
_MAX_PATH_STEPS = 400_000


def state_window_operator(
    chain: SamplingChain,
    gamma: float,
    n: int,
    features: Any = None,
    *,
    policy: Floats | None = None,
    c: Floats | None = None,
    rho: Floats | None = None,
) -> WindowOperator:
    """Return the operator of an n-step update of state values: n-step TD, or V-trace.

    Args:
        chain: The chain of samples, which is `task.chain`.
        gamma: The discount factor.
        n: The number of TD errors in one update.
        features: A dense or sparse matrix with one row for each state, or None for a table.
        policy: The (S, A) policy whose values are the true values. The default is the behavior.
        c: The (S, A) trace coefficients. The default is 1.
        rho: The (S, A) weights of the TD errors. The default is 1.

    Returns:
        The operator, with its fixed point and all constants.

    Raises:
        ValueError: If `n` is less than 1, or a table has the wrong shape or a negative element.
    """
    return WindowOperator(chain, gamma, n, features, policy=policy, c=c, rho=rho)


def pair_window_operator(
    chain: SamplingChain,
    gamma: float,
    n: int,
    policy: Floats,
    c: Floats,
    next_weights: Floats,
    features: Any = None,
) -> WindowOperator:
    """Return the operator of an n-step update of action values, such as Retrace.

    Args:
        chain: The chain of samples, which is `task.chain`.
        gamma: The discount factor.
        n: The number of TD errors in one update.
        policy: The (S, A) policy whose values are the true values.
        c: The (S, A) trace coefficients.
        next_weights: The (S, A) weights π_b · ρ of the next state's action values.
        features: A dense or sparse matrix with one row for each pair, or None for a table.

    Returns:
        The operator, with its fixed point and all constants.

    Raises:
        ValueError: If `n` is less than 1, or a table has the wrong shape or a negative element.
    """
    return WindowOperator(chain, gamma, n, features, policy=policy, c=c, next_weights=next_weights)


class WindowOperator(AffineOperator):
    """The operator of an n-step update: on pairs if `next_weights` is given, else on states."""

    policy: Floats
    samples_action = False

    def __init__(
        self,
        chain: SamplingChain,
        gamma: float,
        n: int,
        features: Any = None,
        *,
        policy: Floats | None = None,
        c: Floats | None = None,
        rho: Floats | None = None,
        next_weights: Floats | None = None,
    ) -> None:
        super().__init__(chain, gamma, next_weights is not None, features)
        if n < 1:
            raise ValueError(f"n must be at least 1, got n={n}.")
        for name, table in {"c": c, "rho": rho, "next_weights": next_weights}.items():
            if table is not None and (np.shape(table) != self.mdp.legal.shape or table.min() < 0):
                raise ValueError(
                    f"{name} must be a non-negative array of shape {self.mdp.legal.shape}, got "
                    f"shape {np.shape(table)} and minimum {np.min(table)}."
                )
        self.n, self.policy = n, chain.behavior if policy is None else policy
        self.c, self.rho = (1.0 if table is None else table for table in (c, rho))
        self.next_weights = next_weights
        self.step_count = n + self.samples_action
        """The number of steps that one update requires."""
        if chain.sampling == SamplingMode.TRAJECTORY:
            self.update_lag = self.step_count - 1
        else:
            sweep_size = (
                len(self.learned_entries) if chain.sampling == SamplingMode.SYNCHRONOUS else 1
            )
            self.samples_per_update = self.step_count * sweep_size

    @cached_property
    def steps(self) -> StepModel:
        if self.per_pair:
            return StepModel(self, 1.0, self.gamma, self.c, self.next_weights, self.samples_action)
        return StepModel(self, lead=self.rho, carry=self.gamma * self.c)

    @cached_property
    def true_values(self) -> Floats:
        return self._evaluate_policy(self.policy)

    @cached_property
    def tabular_fixed_point(self) -> Floats:
        weights = self.next_weights
        if weights is None:
            weights = self.chain.behavior * self.rho
            totals = weights.sum(axis=1, keepdims=True)
            weights = np.divide(weights, totals, out=self.policy.copy(), where=totals > 0)
        if np.abs(weights - self.policy).max() <= _TOLERANCE:
            return self.true_values
        if np.abs(weights.sum(axis=1) - self.policy.sum(axis=1)).max() <= _TOLERANCE:
            return self._evaluate_policy(weights)
        # Truncated ratios that sum to less than 1 act as an additional discount.
        mdp, expectation = self.mdp, self.steps.expectation
        matrix = self.gamma * expectation @ mdp.continuation
        try:
            values = solve_linear(matrix, expectation @ mdp.mean_reward)
        except np.linalg.LinAlgError as error:
            raise NotApplicable(
                "At gamma=1 there is no fixed point unless episodes terminate."
            ) from error
        return mdp.mean_reward + self.gamma * (mdp.continuation @ values)

    def _evaluate_policy(self, policy: Floats) -> Floats:
        solution = evaluate(self.mdp, policy, self.gamma)
        return solution.q.ravel() if self.per_pair else solution.v

    @cached_property
    def _weights_by_offset(self) -> list[Floats]:
        """The visit weights of the pairs, for each offset in the window."""
        if self.n == 1 or not self.chain.time_limit:
            return [self.pair_weights] * self.n
        occupancies = np.cumsum(self.chain.occupancy, axis=0)[::-1][: self.n]
        return list(occupancies @ self.chain.behavior_matrix)

    def assign_credit(self, errors: Floats) -> Floats:
        first_weights, *next_weights = self._weights_by_offset
        total = scale_rows(first_weights, errors)
        for weights in next_weights:
            errors = self.steps.propagate_one_step(errors)
            total += scale_rows(weights, errors)
        return total.reshape(self.n_entries, -1, total.shape[1]).sum(axis=1)

    def compute_forward_view(self, errors: Floats) -> Floats:
        total = errors
        for _ in range(self.n - 1):
            total = errors + self.steps.propagate_one_step(total)
        return self._average_by_entry(total)

    def _average_by_entry(self, by_pair: Floats) -> Floats:
        return by_pair if self.per_pair else self.chain.behavior_matrix @ by_pair

    @cached_property
    def is_monotone(self) -> bool:
        steps, behavior = self.steps, self.chain.behavior
        if self.next_weights is not None:
            excess = (behavior.ravel() * steps.enter - self.next_weights.ravel()).max()
            return self.n == 1 or bool(excess <= _TOLERANCE)
        if (self.chain.behavior_matrix @ steps.lead).max() > 1 + _TOLERANCE:
            return False
        return self.n == 1 or bool((steps.carry - self.gamma * steps.lead).max() <= _TOLERANCE)

    def compute_sample_constants(
        self, evaluator: NormEvaluator, errors: TDErrors
    ) -> SampleConstants:
        is_sup = isinstance(evaluator, SupNormEvaluator)
        sensitivity = self._table_sensitivity if is_sup else self._compute_sensitivity(evaluator)
        square = errors.compute_moments(self.n)[1]
        return SampleConstants.from_pair_bounds(
            self, evaluator, sensitivity, errors.compute_max_magnitude(self.n), square
        )

    def _compute_sensitivity(self, evaluator: NormEvaluator) -> Floats:
        """Return the Lipschitz constant of the window's TD error sum after each pair.

        It is exact if the paths can be enumerated, and otherwise the smaller of two upper bounds.
        """
        steps = self.steps
        if self.n > 1 and (path_bound := self._compute_path_sensitivity(evaluator)) is not None:
            return path_bound
        step_bound = steps.compute_max_window_sum(
            evaluator.compute_sensitivity(build_step_combinations(steps)), self.n
        )
        if self.n == 1:
            return step_bound
        entry_sensitivity = evaluator.compute_sensitivity(sparse.eye_array(self.n_entries))[
            self.pair_entries
        ]
        return np.minimum(
            step_bound, steps.lead * entry_sensitivity + self._compute_target_sensitivity(evaluator)
        )

    @cached_property
    def _paths(self) -> tuple[Ints, Any] | None:
        """The first pair of every window, and its TD error sum as a combination of entries."""
        steps, rows = self.steps, self.steps.rows
        if len(rows.pair) > _MAX_PATH_STEPS:
            return None
        row_probabilities = self.chain.behavior_matrix[:, rows.pair]
        differences, first_pair = build_step_combinations(steps), rows.pair
        last_row, weights, sums = np.arange(len(first_pair)), np.ones(len(first_pair)), differences
        complete_paths = []
        for _ in range(self.n - 1):
            stops = ~rows.continues[last_row] | bool(self.chain.time_limit)
            complete_paths.append((first_pair[stops], sums[stops]))
            continuing_paths = np.flatnonzero(rows.continues[last_row])
            count = np.diff(row_probabilities.indptr)[
                rows.next_state[last_row[continuing_paths]]
            ].sum()
            if count * self.n > _MAX_PATH_STEPS:
                return None
            parents, next_rows = row_probabilities[
                rows.next_state[last_row[continuing_paths]]
            ].nonzero()
            parents = continuing_paths[parents]
            weights = (weights * steps.carry[rows.pair[last_row]])[parents]
            weights *= steps.enter[rows.pair[next_rows]]
            first_pair, last_row = first_pair[parents], next_rows
            sums = sums[parents] + scale_rows(weights, differences[next_rows])
        first_pairs, combinations = zip(*complete_paths, (first_pair, sums), strict=True)
        return np.concatenate(first_pairs), sparse.vstack(combinations, format="csr")

    def _compute_path_sensitivity(self, evaluator: NormEvaluator) -> Floats | None:
        if self._paths is None:
            return None
        (first_pair, combinations), maxima = self._paths, np.zeros(self.mdp.n_pairs)
        np.maximum.at(maxima, first_pair, evaluator.compute_sensitivity(combinations))
        return maxima

    def _compute_target_sensitivity(self, evaluator: NormEvaluator) -> Floats:
        """Return the Lipschitz constant of g + lead · x_i, grouping terms by next state."""
        steps, rows, shape = self.steps, self.steps.rows, self.mdp.legal.shape
        lead, carry = steps.lead[rows.pair], steps.carry[rows.pair]
        bootstrap_sensitivity = (
            self.gamma
            * evaluator.compute_sensitivity(steps.bootstrap)[rows.bootstrap_row]
            * rows.continues
        )
        window_sums = maxima = steps.maximize_by_pair(lead * bootstrap_sensitivity)
        if self.n == 1:
            return maxima
        if self.per_pair:
            states = np.arange(self.n_entries) // self.mdp.n_actions
            differences = steps.bootstrap[states] - sparse.diags_array(steps.enter)
            junction_terms = (
                self.gamma
                * evaluator.compute_sensitivity(differences).reshape(shape)[rows.next_state]
            )
        else:
            next_lead = steps.lead.reshape(shape)[rows.next_state]
            ratio = carry / self.gamma if self.gamma else carry
            junction_terms = (
                np.abs(lead[:, None] - ratio[:, None] * next_lead) * bootstrap_sensitivity[:, None]
            )
        can_follow = steps.active.reshape(shape)[rows.next_state] & rows.continues[:, None]
        for _ in range(self.n - 1):
            next_terms = (
                carry[:, None] * (steps.enter * window_sums).reshape(shape)[rows.next_state]
            )
            window_sums = steps.maximize_by_pair(
                ((junction_terms + next_terms) * can_follow).max(axis=1)
            )
            maxima = np.maximum(maxima, window_sums) if self.chain.time_limit else window_sums
        return maxima

    @cached_property
    def _table_sensitivity(self) -> Floats:
        return self._compute_sensitivity(SupNormEvaluator(self))

    @property
    def forward_sensitivity(self) -> Floats:
        sensitivity = self._average_by_entry(self._table_sensitivity)
        # In a monotone mean, the other entries' coefficients sum to at most the entry's own.
        return np.minimum(sensitivity, 2.0) if self._is_averaging else sensitivity

    @property
    def _is_averaging(self) -> bool:
        """Whether the mean target is an average of rewards and discounted values."""
        return self.is_monotone and self.steps.expectation.sum(axis=1).max() <= 1 + _TOLERANCE

    @cached_property
    def poisson_increment(self) -> float:
        return (
            self.step_count - 1 + self.chain.compute_truncation_constant(np.full(self.n - 1, 2.0))
        )

    @property
    def pending_noise_ratio(self) -> float:
        return self.step_count - 1

    @cached_property
    def _errors(self) -> TDErrors:
        self.require_coverage()
        return self.steps.compute_errors(self.design_matrix @ self.root)

    @cached_property
    def noise_covariance(self) -> Floats:
        return compute_window_covariance(self, self._errors, self.n)

    @cached_property
    def visits(self) -> Visits:
        if self.features is not None:
            raise NotApplicable(
                "The visit bound requires a table, but features is set to a matrix of shape "
                f"{self.features.shape}."
            )
        errors, steps = self._errors, self.steps
        factors = np.abs(1 - steps.lead) + self._compute_target_sensitivity(SupNormEvaluator(self))
        variance = self._average_by_entry(errors.compute_moments(self.n)[1])
        size = errors.compute_max_magnitude(self.n).reshape(self.n_entries, -1).max(axis=1)
        gap = 1 - factors[steps.active].max()
        return build_visit_constants(
            self, gap, self.step_count, variance, size, self._build_successors()
        )

    @cached_property
    def linearization(self) -> Linearization:
        return linearize_prediction(self, self.n)

    def _build_successors(self) -> Successors | None:
        covered_entries, steps = self.covered_entries, self.steps
        if self.step_count > 1 or not self._is_averaging or (steps.lead[steps.active] != 1).any():
            return None
        zeros = np.zeros(len(covered_entries))
        if self.next_weights is None:
            return Successors(
                self.chain.transitions[covered_entries], covered_entries, zeros + 1, 0.0, zeros
            )
        # β is γ times the maximum sum of bootstrap weights, so the weights are relative to it.
        sums = steps.expectation.sum(axis=1)
        max_sum = sums[self.find_next_states(steps.active)].max(initial=0.0) or 1.0
        states = covered_entries // self.mdp.n_actions
        weight = np.ravel(self.next_weights)[covered_entries] / np.maximum(max_sum, sums[states])
        return Successors(self.mdp.continuation[covered_entries], states, weight, 0.0, zeros)

    def box(self, start: Floats) -> tuple[float, float] | None:
        if self.features is not None or not self._is_averaging:
            return None
        steps, weights = self.steps, self.next_weights
        # Every sample, and not only their mean, must give each value a weight of at least 0.
        if steps.lead.max() > 1:
            return None
        if (
            self.n > 1
            and weights is not None
            and (steps.enter - weights.ravel()).max() > _TOLERANCE
        ):
            return None
        return compute_invariant_interval(self, start, has_extra_discount=self._has_extra_discount)

    @property
    def _has_extra_discount(self) -> bool:
        sums = self.steps.expectation.sum(axis=1)[self.find_next_states(self.steps.active)]
        return bool((sums < 1 - _TOLERANCE).any())


class SarsaOperator(WindowOperator):
    """The operator of SARSA under a fixed behavior. At a time limit it uses the expected Q."""

    samples_action = True

    def __init__(self, chain: SamplingChain, gamma: float, features: Any = None) -> None:
        super().__init__(chain, gamma, 1, features, next_weights=chain.behavior)

    @cached_property
    def noise_covariance(self) -> Floats:
        errors, expected = self._errors, StepModel(self, next_weights=self.next_weights)
        return compute_window_covariance(
            self, errors, 1, expected.compute_errors(self.design_matrix @ self.root)
        )


def build_step_combinations(steps: StepModel) -> Any:
    """Return the CSR matrix of lead · (δ − r) as a combination of entries, by outcome."""
    rows = steps.rows
    next_terms = scale_rows(
        np.where(rows.continues, steps.gamma, 0.0), steps.bootstrap[rows.bootstrap_row]
    )
    current_terms = sparse.eye_array(steps.n_entries, format="csr")[steps.pair_entries[rows.pair]]
    return scale_rows(steps.lead[rows.pair], next_terms - current_terms)
