"""The mapping from the fields of the learner state to their keys in a saved agent.

A key is part of the file format, and a field name is not. Each built-in `NamedTuple` that holds
changing arrays therefore declares its keys, and its fields can be renamed without breaking files.
"""

from collections.abc import Callable, Sequence
from typing import Any

_STORED_KEYS: dict[type, tuple[str, ...]] = {}


def declare_stored_keys[T: type](**keys: str) -> Callable[[T], T]:
    """Return a class decorator that maps fields of a `NamedTuple` to their stored keys.

    Args:
        **keys: The stored key of each field that can hold a writable array.

    Raises:
        TypeError: From the decorator, if a keyword is not a field of the class.
    """

    def register_class(tuple_class: T) -> T:
        fields = tuple_class._fields  # type: ignore[attr-defined]
        if unknown := sorted(keys.keys() - set(fields)):
            raise TypeError(f"{tuple_class.__name__} has no fields {unknown}, only {fields}.")
        _STORED_KEYS[tuple_class] = tuple(keys.get(field, field) for field in fields)
        return tuple_class

    return register_class


def get_stored_keys(node: tuple[Any, ...]) -> Sequence[str | int]:
    """Return the key of each member of `node`: its declared key, its field name or its index."""
    return _STORED_KEYS.get(type(node)) or getattr(node, "_fields", range(len(node)))
