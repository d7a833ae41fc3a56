"""Conversions between a user's integers, or tuples of them, and arrays of components."""

from typing import Any

import numpy as np
from numba import types
from numba.core import cgutils
from numba.core.errors import TypingError
from numba.np.unsafe.ndarray import to_fixed_tuple

from sa_rl._jit.codegen import register_intrinsic
from sa_rl._jit.kernels import register_overload

type Element = int | tuple[int, ...]

_INTEGER_TYPES = types.Integer, types.Boolean


def _list_member_types(numba_type: Any) -> list[Any]:
    return list(numba_type) if isinstance(numba_type, types.BaseTuple) else [numba_type]


def is_element_type(value_type: Any, template_type: Any) -> bool:
    """Return whether `value_type` has the form of `template_type`, and only integer members."""
    member_types = _list_member_types(value_type)
    return (
        isinstance(value_type, types.BaseTuple) == isinstance(template_type, types.BaseTuple)
        and len(member_types) == len(_list_member_types(template_type))
        and all(isinstance(each, _INTEGER_TYPES) for each in member_types)
    )


def _define_to_components(value_type: Any, template_type: Any) -> Any:
    if not is_element_type(value_type, template_type):
        raise TypingError(f"Expected integers in the form {template_type}, got {value_type}.")
    member_types, is_tuple = _list_member_types(value_type), isinstance(value_type, types.BaseTuple)
    result_type = types.UniTuple(types.int64, len(member_types))

    def generate_code(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        members = cgutils.unpack_tuple(builder, arguments[0]) if is_tuple else arguments[:1]
        typed_members = zip(members, member_types, strict=True)
        components = [context.cast(builder, *each, types.int64) for each in typed_members]
        return context.make_tuple(builder, result_type, components)

    return result_type(value_type, template_type), generate_code


@register_intrinsic(_define_to_components)
def convert_to_components(value: Any, template: Element) -> tuple[int, ...]:
    """Return the int64 components of `value`, which must have the form of `template`."""
    return tuple(map(int, np.atleast_1d(value)))


def _select_element_reader(table: Any, index: Any, starts: Any) -> Any:
    if not isinstance(starts, types.BaseTuple):
        return lambda table, index, starts: index + starts
    length = len(starts)
    return lambda table, index, starts: to_fixed_tuple(table[np.uint64(index)], length)


@register_overload(_select_element_reader)
def read_element(table: np.ndarray, index: int, starts: Element) -> Element:
    """Return row `index` of `table` as a tuple, or `index + starts` if `starts` is an integer."""
    return tuple(table[index].tolist()) if isinstance(starts, tuple) else index + starts
