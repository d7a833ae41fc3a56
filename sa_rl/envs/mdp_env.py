"""`MDPEnv`: a `FiniteMDP` as a Gymnasium environment."""

from typing import Any

import gymnasium as gym
import numpy as np
from gymnasium import spaces

from sa_rl._util.types import Bools
from sa_rl.envs.rendering import GridRenderer
from sa_rl.mdp.model import FiniteMDP
from sa_rl.mdp.spaces import index_space


class MDPEnv(gym.Env[Any, Any]):
    """A Gymnasium environment that samples a model, with indices as observations and actions.

    Episodes are truncated at the model's time limit. `action_masks()` returns the legal actions,
    and `info["action_mask"]` contains them if the model has an illegal action. `step` raises
    ValueError for an illegal action.

    Args:
        mdp: The model.
        render_mode: None, "ansi" or "rgb_array".
        renderer: The layout of the states for rendering. The default is a square grid.

    Raises:
        TypeError: If `mdp` is not a `FiniteMDP`.
        ValueError: If `render_mode` is not supported.
    """

    metadata = {"render_modes": ["ansi", "rgb_array"], "render_fps": 4}  # noqa: RUF012

    def __init__(
        self, mdp: FiniteMDP, render_mode: str | None = None, renderer: GridRenderer | None = None
    ) -> None:
        if not isinstance(mdp, FiniteMDP):
            raise TypeError(f"mdp must be a FiniteMDP, got {type(mdp).__name__}.")
        if render_mode not in (None, *self.metadata["render_modes"]):
            raise ValueError(f'render_mode must be "ansi" or "rgb_array", got {render_mode!r}.')
        self.mdp, self.render_mode, self.renderer = mdp, render_mode, renderer
        self.observation_space = spaces.Discrete(mdp.n_states)
        self.action_space = spaces.Discrete(mdp.n_actions)
        self.state: int | None = None
        self._actions = index_space(self.action_space)
        self.has_masks = not mdp.legal[mdp.can_act].all()
        """Whether any non-terminal state has an illegal action."""
        self._mask_table = mdp.legal.view(np.int8)
        self._start_cdf = np.cumsum(mdp.start)
        self._elapsed = 0

    def reset(
        self, *, seed: int | None = None, options: dict[str, Any] | None = None
    ) -> tuple[int, dict[str, Any]]:
        super().reset(seed=seed)
        draw = self.np_random.random() * self._start_cdf[-1]
        self.state, self._elapsed = int(self._start_cdf.searchsorted(draw, side="right")), 0
        return self.state, self._build_info(self.state)

    def step(self, action: int) -> tuple[int, float, bool, bool, dict[str, Any]]:
        mdp, state, action = self.mdp, self._get_state(), self._actions.index(action)
        pair = state * mdp.n_actions + action
        outcome, end = mdp.offsets.item(pair), mdp.offsets.item(pair + 1)
        if outcome == end:
            raise ValueError(
                f"Action {mdp.action_labels[action]!r} is not legal in state "
                f'{mdp.state_labels[state]!r}. Choose among those in info["action_mask"].'
            )
        draw = self.np_random.random() - mdp.probability.item(outcome)
        while draw >= 0 and outcome < end - 1:
            outcome += 1
            draw -= mdp.probability.item(outcome)
        self.state = state = mdp.next_state.item(outcome)
        self._elapsed += 1
        truncated = mdp.time_limit is not None and self._elapsed >= mdp.time_limit
        info = self._build_info(state)
        return state, mdp.reward.item(outcome), mdp.terminated.item(outcome), truncated, info

    def action_masks(self) -> Bools:
        """Return an (A,) boolean array that marks the legal actions of the current state."""
        return self.mdp.legal[self._get_state()].copy()

    def render(self) -> Any:
        if self.render_mode is None:
            return None
        state, renderer = (
            self._get_state(),
            self.renderer or GridRenderer.from_state_count(self.mdp.n_states),
        )
        if self.render_mode == "rgb_array":
            return renderer.render_image(state)
        grid_text = renderer.render_text(state) if self.renderer else ""
        return f"{grid_text}state {self.mdp.state_labels[state]}\n"

    def _build_info(self, state: int) -> dict[str, Any]:
        return {"action_mask": self._mask_table[state].copy()} if self.has_masks else {}

    def _get_state(self) -> int:
        if self.state is None:
            raise gym.error.ResetNeeded("MDPEnv has no current state. Call reset() first.")
        return self.state
