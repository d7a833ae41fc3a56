"""Solve (I − M)x = b, where M is sparse and is typically a discounted transition matrix.

No single method is efficient on every chain: elimination is fast on a queue and infeasible on a
random graph, and iterative methods are the reverse. The solver therefore tries these methods in
order, and abandons one when it fails to reduce the residual by a factor of 10: elimination within a
narrow envelope, Gauss–Seidel, BiCGSTAB, and sparse LU once BiCGSTAB has used the expected cost of
LU.
"""

from collections.abc import Callable
from functools import cached_property, partial
from typing import Any

import numpy as np
from scipy import sparse

from sa_rl._util.types import Floats, Ints
from sa_rl.mdp import linear_kernels as kernels

MAX_DENSE_SIZE = 128
"""Up to this size, a dense solve is fastest and needs no compiled code."""
ROUNDING_TOLERANCE = 16 * float(np.finfo(np.float64).eps)
"""The residual, as a fraction of the maximum absolute value, that counts as rounding error."""

# Elimination is faster than iteration up to this many multiplications per entry of M.
_MAX_ENVELOPE_COST = 40
_INITIAL_ITERATION_COUNT = 25

type Method = Callable[[Floats, float], Floats]
"""A function from a right-hand side of sup norm 1 and a tolerance to an approximate solution."""


def solve_linear(matrix: Any, b: Floats, guess: Floats | None = None) -> Floats:
    """Solve (I − matrix)x = b to within rounding error.

    Args:
        matrix: A square matrix of size n, sparse or dense.
        b: The right-hand side, of shape (n,) or (n, k).
        guess: An initial iterate with the shape of `b`. The default is zero.

    Returns:
        The solution x, with the shape of `b`.

    Raises:
        ValueError: If the shapes disagree, or a large system has an entry that is not finite.
        numpy.linalg.LinAlgError: If I − matrix is singular.
    """
    return LinearSystem(matrix).solve(b, guess)


class LinearSystem:
    """The matrix I − M, which caches its factorization for repeated solves.

    Args:
        matrix: The square matrix M: sparse, dense, or a tuple of CSR arrays.
        like: An earlier system with a similar sparsity pattern, whose state ordering is tried
            first.
    """

    def __init__(self, matrix: Any, like: LinearSystem | None = None) -> None:
        self._input = matrix
        self.size: int = len(matrix[0]) - 1 if isinstance(matrix, tuple) else matrix.shape[0]
        self.rank: Ints | None = like.rank if like else None
        """Each state's position in the elimination order, once a narrow envelope is found."""
        self._front_width: int | None = like._front_width if like else None
        self._mixes_slowly: bool = like is not None and like._mixes_slowly
        self._method: Method | None = None
        self._stage = 0
        self._is_factorized = False

    def solve(self, b: Floats, guess: Floats | None = None, tolerance: float = 0.0) -> Floats:
        """Return the solution for the right-hand side `b`, starting from the iterate `guess`.

        The residual is at most `tolerance`, or at the level of rounding error.
        """
        b = np.ascontiguousarray(b, dtype=np.float64)
        if self.size <= MAX_DENSE_SIZE:
            dense = self._input if isinstance(self._input, np.ndarray) else self._matrix.toarray()
            return np.linalg.solve(np.eye(self.size) - dense, b)
        if b.ndim == 2:
            guesses = [None] * b.shape[1] if guess is None else guess.T
            columns = zip(b.T, guesses, strict=True)
            return np.column_stack([self.solve(*column, tolerance) for column in columns])
        x = np.zeros(self.size) if guess is None else np.array(guess, dtype=np.float64)
        if b.shape != (self.size,) or x.shape != b.shape:
            raise ValueError(f"The system has {self.size} rows, but b has the shape {b.shape}.")
        residual, error, scale = kernels.compute_residual(self._rows, b, x)
        if not np.isfinite(error):
            raise ValueError(
                f"The linear system has an entry that is not finite: the residual norm is {error}."
            )
        while error > (target_error := max(tolerance, ROUNDING_TOLERANCE * scale)):
            while self._method is None:
                self._method = self._select_next_method()
            residual /= error
            candidate = kernels.add_scaled_direction(
                x, error, self._method(residual, max(target_error / error, 1e-10))
            )
            required_error = max(error / 10, target_error)
            trial_result = kernels.compute_residual(self._rows, b, candidate)
            if trial_result[1] < error:
                x, (residual, error, scale) = candidate, trial_result
            else:
                residual *= error
            if error > required_error:
                if error <= self._max_rounding_error * scale:
                    break
                self._method = None
        return x

    @cached_property
    def _matrix(self) -> Any:
        if isinstance(self._input, tuple):
            return sparse.csr_array(self._input[::-1], shape=(self.size, self.size))
        return sparse.csr_array(self._input, dtype=np.float64)

    @cached_property
    def _rows(self) -> kernels.CsrArrays:
        return self._input if isinstance(self._input, tuple) else get_csr_arrays(self._matrix)

    @cached_property
    def _max_rounding_error(self) -> float:
        """The maximum rounding error of a residual, as a fraction of the sup norm of x."""
        weight = max(1.0, self._absolute_matrix.sum(axis=1).max())
        return ROUNDING_TOLERANCE * weight * max(4.0, np.sqrt(np.diff(self._rows[0]).max()))

    @property
    def _absolute_matrix(self) -> Any:
        indptr, indices, data = self._rows
        return sparse.csr_array((np.abs(data), indices, indptr), shape=(self.size, self.size))

    @cached_property
    def _triangles(self) -> tuple[kernels.CsrArrays, kernels.CsrArrays, Floats]:
        return kernels.split_triangles(self._rows)

    def _select_next_method(self) -> Method | None:
        """Return the method of the next stage, or None if that stage does not apply."""
        stage, self._stage = self._stage, self._stage + 1
        if stage == 0:
            return self._build_elimination_method(
                np.arange(self.size) if self.rank is None else self.rank
            )
        # A state that all others lead to must be eliminated last, and is often state 0.
        if stage == 1:
            return self._build_elimination_method(np.arange(self.size - 1, -1, -1))
        if stage == 2:
            return None if self._mixes_slowly else partial(_solve_gauss_seidel, self._rows)
        self._mixes_slowly = True
        if stage == 3:
            return partial(_solve_bicgstab, self._triangles, _INITIAL_ITERATION_COUNT)
        if self._front_width is None or (stage == 4 and self._front_width <= _MAX_ENVELOPE_COST):
            rank, self._front_width = _compute_narrow_ordering(self._absolute_matrix)
            return self._build_elimination_method(rank)
        # The cost of nested dissection is proportional to the cube of the widest separator.
        budget = 50 + self._front_width**3 // (10 * (len(self._rows[2]) + 5 * self.size))
        max_iterations = _INITIAL_ITERATION_COUNT << max(stage - 4, 1)
        if max_iterations <= min(budget, 2 * self.size):
            return partial(_solve_bicgstab, self._triangles, max_iterations)
        if self._is_factorized:
            raise np.linalg.LinAlgError(
                f"The matrix I − M of size {self.size} is singular to working precision."
            )
        self._is_factorized = True
        return _build_sparse_lu_method(self._matrix)

    def _build_elimination_method(self, rank: Ints) -> Method | None:
        """Return elimination in the order `rank`, or None if its envelope is too wide."""
        max_multiplications = float(_MAX_ENVELOPE_COST * (len(self._rows[2]) + self.size))
        starts = kernels.compute_envelope(self._rows, rank, max_multiplications)
        if starts is None:
            return None
        self.rank = rank
        factors = kernels.factorize_envelope(self._rows, rank, starts)
        return lambda b, _: kernels.solve_envelope(factors, rank, starts, b)


