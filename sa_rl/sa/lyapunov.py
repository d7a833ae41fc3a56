"""Lyapunov functions M = ½‖·‖_m², and the constants through which the bounds use them.

docs/theory/lyapunov.md derives the constants.
"""

import math
from dataclasses import dataclass
from functools import lru_cache
from typing import NamedTuple

import numpy as np
from numpy.typing import ArrayLike

from sa_rl._util.types import Floats
from sa_rl.sa.norms import LpNorm, QuadraticNorm
from sa_rl.sa.operator import Drift

# The candidate fractions of the contraction gap that an envelope trades for smoothness.
_GAP_FRACTIONS = np.array([0.03, 0.08, 0.15, 0.24, 0.33, 0.42, 0.5, 0.62, 0.78])
_BISECTION_COUNT = 100


class Geometry(NamedTuple):
    """The constants of a Lyapunov function M = ½‖·‖_m², relative to the drift's norm ‖·‖.

    Attributes:
        lower: ℓ² ≥ 1, where ℓ‖x‖_m ≤ ‖x‖.
        upper: u², where ‖x‖ ≤ u‖x‖_m.
        smoothness: K, where |⟨∇M(a) − ∇M(b), v⟩| ≤ K‖a − b‖‖v‖.
        rate: φ, where ⟨∇M(e), Ḡ(x)⟩ ≤ −2φM(e).
        exponent: p, where M is smooth in the ℓ_p norm. For p = 2, this may be any inner-product
            norm.
    """

    lower: float
    upper: float
    smoothness: float
    rate: float
    exponent: float = 2.0

    def rescale_constants(self) -> Geometry:
        """Return the constants of the Lyapunov function rescaled to `lower` = 1."""
        return self._replace(
            lower=1.0, upper=self.upper / self.lower, smoothness=self.smoothness * self.lower
        )


@dataclass(frozen=True, eq=False)
class QuadraticFunction:
    """The Lyapunov function M(x) = ½xᵀPx.

    Args:
        matrix: The symmetric positive semidefinite matrix P.
    """

    matrix: Floats

    def value(self, x: ArrayLike) -> Floats:
        """Return M(x), of shape (...), for `x` of shape (..., d)."""
        return QuadraticNorm(self.matrix)(np.asarray(x, dtype=np.float64)) ** 2 / 2

    def gradient(self, x: ArrayLike) -> Floats:
        """Return ∇M(x), with the shape of `x`."""
        return np.asarray(x, dtype=np.float64) @ self.matrix

    @staticmethod
    def geometry(rate: float) -> Geometry:
        """Return the constants in the norm sqrt(xᵀPx), given that eᵀPḠ(x) ≤ −rate·eᵀPe."""
        return Geometry(1.0, 1.0, 1.0, rate)


