"""The key of a compiled function in the disk cache.

Numba checks only the file that defines a function, so it would load stale code after an edit to a
kernel in another file. This key is a hash of all the code and constants that a function reaches.
"""

import hashlib
from collections.abc import Iterator
from enum import EnumType
from types import CodeType, FunctionType, ModuleType
from typing import Any

import numpy as np

# Their code changes only with their version, which Numba's cache or the key records.
_LIBRARIES = {"builtins", "llvmlite", "math", "numba", "numpy", "scipy", "typing"}
_CLASS_ATTRIBUTES = "_fields", "_field_defaults", "_register_arrays"


def compute_cache_key(*roots: object, visited: set[FunctionType] | None = None) -> str:
    """Return a hash of the code and constants of `roots`, and of everything that they refer to.

    Args:
        roots: The functions, classes and constants to hash.
        visited: An empty set that receives the functions whose code was hashed.
    """
    digest = hashlib.sha256(np.__version__.encode())
    for token in _serialize_object(roots, set() if visited is None else visited):
        digest.update(token.encode() + b"\0")
    return digest.hexdigest()[:20]


def _serialize_object(item: Any, visited: set[FunctionType]) -> Iterator[str]:
    # Numba's dispatchers, ufuncs and intrinsics wrap the Python function that defines them.
    if type(item).__module__.startswith("numba."):
        item = getattr(item, "_dispatcher", item)
        item = getattr(item, "py_func", None) or getattr(item, "_defn", item)
    if isinstance(item, FunctionType):
        yield f"{item.__module__}.{item.__name__}"
        if item not in visited and not _is_library(item.__module__):
            visited.add(item)
            definition = item.__code__, item.__defaults__, vars(item).get("jit_definition")
            yield from _serialize_object((*definition, *_find_references(item)), visited)
    elif isinstance(item, CodeType):
        yield item.co_code.hex()
        yield from _serialize_object((item.co_names, item.co_consts), visited)
    elif isinstance(item, tuple):
        yield f"tuple of {len(item)} {getattr(item, '_fields', '')}"
        for member in item:
            yield from _serialize_object(member, visited)
    elif isinstance(item, np.ndarray):
        yield f"{item.dtype}{item.shape}{hashlib.sha256(item.tobytes()).hexdigest()}"
    elif isinstance(item, EnumType):
        yield repr(dict(item.__members__))
    elif isinstance(item, type):
        attributes = [getattr(item, name, "") for name in _CLASS_ATTRIBUTES]
        yield f"{item.__module__}.{item.__qualname__}{attributes}"
    elif isinstance(item, frozenset):
        yield repr(sorted(map(repr, item)))
    elif isinstance(item, bool | int | float | complex | str | bytes | np.generic | np.dtype):
        yield repr(item)
    else:
        yield getattr(item, "__name__", type(item).__name__)


def _find_references(function: FunctionType) -> list[object]:
    """Return the objects that `function` reads from its closure, its globals and their modules."""
    names = collect_names(function.__code__)
    references = [cell.cell_contents for cell in function.__closure__ or ()]
    references += [function.__globals__[name] for name in names if name in function.__globals__]
    modules = set()
    for item in references:  # The list grows during the loop, to follow `package.module.kernel`.
        if isinstance(item, ModuleType) and item not in modules and not _is_library(item.__name__):
            modules.add(item)
            references += [getattr(item, name) for name in names if hasattr(item, name)]
    return references


def collect_names(code: CodeType) -> list[str]:
    """Return the global and attribute names in `code` and in its nested functions."""
    nested_code = (constant for constant in code.co_consts if isinstance(constant, CodeType))
    return [*code.co_names, *(name for inner in nested_code for name in collect_names(inner))]


def _is_library(module_name: str | None) -> bool:
    return (module_name or "").partition(".")[0] in _LIBRARIES
