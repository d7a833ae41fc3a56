"""The provenance record, which documents an experiment and identifies it when resuming."""

import dataclasses
import hashlib
import json
import os
import platform
from collections.abc import Mapping, Sequence
from importlib.metadata import version
from typing import Any

import numpy as np

from sa_rl._util.source_hash import SOURCE_DIGEST
from sa_rl.experiment.design import Experiment
from sa_rl.experiment.trials import Trial
from sa_rl.sb3 import BASELINES

_PACKAGES = ("sa-rl", "gymnasium", "numba", "numpy", "scipy")
_BASELINE_PACKAGES = ("stable-baselines3", "torch")


def build_record(experiment: Experiment, trials: Sequence[Trial]) -> dict[str, Any]:
    """Return the contents of settings.json for `experiment` and its `trials`.

    Its "fingerprint" is None if a setting is a user's object, whose changes cannot be detected.
    """
    opaque_values: list[Any] = []
    configurations = [
        {
            "label": trial.label,
            "agent": trial.agent,
            "environment": trial.environment_spec and trial.environment_spec.env,
            "environment_options": trial.environment_spec and trial.environment_spec.options,
            "model_digest": trial.environment_spec and trial.environment_spec.model_digest,
            "given": trial.shared | trial.settings,
            "resolved": trial.resolved,
            "metric": trial.metric,
        }
        for trial in trials
    ]
    explicit_keys = experiment.model_fields_set - {"environments", "algorithms", "defaults", "grid"}
    has_baselines = any(
        isinstance(trial.agent, str) and trial.agent in BASELINES for trial in trials
    )
    content = {
        "experiment": {key: getattr(experiment, key) for key in sorted(explicit_keys)},
        "configurations": configurations,
        "files": {
            name: _compute_digest(content) for name, content in collect_input_files(trials).items()
        },
        "versions": {name: version(name) for name in _PACKAGES + _BASELINE_PACKAGES * has_baselines}
        | {"python": platform.python_version(), "sa-rl source": SOURCE_DIGEST},
    }
    record = _encode_setting(content, opaque_values)
    digest = _compute_digest(json.dumps(record).encode())
    return record | {
        "platform": platform.platform(),
        "fingerprint": None if opaque_values else digest,
    }


def collect_input_files(trials: Sequence[Trial]) -> dict[str, bytes]:
    return {name: content for trial in trials for name, content in trial.inputs.files.items()}


def _encode_setting(value: Any, opaque_values: list[Any]) -> Any:
    """Encode `value` for the fingerprint. Hash arrays, and add user objects to `opaque_values`."""
    if isinstance(value, np.generic):
        value = value.item()
    if isinstance(value, float) and not np.isfinite(value):
        return str(value)
    if value is None or isinstance(value, int | float | str):
        return value
    if isinstance(value, Mapping):
        return {str(key): _encode_setting(item, opaque_values) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [_encode_setting(item, opaque_values) for item in value]
    if isinstance(value, np.ndarray) and not value.dtype.hasobject:
        return f"{value.dtype}{list(value.shape)} {_compute_digest(value.tobytes())}"
    if isinstance(value, os.PathLike | range):
        return str(value)
    # The source digest covers the package's own classes; a user's may have been edited since.
    value_type = value if isinstance(value, type) else type(value)
    if value_type.__module__.startswith("sa_rl."):
        if value is value_type:
            return value_type.__name__
        if dataclasses.is_dataclass(value):
            field_values = {
                field.name: getattr(value, field.name) for field in dataclasses.fields(value)
            }
            return {"type": value_type.__name__, **_encode_setting(field_values, opaque_values)}
    opaque_values.append(value)
    return repr(value)


def _compute_digest(content: bytes) -> str:
    return hashlib.sha256(content).hexdigest()
