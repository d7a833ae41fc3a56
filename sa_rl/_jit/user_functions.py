"""Conversion of a user's undecorated Python function to a kernel."""

import dis
import random
import sys
from collections.abc import Callable
from functools import partial
from types import CellType, FunctionType, ModuleType
from typing import Any, cast

import numba
import numpy as np
from numba.core.dispatcher import Dispatcher
from numba.core.errors import NumbaError, UnsupportedBytecodeError
from numba.extending import register_jitable

from sa_rl._jit.cache_key import collect_names, compute_cache_key

COMPILATION_ERRORS = NumbaError, UnsupportedBytecodeError
_KERNELS_BY_KEY: dict[str, Any] = {}


def is_convertible(function: object) -> bool:
    """Return whether `function` is a Python or Numba function, rather than another callable."""
    return isinstance(function, FunctionType | Dispatcher)


def convert_to_kernel(function: Callable[..., Any], **jit_options: Any) -> Callable[..., Any]:
    """Return a bounds-checked kernel copy of `function` and of the user's helpers that it calls."""
    # Compiled code freezes the globals that it reads, so a change to them needs a new copy.
    key = compute_cache_key(function, repr(jit_options))
    if key not in _KERNELS_BY_KEY:
        copier = _FunctionCopier(_get_package(function.__module__), key, jit_options)
        _KERNELS_BY_KEY[key] = copier.copy_function(function)
    return cast(Callable[..., Any], _KERNELS_BY_KEY[key])


def infer_result_type(kernel: Callable[..., Any], arguments: tuple[Any, ...]) -> Any:
    """Return the Numba type of `kernel(*arguments)`, or raise one of the `COMPILATION_ERRORS`."""
    argument_types = tuple(map(numba.typeof, arguments))
    dispatcher: Any = numba.njit(lambda arguments: kernel(*arguments))
    dispatcher.compile((numba.types.BaseTuple.from_types(argument_types),))
    return dispatcher.nopython_signatures[0].return_type


def find_global_generator_user(function: Callable[..., Any]) -> str | None:
    """Return the name of a function that `function` reaches and that uses a global generator."""
    functions: set[FunctionType] = set()
    compute_cache_key(function, visited=functions)
    for each in functions:
        closure = (cell.cell_contents for cell in each.__closure__ or ())
        namespace = each.__globals__ | dict(zip(each.__code__.co_freevars, closure, strict=True))
        value = None
        for instruction in dis.get_instructions(each):
            if instruction.opname in ("LOAD_GLOBAL", "LOAD_DEREF"):
                value = namespace.get(instruction.argval)
            elif instruction.opname == "LOAD_ATTR" and isinstance(value, ModuleType):
                value = getattr(value, instruction.argval, None)
            else:
                value = None
            if isinstance(getattr(value, "__self__", None), random.Random | np.random.RandomState):
                return each.__name__
    return None


def summarize_compilation_error(error: Exception) -> str:
    """Return the first informative line of one of the `COMPILATION_ERRORS`."""
    lines = (line for line in str(error).splitlines() if line.strip() and "nopython" not in line)
    return next(lines, "")[:300]


def _get_package(module_name: str | None) -> str:
    return (module_name or "").partition(".")[0]


class _FunctionCopier:
    """Copies functions, replacing each reference to a user's function with a kernel copy of it."""

    def __init__(self, package: str, key: str, jit_options: dict[str, Any]) -> None:
        self._package, self._key = package, key
        # Without bounds checks, an invalid index would cause a segmentation fault.
        self._options = {"boundscheck": True, "error_model": "numpy", "forceinline": True}
        self._options |= jit_options
        self._copies: dict[Any, Any] = {}

    def copy_function(self, original: Any) -> Any:
        if original in self._copies:
            return self._copies[original]
        self._copies[original] = original  # Only a Numba function can call itself.
        function = getattr(original, "py_func", original)
        namespace, names = dict(function.__globals__), collect_names(function.__code__)
        for name in namespace.keys() & names:
            namespace[name] = self._copy_reference(namespace[name], names)
        cells = function.__closure__ or ()
        closure = tuple(CellType(self._copy_reference(cell.cell_contents, names)) for cell in cells)
        copy = FunctionType(function.__code__, namespace, None, function.__defaults__, closure)
        # Cached machine code must not share a symbol with another version of the function.
        copy.__qualname__ = f"{function.__name__}_{self._key}"
        self._copies[original] = register_jitable(**self._options)(copy)
        return copy

    def _copy_reference(self, value: Any, names: list[str], parents: tuple[Any, ...] = ()) -> Any:
        if is_convertible(value) and self._is_user_module(value.__module__):
            return self.copy_function(value)
        if isinstance(value, ModuleType) and self._is_user_module(value.__name__):
            if value in parents:
                return value
            module = ModuleType(value.__name__)
            for name in filter(partial(hasattr, value), names):
                member = self._copy_reference(getattr(value, name), names, (*parents, value))
                setattr(module, name, member)
            return module
        return value

    def _is_user_module(self, name: str | None) -> bool:
        """Return whether the module `name` is user code rather than a library."""
        package = _get_package(name)
        path = getattr(sys.modules.get(package), "__file__", None) or ""
        is_library = package in {"sa_rl", *sys.stdlib_module_names} or "-packages" in path
        return package == self._package or not is_library
