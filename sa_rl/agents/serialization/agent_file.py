"""Save an agent as an archive of arrays and JSON, and load it. String keys are the file format."""

import dataclasses
import hashlib
import os
import sys
from pathlib import Path
from typing import Any

import gymnasium

from sa_rl._util.archive import read_archive, write_archive
from sa_rl.agents.registry import get_agent_class
from sa_rl.agents.results import AgentResults
from sa_rl.agents.serialization.settings import Arrays, decode_setting, encode_setting, is_missing
from sa_rl.agents.serialization.snapshot import export_state, restore_state, tabulate_config
from sa_rl.envs.adapters.discovery import TableRules
from sa_rl.envs.adapters.environment import Environment, open_environment
from sa_rl.mdp.files import deserialize_model
from sa_rl.mdp.formats.model_npz import serialize_model
from sa_rl.mdp.model import FiniteMDP
from sa_rl.training.config import AgentConfig, FederationConfig, create_config
from sa_rl.training.representation import adapt_environment

_ARCHIVE_KIND, _FORMAT_VERSION = "agent", 3

# For each stored key, the field of `AgentConfig`. All but the last four are also public keywords.
_CONFIG_FIELDS = {
    key: key
    for key in (
        *("algorithm", "gamma", "policy", "behavior", "stepsize", "features", "sampling"),
        "value_range",
        "horizon",
        "n_envs",
        *("reward_range", "continuing", "initial", "polyak", "n_runs", "certified_runs", "seed"),
        *("action_mask", "reset_options", "tensorboard_log", "deflates", "restart_limit"),
        "projects",
        "explores_by_default",
    )
}
# For each stored key under "team", the field of `FederationConfig`.
_FEDERATION_FIELDS = {
    "size": "n_agents",
    "sync_every": "sync_every",
    "averaging": "averaging",
    "behaviors": "behaviors",
    "envs": "envs",
}


def save_agent(agent: AgentResults, path: str | os.PathLike[str]) -> None:
    """Write `agent` to `path`. `Agent.save` documents the parameters."""
    environment, (metadata, arrays) = agent.environment, export_state(agent)
    if agent.model is not None and environment.env_id is None and _is_embeddable(environment):
        arrays |= serialize_model(agent.model, "model/")
    config = dataclasses.replace(tabulate_config(agent.resolved), tensorboard_log=None)
    federation = dataclasses.replace(config.federation, envs=None)

    def encode_fields(source: Any, names: dict[str, str]) -> dict[str, Any]:
        return {key: encode_setting(getattr(source, name), arrays) for key, name in names.items()}

    metadata |= {
        "agent": type(agent).__name__,
        "name": agent.name,
        "environment": environment.name,
        "env_id": environment.env_id,
        "legacy_table_rules": environment.table_rules.legacy,
        "model_from_table": environment.model_from_table,
        "identity": _compute_identity(environment),
        "settings": encode_fields(config, _CONFIG_FIELDS),
        "team": encode_fields(federation, _FEDERATION_FIELDS),
    }
    path = Path(path) if Path(path).suffix else Path(path).with_suffix(".npz")
    write_archive(path, _ARCHIVE_KIND, _FORMAT_VERSION, metadata, arrays)


def load_agent(
    base_class: Any, path: str | os.PathLike[str], env: Any, supplied: dict[str, Any]
) -> Any:
    """Load an instance of `base_class` or of a subclass. `Agent.load` documents the parameters."""
    metadata, arrays, version = read_archive(_find_file(Path(path)), _ARCHIVE_KIND, _FORMAT_VERSION)
    try:
        if version == 1:
            _upgrade_first_format(metadata)
        if version <= 2:
            _upgrade_second_format(metadata)
        agent_class = get_agent_class(metadata["agent"]) or base_class
        if not (isinstance(agent_class, type) and issubclass(agent_class, base_class)):
            raise ValueError(
                f"The file holds a {metadata['agent']}, not a {base_class.__name__}. Load {path} "
                "with Agent.load."
            )
        threads = supplied.pop("threads", None)
        config = _decode_config(metadata, arrays, supplied)
        environment = _open_saved_environment(metadata, arrays, env, config)
        agent = agent_class.from_config(config, environment, threads)  # type: ignore[attr-defined]
        restore_state(agent, metadata, arrays)
    except KeyError as error:
        raise ValueError(
            f"{path} is damaged: it lacks the key {error}. Save the agent again."
        ) from None
    return agent


def _upgrade_first_format(metadata: dict[str, Any]) -> None:
    """Update format 1 `metadata` so that `RandomFeatures` scales axes by their declared bounds."""
    features = metadata["settings"]["features"]
    if isinstance(features, dict) and features.get("class") == "RandomFeatures":
        features["fields"]["widest"] = sys.float_info.max


