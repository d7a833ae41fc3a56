"""The user's specification of a stochastic approximation x ← x + α(F(x, Y) − x)."""

import math
from collections.abc import Callable
from dataclasses import KW_ONLY, dataclass, field
from numbers import Real
from typing import Any

import numpy as np

from sa_rl._util.types import Floats
from sa_rl._util.validation import validate_range
from sa_rl.sa.noise import Noise, validate_finite_array
from sa_rl.sa.norms import QuadraticNorm
from sa_rl.sa.operator import BoundedNoise, SubGaussianNoise
from sa_rl.sa.problem_norm import ProblemNorm, resolve_norm
from sa_rl.sa.stepsizes import Polynomial, Stepsize, convert_to_stepsize

_PROBE_COUNT = 64


@dataclass(frozen=True, eq=False)
class Problem:
    """The problem of finding x* with E F(x*, Y) = x*. A run requires only the first three
    arguments.

    Args:
        F: Maps a vector x and a noise value y to a vector or a tuple of floats. It may overwrite x
            and return it. It is compiled if Numba can compile it.
        noise: An `Independent`, `MarkovChain`, `Gaussian` or `Uniform` noise process.
        start: The initial iterate x_0.
        params: A tuple of numbers and arrays that is passed as F(x, y, params). Unlike the values
            in a closure, they can change without recompilation.
        root: The solution x*. It is computed if the noise is finite and `rate` is given.
        mean: A fast function for E F(x, Y), where x has shape (..., d).
        rate: One minus the contraction factor of the mean of F. In the Euclidean norm or that of a
            matrix, it may be any φ with ⟨x − x*, E F(x, Y) − x⟩ ≤ −φ‖x − x*‖².
        lipschitz: Λ, a Lipschitz constant of x ↦ F(x, y) − x that holds for every y.
        norm: "euclidean", "sup", "span", an `LpNorm`, a `WeightedSupNorm`, or the positive
            semidefinite matrix P of sqrt(xᵀPx). In a seminorm, the root and the errors are defined
            up to a vector whose seminorm is 0.
        noise_bound: A bound on F(x, Y) − E F(x, Y). The error bounds require it for continuous
            noise.
        stepsize: The default stepsize for runs of this problem.
        name: The name in reports and log directories.
        no_drift_reason: The reason that the bounds report if `rate` is None.

    Raises:
        TypeError: If `F`, `noise`, `params` or `noise_bound` has an invalid type.
        ValueError: If a shape or a constant is invalid, or only one of `rate` and `lipschitz` is
            given.
    """

    F: Callable[..., Any]
    noise: Noise
    start: Any
    _: KW_ONLY
    params: tuple[Any, ...] | None = None
    root: Any = None
    mean: Callable[[Floats], Floats] | None = None
    rate: float | None = None
    lipschitz: float | None = None
    norm: Any = "euclidean"
    noise_bound: BoundedNoise | SubGaussianNoise | None = None
    stepsize: float | Stepsize | None = None
    name: str = "SA"
    no_drift_reason: str = (
        "The problem states no drift. Give Problem a rate and a lipschitz constant, if the mean of "
        "F contracts or is dissipative."
    )
    resolved_norm: ProblemNorm = field(init=False, repr=False)

    def __post_init__(self) -> None:
        if not callable(self.F):
            raise TypeError(f"F must be a function of (x, y), got {self.F!r}.")
        if not isinstance(self.noise, Noise):
            raise TypeError(
                "noise must be sa_rl.sa.Independent, MarkovChain, Gaussian or Uniform, got "
                f"{self.noise!r}."
            )
        parameters = () if self.params is None else self.params
        if not (
            isinstance(parameters, tuple)
            and all(isinstance(p, Real | np.ndarray) for p in parameters)
        ):
            raise TypeError(f"params must be a tuple of numbers and arrays, got {self.params!r}.")
        object.__setattr__(self, "start", self._validate_vector("start", self.start))
        if self.root is not None:
            object.__setattr__(self, "root", self._validate_vector("root", self.root))
        self._check_constants()
        values = self.noise.values
        for y in values[:: math.ceil(len(values) / _PROBE_COUNT)]:
            self.compute_direction(self.start, y)

    @property
    def dimension(self) -> int:
        return int(np.size(self.start))

    def compute_direction(self, x: Floats, y: Any) -> Floats:
        """Return G(x, y) = F(x, y) − x from the uncompiled F, and validate the shape of F(x, y)."""
        image = self.F(x.copy(), y, *(() if self.params is None else (self.params,)))
        if np.shape(image) != x.shape:
            raise ValueError(
                f"F must return {len(x)} numbers, in an array or a tuple, but its result has shape "
                f"{np.shape(image)}."
            )
        return np.asarray(image, dtype=np.float64) - x

    def get_default_stepsize(self, polyak: bool) -> Stepsize:
        """Return the schedule a/(k + h) at step k, with a = 2/`rate` and a stable first value.

        With `polyak`, the exponent is 0.75, because averaging requires a slower decay.
        """
        if self.stepsize is not None:
            schedule = convert_to_stepsize(self.stepsize)
        elif self.rate is None or self.lipschitz is None:
            return Polynomial(1.0, 1.0, 0.75)
        else:
            is_contraction = not isinstance(self.resolved_norm.norm, QuadraticNorm)
            # This is far enough below the stability threshold 2φ/Λ² that the bounds are informative
            # early.
            initial_stepsize = (
                1 / max(self.lipschitz, 1.0)
                if is_contraction
                else self.rate / self.lipschitz**2 / 16
            )
            schedule = Polynomial(2 / self.rate, 2 / (self.rate * initial_stepsize), 1.0)
        if polyak and schedule.z == 1:
            return Polynomial(schedule.a / schedule.h**0.25, schedule.h, 0.75)
        return schedule

    def _validate_vector(self, name: str, numbers: Any) -> Floats:
        vector = np.atleast_1d(validate_finite_array(name, numbers))
        if vector.shape != (self.dimension,):
            raise ValueError(
                f"{name} must be a vector of {self.dimension} numbers, got shape {vector.shape}."
            )
        return vector

    def _check_constants(self) -> None:
        object.__setattr__(self, "resolved_norm", resolve_norm(self.norm, self.dimension))
        if (self.rate is None) != (self.lipschitz is None):
            raise ValueError(
                "rate and lipschitz go together, because the bounds require both: got "
                f"rate={self.rate} and lipschitz={self.lipschitz}."
            )
        if self.rate is not None:
            lipschitz = validate_range("lipschitz", self.lipschitz, 0, math.inf, exclusive=True)
            validate_range("rate", self.rate, 0, lipschitz * (1 + 1e-9), exclusive=True)
            if not isinstance(self.resolved_norm.norm, QuadraticNorm):
                validate_range("For a contraction, rate", self.rate, 0, 1)
        if not isinstance(self.noise_bound, BoundedNoise | SubGaussianNoise | None):
            raise TypeError(
                f"noise_bound must be BoundedNoise or SubGaussianNoise, got {self.noise_bound!r}."
            )
        for name, number in vars(self.noise_bound).items() if self.noise_bound else ():
            validate_range(f"noise_bound's {name}", number, 0, 1e100)
