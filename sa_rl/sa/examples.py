"""Example problems: linear SA, SGD, a dissipative system and Krasnosel'skii–Mann iteration."""

import math
from collections.abc import Callable
from dataclasses import replace
from typing import Any

import numpy as np
from numpy.typing import ArrayLike

from sa_rl._util.types import Floats
from sa_rl._util.validation import validate_integer, validate_range
from sa_rl.sa.noise import Gaussian, Independent, MarkovChain, Noise, validate_finite_array
from sa_rl.sa.operator import SubGaussianNoise
from sa_rl.sa.problem import Problem
from sa_rl.sa.stepsizes import Polynomial


def linear(
    matrices: ArrayLike,
    offsets: ArrayLike,
    noise: Independent | MarkovChain | None = None,
    start: ArrayLike | None = None,
) -> Problem:
    """Build the linear recursion x ← x + α(A_y x − b_y).

    Args:
        matrices: The matrices A_y, of shape (n, d, d), or one matrix (d, d) for every y.
        offsets: The vectors b_y, of shape (n, d).
        noise: A process on the indices 0 to n − 1. The default is independent and uniform.
        start: The initial iterate. The default is 0.

    Returns:
        The problem. It has a root and a drift if the mean matrix is Hurwitz.

    Raises:
        ValueError: If the shapes disagree, or `noise` does not draw the indices.
    """
    b = validate_finite_array("offsets", offsets)
    a = validate_finite_array("matrices", matrices)
    if b.ndim != 2 or a.shape not in [(*b.shape, b.shape[1]), (b.shape[1],) * 2]:
        raise ValueError(
            f"matrices must have shape (n, d, d) or (d, d), and offsets (n, d), got {a.shape} and "
            f"{b.shape}."
        )
    a = a.reshape(-1, *a.shape[-2:])
    noise = _validate_index_noise(noise, len(b))
    mean_a, mean_b = (
        np.tensordot(noise.distribution, a, 1) if len(a) > 1 else a[0],
        noise.distribution @ b,
    )
    problem = Problem(
        _apply_linear_map,
        noise,
        np.zeros(b.shape[1]) if start is None else start,
        params=(a, b),
        mean=lambda x: x + x @ mean_a.T - mean_b,
        name="Linear SA",
    )
    max_real_part = np.linalg.eigvals(mean_a).real.max()
    if max_real_part > -1e-12 * np.abs(mean_a).max() or not mean_a.any():
        reason = (
            f"The mean matrix is not Hurwitz: an eigenvalue has the real part {max_real_part:.3g}."
        )
        return replace(problem, no_drift_reason=reason)
    from scipy.linalg import solve_continuous_lyapunov  # SciPy is slow to import.

    identity = np.eye(len(mean_a))
    solution = solve_continuous_lyapunov(mean_a.T, -identity)
    norm, rate, lipschitz = max(
        (_compute_constants(p, mean_a, a) for p in ((solution + solution.T) / 2, identity)),
        key=lambda constants: constants[1] / constants[2] ** 2,
    )
    root = np.linalg.solve(mean_a, mean_b)
    return replace(problem, root=root, norm=norm, rate=rate, lipschitz=lipschitz)


def _apply_linear_map(x: Floats, y: int, params: tuple[Floats, Floats]) -> Floats:
    matrices, offsets = params
    matrix_index, image = y if len(matrices) > 1 else 0, np.empty(len(x))
    for row in range(len(x)):
        total = x[row] - offsets[y, row]
        for column in range(len(x)):
            total += matrices[matrix_index, row, column] * x[column]
        image[row] = total
    return image


def _compute_constants(p: Floats, mean: Floats, matrices: Floats) -> tuple[Floats, float, float]:
    """Return the norm matrix, and the drift rate and the Lipschitz constant in that norm."""
    factor = np.linalg.cholesky(p).T
    inverse = np.linalg.inv(factor)
    transformed_mean = factor @ mean @ inverse
    rate = -np.linalg.eigvalsh(transformed_mean + transformed_mean.T)[-1] / 2
    return p, float(rate), float(np.linalg.norm(factor @ matrices @ inverse, 2, axis=(1, 2)).max())


