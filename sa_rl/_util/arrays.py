"""Read-only arrays, and validation of arrays that compiled code uses as indices."""

from typing import Any

import numpy as np
from numpy.typing import ArrayLike, DTypeLike, NDArray


class _ReadOnlyBuffer(np.ndarray):
    """The owner of a read-only copy's memory. Its type shows that no writable view exists."""


def copy_read_only(values: ArrayLike, dtype: DTypeLike | None = None) -> NDArray[Any]:
    """Return a C-contiguous read-only copy of `values`.

    A result of this function is returned unchanged, so that immutable objects can share memory.
    Any other read-only array is copied, because it may be a view of a writable one.
    """
    array = np.asarray(values)
    dtype = array.dtype if dtype is None else np.dtype(dtype)
    owner = array
    while isinstance(owner.base, np.ndarray):
        owner = owner.base
    if isinstance(owner, _ReadOnlyBuffer) and array.dtype == dtype and array.flags.c_contiguous:
        return array
    buffer = _ReadOnlyBuffer(array.shape, dtype)
    buffer[...] = array
    buffer.flags.writeable = False
    return buffer.view(np.ndarray)


def view_read_only[Scalar: np.generic](array: NDArray[Scalar]) -> NDArray[Scalar]:
    """Return a read-only view of `array`, without copying.

    Numba compiles a function separately for read-only and writable arguments. Passing every input
    through this function keeps that to one compilation.
    """
    view = array.view()
    view.flags.writeable = False
    return view


def validate_elements(name: str, array: NDArray[Any], valid: Any, requirement: str) -> None:
    """Raise a ValueError that names the first element of `array` for which `valid` is False."""
    if not np.all(valid):
        index = np.unravel_index(np.argmin(valid), array.shape)
        subscript = ", ".join(map(str, index))
        raise ValueError(f"{name}[{subscript}] is {array[index]}, but must be {requirement}.")


def validate_indices(name: str, array: NDArray[Any], stop: int, start: int = 0) -> None:
    """Raise a ValueError unless `array` holds integers in range(start, stop)."""
    if array.size == 0:
        return
    if array.dtype.kind not in "iu":
        raise ValueError(f"{name} must hold integers, got dtype {array.dtype}.")
    if int(array.min()) < start or int(array.max()) >= stop:
        valid = (array >= start) & (array < stop)
        validate_elements(name, array, valid, f"an integer from {start} to {stop - 1}")


def validate_offsets(name: str, offsets: NDArray[Any], row_count: int, item_count: int) -> None:
    """Raise a ValueError unless `offsets` splits `item_count` items into `row_count` CSR rows."""
    if offsets.shape != (row_count + 1,) or offsets.dtype.kind not in "iu":
        raise ValueError(
            f"{name} must hold {row_count + 1:,} integers, got shape {offsets.shape} and dtype "
            f"{offsets.dtype}."
        )
    if offsets[0] != 0 or offsets[-1] != item_count:
        raise ValueError(
            f"{name} must run from 0 to {item_count}, got {offsets[0]} to {offsets[-1]}."
        )
    is_sorted = np.append(True, offsets[1:] >= offsets[:-1])
    validate_elements(name, offsets, is_sorted, "at least the preceding offset")
