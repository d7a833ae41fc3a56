"""Compiled solvers for (I − M)x = b, where M is given as the three arrays of a CSR matrix.

`experiments/benchmarks/linear_solvers.py` compares each of them with SciPy's solvers.
"""

from typing import Any

import numpy as np

from sa_rl._jit import kernel
from sa_rl._jit.prefetch import prefetch_row
from sa_rl._jit.tiers import compile_when_hot
from sa_rl._jit.vectors import compute_dot_product
from sa_rl._util.types import Floats, Ints

type CsrArrays = tuple[Ints, Ints, Floats]
"""The arrays (indptr, indices, data). Column indices may be unsorted and may repeat."""
_PREFETCH_DISTANCE = np.uint64(256)


def estimate_pass_iterations(rows: CsrArrays, *_: Any) -> int:
    """Return the cost of one pass over the matrix `rows`, in the unit of `compile_when_hot`."""
    return 3 * len(rows[0]) + int(rows[0][-1])


@kernel
def multiply_row(rows: CsrArrays, row: int, x: Floats) -> float:
    """Return the inner product of `x` and the matrix row with the index `row`."""
    indptr, indices, data = rows
    # Unsigned indices avoid Numba's check for negative indices.
    total, entry, end = 0.0, np.uint64(indptr[row]), np.uint64(indptr[row + 1])
    # Random reads of `x` saturate the hardware prefetcher, so the rows are prefetched explicitly.
    prefetch_row(data, entry + _PREFETCH_DISTANCE)
    prefetch_row(indices, entry + _PREFETCH_DISTANCE)
    while entry < end:
        total += data[entry] * x[np.uint32(indices[entry])]
        entry += np.uint64(1)
    return total


@kernel
def flush_to_zero(number: float) -> float:
    """Return 0 for a tiny `number`, because arithmetic on subnormal numbers is slow."""
    return 0.0 if abs(number) < 1e-150 else number


@kernel
def _invert_pivot(diagonal: float) -> float:
    return 1 / (1 - diagonal) if diagonal < 1 else 1.0


@compile_when_hot(estimate_pass_iterations)
def compute_residual(rows: CsrArrays, b: Floats, x: Floats) -> tuple[Floats, float, float]:
    """Return b − (I − M)x for the CSR matrix M in `rows`, its sup norm, and that of `x`.

    The residual's sup norm is inf if it contains NaN.
    """
    residual = np.empty(len(b))
    error = scale = 0.0
    for i in range(len(b)):
        residual[i] = b[i] + multiply_row(rows, i, x) - x[i]
        error = max(error, abs(residual[i])) if residual[i] == residual[i] else np.inf
        scale = max(scale, abs(x[i]))
    return residual, error, scale


@compile_when_hot(lambda x, *_: len(x))
def add_scaled_direction(x: Floats, length: float, direction: Floats) -> Floats:
    """Return x + length·direction, which overwrites `direction`."""
    for i in range(len(x)):
        direction[i] = x[i] + length * direction[i]
    return direction


@compile_when_hot(lambda rows, *_: 20 * estimate_pass_iterations(rows))
def run_gauss_seidel(rows: CsrArrays, b: Floats, x: Floats, tolerance: float) -> bool:
    """Update `x` by Gauss–Seidel sweeps, and return whether the residual reached `tolerance`.

    The sweeps stop early once they converge slowly. In a rapidly mixing chain, only the constant
    component of the error decays slowly, so each sweep ends by adding the constant that makes the
    residuals sum to zero.
    """
    indptr, indices, data = rows
    size = len(b)
    scale = np.empty(size)
    column_weights = np.zeros(
        size
    )  # The total weight of each column in the rows above the diagonal.
    missing_mass = 0.0
    for i in range(size):
        diagonal, mass = 0.0, 0.0
        for entry in range(np.uint64(indptr[i]), np.uint64(indptr[i + 1])):
            j = np.uint32(indices[entry])
            column_weights[j] += data[entry] * (j > i)
            diagonal += data[entry] * (j == i)
            mass += data[entry]
        scale[i] = _invert_pivot(diagonal)
        missing_mass += 1 - mass
    error_lag_1 = error_lag_2 = error_lag_3 = np.inf
    while True:
        error, residual_sum = 0.0, 0.0
        for i in range(size):
            residual = b[i] + multiply_row(rows, i, x) - x[i]
            change = residual * scale[i]
            x[i] += change
            residual_sum += column_weights[i] * change
            error = max(error, abs(residual))
        if missing_mass > 0:
            x += residual_sum / missing_mass
        if not np.isfinite(residual_sum) or error >= 0.4 * error_lag_3:
            return False
        if error <= tolerance:
            return True
        error_lag_1, error_lag_2, error_lag_3 = error, error_lag_1, error_lag_2


