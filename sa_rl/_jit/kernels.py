"""Decorators that make a Python function callable from compiled code.

A kernel is inlined into its compiled caller, and remains an ordinary Python function as well.
"""

from collections.abc import Callable
from functools import cache
from typing import Any, cast

from numba import types
from numba.extending import overload, register_jitable

JIT_OPTIONS = {"error_model": "numpy", "no_cfunc_wrapper": True}
_INLINE_OPTIONS = JIT_OPTIONS | {"forceinline": True}


def kernel[Function: Callable[..., Any]](function: Function) -> Function:
    """Register `function` as a kernel, which the compiled training loop can call and inline.

    Args:
        function: A function that Numba can compile in nopython mode. It may call other kernels.

    Returns:
        The same function, which can still be called from Python. It is compiled on first use.
    """
    if _is_package_function(function):  # These may allocate only if their caller may.
        return cast(Function, register_jitable(**_INLINE_OPTIONS)(function))
    return register_allocating_kernel(function)


def register_allocating_kernel[Function: Callable[..., Any]](function: Function) -> Function:
    """Register a kernel that may allocate arrays, even in a loop without reference counting."""
    return cast(Function, register_jitable(**_INLINE_OPTIONS, _nrt=True)(function))


@cache
def allow_allocation[Function: Callable[..., Any]](function: Function) -> Function:
    """Wrap a user's `function` so that it may allocate arrays inside the training loop.

    Without the wrapper, a `numba.njit` function inherits the loop's lack of reference counting.
    """
    if _is_package_function(function):
        return function

    @register_allocating_kernel
    def call_function(*arguments: Any) -> Any:
        return function(*arguments)

    return cast(Function, call_function)


def register_overload[Function: Callable[..., Any]](
    select_implementation: Callable[..., Any],
) -> Callable[[Function], Function]:
    """Return a decorator for a kernel whose implementation depends on its argument types.

    Args:
        select_implementation: Maps the Numba types of the arguments to the function to compile.
    """

    def register_function(function: Function) -> Function:
        overload(function, jit_options=_INLINE_OPTIONS, strict=False)(select_implementation)
        vars(function)["jit_definition"] = select_implementation  # Part of the cache key.
        return function

    return register_function


def is_integer_type(numba_type: Any) -> bool:
    """Return whether an argument type, as `register_overload` passes it, is an integer type."""
    return isinstance(numba_type, types.Integer)


def _is_package_function(function: Callable[..., Any]) -> bool:
    return (function.__module__ or "").startswith("sa_rl.")
