"""The coefficients of the two forms of the mean-square recursion.

Let g be the Poisson solution and W = M(e) + α⟨∇M(e), g⟩. Each form proves

    E W_{k+1} ≤ E W_k − α·decay_rate·E M + forcing    and    |E W − E M| ≤ η E M + ζ.

As α and its relative decrease fall, `decay_rate` increases and the other three coefficients
decrease. The first update of a block is therefore its worst case.
"""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from sa_rl._util.types import Floats
from sa_rl.bounds.blocks import UpdateBlocks
from sa_rl.sa.lyapunov import Geometry
from sa_rl.sa.operator import Drift, Variance


class RecursionCoefficients(NamedTuple):
    """The coefficients, with a row for each Lyapunov function and a column for each block."""

    decay_rate: Floats
    forcing: Floats
    eta: Floats
    zeta: Floats


class UpdateMoments(NamedTuple):
    """The inputs of the variance form. Below, y is the root mean square of ‖e‖.

    Attributes:
        lipschitz: The root mean square of the update is at most lipschitz·y + noise.
        noise: The constant term of that bound.
        smooth_noise: `noise` in the norm in which M is smooth, where averaging over agents reduces
            it most.
        poisson_lipschitz: T, the Lipschitz constant of the Poisson solution.
        poisson_noise: ν, an upper bound on the root mean square of the Poisson solution at x*.
        bias_growth: A part of the update, of norm at most bias_growth·y + bias, may have any
            direction.
        bias: The constant term of that part.
    """

    lipschitz: float | Floats
    noise: float | Floats
    smooth_noise: float | Floats
    poisson_lipschitz: float
    poisson_noise: float
    bias_growth: float | Floats = 0.0
    bias: float | Floats = 0.0


def stack_geometries(functions: Sequence[Geometry]) -> Floats:
    """Return the fields of `functions` as an array of shape (5, len(functions), 1)."""
    return np.array(functions).T[:, :, None]


def get_variance(drift: Drift) -> Variance:
    """Return the second-moment constants of `drift`, or those that its other constants imply."""
    tau, noise = drift.poisson_constant, drift.noise_at_fixed_point
    return drift.variance or Variance(noise, tau * drift.lipschitz, tau * noise if tau else 0.0)


def compute_first_form(
    functions: Sequence[Geometry], blocks: UpdateBlocks, lipschitz: float, noise: float, tau: float
) -> RecursionCoefficients:
    """Return the coefficients that `lipschitz`, `noise` and the Poisson constant `tau` imply."""
    _, upper, smoothness, rate, _ = stack_geometries(functions)
    alpha = blocks.stepsize
    cost = alpha * (smoothness / 2 + tau * (smoothness + 1 + alpha * lipschitz))
    cost += blocks.decay * tau / lipschitz
    return RecursionCoefficients(
        decay_rate=2 * rate - 4 * lipschitz**2 * upper * cost,
        forcing=2 * noise**2 * alpha * cost,
        eta=4 * tau * lipschitz * upper * alpha,
        zeta=np.ones_like(upper) * (2 * tau * noise**2 / lipschitz * alpha),
    )


def compute_variance_form(
    functions: Sequence[Geometry], blocks: UpdateBlocks, moments: UpdateMoments
) -> RecursionCoefficients:
    """Return the recursion coefficients of `functions` on `blocks`, from the second `moments`.

    A tenth of the drift absorbs the terms that are linear in the root mean square error.
    """
    _, upper, smoothness, rate, _ = stack_geometries(functions)
    lipschitz, noise, smooth_noise, t, nu, bias_growth, bias = moments
    alpha, decay = blocks.stepsize, blocks.decay
    # The remainder is α(quadratic·y² + linear·y + constant).
    quadratic = lipschitz * (lipschitz * (smoothness / 2 + alpha * t) + (smoothness + 1) * t)
    quadratic = alpha * quadratic + decay * t + bias_growth
    linear = smoothness * ((lipschitz + t) * smooth_noise + nu * lipschitz)
    linear = alpha * (linear + t * noise * (1 + 2 * alpha * lipschitz)) + decay * nu + bias
    constant = alpha * (smoothness * smooth_noise * (smooth_noise / 2 + nu) + alpha * t * noise**2)
    # νy ≤ split·y² + ν²/(4·split) for any split. This one makes η and ζ/α both vanish with α.
    split = np.maximum(t, np.sqrt(lipschitz / alpha) / 2) if nu else 0.0
    return RecursionCoefficients(
        decay_rate=1.8 * rate - 2 * upper * quadratic,
        forcing=alpha * (constant + linear**2 * upper / (0.4 * rate)),
        eta=2 * (t + split) * upper * alpha,
        zeta=np.ones_like(upper) * (alpha * nu**2 / (4 * split) if nu else 0 * alpha),
    )
