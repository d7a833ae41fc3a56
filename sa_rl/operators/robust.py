"""The robust Bellman operator: Ḡ(x) = D(R + γ min_q Σ q(s') V(s') − x).

The minimum is over the uncertainty set of each pair. It is non-expansive in V, so the operator
contracts in the sup norm at the same rate as the nominal one.
"""

from collections.abc import Callable
from functools import cached_property

import numpy as np

from sa_rl._util.types import Bools, Floats
from sa_rl.mdp.chain import SamplingChain
from sa_rl.mdp.planning import evaluate, solve
from sa_rl.mdp.sampling_mode import SamplingMode
from sa_rl.mdp.uncertainty import UncertaintySet
from sa_rl.operators.base import ChainOperator
from sa_rl.operators.linearization.control import linearize_control
from sa_rl.operators.norm_evaluators import SampleConstants, SupNormEvaluator
from sa_rl.operators.robust_targets import WorstCaseMean
from sa_rl.operators.steps import StepModel, TDErrors
from sa_rl.operators.visits import build_visit_constants, compute_invariant_interval
from sa_rl.sa.linearization import Linearization
from sa_rl.sa.norms import SupNorm
from sa_rl.sa.operator import Drift, NotApplicable, Variance, Visits


class RobustOperator(ChainOperator):
    """The operator of robust Q-learning, or of robust TD on `policy` if that is given.

    `root` holds the exact robust values. The fixed point of a multilevel update is within
    `root_error` of them.
    """

    def __init__(
        self,
        chain: SamplingChain,
        gamma: float,
        uncertainty: UncertaintySet,
        max_level: int = 0,
        policy: Floats | None = None,
        per_pair: bool = True,
    ) -> None:
        super().__init__(chain, gamma, per_pair)
        self.uncertainty, self.policy = uncertainty, policy
        self.worst_mean = WorstCaseMean(chain.mdp, uncertainty, max_level)
        sweep_size = len(self.learned_entries) if chain.sampling == SamplingMode.SYNCHRONOUS else 1
        self.samples_per_update = self.worst_mean.sample_count * sweep_size

    @cached_property
    def true_values(self) -> Floats:
        if self.policy is None:
            return solve(self.mdp, self.gamma, uncertainty=self.uncertainty).q.ravel()
        solution = evaluate(self.mdp, self.policy, self.gamma, uncertainty=self.uncertainty)
        return solution.q.ravel() if self.per_pair else solution.v

    @cached_property
    def bootstrapped_entries(self) -> Bools:
        states = self.find_next_states(self.active_pairs)
        if self.uncertainty.leaves_support:
            states = states | self.mdp.reachable
        if not self.per_pair:
            return states
        return (
            states[:, None] & (self.mdp.legal if self.policy is None else self.policy > 0)
        ).ravel()

    def build_tables(self, x: Floats) -> Floats:
        """Return the rows of `x` as (rows, S, A) or (rows, S), with −inf for illegal pairs."""
        values = (self.design_matrix @ x.reshape(-1, self.dimension).T).T
        if not self.per_pair:
            return values
        return np.where(self.mdp.legal, values.reshape(-1, *self.mdp.legal.shape), -np.inf)

    def compute_state_values(self, x: Floats) -> Floats:
        tables, legal = self.build_tables(x), self.mdp.legal
        if not self.per_pair:
            return tables
        if self.policy is None:
            return np.where(legal.any(axis=1), tables.max(axis=-1), 0.0)
        return (self.policy * np.where(legal, tables, 0.0)).sum(axis=-1)

    def compute_targets(self, x: Floats) -> Floats:
        """Return the mean target of every pair, with one row for each row of `x`."""
        return self.mdp.mean_reward + self.gamma * self.worst_mean.compute_mean(
            self.compute_state_values(x)
        )

    def mean(self, x: Floats) -> Floats:
        targets = (
            self.compute_targets(x)
            if self.per_pair
            else self.compute_targets(x) @ self.chain.behavior_matrix.T
        )
        return self.frequencies * (targets[:, self.covered_entries].reshape(x.shape) - x)

    @cached_property
    def root_values(self) -> Floats:
        """The state values V at x*."""
        return self.compute_state_values(self.root)[0]

    @cached_property
    def root_error(self) -> float:  # type: ignore[override]
        return self.gamma * self.worst_mean.bound_bias(self.root_values) / (1 - self.gamma)

    @cached_property
    def errors(self) -> TDErrors:
        """The mean TD error at x* given each outcome, without the multilevel correction."""
        self.require_coverage()
        mdp, pair = self.mdp, self.mdp.outcome_pair
        targets = mdp.reward + self.gamma * self.worst_mean.compute_conditional_mean(
            self.root_values
        )
        errors = (
            targets - self.root_offset - (self.design_matrix @ self.root)[self.pair_entries[pair]]
        )
        return TDErrors(StepModel(self), errors[self.active_pairs[pair]])

    @property
    def root_offset(self) -> float:
        """The constant that is subtracted from each reward at x*."""
        return 0.0

    @property
    def lipschitz(self) -> float:
        return 1 + self.gamma * self.worst_mean.lipschitz

    @property
    def max_correction(self) -> float:
        """A bound on the distance from a sampled TD error at the exact root to `errors`."""
        correction = self.worst_mean.bound_correction(
            self.worst_mean.compute_span(self.root_values)
        )
        return self.gamma * correction + self.lipschitz * self.root_error

    @cached_property
    def contraction_gap(self) -> float:
        self.require_coverage()
        gap = float(self.frequencies.min()) * (1 - self.gamma)
        if not gap > 0:
            raise NotApplicable(
                "An entry is visited too rarely: its frequency rounds to 0. Use a behavior policy "
                "that visits every entry more often."
            )
        return gap

    @cached_property
    def drifts(self) -> tuple[Drift, ...]:
        chain, size = self.chain, self.errors.compute_max_magnitude(1) + self.max_correction
        # The multilevel variance is estimated by simulation, so the bounds cannot use it.
        square = size**2 if self.worst_mean.is_multilevel else self.errors.square
        sensitivity = np.full(self.mdp.n_pairs, self.lipschitz)
        sample = SampleConstants.from_pair_bounds(
            self, SupNormEvaluator(self), sensitivity, size, square
        )
        peaks = (
            chain.deviation_peaks @ chain.behavior_matrix
            if self.per_pair
            else chain.deviation_peaks
        )
        drift = Drift(
            norm=SupNorm(),
            rate=self.contraction_gap,
            lipschitz=sample.lipschitz,
            mean_lipschitz=float(self.frequencies.max()) * (1 + self.gamma),
            noise_at_fixed_point=sample.noise_size,
            poisson_constant=chain.poisson_constant,
            variance=Variance(
                sample.noise, float(peaks[self.covered_entries].max()) * (1 + self.gamma), 0
            ),
        )
        return (drift,)

    @cached_property
    def visits(self) -> Visits:
        if self.worst_mean.is_multilevel:
            raise NotApplicable(
                "The visit bound requires a target that contracts on every sample. That holds "
                f"for Contamination, but not for {type(self.uncertainty).__name__}."
            )
        square, size = self.errors.square, self.errors.compute_max_magnitude(1)
        if not self.per_pair:
            square, size = (
                self.chain.behavior_matrix @ square,
                size.reshape(self.mdp.legal.shape).max(axis=1),
            )
        return build_visit_constants(self, 1 - self.gamma, 1, square, size)

    @cached_property
    def linearization(self) -> Linearization:
        if self.worst_mean.is_multilevel or self.error_norm != "sup":
            raise NotApplicable(
                "The instance bound requires discounted values and, for robust ones, "
                f"Contamination, got gamma={self.gamma} and "
                f"uncertainty={type(self.uncertainty).__name__}."
            )
        return linearize_control(self, self.errors, self.worst_mean.minimum_weight)

    def box(self, start: Floats) -> tuple[float, float] | None:
        return None if self.worst_mean.is_multilevel else compute_invariant_interval(self, start)

    @cached_property
    def noise_covariance(self) -> Floats:
        correction_variance = self.gamma**2 * self.worst_mean.estimate_correction_variance(
            self.root_values
        )
        variances = self.pair_weights * (self.errors.square + correction_variance)
        return np.bincount(self.pair_entries, variances)[self.covered_entries].astype(np.float64)

    def _get_constant_functions(self) -> dict[str, Callable[[], float]]:
        constants = super()._get_constant_functions()
        if self.worst_mean.is_multilevel:
            del constants["limit_bias"]  # Only an upper bound is known.
            constants["limit_bias_bound"] = lambda: self.root_error
        return constants