def _upgrade_second_format(metadata: dict[str, Any]) -> None:
    """Disable the features of format 3 in `metadata`, so that an older agent resumes unchanged."""
    metadata["settings"] |= {"deflates": False, "restart_limit": None, "reset_options": None}
    metadata["settings"] |= {"projects": False, "explores_by_default": False}
    metadata |= {"legacy_table_rules": True, "model_from_table": False}


def _find_file(path: Path) -> Path:
    """Return `path` or its ".npz" file. SB3 callbacks omit the suffix, and users add ".zip"."""
    npz_path = path.with_suffix(".npz") if path.suffix in ("", ".zip") else path
    return npz_path if not path.is_file() and npz_path.is_file() else path


def _decode_config(
    metadata: dict[str, Any], arrays: Arrays, supplied: dict[str, Any]
) -> AgentConfig:
    log_directory = supplied.pop("tensorboard_log", None)
    encoded = {
        name: metadata["settings"][key]
        for key, name in _CONFIG_FIELDS.items()
        if key in metadata["settings"]
    }
    federation = {name: metadata["team"][key] for key, name in _FEDERATION_FIELDS.items()}
    encoded["behaviors"] = federation.pop("behaviors")
    missing_names = {name for name, value in encoded.items() if is_missing(value)}
    for name in supplied.keys() - missing_names:
        raise TypeError(
            f"load() got the unexpected keyword {name!r}. It accepts only tensorboard_log, threads "
            f"and the settings that the file cannot hold: {sorted(missing_names)}."
        )
    for name in missing_names - supplied.keys():
        raise ValueError(
            f"The setting {name} contains code, which a file cannot hold. Pass it to load as "
            f"{name}=."
        )
    settings = {
        name: supplied[name] if name in supplied else decode_setting(value, arrays)
        for name, value in encoded.items()
    }
    settings["federation"] = FederationConfig(**federation, behaviors=settings.pop("behaviors"))
    settings["tensorboard_log"] = log_directory
    return create_config(metadata["name"], settings.pop("algorithm"), **settings)


def _open_saved_environment(
    metadata: dict[str, Any], arrays: Arrays, env: Any, config: AgentConfig
) -> Environment:
    mask, reset_options, is_embedded = config.action_mask, config.reset_options, False
    if env is None and metadata["env_id"] in gymnasium.registry:
        env = metadata["env_id"]
    elif env is None and any(key.startswith("model/") for key in arrays):
        env = dataclasses.replace(deserialize_model(arrays, "model/"), name=metadata["environment"])
        mask, reset_options, is_embedded = None, None, True
    elif env is None:
        raise ValueError(
            f"load() requires the environment {metadata['environment']}, on which the agent "
            "learned, got env=None. Pass that as env=."
        )
    rules = TableRules(legacy=metadata["legacy_table_rules"])
    environment = open_environment(
        env, action_mask=mask, reset_options=reset_options, table_rules=rules
    )
    if is_embedded:
        environment = dataclasses.replace(
            environment, model_from_table=metadata["model_from_table"]
        )
    for key, value in _compute_identity(adapt_environment(environment, config.features)).items():
        if value != metadata["identity"][key]:
            raise ValueError(
                f"{environment.name} has other {key} than {metadata['environment']}, on which the "
                "agent learned. To transfer its estimate, load it with its own environment, and "
                "pass its values as initial= to a new agent."
            )
    return environment


def _is_embeddable(environment: Environment) -> bool:
    """Return whether the model of `environment` alone reproduces its spaces and samples."""
    spaces = environment.observation_space, environment.action_space
    return not environment.is_live and all(
        isinstance(space, gymnasium.spaces.Discrete) and not space.start for space in spaces
    )


def _compute_identity(environment: Environment) -> dict[str, Any]:
    """Return the properties of `environment` that must match those in a saved file."""
    states, model = environment.observations, environment.model
    shape = environment.observation_space.shape
    sizes = [states.size if states else list(shape or ()), environment.actions.size]
    return {"spaces": sizes, "transitions or rewards": model and _hash_model(model)}


def _hash_model(model: FiniteMDP) -> str:
    digest = hashlib.sha256(str(model.time_limit).encode())
    for column in model.offsets, model.next_state, model.terminated:
        digest.update(column.astype("<i8").tobytes())
    # Single precision hides the rounding differences between platforms.
    for values in model.probability, model.reward, model.start:
        digest.update(values.astype("<f4").tobytes())
    return digest.hexdigest()
