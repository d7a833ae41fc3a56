"""A view of a Gymnasium vector environment, which describes one of its sub-environments."""

from typing import Any

import gymnasium as gym
from gymnasium.vector import AsyncVectorEnv, AutoresetMode, SyncVectorEnv, VectorEnv
from gymnasium.vector.utils import iterate

type Observed = tuple[Any, dict[str, Any]]


class VectorEnvView(gym.Env[Any, Any]):
    """Has the spaces and the action masks of the sub-environments, but cannot be stepped.

    Attributes:
        vector_env: The user's vector environment.
        autoreset_mode: When it resets a sub-environment whose episode has ended.
        has_mask_method: Whether the sub-environments have the method `action_masks`.
    """

    def __init__(self, vector_env: VectorEnv) -> None:
        self.vector_env, base_env = vector_env, vector_env.unwrapped
        self.observation_space = vector_env.single_observation_space
        self.action_space = vector_env.single_action_space
        mode = getattr(base_env, "autoreset_mode", vector_env.metadata.get("autoreset_mode"))
        if mode is None:
            raise TypeError(
                f'{type(vector_env).__name__} has no metadata["autoreset_mode"], so its resets '
                "cannot be told from its transitions. Set it to a gymnasium.vector.AutoresetMode."
            )
        self.autoreset_mode = AutoresetMode(mode)
        self.has_mask_method = isinstance(base_env, SyncVectorEnv | AsyncVectorEnv) and all(
            base_env.call("has_wrapper_attr", "action_masks")
        )

    def reset(self, *, seed: int | None = None, options: dict[str, Any] | None = None) -> Observed:
        """Reset every sub-environment, and return the first one's observation and mask."""
        if options is not None:
            raise ValueError(
                f"A vector environment resets itself without options, got reset_options={options}. "
                "Pass a function that makes one environment, with n_envs=."
            )
        return self.split_batch(*self.vector_env.reset(seed=seed))[0]

    def step(self, action: Any) -> Any:
        raise TypeError(
            "Only an agent's learn() can step a vector environment. Pass one environment, its id "
            "or a function that makes it."
        )

    def split_batch(self, observations: Any, infos: dict[str, Any]) -> list[Observed]:
        """Return each sub-environment's current observation, and an `info` with only its mask."""
        env: Any = self.vector_env
        if self.has_mask_method and "action_mask" not in infos:
            mask_infos = [{"action_mask": mask} for mask in env.unwrapped.call("action_masks")]
        else:
            mask_infos = [select_mask_info(infos, index) for index in range(env.num_envs)]
        return list(zip(iterate(env.observation_space, observations), mask_infos, strict=True))


def select_mask_info(infos: dict[str, Any], index: int) -> dict[str, Any]:
    """Return an `info` with the action mask of sub-environment `index`, if `infos` has one."""
    if "action_mask" not in infos or ("_action_mask" in infos and not infos["_action_mask"][index]):
        return {}
    return {"action_mask": _select_row(infos["action_mask"], index)}


def _select_row(batch: Any, index: int) -> Any:
    if not isinstance(batch, dict):
        return batch[index]
    keys = (key for key in batch if not (key.startswith("_") and key[1:] in batch))
    return {key: _select_row(batch[key], index) for key in keys}