def sgd(
    gradient: Callable[[Floats, Any], Floats],
    noise: Noise,
    start: ArrayLike,
    *,
    strong_convexity: float | None = None,
    smoothness: float | None = None,
    **options: Any,
) -> Problem:
    """Build stochastic gradient descent, x ← x − α·gradient(x, y).

    Args:
        gradient: Maps an iterate and a noise value to a stochastic gradient.
        noise: The noise process.
        start: The initial iterate.
        strong_convexity: The strong convexity constant of the mean objective.
        smoothness: A Lipschitz constant of the gradient that holds for every y. The bounds require
            both constants.
        **options: Further arguments of `Problem`, such as the minimizer `root`.

    Returns:
        The problem.

    Raises:
        ValueError: If only one of `strong_convexity` and `smoothness` is given.
    """

    def apply_gradient_step(x: Floats, y: Any) -> Floats:
        return x - gradient(x.copy(), y)

    if (strong_convexity is None) != (smoothness is None):
        raise ValueError(
            "strong_convexity and smoothness must both be set or both be None, because the bounds "
            f"require both, got strong_convexity={strong_convexity} and smoothness={smoothness}."
        )
    options = {"name": "SGD", "rate": strong_convexity, "lipschitz": smoothness, **options}
    return _set_convex_stepsize(Problem(apply_gradient_step, noise, start, **options))


def least_squares(
    inputs: ArrayLike,
    targets: ArrayLike,
    ridge: float = 0.0,
    noise: Independent | MarkovChain | None = None,
    start: ArrayLike | None = None,
) -> Problem:
    """Build SGD on the mean of ½(inputs[y]·x − targets[y])² + ½·ridge·‖x‖².

    Args:
        inputs: The design matrix, of shape (n, d).
        targets: The regression targets, of shape (n,).
        ridge: The nonnegative regularization coefficient.
        noise: A process on the row indices 0 to n − 1. The default is independent and uniform.
        start: The initial iterate. The default is 0.

    Returns:
        The problem. It has a root and a drift if the minimizer is unique.

    Raises:
        ValueError: If the shapes disagree, or `noise` does not draw the row indices.
    """
    rows, target_values = (
        validate_finite_array("inputs", inputs),
        validate_finite_array("targets", targets),
    )
    if rows.ndim != 2 or target_values.shape != rows.shape[:1]:
        raise ValueError(
            f"inputs must have shape (n, d), and targets (n,), got {rows.shape} and "
            f"{target_values.shape}."
        )
    ridge, noise = validate_range("ridge", ridge, 0, 1e100), _validate_index_noise(noise, len(rows))
    hessian = (rows.T * noise.distribution) @ rows + ridge * np.eye(rows.shape[1])
    correlation, curvature = (
        rows.T @ (noise.distribution * target_values),
        np.linalg.eigvalsh(hessian),
    )
    smoothness = float(np.square(rows).sum(axis=1).max() + ridge)
    problem = Problem(
        _apply_least_squares_map,
        noise,
        np.zeros(len(correlation)) if start is None else start,
        params=(rows, target_values, ridge),
        mean=lambda x: x - x @ hessian + correlation,
        name="SGD",
    )
    if curvature[0] <= 1e-12 * curvature[-1]:
        reason = (
            "The columns of inputs are dependent, so the minimizer is not unique. Use ridge > 0."
        )
        return replace(
            problem, no_drift_reason=reason, stepsize=Polynomial(1 / (smoothness or 1), 1, 0.5)
        )
    root, rate = np.linalg.solve(hessian, correlation), float(curvature[0])
    return _set_convex_stepsize(replace(problem, root=root, rate=rate, lipschitz=smoothness))


def _apply_least_squares_map(x: Floats, y: int, params: tuple[Floats, Floats, float]) -> Floats:
    rows, targets, ridge = params
    residual = -targets[y]
    for i in range(len(x)):
        residual += rows[y, i] * x[i]
    for i in range(len(x)):
        x[i] -= residual * rows[y, i] + ridge * x[i]
    return x


