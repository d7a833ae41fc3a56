"""Operators whose mean is affine, Ḡ(x) = Āx + b: every prediction method, tabular or linear.

A subclass defines how TD errors are credited to earlier steps. This module derives the mean, the
root, the contraction gap, the stability and the drifts from that.
"""

from abc import abstractmethod
from collections.abc import Callable, Iterator
from contextlib import suppress
from dataclasses import replace
from functools import cached_property

import numpy as np
from scipy import sparse

from sa_rl._util.types import Bools, Floats
from sa_rl.mdp.sampling_mode import SamplingMode
from sa_rl.operators.base import ChainOperator, densify_matrix, scale_rows
from sa_rl.operators.norm_evaluators import (
    NormEvaluator,
    QuadraticNormEvaluator,
    SampleConstants,
    build_norm_evaluator,
    compute_spectral_norm,
)
from sa_rl.operators.stability import (
    MAX_SPECTRAL_DIMENSION,
    Stability,
    analyze_affine_stability,
    build_quadratic_norms,
    compute_dissipation_rate,
)
from sa_rl.operators.steps import StepModel, TDErrors
from sa_rl.sa import markov
from sa_rl.sa.norms import Norm, SupNorm
from sa_rl.sa.operator import Drift, NotApplicable, Variance

MAX_MATRIX_DIMENSION = 3_000
"""The maximum number of coordinates for which Ā is formed."""

_BLOCK_SIZE = 2**21
_MAX_EXACT_WORK = 1e9


