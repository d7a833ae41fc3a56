"""Convert user input to arrays of one dtype, without changing any value."""

from collections.abc import Mapping
from copy import deepcopy
from typing import Any

import numpy as np

from sa_rl._util.types import Bools, Floats, Ints


def convert_to_floats(values: Any, name: str) -> Floats:
    """Return `values` as a float64 array. `name` identifies the argument in errors."""
    try:
        array = np.asarray(values)
        if array.dtype.kind not in "biufO":
            raise TypeError(f"found values of type {array.dtype}")
        return array.astype(np.float64, copy=False)
    except (TypeError, ValueError) as error:
        raise TypeError(f"{name} must be a regular array of real numbers ({error}).") from None


def convert_to_integers(values: Any, name: str) -> Ints:
    """Return `values` as an int64 array. Floats with integer values are accepted."""
    try:
        array = np.asarray(values)
    except ValueError as error:
        raise TypeError(f"{name} must be a regular array of integers ({error}).") from None
    if array.dtype.kind not in "biu":
        array = convert_to_floats(array, name)
        is_integer = (array == np.rint(array)) & (np.abs(array) < 2.0**53)
        if not is_integer.all():
            raise ValueError(f"{name} must hold integers, got {array[~is_integer].flat[0]}.")
    return array.astype(np.int64, copy=False)


def convert_to_booleans(values: Any, name: str) -> Bools:
    """Return `values` as a boolean array. The numbers 0 and 1 are accepted."""
    array = np.asarray(values)
    if array.dtype == bool:
        return array
    flags = array == 1
    is_valid = flags | (array == 0)
    if not is_valid.all():
        invalid_value = array[~is_valid].tolist()[0]
        raise ValueError(f"{name} must hold True and False, or 1 and 0, not {invalid_value!r}.")
    return np.asarray(flags)


def copy_column(column: Any, name: str) -> Any:
    """Return a copy of `column` that shares no memory with it, and whose arrays are read-only.

    A dict or a tuple of arrays is a batch with one column for each component of a space.
    """
    if isinstance(column, Mapping):
        return {key: copy_column(component, name) for key, component in column.items()}
    if _has_components(column):
        return tuple(copy_column(component, name) for component in column)
    if not hasattr(column, "__len__") or getattr(column, "ndim", 1) == 0:
        raise TypeError(f"{name} must be an array or a list, not {type(column).__name__}.")
    if hasattr(column, "__array__"):
        array = np.asarray(column).copy()
    elif (types := set(map(type, column))) and all(issubclass(t, int | np.integer) for t in types):
        array = np.array(column)
    else:
        array = np.fromiter(column, object, len(column))
    if array.dtype == object and not all(isinstance(x, str | int | float) for x in array.flat):
        # Spaces read composite elements from a list, which an array of objects would obscure.
        return deepcopy(array.tolist())
    array.flags.writeable = False
    return array


def _has_components(column: Any) -> bool:
    return (
        isinstance(column, tuple)
        and len(column) > 0
        and all(isinstance(part, np.ndarray) or _has_components(part) for part in column)
    )


def count_rows(column: Any) -> int:
    """Return the number of rows of `column`, a result of `copy_column`."""
    if isinstance(column, Mapping | tuple):
        return count_rows(next(iter(column.values())) if isinstance(column, Mapping) else column[0])
    return len(column)


def take_rows(column: Any, rows: Ints) -> Any:
    """Return the `rows` of `column`, a result of `copy_column`, in the same form."""
    if isinstance(column, Mapping):
        return {key: take_rows(component, rows) for key, component in column.items()}
    if isinstance(column, tuple):
        return tuple(take_rows(component, rows) for component in column)
    if isinstance(column, list):
        return [column[row] for row in rows.tolist()]
    array = column[rows]
    array.flags.writeable = False
    return array


def is_unit_sum(totals: Any, term_count: Any) -> Any:
    """Return whether `totals` equal 1, allowing for `term_count` terms rounded to six decimals."""
    return np.abs(totals - 1) <= np.minimum(1e-5 + 5e-7 * term_count, 1e-3)
