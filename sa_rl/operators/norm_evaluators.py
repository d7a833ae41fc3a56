"""The norms of updates of the form φ · g, where φ is a feature vector and g a scalar.

An evaluator converts bounds on g into bounds on the update, in the sup norm or a quadratic norm.
"""

from dataclasses import dataclass
from typing import Any

import numpy as np
from scipy import sparse
from scipy.linalg import solve_triangular

from sa_rl._util.types import Floats
from sa_rl.mdp.sampling_mode import SamplingMode
from sa_rl.operators.base import MAX_ARRAY_SIZE, ChainOperator, compute_row_norms, scale_rows
from sa_rl.sa import markov
from sa_rl.sa.norms import Norm, QuadraticNorm, SupNorm
from sa_rl.sa.operator import NotApplicable


class SupNormEvaluator:
    """The evaluator of the sup norm on a table."""

    error_scale = 1.0

    def __init__(self, operator: ChainOperator) -> None:
        self.feature_norms: Floats = operator.design_matrix.sum(axis=1)
        """The norm of each entry's φ."""
        self._design = operator.design_matrix

    def compute_sensitivity(self, combinations: Any) -> Floats:
        """Return the Lipschitz constant in x of each sparse combination of entries."""
        return abs(combinations @ self._design).sum(axis=1)

    def bound_sum(self, magnitudes: Floats) -> float:
        """Return a bound on the norm of Σ_i φ_i g_i, where |g_i| ≤ `magnitudes`."""
        return float((self.feature_norms * magnitudes).max())


class QuadraticNormEvaluator:
    """The evaluator of sqrt(xᵀPx), which is the Euclidean norm of Lᵀx for P = LLᵀ."""

    def __init__(self, operator: ChainOperator, norm: QuadraticNorm) -> None:
        basis = operator.basis
        size = operator.mdp.n_pairs * basis.shape[1]
        markov.require_size(size, MAX_ARRAY_SIZE, "a quadratic drift", "pairs × coordinates")
        factor = np.linalg.cholesky(basis.T @ norm.matrix @ basis)
        self.to_euclidean: Floats = basis @ factor
        """The matrix that maps a row x to Euclidean coordinates."""
        self.from_euclidean: Floats = solve_triangular(factor, basis.T, lower=True).T
        """The matrix that maps a column of Euclidean coordinates back to x."""
        self.update_vectors: Floats = operator.design_matrix @ self.to_euclidean
        """Each entry's φ, in Euclidean coordinates."""
        self.value_gradients: Floats = operator.design_matrix @ self.from_euclidean
        """The gradient of each entry's value in Euclidean coordinates."""
        self.feature_norms: Floats = np.linalg.norm(self.update_vectors, axis=1)
        self.error_scale = float(
            np.linalg.norm(self.value_gradients[operator.covered_entries], axis=1).max()
        )

    def compute_sensitivity(self, combinations: Any) -> Floats:
        return compute_row_norms(sparse.csr_array(combinations), self.value_gradients)

    def bound_sum(self, magnitudes: Floats) -> float:
        joint_bound = compute_spectral_norm(
            scale_rows(np.sqrt(magnitudes), self.update_vectors)
        ) * np.sqrt(magnitudes.sum())
        return float(min(self.feature_norms @ magnitudes, joint_bound))


NormEvaluator = SupNormEvaluator | QuadraticNormEvaluator


def build_norm_evaluator(operator: ChainOperator, norm: Norm) -> NormEvaluator:
    if isinstance(norm, QuadraticNorm):
        return QuadraticNormEvaluator(operator, norm)
    if isinstance(norm, SupNorm) and operator.features is None:
        return SupNormEvaluator(operator)
    raise NotApplicable(
        "The constants require a quadratic norm, or the sup norm without features, got "
        f"{type(norm).__name__}."
    )


def compute_spectral_norm(matrix: Floats) -> float:
    """Return the largest singular value of a tall or square `matrix`."""
    return float(np.sqrt(max(np.linalg.eigvalsh(matrix.T @ matrix)[-1], 0.0)))


@dataclass(frozen=True)
class SampleConstants:
    """The Lipschitz constant Λ, maximum noise N and root mean square noise σ of an update."""

    lipschitz: float
    noise_size: float
    noise: float

    @classmethod
    def from_pair_bounds(
        cls,
        operator: ChainOperator,
        evaluator: NormEvaluator,
        sensitivity: Floats,
        size: Floats,
        square: Floats,
    ) -> SampleConstants:
        """Combine the Lipschitz constant of g, the maximum |g| and E[g²] after each pair."""
        chain, shape = operator.chain, operator.mdp.legal.shape
        feature_norms = evaluator.feature_norms[operator.pair_entries] * operator.active_pairs
        if chain.sampling != SamplingMode.TRAJECTORY:
            feature_norms *= chain.visited_pairs
        if chain.sampling == SamplingMode.SYNCHRONOUS:
            magnitudes = [magnitude * chain.visited_pairs for magnitude in (sensitivity, size)]
            if not operator.per_pair:
                magnitudes = [magnitude.reshape(shape).max(axis=1) for magnitude in magnitudes]
            lipschitz, noise_size = map(evaluator.bound_sum, magnitudes)
            # Entries are sampled independently, and at the root their means cancel.
            mean_square = (feature_norms**2 * square) @ operator.pair_weights
            return cls(lipschitz, noise_size, min(noise_size, float(np.sqrt(mean_square))))
        squares = feature_norms**2 * square
        if chain.sampling == SamplingMode.IID:
            mean_square = squares @ operator.pair_weights
        else:
            mean_square = (chain.behavior_matrix @ squares).max()
        return cls(
            float((feature_norms * sensitivity).max()),
            float((feature_norms * size).max()),
            float(np.sqrt(mean_square)),
        )