@compile_when_hot(lambda rows: 2 * estimate_pass_iterations(rows))
def split_triangles(rows: CsrArrays) -> tuple[CsrArrays, CsrArrays, Floats]:
    """Return strictly triangular L and U, and d, with diag(d)(I − M) = I − L − U for M = `rows`."""
    indptr, indices, data = rows
    size = len(indptr) - 1
    lower = np.zeros_like(indptr), np.empty_like(indices), np.empty_like(data)
    upper = np.zeros_like(indptr), np.empty_like(indices), np.empty_like(data)
    scale = np.empty(size)
    lower_count = upper_count = 0
    for i in range(size):
        diagonal = 0.0
        for entry in range(indptr[i], indptr[i + 1]):
            diagonal += data[entry] * (indices[entry] == i)
        scale[i] = _invert_pivot(diagonal)
        for entry in range(indptr[i], indptr[i + 1]):
            j = indices[entry]
            lower[1][lower_count] = upper[1][upper_count] = j
            lower[2][lower_count] = upper[2][upper_count] = data[entry] * scale[i]
            lower_count += j < i
            upper_count += j > i
        lower[0][i + 1], upper[0][i + 1] = lower_count, upper_count
    return lower, upper, scale


@kernel
def _substitute_backward(upper: CsrArrays, b: Floats, x: Floats) -> None:
    for i in range(len(b) - 1, -1, -1):
        x[i] = flush_to_zero(b[i] + multiply_row(upper, i, x))


@kernel
def _apply_preconditioned_matrix(
    lower: CsrArrays, upper: CsrArrays, x: Floats, work: Floats, out: Floats
) -> None:
    """Set `out` to (I − L)⁻¹(I − L − U)(I − U)⁻¹x, for L = `lower` and U = `upper`.

    Eisenstat's method computes this in one matrix pass.
    """
    _substitute_backward(upper, x, out)
    for i in range(len(x)):
        work[i] = flush_to_zero(x[i] - out[i] + multiply_row(lower, i, work))
        out[i] += work[i]


@kernel
def _update_iterate(
    y: Floats, residual: Floats, length: float, direction: Floats, image: Floats, tolerance: float
) -> bool:
    """Add length·direction to `y`, update `residual`, and return whether it meets `tolerance`."""
    violation_count = 0
    for i in range(len(y)):
        y[i] += length * direction[i]
        residual[i] -= length * image[i]
        violation_count += abs(residual[i]) > tolerance
    return violation_count == 0


@compile_when_hot(lambda lower, *rest: 5 * rest[-1] * estimate_pass_iterations(lower))
def run_bicgstab(
    lower: CsrArrays, upper: CsrArrays, b: Floats, tolerance: float, max_iterations: int
) -> Floats:
    """Solve (I − `lower` − `upper`)x = `b` by BiCGSTAB with symmetric Gauss–Seidel.

    The iteration stops when no residual exceeds about `tolerance`, after `max_iterations`
    iterations, or on a numerical breakdown.
    """
    size = len(b)
    y, residual, direction = np.zeros(size), np.empty(size), np.zeros(size)
    shadow, image, residual_image, work = (
        np.empty(size),
        np.zeros(size),
        np.empty(size),
        np.empty(size),
    )
    for i in range(size):
        residual[i] = flush_to_zero(b[i] + multiply_row(lower, i, residual))
        # The usual shadow residual, b itself, causes a breakdown when rewards are sparse.
        shadow[i] = 1 + (i * max_iterations * 0.6180339887498949) % 1
    rho = alpha = omega = 1.0
    for _ in range(max_iterations):
        previous_rho, rho = rho, compute_dot_product(shadow, residual)
        beta = rho / previous_rho * alpha / omega
        for i in range(size):
            direction[i] = residual[i] + beta * (direction[i] - omega * image[i])
        _apply_preconditioned_matrix(lower, upper, direction, work, image)
        alpha = rho / compute_dot_product(shadow, image)
        if not np.isfinite(alpha):
            break
        if _update_iterate(y, residual, alpha, direction, image, tolerance):
            break
        _apply_preconditioned_matrix(lower, upper, residual, work, residual_image)
        omega = compute_dot_product(residual_image, residual) / compute_dot_product(
            residual_image, residual_image
        )
        if not np.isfinite(omega):
            break
        if _update_iterate(y, residual, omega, residual, residual_image, tolerance):
            break
    _substitute_backward(upper, y, work)
    return work


