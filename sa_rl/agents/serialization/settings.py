"""Encode settings as JSON values and arrays, and decode them.

A setting is written as the name of a public class and its fields. Decoding resolves names only
among the public members of this package, so a file can neither import nor run code.
"""

import dataclasses
from typing import Any

import numpy as np
from scipy import sparse

import sa_rl
from sa_rl.agents.registry import get_named_agents, get_public_member
from sa_rl.agents.serialization.state_validation import build_sparse_setting
from sa_rl.training.algorithm import Algorithm

Arrays = dict[str, np.ndarray]


def _get_algorithm_types() -> dict[str, type[Algorithm]]:
    return {name: agent.algorithm_type for name, agent in get_named_agents().items()}


def encode_setting(value: Any, arrays: Arrays) -> Any:
    """Return the JSON value of `value`, and add its arrays to `arrays`. Code is marked missing."""
    if value is None or isinstance(value, bool | int | float | str | np.generic):
        return value
    if isinstance(value, tuple | list):
        return [encode_setting(item, arrays) for item in value]
    if isinstance(value, dict) and all(isinstance(key, str) for key in value):
        return {"items": encode_setting(list(value.items()), arrays)}
    if isinstance(value, np.ndarray) and value.dtype != object:
        arrays[name := f"setting/{len(arrays)}"] = value
        return {"array": name}
    if sparse.issparse(value):
        parts = value.data, value.indices, value.indptr
        return {"sparse": encode_setting(parts, arrays), "shape": value.shape}
    names = {"class": type(value).__name__}
    if isinstance(value, Algorithm):
        matches = (name for name, each in _get_algorithm_types().items() if each is type(value))
        name = next(matches, "")
        names = {"algorithm": name} if name else {}
    elif get_public_member(sa_rl, names["class"]) is not type(value):
        names = {}
    if not (names and dataclasses.is_dataclass(value)):
        return {"missing": True}
    fields = (field.name for field in dataclasses.fields(value) if field.init)
    return names | {
        "fields": {name: encode_setting(getattr(value, name), arrays) for name in fields}
    }


def is_missing(encoded: Any) -> bool:
    """Return whether the setting `encoded` contains code, which was not saved."""
    if isinstance(encoded, dict):
        return "missing" in encoded or is_missing(list(encoded.values()))
    return isinstance(encoded, list) and any(map(is_missing, encoded))


def decode_setting(encoded: Any, arrays: Arrays) -> Any:
    """Return the setting that `encode_setting` converted to `encoded`."""
    if isinstance(encoded, list):
        return tuple(decode_setting(item, arrays) for item in encoded)
    if not isinstance(encoded, dict):
        return encoded
    if "array" in encoded:
        return arrays[encoded["array"]]
    if "items" in encoded:
        return dict(decode_setting(encoded["items"], arrays))
    if "sparse" in encoded:
        data, indices, offsets = decode_setting(encoded["sparse"], arrays)
        return build_sparse_setting(data, indices, offsets, tuple(encoded["shape"]))
    name = encoded.get("algorithm") or encoded["class"]
    setting_class = (
        _get_algorithm_types().get(name)
        if "algorithm" in encoded
        else get_public_member(sa_rl, name)
    )
    if not (isinstance(setting_class, type) and dataclasses.is_dataclass(setting_class)):
        raise ValueError(
            f"The file names {name!r}, which is not a setting class in this release. Upgrade sa_rl."
        )
    return setting_class(
        **{key: decode_setting(value, arrays) for key, value in encoded["fields"].items()}
    )
