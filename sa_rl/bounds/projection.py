"""The periodic projection that gives an agent a known error bound after its large first steps."""

import dataclasses
import math
from dataclasses import dataclass

import numpy as np
from numpy.typing import ArrayLike

from sa_rl._util.types import Floats
from sa_rl.bounds.bound import Bound


@dataclass(frozen=True, eq=False)
class Projection:
    """An interval into which an agent moves its values at fixed steps, if any lies outside.

    A table is clipped entry by entry, and weights are scaled toward 0.

    Attributes:
        low: The lower end of the interval, at most 0.
        high: The upper end, at least 0.
        steps: The steps after which the values are checked, in increasing order.
    """

    low: float
    high: float
    steps: Floats

    def compute_margin(self, values: Floats) -> float:
        """Return the distance from `values` to the outside of the interval, negative if outside."""
        return float(min(values.min() - self.low, self.high - values.max()))

    def restrict_bound(self, bound: Bound, steps: ArrayLike) -> Bound:
        """Return a `bound` whose proof assumes no projection, as infinite from the first one on."""
        is_withdrawn = (np.asarray(steps) >= self.steps[0]) & np.isfinite(bound.value)
        if not is_withdrawn.any():
            return bound
        reason = (
            f"{bound.reason} From step {self.steps[0]:.0f} on it is infinite, because its proof "
            "does not cover the periodic projection that this agent applies under its default "
            "stepsize. Use the instance bound, or another stepsize."
        )
        value = np.where(is_withdrawn, math.inf, bound.value)
        informative = bound.informative & ~is_withdrawn
        result = Bound.from_values(bound.kind, value, informative, reason, bound.norm, bound.delta)
        return dataclasses.replace(result, informative_threshold=bound.informative_threshold)