@compile_when_hot(lambda rows, *_: 10 * estimate_pass_iterations(rows))
def compute_envelope(rows: CsrArrays, rank: Ints, max_multiplications: float) -> Any:
    """Return the offsets of the LU envelope when state i is eliminated at position `rank[i]`.

    Row k of L and column k of U both extend to the diagonal, and are stored at `starts[k]:starts[k
    + 1]`. The result is None if the factorization would need more than `max_multiplications`
    multiplications.
    """
    indptr, indices, _ = rows
    size = len(rank)
    width = np.zeros(size, np.int64)
    entry_count = 0
    for i in range(size):
        for entry in range(indptr[i], indptr[i + 1]):
            row, column = rank[i], rank[indices[entry]]
            growth = abs(row - column) - width[max(row, column)]
            if growth > 0:
                width[max(row, column)] += growth
                entry_count += growth
        if entry_count > max_multiplications / 2:
            return None
    starts = np.zeros(size + 1, np.int64)
    multiplication_count = 0
    for k in range(size):
        starts[k + 1] = starts[k] + width[k]
        for j in range(k - width[k], k):
            multiplication_count += 1 + min(width[j], j - k + width[k])
    return starts if multiplication_count <= max_multiplications else None


@compile_when_hot(lambda rows, rank, starts: np.square(np.diff(starts) + 2).sum())
def factorize_envelope(rows: CsrArrays, rank: Ints, starts: Ints) -> tuple[Floats, Floats, Floats]:
    """Return the LU factors L, U and 1/diag(U) of I − `rows`, computed without pivoting.

    `rank` is the elimination order, and `starts` holds the offsets from `compute_envelope`.
    """
    indptr, indices, data = rows
    size = len(rank)
    lower, upper, pivots = np.zeros(starts[size]), np.zeros(starts[size]), np.ones(size)
    for i in range(size):
        for entry in range(indptr[i], indptr[i + 1]):
            row, column = rank[i], rank[indices[entry]]
            if column < row:
                lower[starts[row + 1] + column - row] -= data[entry]
            elif column > row:
                upper[starts[column + 1] + row - column] -= data[entry]
            else:
                pivots[row] -= data[entry]
    for k in range(size):
        pivot = pivots[k]
        for index in range(starts[k], starts[k + 1]):
            j = k + index - starts[k + 1]
            left, right = lower[index], upper[index]
            for offset in range(1, 1 + min(index - starts[k], starts[j + 1] - starts[j])):
                index_k, index_j = np.uint64(index - offset), np.uint64(starts[j + 1] - offset)
                left -= lower[index_k] * upper[index_j]
                right -= upper[index_k] * lower[index_j]
            lower[index], upper[index] = flush_to_zero(left * pivots[j]), flush_to_zero(right)
            pivot -= lower[index] * upper[index]
        pivots[k] = 1 / pivot
    return lower, upper, pivots


@compile_when_hot(lambda factors, rank, starts, b: 2 * (starts[-1] + len(b)))
def solve_envelope(
    factors: tuple[Floats, Floats, Floats], rank: Ints, starts: Ints, b: Floats
) -> Floats:
    """Solve (I − M)x = b by substitution, with the `factors` from `factorize_envelope`."""
    lower, upper, pivots = factors
    size = len(b)
    y, x = np.empty(size), np.empty(size)
    for i in range(size):
        y[rank[i]] = b[i]
    for k in range(size):
        total = y[k]
        for index in range(starts[k], starts[k + 1]):
            total -= lower[np.uint64(index)] * y[np.uint64(k + index - starts[k + 1])]
        y[k] = flush_to_zero(total)
    for k in range(size - 1, -1, -1):
        value = y[k] = flush_to_zero(y[k] * pivots[k])
        for index in range(starts[k], starts[k + 1]):
            y[np.uint64(k + index - starts[k + 1])] -= upper[np.uint64(index)] * value
    for i in range(size):
        x[i] = y[rank[i]]
    return x
