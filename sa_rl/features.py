"""Feature maps for linear agents. Pass one as `features=`; it adapts to the observation space."""

import secrets
from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
from gymnasium import spaces

from sa_rl._jit import compile_cached
from sa_rl._util.arrays import copy_read_only
from sa_rl._util.types import Floats, Ints
from sa_rl._util.validation import validate_integer

MAX_FEATURE_COUNT = 10**8
_UNBOUNDED = 1e30  # Environments often declare an unbounded axis with the maximum float32.


class Encoder(NamedTuple):
    """A sparse feature map.

    Attributes:
        size: The total number of features.
        width: The number of features that `encode` returns for one observation.
        encode: A function from an observation to the indices and values of those features.
    """

    size: int
    width: int
    encode: Callable[[Any], tuple[Ints, Floats]]


class Features(ABC):
    """The base class of feature maps that are built once the observation space is known."""

    @abstractmethod
    def build_encoder(self, space: spaces.Space[Any]) -> Encoder:
        """Build the encoder for the observations in `space`."""

    def build_matrix(self, n_states: int) -> Any:
        """Build the (n_states, d) feature matrix, or return None to encode states one by one."""
        return None


@dataclass(frozen=True, eq=False)
class StateAggregation(Features):
    """One indicator feature for each group of states.

    Args:
        groups: The number of equal blocks of consecutive states, or the group of each state. On a
            `Box`, it is the number of cells along each axis.

    Raises:
        ValueError: If `groups` is a number but not a positive integer.
    """

    groups: int | Sequence[int] | Ints

    def __post_init__(self) -> None:
        if np.ndim(self.groups) == 0:
            object.__setattr__(self, "groups", validate_integer("groups", self.groups))
        else:
            groups = np.asarray(self.groups)
            # An array of objects, such as a pandas column of strings, cannot be saved.
            groups = np.array(groups.tolist()) if groups.dtype == object else groups
            object.__setattr__(self, "groups", copy_read_only(groups))

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state)
        self.__post_init__()

    def build_matrix(self, n_states: int) -> Any:
        from scipy import sparse

        if np.ndim(self.groups) == 0:
            count = min(validate_integer("groups", self.groups), n_states)
            columns = np.arange(n_states) * count // n_states
        elif np.shape(self.groups) == (n_states,):
            columns = np.unique(self.groups, return_inverse=True)[1]
        else:
            raise ValueError(
                f"groups must be a number, or give the group of each of the {n_states} states, "
                f"got shape {np.shape(self.groups)}."
            )
        return sparse.csr_array((np.ones(n_states), columns, np.arange(n_states + 1)))

    def build_encoder(self, space: spaces.Space[Any]) -> Encoder:
        return TileCoding(1, validate_integer("groups", self.groups)).build_encoder(space)


@dataclass(frozen=True)
class RandomFeatures(Features):
    """Gaussian features on a finite space, or random Fourier features on a `Box`.

    The squared norm of a feature vector is approximately 1.

    Args:
        n_features: The number of features.
        seed: The seed of the features. None draws one seed, which is saved with the agent.
        length_scale: The width of the Gaussian kernel that the Fourier features approximate, as a
            fraction of the length of each axis. An unbounded axis has the length 1.
        widest: The length from which an axis is treated as unbounded.

    Raises:
        ValueError: If `n_features` or `length_scale` is not positive.
    """

    n_features: int
    seed: int | None = 0
    length_scale: float = 0.2
    widest: float = _UNBOUNDED

    def __post_init__(self) -> None:
        object.__setattr__(self, "n_features", validate_integer("n_features", self.n_features))
        if self.seed is None:  # Drawn once, so that a loaded agent has the same features.
            object.__setattr__(self, "seed", secrets.randbits(52))
        elif np.ndim(self.seed):
            object.__setattr__(self, "seed", tuple(np.ravel(self.seed).tolist()))
        else:  # A Generator would give different features at each call.
            object.__setattr__(self, "seed", validate_integer("seed", self.seed, 0, 2**256))
        if not self.length_scale > 0:
            raise ValueError(f"length_scale must be positive, got {self.length_scale}.")

    def build_matrix(self, n_states: int) -> Floats:
        _validate_feature_count(n_states * self.n_features, "Use fewer features.")
        shape = n_states, self.n_features
        return np.random.default_rng(self.seed).normal(size=shape) / np.sqrt(self.n_features)

    def build_encoder(self, space: spaces.Space[Any]) -> Encoder:
        low, high = _get_bounds(space, type(self).__name__)
        extent = np.where((high > low) & (high - low < self.widest), high - low, 1.0)
        rng, size = np.random.default_rng(self.seed), self.n_features
        frequencies = rng.normal(size=(size, len(low))) / (self.length_scale * extent)
        phases, columns = rng.uniform(0, 2 * np.pi, size), np.arange(size)
        amplitude = np.sqrt(2 / size)

        def encode(observation: Any) -> tuple[Ints, Floats]:
            return columns, amplitude * np.cos(frequencies @ np.ravel(observation) + phases)

        return Encoder(size, size, encode)


