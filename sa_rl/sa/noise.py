"""The noise processes Y_k that drive a `Problem`."""

from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np
from numpy.typing import ArrayLike, NDArray

from sa_rl._util.types import Floats
from sa_rl._util.validation import validate_integer, validate_range

_QUADRATURE_PAIR_COUNT = 32


class Independent:
    """Independent draws from a finite set of values.

    Args:
        values: An array whose rows are the values, or an integer n for the indices 0 to n − 1.
        probabilities: The probability of each value. The default is uniform.

    Raises:
        TypeError: If an argument is not numeric.
        ValueError: If a value is not finite, or `probabilities` is not a distribution.
    """

    def __init__(self, values: ArrayLike, probabilities: ArrayLike | None = None) -> None:
        self.values = _validate_values(values)
        size = len(self.values)
        uniform = np.full(size, 1 / size)
        self.distribution = _validate_distribution(
            "probabilities", uniform if probabilities is None else probabilities, size
        )


class MarkovChain:
    """Noise that is a function of the state of a finite Markov chain, which may be periodic.

    Args:
        transitions: The dense or sparse transition matrix.
        values: An array with one row for each state. By default the noise is the state's index.
        start: The initial state, or its distribution.

    Raises:
        TypeError: If an argument is not numeric.
        ValueError: If the shapes disagree, or `start` or a row of `transitions` is not a
            distribution.
    """

    def __init__(
        self, transitions: Any, values: ArrayLike | None = None, start: int | ArrayLike = 0
    ) -> None:
        rows = validate_finite_array(
            "transitions", getattr(transitions, "toarray", lambda: transitions)()
        )
        if rows.ndim != 2 or rows.shape[0] != rows.shape[1]:
            raise ValueError(f"transitions must be a square matrix, got shape {rows.shape}.")
        size = len(rows)
        self.transitions = np.array(
            [
                _validate_distribution(f"Row {state} of transitions", row, size)
                for state, row in enumerate(rows)
            ]
        )
        self.values = _validate_values(size if values is None else values)
        if len(self.values) != size:
            raise ValueError(
                f"The chain has {size} states, but values has {len(self.values)} rows."
            )
        if np.ndim(start) == 0:
            start = np.arange(size) == validate_integer("start", start, 0, size - 1)
        self.start = _validate_distribution("start", start, size)

    @cached_property
    def distribution(self) -> Floats:
        """The stationary distribution."""
        from sa_rl.sa.markov import compute_stationary_distribution  # SciPy is slow to import.

        return compute_stationary_distribution(self.transitions)


@dataclass(frozen=True)
class _ContinuousNoise:
    dimension: int = 1
    scale: float = 1.0

    def __post_init__(self) -> None:
        object.__setattr__(self, "dimension", validate_integer("dimension", self.dimension))
        object.__setattr__(self, "scale", validate_range("scale", self.scale, 0, 1e100))

    def draw_samples(self, count: int) -> Floats:
        """Return `count` draws from a fixed seed and their negatives, so that the mean is exact."""
        half = self.scale * self._draw_standard(np.random.default_rng(0), (count, self.dimension))
        return freeze_array(np.concatenate([half, -half]))

    @cached_property
    def values(self) -> Floats:
        """A small sample that replaces the distribution when a mean is estimated."""
        return self.draw_samples(_QUADRATURE_PAIR_COUNT)

    @property
    def distribution(self) -> Floats:
        return np.full(len(self.values), 1 / len(self.values))

    def _draw_standard(self, generator: np.random.Generator, shape: tuple[int, int]) -> Floats:
        raise NotImplementedError


class Gaussian(_ContinuousNoise):
    """Independent vectors of normal random variables with mean 0.

    Args:
        dimension: The length of each vector.
        scale: The standard deviation of each coordinate.

    Raises:
        ValueError: If `dimension` is below 1 or `scale` is negative.
    """

    def _draw_standard(self, generator: np.random.Generator, shape: tuple[int, int]) -> Floats:
        return generator.standard_normal(shape)


class Uniform(_ContinuousNoise):
    """Independent vectors of uniform random variables with mean 0.

    Args:
        dimension: The length of each vector.
        scale: Each coordinate is uniform on [−scale, scale].

    Raises:
        ValueError: If `dimension` is below 1 or `scale` is negative.
    """

    def _draw_standard(self, generator: np.random.Generator, shape: tuple[int, int]) -> Floats:
        return generator.uniform(-1.0, 1.0, shape)


# This is not a `type` statement, because `isinstance` must accept it.
Noise = Independent | MarkovChain | Gaussian | Uniform


def validate_finite_array(name: str, numbers: Any) -> Floats:
    """Return a read-only float copy of `numbers`, which must be finite and nonempty."""
    try:
        array = np.array(numbers, dtype=np.float64, order="C")
    except TypeError, ValueError:
        raise TypeError(f"{name} must be an array of numbers, got {numbers!r}.") from None
    if array.size == 0 or not np.isfinite(array).all():
        raise ValueError(f"{name} must hold finite numbers, and at least one, got {array!r}.")
    return freeze_array(array)


def freeze_array(array: NDArray[Any]) -> NDArray[Any]:
    array.flags.writeable = False
    return array


def _validate_values(values: Any) -> NDArray[Any]:
    if np.ndim(values) == 0:
        return freeze_array(
            np.arange(validate_integer("The number of values", values, maximum=2**31))
        )
    numbers = validate_finite_array("values", values)
    # Integer values keep an integer dtype, so that F can use them as indices.
    is_integer = np.asarray(values).dtype.kind in "iu"
    return freeze_array(np.array(values, dtype=np.int64, order="C")) if is_integer else numbers


def _validate_distribution(name: str, probabilities: Any, size: int) -> Floats:
    vector = validate_finite_array(name, probabilities)
    if vector.shape != (size,) or vector.min() < 0 or abs(vector.sum() - 1) > 1e-5:
        raise ValueError(
            f"{name} must be {size} probabilities that sum to 1, got shape {vector.shape}, minimum "
            f"{vector.min():g} and sum {vector.sum():g}."
        )
    return vector / vector.sum()
