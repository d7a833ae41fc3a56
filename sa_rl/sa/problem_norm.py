"""Convert the `norm` argument of a `Problem` to the norm of its drift and that of its errors."""

import math
from typing import Any, NamedTuple

import numpy as np

from sa_rl._util.types import Floats
from sa_rl._util.validation import validate_choice
from sa_rl.sa.noise import validate_finite_array
from sa_rl.sa.norms import LpNorm, Norm, QuadraticNorm, SpanSeminorm, SupNorm, WeightedSupNorm


class ProblemNorm(NamedTuple):
    """The norm or seminorm in which a problem states its constants.

    Attributes:
        norm: That norm.
        error_norm: The name of the norm in which errors are reported.
        error_scale: A reported error is at most this factor times `norm` of the error.
        null_basis: Orthonormal columns that span the null space of a seminorm, or None.
    """

    norm: Norm
    error_norm: str
    error_scale: float = 1.0
    null_basis: Floats | None = None

    def project(self, x: Floats) -> Floats:
        """Return `x`, of shape (..., d), without its component in the null space."""
        return x if self.null_basis is None else x - x @ self.null_basis @ self.null_basis.T


def resolve_norm(norm: Any, dimension: int) -> ProblemNorm:
    """Validate `norm` for vectors of length `dimension`. `Problem` lists its forms."""
    if isinstance(norm, LpNorm):
        return ProblemNorm(norm, "sup")
    if isinstance(norm, WeightedSupNorm):
        if len(norm.weights) != dimension:
            raise ValueError(f"norm must have {dimension} weights, got {len(norm.weights)}.")
        return ProblemNorm(norm, "sup", float(norm.weights.max()))
    if not isinstance(norm, str):
        return _resolve_matrix_norm(validate_finite_array("norm", norm), dimension)
    if validate_choice("norm", norm, ["euclidean", "sup", "span"]) == "sup":
        return ProblemNorm(SupNorm(), "sup")
    if norm == "euclidean":
        return ProblemNorm(QuadraticNorm(np.eye(dimension)), "rms", 1 / math.sqrt(dimension))
    if dimension < 2:
        raise ValueError(f'norm="span" requires at least 2 coordinates, got {dimension}.')
    return ProblemNorm(SpanSeminorm(), "span", 1.0, np.full((dimension, 1), dimension**-0.5))


def _resolve_matrix_norm(matrix: Floats, dimension: int) -> ProblemNorm:
    if matrix.shape == (dimension,) * 2 and np.allclose(matrix, matrix.T, 1e-9, 0):
        eigenvalues, eigenvectors = np.linalg.eigh(matrix)
        is_null = np.abs(eigenvalues) <= 4 * dimension * np.finfo(float).eps * eigenvalues[-1]
        if eigenvalues[-1] > 0 and np.all(eigenvalues[~is_null] > 0):
            scale = 1 / math.sqrt(dimension * eigenvalues[~is_null][0])
            null_basis = eigenvectors[:, is_null] if is_null.any() else None
            return ProblemNorm(QuadraticNorm(matrix), "rms", scale, null_basis)
    raise ValueError(
        f"norm must be a symmetric positive definite matrix of size {dimension}, or a nonzero "
        f"semidefinite one for a seminorm, got {matrix!r}."
    )
