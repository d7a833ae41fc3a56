"""The state of many learners as one tree of tuples and arrays, and one learner's view of it.

A template is the tree of one learner. Stacking templates shares each read-only array between all
learners, and gives each writable array the leading axes (run, agent), so that each has a copy.
"""

import math
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import numba
import numpy as np
from numba import types
from numba.core import cgutils
from numba.np.arrayobj import populate_array
from numpy.lib.stride_tricks import as_strided
from numpy.typing import DTypeLike

from sa_rl._jit.codegen import register_intrinsic
from sa_rl._util.arrays import view_read_only
from sa_rl._util.stored_keys import get_stored_keys

CACHE_LINE_SIZE = 64  # In bytes. Reading a vector that spans two lines takes twice as long.

type StackMemo = dict[int, tuple[np.ndarray, np.ndarray]]
"""Maps a template array's id to that array, which keeps the id unique, and to its stacked copy."""


def stack_trees(templates: Sequence[Any], n_runs: int, memo: StackMemo) -> Any:
    """Return one tree that holds `n_runs` copies of each agent's template.

    An array that appears twice is stacked once, also across calls that pass the same `memo`.

    Raises:
        ValueError: If the templates differ in an array's shape or in a scalar.
    """

    def stack_leaves(*leaves: Any) -> Any:
        first = leaves[0]
        if any(np.shape(leaf) != np.shape(first) for leaf in leaves):
            raise ValueError(
                "Federated agents may differ only in their behavior, got arrays of shapes "
                f"{[np.shape(leaf) for leaf in leaves]}."
            )
        if not isinstance(first, np.ndarray):
            if any(leaf != first for leaf in leaves):
                raise ValueError(f"Federated agents must have equal settings, got {leaves}.")
            return first
        if first.flags.writeable:
            if id(first) not in memo:
                memo[id(first)] = first, _copy_per_learner(leaves, n_runs)
            return memo[id(first)][1]
        if all(leaf is first or np.array_equal(leaf, first) for leaf in leaves):
            return first if first.flags.c_contiguous else share_array(first)
        per_agent = np.stack(leaves)
        return as_strided(per_agent, (n_runs, *per_agent.shape), (0, *per_agent.strides))

    return map_leaves(stack_leaves, *templates)


def share_array(array: np.ndarray) -> np.ndarray:
    """Mark an array in an update's parameters or memory as shared by all runs.

    Runs share read-only arrays. Each run gets its own copy of a writable array.

    Args:
        array: An array that the update only reads, such as a policy table.

    Returns:
        A read-only, C-contiguous view of `array`, or a copy if it is not contiguous.
    """
    return view_read_only(np.ascontiguousarray(array))


def copy_aligned(array: np.ndarray) -> np.ndarray:
    """Return a contiguous copy of `array` that starts on a cache line."""
    copy = _allocate_aligned(array.shape, array.dtype)
    copy[...] = array
    return copy


def _allocate_aligned(shape: tuple[int, ...], dtype: DTypeLike) -> np.ndarray:
    byte_count = math.prod(shape) * np.dtype(dtype).itemsize
    buffer = np.zeros(byte_count + CACHE_LINE_SIZE, np.uint8)
    return buffer[-buffer.ctypes.data % CACHE_LINE_SIZE :][:byte_count].view(dtype).reshape(shape)


def _copy_per_learner(leaves: Sequence[np.ndarray], n_runs: int) -> np.ndarray:
    first = leaves[0]
    # Padding between learners prevents false sharing between threads.
    padded_size = (first.nbytes // CACHE_LINE_SIZE + 3) * CACHE_LINE_SIZE
    buffer = _allocate_aligned((n_runs, len(leaves), padded_size), np.uint8)
    copies = buffer[..., : first.nbytes].view(first.dtype).reshape(*buffer.shape[:2], *first.shape)
    for agent, leaf in enumerate(leaves):
        if leaf.dtype.names or leaf.any():  # Zero pages cost no memory until they are written.
            copies[:, agent] = leaf
    return copies


def map_leaves(function: Callable[..., Any], *trees: Any) -> Any:
    """Return the tree that results from applying `function` to corresponding leaves of `trees`."""
    if not isinstance(trees[0], tuple):
        return function(*trees)
    members = [map_leaves(function, *branches) for branches in zip(*trees, strict=True)]
    return type(trees[0])(*members) if hasattr(trees[0], "_fields") else tuple(members)


def walk_tree(tree: Any, path: str = "") -> Iterator[tuple[str, Any]]:
    """Yield the dotted path of stored keys, and the value, of every tuple and leaf of `tree`."""
    yield path, tree
    if isinstance(tree, tuple):
        for name, member in zip(get_stored_keys(tree), tree, strict=True):
            yield from walk_tree(member, f"{path}.{name}" if path else str(name))


def is_stacked(leaf: Any) -> bool:
    """Return whether a leaf of a stacked tree has the leading axes (run, agent)."""
    return isinstance(leaf, np.ndarray) and leaf.flags.writeable


def infer_type(tree: Any) -> Any:
    """Return the Numba type of a stacked tree, which does not depend on the number of learners."""
    if isinstance(tree, tuple):
        return _build_tuple_type([infer_type(member) for member in tree], type(tree))
    leaf_type = numba.typeof(tree)
    return leaf_type.copy(layout="A") if is_stacked(tree) else leaf_type


def _build_tuple_type(members: list[Any], python_class: type) -> Any:
    return types.BaseTuple.from_types(members, None if python_class is tuple else python_class)


def _infer_view_type(tree_type: Any) -> Any:
    if isinstance(tree_type, types.BaseTuple):
        members = [_infer_view_type(member) for member in tree_type]
        return _build_tuple_type(members, getattr(tree_type, "instance_class", tuple))
    if isinstance(tree_type, types.Array) and tree_type.mutable:
        return tree_type.copy(ndim=tree_type.ndim - 2, layout="C")
    return tree_type


def _emit_view(context: Any, builder: Any, tree_type: Any, tree: Any, indices: Any) -> Any:
    if isinstance(tree_type, types.BaseTuple):
        members = zip(tree_type, cgutils.unpack_tuple(builder, tree, len(tree_type)), strict=True)
        views = [_emit_view(context, builder, *member, indices) for member in members]
        return context.make_tuple(builder, _infer_view_type(tree_type), views)
    if not isinstance(tree_type, types.Array):
        return tree
    array = context.make_array(tree_type)(context, builder, tree)
    shape = cgutils.unpack_tuple(builder, array.shape)
    strides = cgutils.unpack_tuple(builder, array.strides)
    data, axis_count = array.data, 2 if tree_type.mutable else 0
    for index, stride in zip(indices[:axis_count], strides, strict=False):
        data = cgutils.pointer_add(builder, data, builder.mul(index, stride))
    view = context.make_array(_infer_view_type(tree_type))(context, builder)
    # The view has no reference count, which would cost ten steps. The caller keeps `tree` alive.
    populate_array(view, data, shape[axis_count:], strides[axis_count:], array.itemsize, None)
    return view._getvalue()


def _define_learner_view(tree_type: Any, *_: Any) -> Any:
    def generate_code(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        return _emit_view(context, builder, tree_type, arguments[0], arguments[1:])

    return _infer_view_type(tree_type)(tree_type, types.intp, types.intp), generate_code


@register_intrinsic(_define_learner_view)
def get_learner_view(tree: Any, run: int, agent: int) -> Any:
    """Return a view of the stacked `tree` for the learner at index (`run`, `agent`)."""
    return map_leaves(lambda leaf: leaf[run, agent] if is_stacked(leaf) else leaf, tree)
