"""Locate an environment's transition table, and detect the code that may invalidate it."""

import dis
import inspect
from contextlib import suppress
from functools import lru_cache
from typing import Any

import gymnasium as gym

from sa_rl.envs.adapters.factories import list_wrappers
from sa_rl.envs.adapters.reset_options import DefaultResetOptions
from sa_rl.envs.mdp_env import MDPEnv
from sa_rl.mdp.gym_tables import read_gym_table
from sa_rl.mdp.model import FiniteMDP
from sa_rl.mdp.spaces import SpaceIndex

TOY_TEXT_PACKAGE = "gymnasium.envs.toy_text"
START_ATTRIBUTES = "initial_state_distrib", "isd"

STOCK_MODULES = TOY_TEXT_PACKAGE, MDPEnv.__module__
_NEUTRAL_WRAPPERS = {
    gym.wrappers.OrderEnforcing,
    gym.wrappers.PassiveEnvChecker,
    gym.wrappers.TimeLimit,
    DefaultResetOptions,
}
_RECORDING_WRAPPERS = {
    ("gymnasium", "HumanRendering"),
    ("gymnasium", "RecordEpisodeStatistics"),
    ("gymnasium", "RecordVideo"),
    ("gymnasium", "RenderCollection"),
    ("stable_baselines3", "Monitor"),
}


def is_recording_wrapper(layer: object) -> bool:
    """Return whether `layer` observes every step and modifies none."""
    return (type(layer).__module__.partition(".")[0], type(layer).__name__) in _RECORDING_WRAPPERS


def list_modifying_wrappers(env: gym.Env[Any, Any]) -> list[gym.Wrapper[Any, Any, Any, Any]]:
    """Return the wrappers that may modify transitions, outermost first."""
    return [
        layer
        for layer in list_wrappers(env)
        if type(layer) not in _NEUTRAL_WRAPPERS and not is_recording_wrapper(layer)
    ]


def has_table(layer: gym.Env[Any, Any]) -> bool:
    """Return whether `layer` itself offers a transition table, valid or not."""
    return isinstance(layer, MDPEnv) or getattr(layer, "P", None) is not None


def find_table_layer(env: gym.Env[Any, Any]) -> gym.Env[Any, Any] | None:
    """Return the outermost wrapper or environment that defines a table, or None.

    A wrapper's `P` is ignored if it only repeats the inner table, or if no wrapper between the two
    can make `step` follow it.
    """
    if not isinstance(env, gym.Wrapper):
        return env if has_table(env) else None
    inner_layer = find_table_layer(env.env)
    if not has_table(env):
        return inner_layer
    if inner_layer is None:
        return env
    can_modify = list_modifying_wrappers(env) != list_modifying_wrappers(inner_layer)
    return env if can_modify and not _has_same_table(env, inner_layer) else inner_layer


def read_table(
    layer: Any,
    observations: SpaceIndex,
    actions: SpaceIndex,
    start_attributes: tuple[str, ...] = START_ATTRIBUTES,
) -> tuple[FiniteMDP, bool]:
    """Return the model that `layer` declares, and whether it declares a start distribution."""
    if isinstance(layer, MDPEnv):
        return layer.mdp, True
    starts = (
        getattr(inner_layer, name, None)
        for inner_layer in [*list_wrappers(layer), layer.unwrapped]
        if inner_layer.observation_space == layer.observation_space
        for name in start_attributes
    )
    start = next((start for start in starts if start is not None), None)
    return read_gym_table(layer.P, observations, actions, start), start is not None


def has_stock_methods(layer: gym.Env[Any, Any]) -> bool:
    """Return whether `step` and `reset` are implementations known to sample the table."""
    return all(_is_stock_function(getattr(layer, name)) for name in ("step", "reset"))


def find_override(
    env: gym.Env[Any, Any], table_layer: gym.Env[Any, Any], method_name: str
) -> str | None:
    """Return a phrase for the code that replaces the method that the table describes, or None."""
    layers = [*list_wrappers(env), env.unwrapped]
    for layer in layers[: layers.index(table_layer) + 1]:
        if method_name in vars(layer):
            return f"the {method_name} assigned to the {type(layer).__name__} instance"
    layer_class: type = type(table_layer)
    table_class = MDPEnv if isinstance(table_layer, MDPEnv) else _find_table_class(layer_class)
    if table_class is None:
        return None
    original, actual = getattr(table_class, method_name, None), getattr(table_layer, method_name)
    if table_class.__module__.startswith(STOCK_MODULES):
        is_overridden = not _is_stock_function(actual)
    else:
        is_abstract = original in (None, getattr(gym.Env, method_name)) or getattr(
            original, "__isabstractmethod__", False
        )
        is_overridden = not is_abstract and getattr(layer_class, method_name) is not original
    return f"the override {layer_class.__name__}.{method_name}" if is_overridden else None


def _is_stock_function(function: Any) -> bool:
    # Unlike __module__, __globals__ is not copied by functools.wraps.
    module_name: str = getattr(function, "__globals__", {}).get("__name__", "")
    return module_name.startswith(STOCK_MODULES)


@lru_cache(64)
def _find_table_class(env_class: type) -> type | None:
    """Return the most derived class that defines `P` or has a method that assigns it."""
    for base in env_class.__mro__:
        functions = [inspect.unwrap(f) for f in vars(base).values() if inspect.isfunction(f)]
        if "P" in vars(base) or any(map(_has_table_assignment, functions)):
            return base
    return None


def _has_table_assignment(function: Any) -> bool:
    return (
        inspect.isfunction(function)
        and "P" in function.__code__.co_names
        and any(
            (instruction.opname, instruction.argval) == ("STORE_ATTR", "P")
            for instruction in dis.get_instructions(function)
        )
    )


def _has_same_table(layer: Any, inner_layer: Any) -> bool:
    inner_table = getattr(inner_layer, "P", None)
    with suppress(ValueError):  # Tables that contain arrays have no boolean equality.
        return layer.P is inner_table or bool(inner_table == layer.P)
    return False
