"""The operator of TD(λ) with an accumulating trace: Ḡ = Σ_i D⁽ⁱ⁾ (γλP)^i δ̄.

δ̄ is the mean TD error, and D⁽ⁱ⁾ counts the visits with more than i steps before the time limit.
"""

from functools import cached_property
from typing import Any

import numpy as np

from sa_rl._util.types import Floats
from sa_rl.mdp.chain import SamplingChain
from sa_rl.mdp.chain.time_limit import MAX_MULTIPLICATIONS
from sa_rl.mdp.linear_solve import LinearSystem
from sa_rl.mdp.planning import evaluate
from sa_rl.mdp.sampling_mode import SamplingMode
from sa_rl.operators.affine import MAX_MATRIX_DIMENSION, AffineOperator
from sa_rl.operators.base import densify_matrix, scale_rows
from sa_rl.operators.covariance import require_covariance_size
from sa_rl.operators.linearization.prediction import linearize_prediction
from sa_rl.operators.norm_evaluators import NormEvaluator, SampleConstants
from sa_rl.operators.steps import StepModel, TDErrors
from sa_rl.operators.windows import build_step_combinations, state_window_operator
from sa_rl.sa import markov
from sa_rl.sa.linearization import Linearization
from sa_rl.sa.operator import NotApplicable

_MAX_DENSE_SIZE = 2_000


def build_trace_operator(
    chain: SamplingChain, gamma: float, lam: float, features: Any = None
) -> AffineOperator:
    """Return the operator of TD(λ) on the state values of the behavior policy.

    Args:
        chain: The chain of samples, which is `task.chain`.
        gamma: The discount factor.
        lam: The trace decay λ, in [0, 1].
        features: A matrix with one row for each state, or None for a table.

    Raises:
        ValueError: If `gamma` or `lam` is outside [0, 1], or sampling is not "trajectory".
    """
    if gamma * lam == 0:
        return state_window_operator(chain, gamma, 1, features)
    return TraceOperator(chain, gamma, lam, features)


