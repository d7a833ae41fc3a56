"""Read and write models as named arrays, which `.npz` files and saved agents contain."""

import json
from collections.abc import Hashable, Mapping, Sequence
from os import PathLike
from typing import Any

import numpy as np
from numpy.typing import NDArray

from sa_rl._util import archive
from sa_rl._util.arrays import validate_offsets
from sa_rl._util.json_values import convert_to_json_value
from sa_rl.mdp.model_arrays import ModelArrays

ARCHIVE_KIND, FORMAT_VERSION = "model", 1
_COLUMNS = "probability", "next_state", "reward", "terminated"


def write_model_npz(mdp: ModelArrays, path: str | PathLike[str]) -> None:
    """Write `mdp` atomically to `path` as a versioned archive."""
    archive.write_archive(path, ARCHIVE_KIND, FORMAT_VERSION, {}, serialize_model(mdp))


def serialize_model(mdp: ModelArrays, prefix: str = "") -> dict[str, NDArray[Any]]:
    """Return `mdp` as arrays that need no pickling, with names that start with `prefix`."""
    settings = {
        "state_labels": _encode_labels(mdp.state_labels),
        "action_labels": _encode_labels(mdp.action_labels),
        "time_limit": mdp.time_limit,
        "estimated": bool(mdp.estimated),
    }
    text = json.dumps(settings, default=_encode_label)
    arrays = {name: getattr(mdp, name) for name in (*_COLUMNS, "offsets", "start")}
    arrays["settings"] = np.frombuffer(text.encode(), dtype=np.uint8)
    return {prefix + name: array for name, array in arrays.items()}


def read_saved_outcomes(arrays: Mapping[str, NDArray[Any]], prefix: str) -> dict[str, Any]:
    """Return the arguments of `FiniteMDP.from_outcomes` for the model saved under `prefix`."""
    settings = json.loads(arrays[f"{prefix}settings"].tobytes())
    states = _decode_labels(settings["state_labels"])
    actions = _decode_labels(settings["action_labels"])
    offsets = arrays[f"{prefix}offsets"]
    columns = {name: arrays[prefix + name] for name in _COLUMNS}
    validate_offsets("offsets", offsets, len(states) * len(actions), len(columns["probability"]))
    counts = np.diff(offsets).astype(np.int64)
    state, action = np.divmod(np.arange(len(counts)), len(actions))
    return {
        "states": np.repeat(state, counts),
        "actions": np.repeat(action, counts),
        **columns,
        "start": arrays[f"{prefix}start"],
        "time_limit": settings["time_limit"],
        "state_labels": states,
        "action_labels": actions,
        "estimated": bool(settings["estimated"]),
    }


def _encode_label(label: Hashable) -> Any:
    """Return `label` for storage: a NumPy scalar by value, an unsupported object as text."""
    is_scalar = isinstance(label, np.generic)
    return convert_to_json_value(label, non_finite="constants") if is_scalar else str(label)


def _encode_labels(labels: Sequence[Hashable]) -> Any:
    if isinstance(labels, range):
        return {"range": [labels.start, labels.stop, labels.step]}
    return list(labels)


def _decode_labels(value: Any) -> Any:
    if isinstance(value, dict):
        return range(*value["range"])
    return tuple(map(_decode_labels, value)) if isinstance(value, list) else value