class AffineOperator(ChainOperator):
    """The operator of an update φ · g, where g is a weighted sum of TD errors."""

    @property
    @abstractmethod
    def steps(self) -> StepModel:
        """The `StepModel` with the coefficients and outcomes of one step."""

    @abstractmethod
    def assign_credit(self, errors: Floats) -> Floats:
        """Return each entry's frequency times its mean update, from columns of TD `errors`."""

    @abstractmethod
    def compute_forward_view(self, errors: Floats) -> Floats:
        """Return each entry's mean update without a time limit, given the mean TD `errors`."""

    @abstractmethod
    def compute_sample_constants(
        self, evaluator: NormEvaluator, errors: TDErrors
    ) -> SampleConstants:
        """Return the `SampleConstants` in the norm of `evaluator`, given the root's TD `errors`."""

    @property
    @abstractmethod
    def forward_sensitivity(self) -> Floats:
        """A bound on the sup-norm Lipschitz constant of each table entry's mean update."""

    @property
    @abstractmethod
    def poisson_increment(self) -> float:
        """τ − τ₁: the increase of the Poisson constant from pending and truncated windows."""

    @property
    @abstractmethod
    def pending_noise_ratio(self) -> float:
        """The ratio of Poisson noise to update noise, if each TD error at the root has mean 0."""

    @property
    def is_monotone(self) -> bool:
        """Whether raising one entry of a table never lowers the mean update of another."""
        return True

    @property
    def prefers_matrix(self) -> bool:
        """Whether multiplying by `matrix` is cheaper than the recursion over steps."""
        return self.dimension <= (200 if self.features is None else MAX_MATRIX_DIMENSION)

    @cached_property
    def bootstrapped_entries(self) -> Bools:
        steps = self.steps
        is_bootstrapped = self.find_next_states(steps.lead != 0) @ abs(steps.expectation) > 0
        is_carried = np.repeat(self.find_next_states(steps.carry != 0), self.mdp.n_actions)
        if self.update_lag:
            is_bootstrapped[self.pair_entries[is_carried & (steps.enter != 0)]] = True
        return is_bootstrapped

    @cached_property
    def matrix(self) -> Floats:
        """The matrix Ā of the mean update."""
        markov.require_size(self.dimension, MAX_MATRIX_DIMENSION, "dense analysis", "coordinates")
        width = max(1, _BLOCK_SIZE // self.mdp.n_pairs)
        blocks = (
            self.design_matrix[:, start : start + width]
            for start in range(0, self.dimension, width)
        )
        return np.hstack(
            [self._compute_mean_update(densify_matrix(block), rewards=False) for block in blocks]
        )

    @cached_property
    def offset(self) -> Floats:
        """The constant term b of the mean update."""
        return self._compute_mean_update(np.zeros((self.n_entries, 1)))[:, 0]

    def mean(self, x: Floats) -> Floats:
        if self.prefers_matrix:
            return x @ self.matrix.T + self.offset
        return self._compute_mean_update(
            self.design_matrix @ x.reshape(-1, self.dimension).T
        ).T.reshape(x.shape)

    def _compute_mean_update(self, values: Floats, rewards: bool = True) -> Floats:
        return self.design_matrix.T @ self.assign_credit(
            self.steps.compute_mean_errors(values, rewards)
        )

    @cached_property
    def _reduced_matrix(self) -> Floats:
        """`matrix` in the coordinates of `basis`."""
        if self.basis.shape[1] == self.dimension:
            return self.matrix
        return self.basis.T @ self.matrix @ self.basis

    def _compute_root_weights(self) -> Floats:
        """Return the minimum-norm weights at which the mean update is zero."""
        # Features of very different scales would otherwise make the matrix numerically singular.
        scales = np.sqrt(self.entry_frequencies @ self.design_matrix**2 @ self.basis**2)
        scaled_matrix = self._reduced_matrix / np.outer(scales, scales)
        offset = self.offset @ self.basis / scales
        weights, _, rank, _ = np.linalg.lstsq(scaled_matrix, -offset, rcond=1e-14)
        if rank < len(offset):
            raise NotApplicable(
                "The mean update is singular, so its fixed point is not unique. At gamma=1 every "
                "episode must terminate. Otherwise, remove features that are nearly linearly "
                f"dependent (got gamma={self.gamma})."
            )
        return self.basis @ (weights / scales)

    @cached_property
    def stability(self) -> Stability:
        """The classification of the mean dynamics as stable or unstable."""
        if self.features is None and (gap := self._sup_gap) > 0:
            reason = f"Stable (Hurwitz): the mean update contracts, with a gap of {gap:.3g}."
            return Stability("Hurwitz", gap, reason)
        return self._spectral_stability

    @cached_property
    def _spectral_stability(self) -> Stability:
        markov.require_size(
            self.dimension, MAX_SPECTRAL_DIMENSION, "its eigenvalues", "coordinates"
        )
        return analyze_affine_stability(self._reduced_matrix)

    @property
    def contraction_gap(self) -> float:
        if self.features is None and self._sup_gap > 0:
            return self._sup_gap
        return self.drifts[0].rate

    @cached_property
    def _sup_gap(self) -> float:
        """1 − ‖I + `matrix`‖_∞, or 0 where that is not known to be positive."""
        self.require_coverage()
        if self.is_monotone:
            gaps = -self._compute_mean_update(
                self.design_matrix @ np.ones((self.dimension, 1)), rewards=False
            )[:, 0]
        elif self.dimension <= MAX_MATRIX_DIMENSION:
            diagonal = self.matrix.diagonal()
            gaps = np.minimum(-diagonal, 2 + diagonal) - (
                np.abs(self.matrix).sum(axis=1) - np.abs(diagonal)
            )
        else:
            return 0.0
        return float(gaps.min()) if (gaps > 1e-13 * self.frequencies).all() else 0.0

    @cached_property
    def leading_drift(self) -> Drift:
        return next(self._generate_drifts())

    @cached_property
    def drifts(self) -> tuple[Drift, ...]:
        return collect_applicable_drifts(self._generate_drifts())

    def _generate_drifts(self) -> Iterator[Drift]:
        self.require_coverage()
        if self.features is None and self._sup_gap > 0:
            yield self.compute_drift(SupNorm(), self._sup_gap)
        yield from self._quadratic_drifts

    @cached_property
    def _quadratic_drifts(self) -> list[Drift]:
        rates = self.compute_quadratic_rates(
            self.matrix, self._reduced_matrix, self._spectral_stability
        )
        return [self.compute_drift(norm, rate) for norm, rate in rates]

    def compute_quadratic_rates(
        self, matrix: Floats, reduced_matrix: Floats, stability: Stability
    ) -> list[tuple[Norm, float]]:
        """Return (norm, rate) for each quadratic norm in which `matrix` is dissipative."""
        if not stability.stable:
            raise NotApplicable(stability.reason)
        rates: list[tuple[Norm, float]] = []
        for norm in build_quadratic_norms(reduced_matrix, self.basis):
            with suppress(np.linalg.LinAlgError):  # Rounding can leave P indefinite.
                evaluator = QuadraticNormEvaluator(self, norm)
                if (
                    rate := float(
                        compute_dissipation_rate(
                            evaluator.to_euclidean.T @ matrix @ evaluator.from_euclidean
                        )
                    )
                ) > 0:
                    rates.append((norm, rate))
        if not rates:
            raise NotApplicable(
                "The mean update is too ill-conditioned for a quadratic drift: no quadratic norm "
                f"has a positive rate at the stability margin {stability.margin:.3g}."
            )
        return rates

    def compute_drift(self, norm: Norm, rate: float, root: Floats | None = None) -> Drift:
        """Return the constants in `norm` around `root`, with a `rate` that the caller proves."""
        evaluator = build_norm_evaluator(self, norm)
        errors = self.steps.compute_errors(
            self.design_matrix @ (self.root if root is None else root)
        )
        sample = self.compute_sample_constants(evaluator, errors)
        if root is not None and self.chain.sampling == SamplingMode.SYNCHRONOUS:
            sample = replace(sample, noise=sample.noise_size)
        if isinstance(evaluator, QuadraticNormEvaluator):
            mean_lipschitz = compute_spectral_norm(
                evaluator.to_euclidean.T @ self.matrix @ evaluator.from_euclidean
            )
        else:
            mean_lipschitz = evaluator.bound_sum(self.entry_frequencies * self.forward_sensitivity)
        variance = Variance(sample.noise, 0.0, 0.0)
        if self.chain.sampling == SamplingMode.TRAJECTORY:
            variance = self._compute_variance(evaluator, sample, errors)
        return Drift(
            norm,
            rate,
            sample.lipschitz,
            mean_lipschitz,
            sample.noise_size,
            self.poisson_constant,
            evaluator.error_scale,
            variance,
        )

    @property
    def poisson_constant(self) -> float:
        if self.chain.sampling != SamplingMode.TRAJECTORY:
            return 0.0
        return self.chain.poisson_constant + self.poisson_increment

    def _compute_variance(
        self, evaluator: NormEvaluator, sample: SampleConstants, errors: TDErrors
    ) -> Variance:
        chain_constant = self.chain.poisson_constant
        if isinstance(evaluator, QuadraticNormEvaluator):
            slopes = self.compute_forward_view(
                self.steps.compute_mean_errors(evaluator.value_gradients, rewards=False)
            )
            lipschitz = self._bound_poisson_norm(evaluator, slopes)
        else:
            lipschitz = evaluator.bound_sum(self._deviation_peaks * self.forward_sensitivity)
        lipschitz = (
            min(lipschitz, chain_constant * sample.lipschitz)
            + self.poisson_increment * sample.lipschitz
        )
        mean_errors = self.compute_forward_view(errors.mean[:, None])
        if isinstance(evaluator, QuadraticNormEvaluator):
            noise = self._bound_poisson_norm(evaluator, mean_errors)
        else:
            noise = evaluator.bound_sum(self._deviation_peaks * np.abs(mean_errors[:, 0]))
        # Rounding leaves a table's mean TD errors at about 1e-16 of the values, not at 0.
        is_centered = np.abs(mean_errors).max() <= 1e-11 * np.abs(errors.per_row).max()
        if self.features is None and is_centered:
            return Variance(sample.noise, lipschitz, self.pending_noise_ratio * sample.noise)
        noise = min(noise, chain_constant * sample.noise) + self.poisson_increment * sample.noise
        return Variance(sample.noise, lipschitz, noise)

    @cached_property
    def _entry_probabilities(self) -> sparse.csr_array:
        """The (S, entries) probabilities that an update from a state changes each entry."""
        return (
            self.chain.behavior_matrix
            if self.per_pair
            else sparse.eye_array(self.n_entries).tocsr()
        )

    @property
    def _deviation_peaks(self) -> Floats:
        return self.chain.deviation_peaks @ self._entry_probabilities

    def _bound_poisson_norm(self, evaluator: QuadraticNormEvaluator, columns: Floats) -> float:
        """Bound max_y ‖Σ_s Z(y, s) Σ_i P(i|s) φ_i columns_iᵀ‖, exactly if that is cheap."""
        update_vectors, width = evaluator.update_vectors, columns.shape[1]
        work = (
            self.chain.deviation_rows
            * update_vectors.shape[1]
            * width
            * (self.n_entries + 10 * width)
        )
        if not 0 < work <= _MAX_EXACT_WORK:
            roots = np.sqrt(self._deviation_peaks)
            return compute_spectral_norm(scale_rows(roots, update_vectors)) * compute_spectral_norm(
                scale_rows(roots, columns)
            )
        max_eigenvalue, block_size = 0.0, max(1, _BLOCK_SIZE // columns.size)
        for block in self.chain.iterate_deviations():
            for start in range(0, len(block), block_size):
                weights = block[start : start + block_size] @ self._entry_probabilities
                sums = update_vectors.T @ (weights[:, :, None] * columns)
                max_eigenvalue = max(max_eigenvalue, np.linalg.eigvalsh(sums.mT @ sums).max())
        return float(np.sqrt(max_eigenvalue))

    def _get_constant_functions(self) -> dict[str, Callable[[], float]]:
        if self.features is None:
            return super()._get_constant_functions()
        return super()._get_constant_functions() | {
            "stability_margin": lambda: self.stability.margin
        }


def collect_applicable_drifts(drifts: Iterator[Drift]) -> tuple[Drift, ...]:
    """Collect `drifts` until one raises `NotApplicable`. Re-raise if it is the first."""
    results = []
    try:
        for drift in drifts:
            results.append(drift)
    except NotApplicable:
        if not results:
            raise
    return tuple(results)
