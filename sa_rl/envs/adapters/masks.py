"""Read an environment's action masks, and apply them to a model.

A mask reader is called as `reader(env, observation, info)`, and returns booleans of shape (A,).
"""

from abc import ABC, abstractmethod
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any

import gymnasium as gym
import numpy as np

from sa_rl._util.types import Bools
from sa_rl.envs.mdp_env import MDPEnv
from sa_rl.mdp.action_masks import decode_mask
from sa_rl.mdp.columns import convert_to_booleans
from sa_rl.mdp.model import FiniteMDP
from sa_rl.mdp.spaces import SpaceIndex

type MaskGetter = Callable[[Any, dict[str, Any]], Any]


@dataclass(frozen=True, eq=False)
class MaskReader(ABC):
    """A callable that returns the legal actions for (env, observation, info)."""

    actions: SpaceIndex

    @abstractmethod
    def build_getter(self, env: Any) -> MaskGetter:
        """Return a function from (observation, info) to the unvalidated mask of `env`."""

    def __call__(self, env: Any, observation: Any, info: dict[str, Any]) -> Bools:
        return self.decode(self.build_getter(env)(observation, info))

    def decode(self, mask: Any) -> Bools:
        """Convert an unvalidated mask to a joint mask.

        Args:
            mask: A mask in any format that `decode_mask` accepts.

        Returns:
            A new boolean array of shape (A,).

        Raises:
            ValueError: If `mask` is malformed.
        """
        try:
            return decode_mask(mask, self.actions)
        except ValueError as error:
            remedy = "Correct it, or pass action_mask=False to ignore it."
            raise ValueError(f"{error} {remedy}") from None


class InfoMask(MaskReader):
    """Reads `info["action_mask"]`; if it is missing, every action is legal."""

    def build_getter(self, env: Any) -> MaskGetter:
        all_legal = np.ones(self.actions.size, bool)
        return lambda _, info: all_legal if (mask := info.get("action_mask")) is None else mask


class MethodMask(MaskReader):
    """Calls `env.action_masks()`."""

    def build_getter(self, env: Any) -> MaskGetter:
        method = env.get_wrapper_attr("action_masks")
        return lambda observation, info: method()


@dataclass(frozen=True, eq=False)
class FunctionMask(MaskReader):
    """Calls a function of the observation."""

    function: Callable[[Any], Any]

    def build_getter(self, env: Any) -> MaskGetter:
        return lambda observation, info: self.function(observation)


@dataclass(frozen=True, eq=False)
class TableMask(MaskReader):
    """Looks the observation up in an (S, A) table."""

    observations: SpaceIndex
    legal: Bools

    def build_getter(self, env: Any) -> MaskGetter:
        return lambda observation, info: self.legal[self.observations.index(observation)]

    def decode(self, mask: Any) -> Bools:
        """Copy a row of the table, which is a joint mask whatever its length."""
        return np.array(mask, bool)


def create_mask_reader(
    action_mask: Any, observations: SpaceIndex | None, actions: SpaceIndex
) -> FunctionMask | TableMask:
    """Return the reader for an `action_mask` that is a function or an (S, A) array."""
    if callable(action_mask):
        return FunctionMask(actions, action_mask)
    if observations is None:
        raise TypeError(
            "action_mask must be a function if the observations are not tabulated, "
            f"got {type(action_mask).__name__}."
        )
    if np.shape(action_mask) != (shape := (observations.size, actions.size)):
        raise ValueError(
            "action_mask must be None, True, False, a function of the observation or an array of "
            f"shape {shape}, got {type(action_mask).__name__} of shape {np.shape(action_mask)}."
        )
    return TableMask(actions, observations, convert_to_booleans(action_mask, "action_mask").copy())


def find_mask_reader(
    env: gym.Env[Any, Any], reset_info: dict[str, Any], actions: SpaceIndex
) -> MaskReader | None:
    """Return the reader for the masks that `env` provides, or None if it provides none."""
    if reset_info.get("action_mask") is not None:
        return InfoMask(actions)
    if not env.has_wrapper_attr("action_masks"):
        return None
    method = env.get_wrapper_attr("action_masks")
    is_always_true = (
        getattr(method, "__func__", None) is MDPEnv.action_masks and not method.__self__.has_masks
    )
    return None if is_always_true else MethodMask(actions)


def tabulate_masks(
    reader: FunctionMask | TableMask, mdp: FiniteMDP, observations: SpaceIndex
) -> Bools:
    """Return the (S, A) table of masks, querying `reader` in each state that has an action."""
    if isinstance(reader, TableMask):
        return reader.legal
    legal = mdp.legal.copy()
    for state in np.flatnonzero(mdp.can_act).tolist():
        legal[state] = reader(None, observations.get_element(state), {})
    return legal


def restrict_actions(mdp: FiniteMDP, mask: Bools) -> FiniteMDP:
    """Return `mdp` without the state-action pairs for which `mask` is False."""
    legal = mdp.legal & mask
    if (legal == mdp.legal).all():
        return mdp
    has_no_action = legal.sum(axis=1) == 0
    if (is_dead_end := has_no_action & np.isfinite(mdp.compute_start_distances(legal))).any():
        label = mdp.state_labels[int(is_dead_end.argmax())]
        raise ValueError(
            f"The action mask leaves no legal action in state {label!r}, which is reachable and "
            "not terminal. Allow at least one action there."
        )
    is_retained = legal.ravel()[mdp.outcome_pair]
    return replace(
        mdp,
        offsets=np.concatenate(([0], np.cumsum(np.diff(mdp.offsets) * legal.ravel()))),
        probability=mdp.probability[is_retained],
        next_state=mdp.next_state[is_retained],
        reward=mdp.reward[is_retained],
        terminated=(mdp.terminated | has_no_action[mdp.next_state])[is_retained],
    )
