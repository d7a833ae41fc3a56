"""A wrapper that gives an environment the interface that sb3-contrib's MaskablePPO expects."""

from typing import Any, SupportsFloat

import gymnasium as gym
import numpy as np

from sa_rl._util.types import Bools
from sa_rl.envs.adapters.masks import MaskReader
from sa_rl.mdp.spaces import SpaceIndex, index_space


class IndexedActions(gym.Wrapper[Any, Any, Any, Any]):
    """Takes action indices, and reports the legal ones as a joint mask.

    The mask is the result of `action_masks()`. It also replaces any `info["action_mask"]`, whose
    format belongs to the wrapped action space.

    Args:
        env: The environment, with its own observations and actions.
        actions: The index of `env.action_space`.
        read_mask: The reader of the masks of `env`, or None if all actions are always legal.
    """

    def __init__(
        self, env: gym.Env[Any, Any], actions: SpaceIndex, read_mask: MaskReader | None
    ) -> None:
        super().__init__(env)
        self.action_space = gym.spaces.Discrete(actions.size)
        self._indices = index_space(self.action_space)
        self._actions, self._read_mask = actions, read_mask
        self._legal = np.ones(actions.size, bool)

    def reset(
        self, *, seed: int | None = None, options: dict[str, Any] | None = None
    ) -> tuple[Any, dict[str, Any]]:
        observation, info = self.env.reset(seed=seed, options=options)
        return observation, self._update_mask(observation, info, terminated=False)

    def step(self, action: Any) -> tuple[Any, SupportsFloat, bool, bool, dict[str, Any]]:
        index = self._indices.index(action)
        if not self._legal[index]:
            raise ValueError(
                f"Action {index} is illegal in the current state; the legal actions are "
                f"{np.flatnonzero(self._legal).tolist()}. Use an algorithm that reads "
                "action_masks(), such as sb3-contrib's MaskablePPO."
            )
        result = self.env.step(self._actions.get_element(index))
        observation, reward, terminated, truncated, info = result
        info = self._update_mask(observation, info, terminated)
        return observation, reward, terminated, truncated, info

    def action_masks(self) -> Bools:
        """Return one flag for each action index: whether it is legal in the current state."""
        return self._legal.copy()

    def _update_mask(
        self, observation: Any, info: dict[str, Any], terminated: bool
    ) -> dict[str, Any]:
        if self._read_mask is None or terminated:
            self._legal = np.ones(self._actions.size, bool)
        else:
            self._legal = self._read_mask(self.env, observation, info)
        if "action_mask" not in info:
            return info
        return info | {"action_mask": self._legal.astype(np.int8)}
