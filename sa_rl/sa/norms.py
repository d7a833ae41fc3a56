"""The norms and seminorms in which operators contract. Each acts on the last axis."""

import math
from dataclasses import dataclass

import numpy as np

from sa_rl._util.types import Floats
from sa_rl._util.validation import validate_range


@dataclass(frozen=True)
class SupNorm:
    """The sup norm, max |x_i|."""

    def __call__(self, x: Floats) -> Floats:
        return np.abs(x).max(axis=-1)


@dataclass(frozen=True)
class ShiftedSupNorm:
    """The seminorm min over c of max |x_i − c|, which equals half the span."""

    def __call__(self, x: Floats) -> Floats:
        return np.ptp(x, axis=-1) / 2


@dataclass(frozen=True)
class SpanSeminorm:
    """The span seminorm, max x − min x."""

    def __call__(self, x: Floats) -> Floats:
        return np.ptp(x, axis=-1)


@dataclass(frozen=True)
class LpNorm:
    """The ℓp norm, (Σ |x_i|^p)^(1/p).

    Args:
        p: The exponent, which is finite and at least 1.

    Raises:
        ValueError: If `p` is out of range.
    """

    p: float

    def __post_init__(self) -> None:
        if self.p == math.inf:
            raise ValueError('p must be finite, got p=inf. Use norm="sup" instead.')
        validate_range("p", self.p, 1, math.inf)

    def __call__(self, x: Floats) -> Floats:
        # The input is normalized first, because a large p would overflow.
        max_magnitude = np.abs(x).max(axis=-1, keepdims=True)
        unit = x / np.where(max_magnitude > 0, max_magnitude, 1.0)
        return max_magnitude[..., 0] * np.linalg.norm(unit, self.p, axis=-1)


@dataclass(frozen=True, eq=False)
class WeightedSupNorm:
    """The weighted sup norm, max |x_i|/w_i.

    Args:
        weights: The positive weights w, one for each coordinate.

    Raises:
        ValueError: If `weights` is not a vector of positive finite numbers.
    """

    weights: Floats

    def __post_init__(self) -> None:
        weights = np.array(self.weights, dtype=np.float64)
        if weights.ndim != 1 or not np.all(np.isfinite(weights) & (weights > 0)):
            raise ValueError(
                f"weights must be a vector of positive finite numbers, got {self.weights!r}."
            )
        object.__setattr__(self, "weights", weights)

    def __call__(self, x: Floats) -> Floats:
        return np.abs(x / self.weights).max(axis=-1)


@dataclass(frozen=True, eq=False)
class QuadraticNorm:
    """The norm sqrt(xᵀPx) for the symmetric `matrix` P. It is a seminorm if P is singular."""

    matrix: Floats

    def __call__(self, x: Floats) -> Floats:
        return np.sqrt(np.maximum(np.sum((x @ self.matrix) * x, axis=-1), 0.0))


type Norm = SupNorm | ShiftedSupNorm | SpanSeminorm | LpNorm | WeightedSupNorm | QuadraticNorm


def compute_error_norm(error: Floats, norm: str) -> Floats:
    """Return the `norm` of `error` along the last axis: "sup", "rms" or "span"."""
    if norm == "sup":
        return SupNorm()(error)
    if norm == "rms":
        return np.sqrt(np.mean(np.square(error), axis=-1))
    if norm == "span":
        return SpanSeminorm()(error)
    raise ValueError(f'norm must be "sup", "rms" or "span", got {norm!r}.')
