"""Compilation of the functions that Python calls, with a disk cache keyed by their code."""

import sys
from collections.abc import Callable
from contextlib import suppress
from functools import cached_property
from types import FunctionType
from typing import Any, cast

import numba

from sa_rl._jit.cache_key import compute_cache_key
from sa_rl._jit.disk_cache import DiskCache, compute_signature_key
from sa_rl._jit.kernels import JIT_OPTIONS
from sa_rl._jit.linking import WholeProgramCompiler


def compile_cached[Function: Callable[..., Any]](
    function: Function, variant: str = "", allocates: bool = True
) -> Function:
    """Compile `function` on first use, to run without the GIL, and cache it on disk if possible.

    Args:
        function: The function to compile. The kernels that it calls must already be defined,
            because the cache key covers their code.
        variant: Additional text for the cache key.
        allocates: False disables array allocation and reference counting, which makes both
            compilation and calls faster.
    """
    dependencies: set[FunctionType] = set()
    cache_key = compute_cache_key(function, variant, allocates, visited=dependencies)
    function.__qualname__ = f"{function.__name__}_{cache_key}"  # Names the symbols and the files.
    dispatcher = numba.njit(
        function, nogil=True, _nrt=allocates, pipeline_class=WholeProgramCompiler, **JIT_OPTIONS
    )
    # Loading from the cache imports each function's module, and code from `exec` has none.
    if all(dependency.__module__ in sys.modules for dependency in dependencies):
        with suppress(RuntimeError):  # Numba found no writable cache directory.
            dispatcher._cache = DiskCache(function)
    return cast(Function, dispatcher)


class EntryPoint:
    """A function to compile for exactly these types, without allocation and without type dispatch.

    Numba's dispatch costs more than an environment step, and confuses named tuples that have the
    same member types.

    Args:
        function: The function to compile.
        argument_types: The results of `sa_rl._jit.trees.infer_type`. Calls are not checked
            against them.
    """

    def __init__(self, function: Callable[..., Any], *argument_types: Any) -> None:
        variant = compute_signature_key(argument_types)
        self.dispatcher: Any = compile_cached(function, variant, allocates=False)
        self.argument_types = argument_types

    @cached_property
    def machine_code(self) -> Callable[..., Any]:
        """The compiled function, which is loaded or compiled on first access."""
        return cast(Callable[..., Any], self.dispatcher.compile(self.argument_types))


def compile_entry_point(function: Callable[..., Any], *argument_types: Any) -> Callable[..., Any]:
    """Return the machine code of `EntryPoint(function, *argument_types)`."""
    return EntryPoint(function, *argument_types).machine_code
