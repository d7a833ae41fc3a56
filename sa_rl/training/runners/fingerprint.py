"""A fingerprint of an environment's state, to detect that other code has reset or stepped it."""

import random
from collections import deque
from numbers import Number
from typing import Any

import numpy as np
from gymnasium import Env, Space

from sa_rl.envs.adapters.factories import list_wrappers

_MAX_OBJECT_COUNT = 2000
_MAX_CONTAINER_LENGTH = 200
_MAX_ARRAY_SIZE = 2**16
_MAX_DEPTH = 4


def compute_fingerprint(env: Env[Any, Any]) -> list[Any]:
    """Return the data in the attributes of `env` and its wrappers, in breadth-first order."""
    fingerprint: list[Any] = []
    queue = deque((layer, 0) for layer in [*list_wrappers(env), env.unwrapped])
    visited_ids = set()
    while queue and len(fingerprint) < _MAX_OBJECT_COUNT:
        item, depth = queue.popleft()
        summary, children = _inspect_object(item)
        fingerprint.append(summary)
        if children and depth < _MAX_DEPTH and id(item) not in visited_ids:
            visited_ids.add(id(item))
            queue.extend((child, depth + 1) for child in children)
    return fingerprint


def _inspect_object(item: Any) -> tuple[Any, list[Any]]:
    """Return a comparable summary of `item`, and the objects that it contains."""
    if item is None or isinstance(item, str | bytes):
        return item, []
    if isinstance(item, Number | np.generic):
        return item if item == item else "NaN", []
    if isinstance(item, np.ndarray):
        return item.tobytes() if item.size <= _MAX_ARRAY_SIZE else item.shape, []
    if isinstance(item, np.random.Generator):
        return repr(item.bit_generator.state), []
    if isinstance(item, random.Random) and not isinstance(item, random.SystemRandom):
        return item.getstate(), []
    if isinstance(item, dict | list | tuple | set | deque):
        members = item.values() if isinstance(item, dict) else item
        return len(item), list(members) if len(item) <= _MAX_CONTAINER_LENGTH else []
    if isinstance(item, Space) or callable(item):
        return None, []
    # The table `P` never changes, and a wrapper fills `_cached_spec` when `spec` is first read.
    attributes = getattr(item, "__dict__", {}).items()
    return None, [value for name, value in attributes if name not in ("P", "_cached_spec")]
