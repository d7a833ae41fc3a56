"""The result type of every a-priori bound."""

from dataclasses import dataclass, field

import numpy as np
from numpy.typing import ArrayLike

from sa_rl._util.types import Bools, Floats


@dataclass(frozen=True, eq=False)
class Bound:
    """A proven upper bound on the error after a fixed number of steps.

    Attributes:
        value: The bound in the units of the error, with the shape of the requested steps. It is
            infinite if the bound does not apply.
        kind: The name of the bound in `sa_rl.bounds.registry.BOUNDS`.
        norm: The norm in which the error is measured.
        delta: The failure probability, or None for a bound on the root mean square error.
        applies: Whether the preconditions of the bound hold.
        informative: Whether `value` is below both the initial error and the error that is known
            without the bound. It has the shape of `value`.
        reason: What the bound states, or the precondition that failed and how to meet it.
        informative_threshold: For a bound on the root mean square, the error below which a value
            is informative. It is 0 if it is unknown.
    """

    value: float | Floats
    kind: str
    norm: str
    delta: float | None
    applies: bool
    informative: bool | Bools
    reason: str
    informative_threshold: float | Floats = field(default=0.0, repr=False)

    @classmethod
    def from_failure(
        cls, kind: str, reason: str, steps: ArrayLike, norm: str, delta: float | None
    ) -> Bound:
        """Return an inapplicable bound whose preconditions fail for `reason`."""
        shape = np.shape(steps)
        value = np.full(shape, np.inf) if shape else np.inf
        informative = np.zeros(shape, dtype=bool) if shape else False
        return cls(value, kind, norm, delta, False, informative, reason)

    @classmethod
    def from_values(
        cls,
        kind: str,
        value: Floats,
        informative: Bools,
        reason: str,
        norm: str,
        delta: float | None,
    ) -> Bound:
        """Return an applicable bound. A zero-dimensional `value` becomes a Python scalar."""
        if np.ndim(value) == 0:
            return cls(float(value), kind, norm, delta, True, bool(informative), reason)
        return cls(value, kind, norm, delta, True, informative, reason)


def compute_decade_delta(delta: float, horizon: float) -> float:
    """Return the failure probability for `horizon` = 10ⁿ. Its sum over n ≥ 1 is `delta`."""
    decade = round(np.log10(horizon))
    return delta / (decade * (decade + 1))


def validate_steps(steps: ArrayLike) -> Floats:
    """Return `steps` as nonnegative floats, which unlike int64 can exceed 9e18."""
    step_counts = np.asarray(steps, dtype=np.float64)
    if not np.all(np.isfinite(step_counts) & (step_counts >= 0)):
        raise ValueError(f"steps must be finite and at least 0, got {steps!r}.")
    return step_counts
