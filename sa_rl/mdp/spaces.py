"""Map the elements of finite Gymnasium spaces to consecutive indices.

A composite space uses mixed-radix numbering, in which the last component changes fastest.
"""

import math
from abc import ABC, abstractmethod
from bisect import bisect
from collections.abc import Hashable, Mapping, Sequence
from itertools import accumulate, product
from typing import Any

import numpy as np
from gymnasium import spaces

from sa_rl._util.types import Ints
from sa_rl.mdp.columns import convert_to_integers
from sa_rl.mdp.limits import MAX_PAIRS, TooLarge


class NotFinite(TypeError):
    """The error for a space whose elements cannot be enumerated."""


class SpaceIndex(ABC):
    """A one-to-one map between a space's elements and 0, ..., size − 1."""

    space: spaces.Space[Any]
    size: int
    _parts: Sequence[tuple[Any, SpaceIndex]] = ()

    @property
    def subspaces(self) -> Sequence[tuple[Any, SpaceIndex]]:
        """The key and the index of each subspace of a `Tuple`, `Dict` or `OneOf`."""
        return self._parts

    @property
    def component_sizes(self) -> list[int]:
        """The number of values of each scalar component. Their product is `size`."""
        return [self.size]

    @abstractmethod
    def index(self, element: Any) -> int:
        """Return the index of `element`, or raise a ValueError if it is not in the space."""

    @abstractmethod
    def get_indices(self, elements: Any) -> Ints:
        """Return the int64 indices of a sequence of elements, or of a batch from `get_elements`."""

    @abstractmethod
    def get_element(self, index: int) -> Any:
        """Return the element at `index`, in the form that `env.step` takes."""

    @abstractmethod
    def get_elements(self, indices: Ints) -> Any:
        """Return the batch of elements at `indices`: an array, or a tuple or dict of batches."""

    @abstractmethod
    def is_batch(self, value: Any) -> bool:
        """Return whether `value` is a batch of elements, as opposed to a single element."""

    @abstractmethod
    def list_labels(self) -> Sequence[Hashable]:
        """Return every element in a hashable and printable form: an integer or a tuple."""

    def _build_error(self, element: Any) -> ValueError:
        return build_membership_error(element, self.space)


def build_membership_error(element: Any, space: spaces.Space[Any]) -> ValueError:
    """Build the error for a value that is not in a space.

    Args:
        element: The invalid value.
        space: The space that should contain it.

    Returns:
        The error, with the remedy if `element` is None.
    """
    message = f"{element!r} is not an element of {space}."
    if element is None:
        message += (
            " If the environment returned None as an observation, make reset and step return an "
            "element of observation_space. The step that terminates an episode needs one too, "
            "and any element is valid there."
        )
    return ValueError(message)


def is_categorical(space: spaces.Space[Any]) -> bool:
    """Return whether a space consists only of `Discrete`, `MultiDiscrete` and `MultiBinary`.

    Args:
        space: Any space. `Tuple` and `Dict` are searched recursively.

    Returns:
        False if it contains any other space, such as an integer `Box`.
    """
    if isinstance(space, spaces.Tuple | spaces.Dict):
        return all(is_categorical(member) for _, member in _list_subspaces(space))
    return isinstance(space, spaces.Discrete | spaces.MultiDiscrete | spaces.MultiBinary)


def index_space(space: spaces.Space[Any]) -> SpaceIndex:
    """Number the elements of a finite space, without allocating a table.

    Args:
        space: A `Discrete`, `MultiDiscrete`, `MultiBinary` or bounded integer or boolean `Box`
            space, or a `Tuple`, `Dict` or `OneOf` of them.

    Returns:
        The index of `space`.

    Raises:
        NotFinite: If `space` is of another type.
        TooLarge: If it has more than `MAX_PAIRS` elements.
    """
    digits = _compute_log10_size(space)
    if digits > math.log10(MAX_PAIRS) + 1e-12:
        raise TooLarge(
            f"A {type(space).__name__} space of about 10^{digits:.1f} elements is too large to "
            f"tabulate: the limit is {MAX_PAIRS:,} state-action pairs."
        )
    if isinstance(space, spaces.Discrete):
        return _DiscreteIndex(space)
    if isinstance(space, spaces.MultiDiscrete):
        return _ArrayIndex(space, space.nvec, space.start)
    if isinstance(space, spaces.MultiBinary):
        return _ArrayIndex(space, np.full(space.shape, 2), np.zeros(space.shape, dtype=int))
    if isinstance(space, spaces.Box):
        low, high = space.low.astype(np.int64), space.high.astype(np.int64)
        return _ArrayIndex(space, np.asarray(high - low + 1), low)
    return _OneOfIndex(space) if isinstance(space, spaces.OneOf) else _ProductIndex(space)


