"""Parsing of the environment and the KEY=VALUE arguments of a command."""

import ast
import tomllib
from collections.abc import Sequence
from contextlib import suppress
from itertools import compress
from typing import Any

from sa_rl.envs.adapters.environment import Environment, open_environment


def open_modeled_environment(
    env: str, arguments: Sequence[str] | None, model: int | None
) -> Environment:
    """Open the environment `env` with the KEY=VALUE `arguments`. It must have a model."""
    options: dict[str, Any] = parse_keywords(arguments) | (
        {} if model is None else {"model": model}
    )
    if isinstance(labels := options.get("terminal_states"), str):
        options["terminal_states"] = [label.strip() for label in labels.strip("[]").split(",")]
    environment = open_environment(env, **options)
    environment.require_model()
    return environment


def describe_environment(environment: Environment) -> dict[str, Any]:
    """Return the fields that describe `environment` in the output of every command."""
    model = environment.require_model()
    return {
        "environment": environment.name,
        "estimated": model.estimated,
        "terminal_states": list(compress(model.state_labels, model.terminal)),
    }


def parse_keywords(arguments: Sequence[str] | None) -> dict[str, Any]:
    values = {}
    for argument in arguments or ():
        key, separator, text = argument.partition("=")
        if not (separator and all(map(str.isidentifier, key.split(".")))):
            raise ValueError(f"{argument!r} must have the form KEY=VALUE, as in map_name=8x8.")
        if key in values:
            raise ValueError(f"{key} is given twice. Remove the duplicate argument {argument!r}.")
        values[key] = _parse_value(text)
    return values


def _parse_value(text: str) -> Any:
    """Parse `text` as a Python or TOML literal, or return it unchanged."""
    if text.lower() in ("true", "false"):  # As strings, both would be truthy.
        return text.lower() == "true"
    with suppress(SyntaxError, ValueError, TypeError):
        return ast.literal_eval(text)
    with suppress(tomllib.TOMLDecodeError):
        return tomllib.loads(f"value = {text}")["value"]
    return text