def _set_convex_stepsize(problem: Problem) -> Problem:
    """Set the initial stepsize of an ill-conditioned convex `problem` to 1/`lipschitz`.

    A well-conditioned problem keeps the smaller default of order φ/Λ², which the bounds require.
    """
    rate, lipschitz = problem.rate, problem.lipschitz
    if rate and lipschitz and lipschitz > 30 * rate and problem.stepsize is None:
        return replace(problem, stepsize=Polynomial(2 / rate, 2 * lipschitz / rate, 1.0))
    return problem


def dissipative(planes: int = 1, spin: float = 2.0, noise_scale: float = 1.0) -> Problem:
    """Build the recursion x ← x + α(spin·Jx − x − tanh x + y), with Gaussian noise y.

    J rotates each coordinate plane by 90 degrees. For `spin` > 1 the mean of F is not a
    contraction, but ⟨x, Ḡ(x)⟩ ≤ −‖x‖² still holds.

    Args:
        planes: The number of coordinate planes, which is half the dimension.
        spin: The nonnegative rotation speed.
        noise_scale: The standard deviation of each coordinate of y.

    Returns:
        The problem, whose root is 0.

    Raises:
        ValueError: If an argument is out of range.
    """
    size, spin = 2 * validate_integer("planes", planes), validate_range("spin", spin, 0, 1e6)
    noise = Gaussian(size, noise_scale)
    rotation = spin * np.kron(np.eye(size // 2), [[0.0, 1.0], [-1.0, 0.0]])
    return Problem(
        _apply_dissipative_map,
        noise,
        np.ones(size),
        params=(spin,),
        root=np.zeros(size),
        mean=lambda x: x @ rotation - np.tanh(x),
        rate=1.0,
        lipschitz=math.hypot(1, spin) + 1,
        noise_bound=SubGaussianNoise(noise.scale, size),
        name="Dissipative SA",
    )


def _apply_dissipative_map(x: Floats, y: Floats, params: tuple[float]) -> Floats:
    for i in range(0, len(x), 2):
        first, second = x[i], x[i + 1]
        x[i] = -params[0] * second - math.tanh(first) + y[i]
        x[i + 1] = params[0] * first - math.tanh(second) + y[i + 1]
    return x


def krasnoselskii_mann(
    mapping: Callable[[Floats], Floats],
    start: ArrayLike,
    noise_scale: float = 0.0,
    norm: str = "euclidean",
) -> Problem:
    """Build the iteration x ← (1 − α)x + α(mapping(x) + y), with Gaussian noise y.

    The fixed points need not be unique, so a run measures the residual ‖mapping(x) − x‖.

    Args:
        mapping: A nonexpansive function.
        start: The initial iterate.
        noise_scale: The standard deviation of each coordinate of y.
        norm: The norm in which `mapping` is nonexpansive: "euclidean" or "sup".

    Returns:
        The problem, which has no drift.

    Raises:
        ValueError: If `noise_scale` is negative or `norm` is unknown.
    """

    def apply_noisy_mapping(x: Floats, y: Floats) -> Floats:
        return mapping(x) + y

    return Problem(
        apply_noisy_mapping,
        Gaussian(np.size(start), noise_scale),
        start,
        mean=lambda x: np.apply_along_axis(mapping, -1, x.copy()),
        norm=norm,
        stepsize=Polynomial(0.5, 1.0, 2 / 3) if noise_scale else 0.5,
        name="Krasnoselskii-Mann",
        no_drift_reason="A merely nonexpansive mapping has no drift. Read the residual instead.",
    )


def _validate_index_noise(
    noise: Independent | MarkovChain | None, size: int
) -> Independent | MarkovChain:
    if noise is None:
        return Independent(size)
    is_finite = isinstance(noise, Independent | MarkovChain) and noise.values.dtype.kind == "i"
    if not (is_finite and np.array_equal(noise.values, np.arange(size))):
        raise ValueError(
            f"noise must draw the indices 0 to {size - 1}: Independent({size}, probabilities), or "
            f"a MarkovChain on {size} states without values, got {noise!r}."
        )
    return noise
