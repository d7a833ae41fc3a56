"""The operator of relative value iteration: Ḡ(x) = D(R + P·V(x) − mean(x) − x).

In a synchronous sweep D = I, and x + Ḡ(x) contracts the span seminorm by the maximum total
variation distance between two rows of P. With any other D a constant shift of x changes the entries
unequally, and no contraction is known.
"""

import math
from collections.abc import Callable
from functools import cached_property

import numpy as np

from sa_rl._jit import compile_cached
from sa_rl._util.types import Floats, Ints
from sa_rl.mdp.average import AverageSolution, evaluate_average, solve_average
from sa_rl.mdp.chain import SamplingChain, build_state_sum_matrix
from sa_rl.mdp.linear_kernels import CsrArrays
from sa_rl.mdp.linear_solve import get_csr_arrays
from sa_rl.mdp.model import FiniteMDP
from sa_rl.mdp.sampling_mode import SamplingMode
from sa_rl.mdp.solvers.policies import build_policy_matrix, find_states_without_actions
from sa_rl.mdp.solvers.undiscounted import find_end_components
from sa_rl.mdp.uncertainty import Contamination, UncertaintySet
from sa_rl.operators.robust import RobustOperator
from sa_rl.sa import markov
from sa_rl.sa.norms import ShiftedSupNorm
from sa_rl.sa.operator import Drift, NotApplicable, Variance, Visits

_MAX_WORK = 2 * 10**9
_TIE_TOLERANCE = 1e-9
_NOMINAL = Contamination(0)


class RelativeOperator(RobustOperator):
    """The operator on action values in control, or on the state values of `policy`."""

    error_norm = "span"
    length = 1
    """The number of rewards in one target."""

    def __init__(
        self,
        chain: SamplingChain,
        policy: Floats | None = None,
        uncertainty: UncertaintySet = _NOMINAL,
        max_level: int = 0,
    ) -> None:
        super().__init__(chain, 1.0, uncertainty, max_level, policy, per_pair=policy is None)

    @cached_property
    def solution(self) -> AverageSolution:
        if self.policy is not None:
            return evaluate_average(self.mdp, self.policy, uncertainty=self.uncertainty)
        optimum = solve_average(self.mdp)
        if _label_optimal_classes(self.mdp, optimum).max() > 0:
            raise NotApplicable(
                "Optimal policies have several recurrent classes, so the solutions differ by "
                "more than a constant, and there is no unique fixed point to measure errors "
                "against."
            )
        return optimum

    @property
    def root_offset(self) -> float:
        return self.length * self.solution.gain

    @cached_property
    def true_values(self) -> Floats:
        values = self.solution.q.ravel() if self.per_pair else self.solution.bias
        return values - values[self.covered_entries].mean() + self.root_offset

    def mean(self, x: Floats) -> Floats:
        return super().mean(x) - self.frequencies * x.mean(axis=-1, keepdims=True)

    @cached_property
    def _common_weight(self) -> float:
        """The weight that all targets put on the same values, which cancels in the span."""
        overlap, minimum_weight = 0.0, self.worst_mean.minimum_weight
        if not self.worst_mean.is_multilevel:
            rows = self.mdp.continuation if self.per_pair else self.chain.transitions
            overlap = _compute_min_overlap(
                get_csr_arrays(rows[self.covered_entries]), self.mdp.n_states
            )
        return min(1.0, minimum_weight + (1 - minimum_weight) * overlap)

    @cached_property
    def root_error(self) -> float:  # type: ignore[override]
        bias = self.worst_mean.bound_bias(self.root_values)
        if bias == 0:
            return 0.0
        return bias / self._common_weight if self._common_weight else math.inf

    @cached_property
    def contraction_gap(self) -> float:
        self.require_coverage()
        if self.chain.sampling != SamplingMode.SYNCHRONOUS:
            raise NotApplicable(
                f'No contraction in the span is known for sampling="{self.chain.sampling}", which '
                'updates one entry at a time. Use sampling="synchronous" for a bound.'
            )
        if self._common_weight == 0:
            reason = "two rows of P have no common next state, or P is too large to compare"
            if self.worst_mean.is_multilevel:
                reason = "two worst-case distributions may have no common next state"
            raise NotApplicable(
                f"In the span seminorm no contraction can be shown: {reason}. A bound requires "
                "that all rows overlap, or a Contamination or TotalVariation set."
            )
        return self._common_weight

    @cached_property
    def drifts(self) -> tuple[Drift, ...]:
        gap = self.contraction_gap
        noise = size = float(np.ptp(self.errors.per_row) / 2 + self.max_correction)
        if not self.worst_mean.is_multilevel:
            noise = min(size, math.sqrt(self.noise_covariance.sum()))
        drift = Drift(
            norm=ShiftedSupNorm(),
            rate=gap,
            lipschitz=self.lipschitz,
            mean_lipschitz=2 - gap,
            noise_at_fixed_point=size,
            poisson_constant=0.0,
            error_scale=2.0,
            variance=Variance(noise, 0.0, 0.0),
        )
        return (drift,)

    @cached_property
    def visits(self) -> Visits:
        raise NotApplicable(
            "The visit bound requires gamma < 1, and average-reward targets are undiscounted."
        )

    def box(self, start: Floats) -> None:
        return None

    def _get_constant_functions(self) -> dict[str, Callable[[], float]]:
        return {"gain": lambda: self.solution.gain} | super()._get_constant_functions()