def _list_subspaces(space: Any) -> list[tuple[Any, spaces.Space[Any]]]:
    return list(space.spaces.items() if isinstance(space, spaces.Dict) else enumerate(space.spaces))


def _compute_log10_size(space: spaces.Space[Any]) -> float:
    if isinstance(space, spaces.Discrete):
        return math.log10(space.n)
    if isinstance(space, spaces.MultiDiscrete):
        return float(np.log10(space.nvec, dtype=float).sum())
    if isinstance(space, spaces.MultiBinary):
        return math.prod(space.shape) * math.log10(2)
    if isinstance(space, spaces.Box) and space.low.dtype.kind in "biu" and space.is_bounded():
        return float(np.log10(space.high.astype(float) - space.low.astype(float) + 1).sum())
    if isinstance(space, spaces.Tuple | spaces.Dict):
        return sum(_compute_log10_size(member) for _, member in _list_subspaces(space))
    if isinstance(space, spaces.OneOf):
        log_sizes = [_compute_log10_size(member) * math.log(10) for member in space.spaces]
        return float(np.logaddexp.reduce(log_sizes)) / math.log(10)
    raise NotFinite(
        f"A {type(space).__name__} space cannot be tabulated; Discrete, MultiDiscrete, MultiBinary "
        "and a bounded Box of an integer dtype can, and a Tuple, Dict or OneOf of them."
    )


class _DiscreteIndex(SpaceIndex):
    def __init__(self, space: spaces.Discrete) -> None:
        self.space, self.size, self._start = space, int(space.n), int(space.start)

    def index(self, element: Any) -> int:
        try:
            value = int(element)
        except TypeError, ValueError, OverflowError:
            raise self._build_error(element) from None
        if value != element or not 0 <= value - self._start < self.size:
            raise self._build_error(element)
        return value - self._start

    def get_indices(self, elements: Any) -> Ints:
        values = convert_to_integers(elements, f"Elements of {self.space}")
        if values.size != len(np.atleast_1d(values)):
            raise ValueError(f"An array of shape {values.shape} is not a batch of {self.space}.")
        indices = values.ravel() - self._start
        is_out_of_range = indices.view(np.uint64) >= self.size
        if is_out_of_range.any():
            raise self._build_error(int(values.flat[is_out_of_range.argmax()]))
        return indices

    def get_element(self, index: int) -> int:
        return int(index) + self._start

    def get_elements(self, indices: Ints) -> Ints:
        return np.asarray(indices, dtype=np.int64) + self._start

    def is_batch(self, value: Any) -> bool:
        return np.ndim(value) > 0

    def list_labels(self) -> range:
        return range(self._start, self._start + self.size)


class _ArrayIndex(SpaceIndex):
    """The index of a `MultiDiscrete`, `MultiBinary` or integer `Box` space."""

    def __init__(self, space: spaces.Space[Any], sizes: Ints, starts: Ints) -> None:
        self.space, self._shape = space, sizes.shape
        self._sizes, self._starts = sizes.ravel().astype(np.int64), starts.ravel().astype(np.int64)
        self._digits = list(zip(self._sizes.tolist(), self._starts.tolist(), strict=True))
        self.size = int(self._sizes.prod())
        self._strides = self.size // np.cumprod(self._sizes)

    @property
    def component_sizes(self) -> list[int]:
        return self._sizes.tolist()

    def index(self, element: Any) -> int:
        try:
            array = np.asarray(element)
        except ValueError:
            raise self._build_error(element) from None
        if array.shape != self._shape or array.dtype.kind not in "biuf":
            raise self._build_error(element)
        index = 0
        for value, (size, start) in zip(array.ravel().tolist(), self._digits, strict=True):
            if not 0 <= value - start < size or value % 1:
                raise self._build_error(element)
            index = index * size + value - start
        return int(index)

    def get_indices(self, elements: Any) -> Ints:
        values = convert_to_integers(elements, f"Elements of {self.space}")
        if values.size and values.shape[1:] != self._shape:
            raise ValueError(f"An array of shape {values.shape} is not a batch of {self.space}.")
        digits = values.reshape(-1, len(self._sizes)) - self._starts
        is_out_of_range = (digits < 0) | (digits >= self._sizes)
        if is_out_of_range.any():
            raise self._build_error(values[is_out_of_range.any(axis=1).argmax()].tolist())
        return digits @ self._strides

    def get_element(self, index: int) -> Ints:
        digits = index // self._strides % self._sizes + self._starts
        return digits.astype(self.space.dtype).reshape(self._shape)

    def get_elements(self, indices: Ints) -> Ints:
        digits = np.asarray(indices)[:, None] // self._strides % self._sizes + self._starts
        return digits.astype(self.space.dtype).reshape(-1, *self._shape)

    def is_batch(self, value: Any) -> bool:
        return np.ndim(value) > len(self._shape)

    def list_labels(self) -> list[Hashable]:
        return list(
            map(tuple, self.get_elements(np.arange(self.size)).reshape(self.size, -1).tolist())
        )