class TraceOperator(AffineOperator):
    """The operator of the update z·δ, where z ← γλz + φ within an episode."""

    def __init__(
        self, chain: SamplingChain, gamma: float, lam: float, features: Any = None
    ) -> None:
        super().__init__(chain, gamma, False, features)
        if not 0 <= lam <= 1:
            raise ValueError(f"lam must lie between 0 and 1, got lam={lam}.")
        if chain.sampling != SamplingMode.TRAJECTORY:
            raise ValueError(
                f'A trace requires sampling="trajectory", got sampling="{chain.sampling}".'
            )
        self.decay = self.gamma * lam

    @cached_property
    def steps(self) -> StepModel:
        return StepModel(self, carry=self.decay)

    @cached_property
    def true_values(self) -> Floats:
        return evaluate(self.mdp, self.chain.behavior, self.gamma).v

    @property
    def prefers_matrix(self) -> bool:
        return self.dimension <= MAX_MATRIX_DIMENSION

    @cached_property
    def _discounted_transitions(self) -> Any:
        """The transition matrix times `gamma` · `lam`, restricted to the active pairs."""
        return scale_rows(self.chain.behavior_matrix @ self.steps.carry, self.chain.transitions)

    @cached_property
    def _system(self) -> LinearSystem:
        return LinearSystem(self._discounted_transitions)

    def _sum_geometric_series(self, values: Floats, power: int = 1) -> Floats:
        """Return Σ_i ((γλ)^power P)^i `values`."""
        if self.decay == 1 and not self.chain.termination_probability[self.active_pairs].any():
            raise NotApplicable(
                "At gamma=1 and lam=1 the trace is unbounded unless episodes terminate."
            )
        matrix = self._discounted_transitions * self.decay ** (power - 1)
        try:
            if self.n_entries <= _MAX_DENSE_SIZE and values.size > 8 * self.n_entries:
                return np.linalg.solve(np.eye(self.n_entries) - matrix.toarray(), values)
            return (self._system if power == 1 else LinearSystem(matrix)).solve(values)
        except np.linalg.LinAlgError as error:
            raise NotApplicable(
                "At gamma=1 and lam=1 every episode must terminate, but the linear system of the "
                "trace is singular. Use gamma < 1 or lam < 1."
            ) from error

    def compute_forward_view(self, errors: Floats) -> Floats:
        return self._sum_geometric_series(self.chain.behavior_matrix @ errors)

    def assign_credit(self, errors: Floats) -> Floats:
        if not self.chain.time_limit:
            return scale_rows(self.chain.state_frequencies, self.compute_forward_view(errors))
        errors = self.chain.behavior_matrix @ errors
        total = np.zeros(errors.shape)
        for weights in self._weights_by_age:
            total += scale_rows(weights, errors)
            errors = self._discounted_transitions @ errors
        return total

    @cached_property
    def _weights_by_age(self) -> Floats:
        """The visit weights of each trace age i at which (γλ)^i exceeds the rounding error."""
        weights = np.cumsum(self.chain.occupancy, axis=0)[::-1]
        weights = weights[self.decay ** np.arange(len(weights)) > 1e-18]
        columns = self.dimension if self.prefers_matrix else 1
        work = len(weights) * columns * (self._discounted_transitions.nnz + self.n_entries)
        markov.require_size(
            work, MAX_MULTIPLICATIONS, "a trace under a time limit", "multiplications"
        )
        return weights

    @property
    def _max_trace_weight(self) -> float:
        """The maximum sum of the weights in a trace."""
        if self.decay == 1:
            raise NotApplicable(
                "At gamma=1 and lam=1 the trace has no deterministic bound. Use lam < 1."
            )
        return 1 / (1 - self.decay)

    def compute_sample_constants(
        self, evaluator: NormEvaluator, errors: TDErrors
    ) -> SampleConstants:
        # The trace and the TD error come from different states, so they are bounded separately.
        trace = self._max_trace_weight * float(
            evaluator.feature_norms[self.pair_entries[self.active_pairs]].max()
        )
        return SampleConstants(
            trace * float(evaluator.compute_sensitivity(build_step_combinations(self.steps)).max()),
            trace * float(np.abs(errors.per_row).max()),
            trace * float(np.sqrt((self.chain.behavior_matrix @ errors.square).max())),
        )

    @property
    def forward_sensitivity(self) -> Floats:
        return np.full(self.n_entries, 1 + self.gamma)

    @cached_property
    def poisson_increment(self) -> float:
        pending = self.decay * self._max_trace_weight
        remaining_steps = 1 + np.arange(
            min(self.chain.time_limit or 0, int(50 * self._max_trace_weight))
        )
        return pending + self.chain.compute_truncation_constant(
            np.power(self.decay, remaining_steps)
        )

    @property
    def pending_noise_ratio(self) -> float:
        return 0.0

    @cached_property
    def linearization(self) -> Linearization:
        return linearize_prediction(self, None)

    @cached_property
    def noise_covariance(self) -> Floats:
        """The covariance of an infinite window, since the forward view has the same sum."""
        self.require_coverage()
        require_covariance_size(self, 1)
        chain, features = self.chain, densify_matrix(self.design_matrix)
        errors = self.steps.compute_errors(self.design_matrix @ self.root)
        mean, square, coupling = (
            chain.behavior_matrix @ part for part in (errors.mean, errors.square, errors.coupling)
        )
        is_linear = self.features is not None
        if not chain.time_limit:
            means = self._sum_geometric_series(mean)
            squares = self._sum_geometric_series(
                square + 2 * self.decay * (coupling @ means), power=2
            )
            terms = scale_rows(squares, features)
            if is_linear:
                terms += coupling @ chain.solve_poisson_equation(scale_rows(means, features))
            half_covariance = scale_rows(chain.state_frequencies, self._sum_geometric_series(terms))
            weighted_squares = chain.state_frequencies * squares
        else:
            work = (
                len(chain.occupancy)
                * self.dimension
                * (self._discounted_transitions.nnz + self.n_entries)
            )
            markov.require_size(
                work, MAX_MULTIPLICATIONS, "the noise covariance", "multiplications"
            )
            means, squares, weighted_squares = np.zeros((3, self.n_entries))
            future_moment, solution, half_covariance = np.zeros((3, *features.shape))
            for distribution in chain.occupancy[::-1]:
                squares = square + self.decay * (
                    2 * coupling @ means + self._discounted_transitions @ squares
                )
                means = mean + self._discounted_transitions @ means
                future_moment = (
                    scale_rows(squares, features) + self._discounted_transitions @ future_moment
                )
                if is_linear:
                    future_moment += coupling @ solution
                    solution = scale_rows(means, features) + chain.transitions @ solution
                half_covariance += scale_rows(distribution, future_moment)
                weighted_squares += distribution * squares
        half_covariance = features.T @ (
            half_covariance - scale_rows(weighted_squares / 2, features)
        )
        return half_covariance + half_covariance.T
