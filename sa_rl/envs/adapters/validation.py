"""Validation of what a live environment returns from `reset` and `step`."""

import math
from collections.abc import Callable
from typing import Any

import numpy as np
from gymnasium import spaces

from sa_rl.mdp.spaces import build_membership_error


def convert_reward(reward: Any) -> float:
    """Copy a reward, which may be an array that the environment overwrites later, to a float.

    Args:
        reward: A real number, or an array or sequence that holds exactly one.

    Returns:
        The reward as a float.

    Raises:
        ValueError: If `reward` is not one finite real number.
    """
    if not isinstance(reward, float | int):
        array = np.asarray(reward)
        if array.size != 1:
            raise ValueError(
                f"The environment returned several rewards in a step, or none: {reward!r}. "
                "step must return one number."
            )
        reward = array.item()
    try:
        if math.isfinite(reward):
            return float(reward)
    except TypeError:
        pass
    raise ValueError(
        f"The environment returned the reward {reward!r}. Rewards must be finite real numbers."
    )


def build_observation_validator(space: spaces.Space[Any]) -> Callable[[Any], None]:
    """Build the check for the observations of a space that is not tabulated.

    Bounds are not checked, because features are defined outside them too.

    Args:
        space: The observation space.

    Returns:
        A function that raises ValueError for None, and for a fraction in an integer space.
    """
    is_valid = _build_predicate(space)

    def validate_observation(observation: Any) -> None:
        try:
            if observation is not None and is_valid(observation):
                return
        except TypeError, LookupError:
            pass
        raise build_membership_error(observation, space)

    return validate_observation


def _build_predicate(space: spaces.Space[Any]) -> Callable[[Any], bool]:
    if isinstance(space, spaces.Tuple | spaces.Dict):
        members = space.items() if isinstance(space, spaces.Dict) else enumerate(space.spaces)
        predicates = [(key, _build_predicate(member)) for key, member in members]
        return lambda value: all(predicate(value[key]) for key, predicate in predicates)
    if isinstance(space, spaces.OneOf):
        alternatives = list(map(_build_predicate, space.spaces))
        return lambda value: alternatives[value[0]](value[1])
    if space.dtype is not None and space.dtype.kind in "biu":
        return _is_integral
    return lambda value: value is not None


def _is_integral(value: Any) -> bool:
    array = np.asarray(value)
    return array.dtype.kind in "biu" or bool((array == np.rint(array)).all())