@dataclass(frozen=True)
class TileCoding(Features):
    """Shifted grids over the observation space, with one indicator feature for each cell.

    An observation outside the bounds is clipped to them.

    Args:
        n_tilings: The number of grids.
        tiles: The number of cells along each axis.
        low: The lower bound of each axis. The default is that of the space.
        high: The upper bound of each axis. The default is that of the space.

    Raises:
        ValueError: If `n_tilings` or `tiles` is not a positive integer.
    """

    n_tilings: int = 8
    tiles: int = 8
    low: Sequence[float] | None = None
    high: Sequence[float] | None = None

    def __post_init__(self) -> None:
        for name in "n_tilings", "tiles":
            object.__setattr__(self, name, validate_integer(name, getattr(self, name)))
        for name in "low", "high":
            if (bounds := getattr(self, name)) is not None:
                object.__setattr__(self, name, tuple(np.ravel(bounds).tolist()))

    def build_encoder(self, space: spaces.Space[Any]) -> Encoder:
        low, high = _get_bounds(space, type(self).__name__)
        n_axes = len(low)
        low = low if self.low is None else np.array(self.low, float).ravel()
        high = high if self.high is None else np.array(self.high, float).ravel()
        if not (
            len(low) == len(high) == n_axes and np.all((low < high) & (high - low < _UNBOUNDED))
        ):
            raise ValueError(
                f"TileCoding requires finite bounds low < high on each of {n_axes} axes, got "
                f"low={low} and high={high}. Pass TileCoding(low=[...], high=[...])."
            )
        side = self.tiles + (self.n_tilings > 1)  # A shifted grid needs one more cell.
        size = self.n_tilings * side**n_axes
        _validate_feature_count(size, "Use fewer tiles, or RandomFeatures.")
        # Odd multiples of the shift prevent the grids from aligning along the diagonal.
        shifts = np.outer(np.arange(self.n_tilings), 2 * np.arange(n_axes) + 1) / self.n_tilings % 1
        grid = np.vstack([low, self.tiles / (high - low), shifts])
        ones, tiles = np.ones(self.n_tilings), self.tiles

        def encode(observation: Any) -> tuple[Ints, Floats]:
            return _compute_tile_indices(
                np.asarray(observation, float).reshape(n_axes), grid, tiles, side
            ), ones

        return Encoder(size, self.n_tilings, encode)


@compile_cached
def _compute_tile_indices(point: Floats, grid: Floats, tiles: int, side: int) -> Ints:
    """Return the feature index of `point` in each tiling.

    The rows of `grid` are the lower bounds, the scales and the offsets of each tiling.
    """
    columns = np.arange(len(grid) - 2)
    for axis in range(len(point)):
        position = (point[axis] - grid[0, axis]) * grid[1, axis]
        if np.isnan(position):
            raise ValueError("An observation is NaN. TileCoding requires a number on every axis.")
        position = min(max(position, 0.0), tiles - 1e-9)
        for tiling in range(len(columns)):
            # With millions of tiles, the margin of 1e-9 is lost to rounding.
            cell = min(int(position + grid[tiling + 2, axis]), side - 1)
            columns[tiling] = columns[tiling] * side + cell
    return columns


def _get_bounds(space: spaces.Space[Any], name: str) -> tuple[Floats, Floats]:
    if isinstance(space, spaces.Box):
        return space.low.astype(float).ravel(), space.high.astype(float).ravel()
    if isinstance(space, spaces.Discrete | spaces.MultiDiscrete):
        low = np.ravel(space.start).astype(float)
        return low, low + np.ravel(space.n if isinstance(space, spaces.Discrete) else space.nvec)
    raise ValueError(
        f"{name} requires a Box, Discrete or MultiDiscrete space, got {space}. "
        "Pass a function of the observation as features instead."
    )


def _validate_feature_count(count: int, remedy: str) -> None:
    if count > MAX_FEATURE_COUNT:
        raise ValueError(f"{count:,} features exceed the limit of {MAX_FEATURE_COUNT:,}. {remedy}")