class _ProductIndex(SpaceIndex):
    """The index of a `Dict` space, or of a `Tuple` space, whose keys are positions."""

    def __init__(self, space: Any) -> None:
        self.space, self._is_dict = space, isinstance(space, spaces.Dict)
        self._parts = [(key, index_space(member)) for key, member in _list_subspaces(space)]
        self.size = math.prod(part.size for _, part in self._parts)

    @property
    def component_sizes(self) -> list[int]:
        return [size for _, part in self._parts for size in part.component_sizes]

    def index(self, element: Any) -> int:
        index = 0
        try:
            if len(element) == len(self._parts):
                for key, part in self._parts:
                    index = index * part.size + part.index(element[key])
                return index
        except TypeError, LookupError, ValueError:
            pass
        raise self._build_error(element)

    def get_indices(self, elements: Any) -> Ints:
        is_stacked = self._is_stacked(elements)
        try:
            lengths = {len(elements)} if is_stacked else set(map(len, elements))
            if lengths - {len(self._parts)}:
                raise LookupError(f"expected {len(self._parts)} components, got lengths {lengths}")
            columns = [
                part.get_indices(
                    elements[key] if is_stacked else [element[key] for element in elements]
                )
                for key, part in self._parts
            ]
        except (TypeError, LookupError) as error:
            raise ValueError(
                f"The batch does not contain elements of {self.space}: {error}."
            ) from None
        if len(set(map(len, columns))) > 1:
            raise ValueError(
                f"The components of this batch of {self.space} differ in length: "
                f"got the lengths {[len(column) for column in columns]}."
            )
        sizes = [part.size for _, part in self._parts]
        return np.ravel_multi_index(tuple(columns), sizes).astype(np.int64, copy=False)

    def get_element(self, index: int) -> Any:
        return self._join_components(
            [part.get_element(digit) for part, digit in self._split_index(index)]
        )

    def get_elements(self, indices: Ints) -> Any:
        return self._join_components(
            [part.get_elements(digit) for part, digit in self._split_index(indices)]
        )

    def is_batch(self, value: Any) -> bool:
        if isinstance(value, Mapping) != self._is_dict:
            return not isinstance(value, Mapping) and np.iterable(value)
        key, part = self._parts[0]
        try:
            return part.is_batch(value[key])
        except TypeError, LookupError:
            return False
        except ValueError:  # The components are ragged, so value[key] is a complete element.
            return True

    def list_labels(self) -> list[Hashable]:
        return list(product(*(part.list_labels() for _, part in self._parts)))

    def _is_stacked(self, value: Any) -> bool:
        """Return whether `value` has one batch per component, not one item per element."""
        if self._is_dict:
            return isinstance(value, Mapping)
        return isinstance(value, tuple) and all(
            part._is_stacked(batch)
            if isinstance(part, _ProductIndex)
            else isinstance(batch, np.ndarray)
            for (_, part), batch in zip(self._parts, value, strict=False)
        )

    def _split_index(self, index: Any) -> list[tuple[SpaceIndex, Any]]:
        digits = []
        for _, part in reversed(self._parts):
            index, digit = divmod(index, part.size)
            digits.append((part, digit))
        return digits[::-1]

    def _join_components(self, values: list[Any]) -> Any:
        if self._is_dict:
            return {key: value for (key, _), value in zip(self._parts, values, strict=True)}
        return tuple(values)


class _OneOfIndex(SpaceIndex):
    """The index of a `OneOf` space, which numbers the elements of each subspace in turn."""

    def __init__(self, space: Any) -> None:
        self.space = space
        self._parts = [(key, index_space(member)) for key, member in _list_subspaces(space)]
        *self._offsets, self.size = accumulate((part.size for _, part in self._parts), initial=0)
        self._keys = _DiscreteIndex(spaces.Discrete(len(self._parts)))

    def index(self, element: Any) -> int:
        try:
            key, value = element
            key = self._keys.index(key)
            return self._offsets[key] + self._parts[key][1].index(value)
        except TypeError, ValueError:
            raise self._build_error(element) from None

    def get_indices(self, elements: Any) -> Ints:
        return np.fromiter(map(self.index, elements), np.int64)

    def get_element(self, index: int) -> tuple[int, Any]:
        key = bisect(self._offsets, index) - 1
        return key, self._parts[key][1].get_element(index - self._offsets[key])

    def get_elements(self, indices: Ints) -> np.ndarray:
        return np.fromiter(map(self.get_element, indices), object)

    def is_batch(self, value: Any) -> bool:
        return np.iterable(value) and np.iterable(next(iter(value), ()))

    def list_labels(self) -> list[Hashable]:
        return [(key, label) for key, part in self._parts for label in part.list_labels()]
