"""Look up public classes by name, for saved agents, experiment files and the command line."""

import importlib
from types import ModuleType
from typing import Any


def get_public_member(module: ModuleType, name: str) -> Any:
    """Return the member `name` of `module` if it is in `__all__`, and otherwise None."""
    return getattr(module, name) if name in module.__all__ else None


def get_agent_class(name: str) -> Any:
    """Return the public member `name` of `sa_rl.agents`, or None."""
    return get_public_member(importlib.import_module("sa_rl.agents"), name)


def get_named_agents() -> dict[str, Any]:
    """Return the classes of `sa_rl.agents` that have an `algorithm_type`, by name."""
    members = {name: get_agent_class(name) for name in dir(importlib.import_module("sa_rl.agents"))}
    return {name: each for name, each in members.items() if getattr(each, "algorithm_type", None)}