@dataclass(frozen=True)
class MoreauEnvelope:
    """The Lyapunov function M(x) = min over z of ½‖z‖_∞² + ‖x − z‖_p²/(2θ).

    Args:
        theta: The smoothing parameter θ > 0.
        p: The exponent of the smoothing norm, at least 2.
        shifted: If True, M is also minimized over constants added to x, for contractions in the
            span seminorm.

    Raises:
        ValueError: If `theta` or `p` is out of range or not finite.
    """

    theta: float
    p: float = 2.0
    shifted: bool = False

    def __post_init__(self) -> None:
        if not (0 < self.theta < math.inf and 2 <= self.p < math.inf):
            raise ValueError(
                f"MoreauEnvelope requires finite theta > 0 and p ≥ 2, got theta={self.theta} and "
                f"p={self.p}."
            )

    def value(self, x: ArrayLike) -> Floats:
        """Evaluate the Moreau envelope M at `x`.

        Args:
            x: Points of shape (..., d).

        Returns:
            M(x), of shape (...).
        """
        level, excess = self._solve_minimization(np.asarray(x, dtype=np.float64))
        return (level**2 + self._compute_p_norm(excess) ** 2 / self.theta)[..., 0] / 2

    def gradient(self, x: ArrayLike) -> Floats:
        """Evaluate the gradient of the Moreau envelope M at `x`.

        Args:
            x: Points of shape (..., d).

        Returns:
            ∇M(x), of shape (..., d).
        """
        return self._compute_penalty_gradient(
            self._solve_minimization(np.asarray(x, dtype=np.float64))[1]
        )

    def geometry(self, dimension: int, gap: float) -> Geometry:
        """Compute the constants of M for a contraction in the sup norm.

        Args:
            dimension: The number of coordinates, d.
            gap: One minus the contraction factor.

        Returns:
            The constants ℓ², u², K, φ and p.
        """
        # The logarithm of the maximum ratio of ‖·‖_p² to ‖·‖_∞².
        log_ratio = 2 * math.log(dimension) / self.p
        lower = 1 + self.theta * math.exp(-log_ratio)
        # This computes φ = 1 − (1 − gap)u/ℓ without cancellation, even for a gap of 1e-15.
        stretch = math.expm1(math.log1p(-self.theta * math.expm1(-log_ratio) / lower) / 2)
        smoothness = (self.p - 1) * math.exp(log_ratio) / self.theta
        return Geometry(lower, 1 + self.theta, smoothness, gap - (1 - gap) * stretch, self.p)

    def _solve_minimization(self, x: Floats) -> tuple[Floats, Floats]:
        """Return ‖z‖_∞ and x − z for the minimizing z, found by bisection on its clipping level."""

        def compute_excess(level: Floats) -> Floats:
            centered = x - self._find_center(x, level) if self.shifted else x
            return centered - np.clip(centered, -level, level)

        high = np.abs(x).max(axis=-1, keepdims=True)
        low = np.zeros_like(high)
        for _ in range(_BISECTION_COUNT):
            level = (low + high) / 2
            is_increasing = level >= np.abs(
                self._compute_penalty_gradient(compute_excess(level))
            ).sum(axis=-1, keepdims=True)
            low, high = np.where(is_increasing, low, level), np.where(is_increasing, level, high)
        return high, compute_excess(high)

    def _find_center(self, x: Floats, level: Floats) -> Floats:
        """Return the center c that minimizes the penalty for clipping x to c ± `level`."""
        low, high = x.min(axis=-1, keepdims=True), x.max(axis=-1, keepdims=True)
        for _ in range(_BISECTION_COUNT // 2 + 5):
            center = (low + high) / 2
            excess = x - np.clip(x, center - level, center + level)
            is_above = self._compute_penalty_gradient(excess).sum(axis=-1, keepdims=True) > 0
            low, high = np.where(is_above, center, low), np.where(is_above, high, center)
        return center

    def _compute_p_norm(self, x: Floats) -> Floats:
        """Return the ℓp norm of `x` with exponent `self.p`, of shape (..., 1)."""
        return np.expand_dims(LpNorm(self.p)(x), -1)

    def _compute_penalty_gradient(self, x: Floats) -> Floats:
        """Return the gradient at `x` of the smoothing penalty ‖x‖_p²/(2·`theta`)."""
        size = self._compute_p_norm(x)
        return x * (np.abs(x) / np.where(size > 0, size, 1.0)) ** (self.p - 2) / self.theta


def select_geometries(drift: Drift, dimension: int, n_agents: int = 1) -> tuple[Geometry, ...]:
    """Return the constants of the candidate Lyapunov functions for `drift`."""
    if isinstance(drift.norm, QuadraticNorm) or dimension == 1:
        return (QuadraticFunction.geometry(drift.rate),)
    gap = min(drift.rate, 1.0)
    if isinstance(drift.norm, LpNorm):
        return _select_lp_geometries(drift.norm.p, dimension, gap)
    return tuple(
        envelope.geometry(dimension, gap).rescale_constants()
        for envelope in select_envelopes(dimension, gap, n_agents)
    )


def _select_lp_geometries(p: float, dimension: int, gap: float) -> tuple[Geometry, ...]:
    """Return the constants of ½‖·‖_p², or of its Euclidean Moreau envelopes if p < 2."""
    if p >= 2:
        return (Geometry(1.0, 1.0, p - 1, gap, p),)
    log_ratio = (2 / p - 1) * math.log(dimension)  # The maximum ratio of ‖·‖_p² to ‖·‖_2².
    max_log_stretch = min(-2 * math.log1p(-min(gap, 1 - 1 / math.e)), 1.2 * log_ratio)
    return tuple(
        Geometry(
            lower=1.0,
            upper=math.exp(log_stretch),
            smoothness=math.expm1(log_ratio) / math.expm1(log_stretch),
            rate=gap - (1 - gap) * math.expm1(log_stretch / 2),
        )
        for log_stretch in max_log_stretch * _GAP_FRACTIONS
    )


@lru_cache(maxsize=256)
def select_envelopes(dimension: int, gap: float, n_agents: int = 1) -> tuple[MoreauEnvelope, ...]:
    """Return, for each of several rates φ, the envelope with the minimum smoothness constant K.

    After rescaling, φ determines u², so no other envelope with that rate gives a better bound. The
    mean of N agents' noise has (p − 1)/N times their second moment, which can favor a smaller p.
    """
    # Above u²/ℓ² = e², the lower rate outweighs the smoothness. Also, u²/ℓ² is always below d.
    max_log_stretch = min(-2 * math.log1p(-min(gap, 1 - 1 / math.e)), 1.2 * math.log(dimension))
    envelopes = []
    for log_stretch in max_log_stretch * _GAP_FRACTIONS:
        p = np.geomspace(2, 2 * math.log(dimension) / log_stretch * (1 - 1e-4), 200)
        log_ratio = 2 * math.log(dimension) / p
        theta = math.expm1(log_stretch) / -np.expm1(log_stretch - log_ratio)
        smoothness = (p - 1) * np.expm1(log_ratio)
        best_indices = {smoothness.argmin(), (smoothness * np.minimum(p - 1, n_agents)).argmin()}
        envelopes += [MoreauEnvelope(float(theta[i]), float(p[i])) for i in sorted(best_indices)]
    return tuple(envelopes)
