"""Default `options` for every call of an environment's `reset`."""

from collections.abc import Mapping
from copy import deepcopy
from typing import Any

import gymnasium as gym


class DefaultResetOptions(gym.Wrapper[Any, Any, Any, Any]):
    """Passes `reset_options` to each `reset` that is called without `options`."""

    def __init__(self, env: gym.Env[Any, Any], reset_options: dict[str, Any]) -> None:
        super().__init__(env)
        self._reset_options = reset_options

    def reset(
        self, *, seed: int | None = None, options: dict[str, Any] | None = None
    ) -> tuple[Any, dict[str, Any]]:
        # Copied at each call, because an environment may pop keys or modify a start position.
        options = deepcopy(self._reset_options) if options is None else options
        return self.env.reset(seed=seed, options=options)


def apply_reset_options(
    env: gym.Env[Any, Any], reset_options: dict[str, Any] | None
) -> gym.Env[Any, Any]:
    """Wrap `env` so that it resets with `reset_options`, unless that is None."""
    return env if reset_options is None else DefaultResetOptions(env, reset_options)


def validate_reset_options(reset_options: Any) -> dict[str, Any] | None:
    """Return a deep copy of `reset_options`, which must be a mapping or None."""
    if reset_options is None:
        return None
    if not isinstance(reset_options, Mapping):
        raise TypeError(
            "reset_options must be the dict to pass to env.reset(options=...), or None; "
            f"got {reset_options!r}."
        )
    return deepcopy(dict(reset_options))
