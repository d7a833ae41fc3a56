"""The wrapper that applies an agent's restart limit to a live environment."""

from typing import Any

import gymnasium as gym


class RestartWrapper(gym.Wrapper[Any, Any, Any, Any]):
    """Truncates each episode after `step_limit` steps.

    Unlike `TimeLimit`, it passes a malformed result of `step` on, so that the caller can name the
    cause in its error.
    """

    def __init__(self, env: gym.Env[Any, Any], step_limit: int) -> None:
        super().__init__(env)
        self._step_limit = self._remaining_steps = step_limit

    def reset(self, **options: Any) -> Any:
        self._remaining_steps = self._step_limit
        return self.env.reset(**options)

    def step(self, action: Any) -> Any:
        result = self.env.step(action)
        self._remaining_steps -= 1
        if self._remaining_steps > 0 or len(result) != 5:
            return result
        return *result[:3], True, result[4]