def get_csr_arrays(matrix: Any) -> kernels.CsrArrays:
    """Return the arrays (indptr, indices, data) of the CSR `matrix`."""
    return matrix.indptr, matrix.indices, matrix.data


def _solve_gauss_seidel(rows: kernels.CsrArrays, b: Floats, tolerance: float) -> Floats:
    x = np.zeros(len(b))
    kernels.run_gauss_seidel(rows, b, x, min(tolerance, 0.05))
    return x


def compute_sup_norm(x: Floats) -> float:
    """Return the maximum absolute value of `x`, without allocating a temporary array."""
    return float(max(x.max(), -x.min()))


def _solve_bicgstab(
    triangles: tuple[Any, ...], max_iterations: int, b: Floats, tolerance: float
) -> Floats:
    lower, upper, scale = triangles
    return kernels.run_bicgstab(lower, upper, scale * b, min(tolerance, 0.1) / 2, max_iterations)


def _compute_narrow_ordering(matrix: Any) -> tuple[Ints, int]:
    """Return each state's index in a low-bandwidth ordering of `matrix`, and the front width."""
    from scipy.sparse.csgraph import reverse_cuthill_mckee

    size = matrix.shape[0]
    adjacency = sparse.csr_array(matrix + matrix.T + sparse.eye_array(size))
    degree = np.diff(adjacency.indptr)
    is_hub = degree > max(50, 10 * degree.mean())
    other_states = np.flatnonzero(~is_hub)
    order = other_states[
        reverse_cuthill_mckee(adjacency[other_states][:, other_states], symmetric_mode=True)
    ]
    rank = np.empty(size, dtype=np.int64)
    rank[np.concatenate([order, np.flatnonzero(is_hub)])] = np.arange(size)
    first_neighbor = np.minimum.reduceat(rank[adjacency.indices], adjacency.indptr[:-1])
    return rank, int(np.cumsum(np.bincount(first_neighbor, minlength=size) - 1).max())


def _build_sparse_lu_method(matrix: Any) -> Method:
    from scipy.sparse.linalg import splu

    try:
        factors = splu(sparse.csc_array(sparse.eye_array(matrix.shape[0]) - matrix))
    except RuntimeError as error:
        raise np.linalg.LinAlgError(
            f"The sparse LU factorization of I − M failed, so it is singular: {error}"
        ) from error
    return lambda b, _: factors.solve(b)
