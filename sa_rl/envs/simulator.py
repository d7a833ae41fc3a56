"""`SimulatorEnv`: an environment from two plain functions, which agents compile."""

import inspect
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import gymnasium as gym
import numpy as np
from gymnasium import spaces

from sa_rl._util.arrays import copy_read_only
from sa_rl.mdp.spaces import index_space

type Element = int | tuple[int, ...]

_INTEGER_TYPES = int, np.integer, np.bool_
_NUMBER_TYPES = *_INTEGER_TYPES, float, np.floating


@dataclass(frozen=True, eq=False)
class Simulator:
    """The functions and parameters of a `SimulatorEnv` that the compiled training loop uses.

    Attributes:
        step: The user's step function.
        reset: The user's reset function.
        params: The last argument of both functions.
        python_reason: Why the functions alone do not describe the environment, or an empty string.
    """

    step: Callable[..., Any]
    reset: Callable[..., Any]
    params: Any
    python_reason: str


class SimulatorEnv(gym.Env[Any, Any]):
    """A Gymnasium environment whose functions agents compile into their training loop.

    A state or an action is an int for a `Discrete` space. It is a tuple of ints for a `Tuple` of
    `Discrete` spaces, and for a one-dimensional `MultiDiscrete`, `MultiBinary` or integer `Box`.
    The methods `step` and `reset` run the functions in Python, where a debugger can follow them.

    Args:
        step: `step(state, action, rng, params)` returns `(next_state, reward, terminated)`. It must
            draw all its random numbers from `rng`, a `numpy.random.Generator`.
        reset: `reset(rng, params)` returns the first state of an episode.
        observation_space: The space of the states.
        action_space: The space of the actions.
        params: A number, an array, or a tuple or named tuple of those. Lists become arrays, and
            arrays become read-only copies. New values need no new compilation.

    Attributes:
        state: The current state, or None before the first `reset`.

    Raises:
        TypeError: If a function, a space or `params` is of an unsupported type.
    """

    def __init__(
        self,
        step: Callable[..., tuple[Any, float, bool]],
        reset: Callable[..., Any],
        observation_space: gym.Space[Any],
        action_space: gym.Space[Any],
        params: Any = (),
    ) -> None:
        _validate_function("step", step, ["state", "action", "rng", "params"])
        _validate_function("reset", reset, ["rng", "params"])
        self.step_function, self.reset_function, self.params = step, reset, _freeze_params(params)
        self.observation_space = _validate_space("observation_space", observation_space)
        self.action_space = _validate_space("action_space", action_space)
        self._states, self._actions = index_space(observation_space), index_space(action_space)
        self.state: Element | None = None

    def reset(
        self, *, seed: int | None = None, options: dict[str, Any] | None = None
    ) -> tuple[Any, dict[str, Any]]:
        """Start an episode, and return its first observation and an empty `info`."""
        super().reset(seed=seed)
        function = getattr(self.reset_function, "py_func", self.reset_function)
        return self._enter_state(function(self.np_random, self.params), "reset"), {}

    def step(self, action: Any) -> tuple[Any, float, bool, bool, dict[str, Any]]:
        """Take `action`, and return the observation, reward, terminated, truncated and `info`."""
        if self.state is None:
            raise gym.error.ResetNeeded(
                "Call reset before the first step. SimulatorEnv.state is None."
            )
        self._actions.index(action)  # Raises ValueError for an action outside the space.
        action = convert_to_element(action)
        function = getattr(self.step_function, "py_func", self.step_function)
        result = function(self.state, action, self.np_random, self.params)
        call = self.state, action
        if not (isinstance(result, tuple) and len(result) == 3):
            raise TypeError(f"step must return (next_state, reward, terminated), got {result!r}.")
        next_state, reward, terminated = result
        if not (isinstance(reward, _NUMBER_TYPES) and np.isfinite(reward)):
            raise create_reward_error(format_step_call(*call), reward)
        return self._enter_state(next_state, call), float(reward), bool(terminated), False, {}

    def _enter_state(self, state: Any, call: str | tuple[Element, Element]) -> Any:
        components = state if isinstance(state, tuple) else (state,)
        try:
            if not all(isinstance(component, _INTEGER_TYPES) for component in components):
                raise ValueError
            index = self._states.index(state)
        except ValueError:
            name = call if isinstance(call, str) else format_step_call(*call)
            raise create_state_error(name, state, self.observation_space) from None
        self.state = convert_to_element(state)
        return self._states.get_element(index)


def convert_to_element(value: Any) -> Element:
    """Return `value`, an element of a supported space, as an int or a tuple of ints."""
    is_scalar = isinstance(value, _NUMBER_TYPES) or not np.ndim(value)
    return int(value) if is_scalar else tuple(map(int, value))


def format_step_call(state: Element, action: Element) -> str:
    """Format the call of `step` with `state` and `action` for an error message."""
    return f"step(state={state}, action={action})"


def create_state_error(call: str, state: Any, space: gym.Space[Any]) -> ValueError:
    """Return the error for a `call` that returned a `state` outside `space`."""
    return ValueError(
        f"{call} returned the state {state!r}, which is outside the observation_space {space}. "
        "Return an int or a tuple of ints in that space, also on termination, or enlarge the space."
    )


def create_reward_error(call: str, reward: Any) -> ValueError:
    """Return the error for a `call` that returned a `reward` that is not a finite number."""
    return ValueError(f"{call} returned the reward {reward!r}. Rewards must be finite numbers.")


def _validate_function(name: str, function: Any, parameters: list[str]) -> None:
    function = getattr(function, "py_func", function)
    if not inspect.isfunction(function):
        raise TypeError(
            f"{name} must be a plain function, got {function!r}. Pass its constants as params, "
            "instead of binding them with a class or functools.partial."
        )
    signature = inspect.signature(function)
    try:
        signature.bind(*parameters)
    except TypeError:
        raise TypeError(f"{name} must take ({', '.join(parameters)}), got {signature}.") from None


def _validate_space(name: str, space: Any) -> gym.Space[Any]:
    if isinstance(space, spaces.Tuple):
        is_supported = len(space) > 0 and all(isinstance(each, spaces.Discrete) for each in space)
    elif isinstance(space, spaces.MultiDiscrete | spaces.MultiBinary | spaces.Box):
        is_supported = len(space.shape) == 1 and np.dtype(space.dtype).kind in "iu"
    else:
        is_supported = isinstance(space, spaces.Discrete)
    if not is_supported:
        raise TypeError(
            f"{name} must be Discrete, a Tuple of Discrete, or a one-dimensional MultiDiscrete, "
            f"MultiBinary or integer Box, got {space!r}."
        )
    return space


def _freeze_params(params: Any) -> Any:
    if isinstance(params, tuple):
        members = map(_freeze_params, params)
        return type(params)(*members) if hasattr(params, "_fields") else tuple(members)
    if params is None or isinstance(params, _NUMBER_TYPES):
        return params
    array = np.asarray(params, order="C")
    if array.dtype.kind not in "biuf":
        raise TypeError(
            "params must be a number, a numeric array, or a tuple or NamedTuple of those, got "
            f"{type(params).__name__}. Use a NamedTuple in place of a dict or a dataclass."
        )
    return copy_read_only(array) if array.ndim else array.item()
