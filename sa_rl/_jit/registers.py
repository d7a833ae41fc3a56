"""Arrays in the loop's stack frame, which the compiler can keep in registers.

The compiler must assume that any two heap arrays overlap. It therefore stores a counter at each
step and loads it again at the next, which takes as long as the rest of the step. An array in the
stack frame cannot overlap another one.
"""

from collections.abc import Callable, Iterator
from typing import Any

import numpy as np
from numba import types
from numba.core import cgutils
from numba.np.arrayobj import populate_array

from sa_rl._jit.codegen import increment_references, register_intrinsic
from sa_rl._util.types import Ints

FRAME_BUFFER_SIZE = 512


def keep_in_registers[Class: type](**lengths: int) -> Callable[[Class], Class]:
    """Return a class decorator that selects the fields of a named tuple for `copy_to_frame`.

    Args:
        lengths: The fixed length of each selected one-dimensional array, by field name.
    """

    def annotate_class(named_tuple: Class) -> Class:
        named_tuple._register_arrays = lengths  # type: ignore[attr-defined]
        return named_tuple

    return annotate_class


def _find_register_arrays(
    numba_type: Any, path: tuple[int, ...] = ()
) -> Iterator[tuple[list[int], Any, int]]:
    """Yield the index path, type and length of each array that `keep_in_registers` selected."""
    python_class = getattr(numba_type, "instance_class", None)
    for name, length in getattr(python_class, "_register_arrays", {}).items():
        index = numba_type.fields.index(name)
        yield [*path, index], numba_type[index], length
    if isinstance(numba_type, types.BaseTuple):
        for index, member_type in enumerate(numba_type):
            yield from _find_register_arrays(member_type, (*path, index))


def _emit_frame_array(context: Any, builder: Any, array_type: Any, length: int) -> Any:
    item_type = context.get_data_type(array_type.dtype)
    item_size = context.get_abi_sizeof(item_type)
    array = context.make_array(array_type)(context, builder)
    data = cgutils.alloca_once(builder, item_type, size=length)
    shape, strides = [cgutils.intp_t(length)], [cgutils.intp_t(item_size)]
    return populate_array(array, data, shape, strides, item_size, meminfo=None)


def _emit_copy(builder: Any, source: Any, target: Any, length: int) -> None:
    for index in range(length):
        item = builder.load(cgutils.gep(builder, source.data, index))
        builder.store(item, cgutils.gep(builder, target.data, index))


def _define_copy_to_frame(tree_type: Any) -> Any:
    def generate_code(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        (tree,) = arguments
        for path, array_type, length in _find_register_arrays(tree_type):
            member = builder.extract_value(tree, path)
            heap_array = context.make_array(array_type)(context, builder, member)
            frame_array = _emit_frame_array(context, builder, array_type, length)
            _emit_copy(builder, heap_array, frame_array, length)
            tree = builder.insert_value(tree, frame_array._getvalue(), path)
        increment_references(context, builder, tree_type, tree)
        return tree

    return tree_type(tree_type), generate_code


@register_intrinsic(_define_copy_to_frame)
def copy_to_frame[Tree](tree: Tree) -> Tree:
    """Return `tree` with stack copies of its selected arrays, valid until the caller returns."""
    return tree


def _define_copy_from_frame(tree_type: Any, _: Any) -> Any:
    def generate_code(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        # A target network shares the estimate's clock, and has an unchanged copy of it. In reverse
        # order, the estimate's updated copy is written last.
        for path, array_type, length in reversed(list(_find_register_arrays(tree_type))):
            frame_array, heap_array = (
                context.make_array(array_type)(context, builder, builder.extract_value(tree, path))
                for tree in arguments
            )
            _emit_copy(builder, frame_array, heap_array, length)
        return context.get_dummy_value()

    return types.void(tree_type, tree_type), generate_code


@register_intrinsic(_define_copy_from_frame)
def copy_from_frame[Tree](frame_tree: Tree, tree: Tree) -> None:
    """Write the arrays of `frame_tree`, the result of `copy_to_frame(tree)`, back to `tree`."""


def _define_frame_buffer() -> Any:
    buffer_type = types.uint64[::1]

    def generate_code(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        return _emit_frame_array(context, builder, buffer_type, FRAME_BUFFER_SIZE)._getvalue()

    return buffer_type(), generate_code


@register_intrinsic(_define_frame_buffer)
def allocate_frame_buffer() -> Ints:
    """Return `FRAME_BUFFER_SIZE` uninitialized uint64 values, valid until the caller returns."""
    return np.empty(FRAME_BUFFER_SIZE, np.uint64)
