"""Find the functions of a `SimulatorEnv` under its wrappers."""

from typing import Any

import gymnasium as gym

from sa_rl.envs.adapters import masks, tables
from sa_rl.envs.adapters.factories import list_wrappers
from sa_rl.envs.simulator import Simulator, SimulatorEnv


def find_simulator(env: gym.Env[Any, Any], read_mask: masks.MaskReader | None) -> Simulator | None:
    """Return the simulator of `env`, or None if `env` does not wrap a `SimulatorEnv`."""
    base_env = env.unwrapped
    if not isinstance(base_env, SimulatorEnv):
        return None
    return Simulator(
        base_env.step_function,
        base_env.reset_function,
        base_env.params,
        _get_python_reason(env, read_mask),
    )


def _get_python_reason(env: gym.Env[Any, Any], read_mask: masks.MaskReader | None) -> str:
    wrappers = list_wrappers(env)
    recorders = filter(tables.is_recording_wrapper, wrappers)
    for wrapper in *tables.list_modifying_wrappers(env), *recorders:
        return f"the wrapper {type(wrapper).__name__} cannot be compiled"
    for name in "step", "reset":
        is_inherited = getattr(type(env.unwrapped), name) is getattr(SimulatorEnv, name)
        if not is_inherited or any(name in vars(layer) for layer in (*wrappers, env.unwrapped)):
            return f"its method {name} is overridden"
    if isinstance(read_mask, masks.InfoMask | masks.MethodMask):
        return "its masks come from a method, and not from the agent's action_mask="
    return ""