class RolloutOperator(RelativeOperator):
    """The operator of J-step Q-learning, whose targets follow the greedy policy."""

    def __init__(self, chain: SamplingChain, length: int) -> None:
        super().__init__(chain)
        self.length = length
        self.samples_per_update *= length

    def compute_targets(self, x: Floats) -> Floats:
        mdp, q = self.mdp, super().compute_targets(x)
        greedy = self.build_tables(x).argmax(axis=-1) + np.arange(mdp.n_states) * mdp.n_actions
        for _ in range(self.length - 1):
            q = mdp.mean_reward + self.worst_mean.compute_mean(
                np.take_along_axis(q, greedy, axis=1)
            )
        return q

    @cached_property
    def contraction_gap(self) -> float:
        raise NotApplicable(
            f"With j={self.length} the target is discontinuous where the greedy action changes, "
            "so it is not Lipschitz, and no contraction can be shown. Use j=1 for a bound."
        )

    @cached_property
    def noise_covariance(self) -> Floats:
        """The sum of the variances of a rollout's TD errors, which are uncorrelated at x*."""
        total = step = np.maximum(self.errors.square - self.errors.mean**2, 0.0)
        for _ in range(self.length - 1):
            total = step + self.mdp.continuation @ (
                build_state_sum_matrix(self.solution.policy) @ total
            )
        return total[self.covered_entries]


def validate_rollout_length(mdp: FiniteMDP, length: int) -> None:
    """Raise ValueError if `length` is not coprime to the period of the optimal chain of `mdp`."""
    optimum = solve_average(mdp)
    moves = build_policy_matrix(mdp.continuation, optimum.policy)
    classes = markov.label_recurrent_classes(moves, ~mdp.can_act)
    for label in range(classes.max() + 1):
        period = markov.compute_period(moves[classes == label][:, classes == label])
        if math.gcd(period, length) > 1:
            raise ValueError(
                f"The optimal chain has period {period}, so with j={length} the values could "
                f"converge to a spurious solution. Use a j that is coprime to {period}."
            )


def _label_optimal_classes(mdp: FiniteMDP, optimum: AverageSolution) -> Ints:
    """Label the recurrent classes of the actions that optimal policies can repeat."""
    is_optimal = optimum.q >= optimum.bias[:, None] - _TIE_TOLERANCE * (
        np.ptp(optimum.bias) + abs(optimum.gain)
    )
    is_recurrent = find_end_components(mdp.continuation, is_optimal)
    transition_matrix = build_policy_matrix(mdp.continuation, is_recurrent.astype(np.float64))
    return markov.label_recurrent_classes(
        transition_matrix, find_states_without_actions(is_recurrent)
    )


@compile_cached
def _compute_min_overlap(rows: CsrArrays, n_columns: int) -> float:
    """Return the minimum of Σ min(p, p') over pairs of rows, or 0 if that is too costly."""
    indptr, indices, data = rows
    if (len(indptr) - 1) * len(data) > 2 * _MAX_WORK:
        return 0.0
    min_overlap, dense_row = 1.0, np.zeros(n_columns)
    for row in range(len(indptr) - 1):
        dense_row[indices[indptr[row] : indptr[row + 1]]] = data[indptr[row] : indptr[row + 1]]
        for other_row in range(row):
            overlap = 0.0
            for entry in range(indptr[other_row], indptr[other_row + 1]):
                overlap += min(dense_row[indices[entry]], data[entry])
            min_overlap = min(min_overlap, overlap)
        if min_overlap == 0:
            break
        dense_row[indices[indptr[row] : indptr[row + 1]]] = 0.0
    return min_overlap
