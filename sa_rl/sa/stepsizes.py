"""Stepsize schedules of the form a / (count + h)^z, which differ in what they count."""

import math
from dataclasses import dataclass
from numbers import Real
from typing import ClassVar

import numpy as np
from numpy.typing import ArrayLike

from sa_rl._util.types import Floats
from sa_rl._util.validation import validate_real


@dataclass(frozen=True)
class Stepsize:
    """The base class of the schedules a / (count + h)^z. Use `Polynomial` or `PerVisit`.

    Args:
        a: The positive numerator.
        h: The positive offset of the count.
        z: The exponent, in [0, 1]. With z=0 the stepsize is the constant a.

    Raises:
        TypeError: If a parameter is not a real number.
        ValueError: If a parameter is out of range.
    """

    a: float
    h: float = 1.0
    z: float = 1.0

    counts_visits: ClassVar[bool] = False

    def __post_init__(self) -> None:
        for name in ("a", "h", "z"):
            number = validate_real(f"The stepsize's {name}", getattr(self, name))
            object.__setattr__(self, name, number)
        if not 0 < self.a < math.inf:
            raise ValueError(f"A stepsize must be positive and finite, got a={self.a}.")
        if not 0 <= self.z <= 1:
            raise ValueError(f"The stepsize's exponent z must lie in [0, 1], got z={self.z}.")
        if not (0 < self.h < math.inf or self.h == self.z == 0):
            raise ValueError(
                "The stepsize's offset h must be positive, because counts start at 0, got "
                f"h={self.h}."
            )

    @property
    def is_constant(self) -> bool:
        return self.z == 0

    @property
    def is_global(self) -> bool:
        """Whether every entry has the same stepsize at each update."""
        return self.is_constant or not self.counts_visits

    def __call__(self, count: ArrayLike) -> Floats:
        """Return the stepsize after `count` earlier updates or visits."""
        return self.a / (np.asarray(count, dtype=np.float64) + self.h) ** self.z

    def __str__(self) -> str:
        if self.is_constant:
            return f"{self.a:.4g}"
        return f"{type(self).__name__}({self.a:.4g}, {self.h:.4g}, {self.z:.4g})"


class Polynomial(Stepsize):
    """The schedule a / (k + h)^z, where k counts all earlier updates.

    Args:
        a: The positive numerator.
        h: The positive offset of the update count.
        z: The exponent, in [0, 1].

    Raises:
        ValueError: If a parameter is out of range.
    """


class PerVisit(Stepsize):
    """The schedule a / (n + h)^z, where n counts the earlier updates of the same entry.

    Args:
        a: The positive numerator.
        h: The positive offset of the visit count.
        z: The exponent, in [0, 1].

    Raises:
        ValueError: If a parameter is out of range.
    """

    counts_visits = True


def convert_to_stepsize(stepsize: float | Stepsize) -> Stepsize:
    """Return `stepsize` as a schedule. A number becomes a constant schedule."""
    if isinstance(stepsize, Stepsize):
        return stepsize
    if isinstance(stepsize, bool) or not isinstance(stepsize, Real):
        raise TypeError(
            "stepsize must be a number, sa_rl.Polynomial(a, h, z) or sa_rl.PerVisit(a, h, z), "
            f"got {stepsize!r}."
        )
    return Polynomial(float(stepsize), 1.0, 0.0)
