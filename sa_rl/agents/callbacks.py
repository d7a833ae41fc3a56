"""Adapt the values of `learn(callback=...)`: functions of the agent, and SB3 callbacks."""

import sys
from collections.abc import Callable
from typing import Any

from sa_rl.agents.results import AgentResults
from sa_rl.training.trainer import Callback


class _FunctionCallback(Callback):
    def __init__(self, agent: AgentResults, function: Callable[[Any], Any]) -> None:
        self._agent, self._function = agent, function

    def on_pause(self, is_logged: bool) -> bool:
        result = self._function(self._agent) if is_logged else None
        return result is None or bool(result)


def adapt_callbacks(agent: AgentResults, callback: Any) -> list[Callback]:
    """Return the trainer's callbacks for a function, an SB3 callback, a list of those, or None.

    Raises:
        TypeError: If `callback` is anything else.
    """
    if callback is None:
        return []
    if isinstance(callback, list | tuple):
        return [adapter for item in callback for adapter in adapt_callbacks(agent, item)]
    # A user who passes an SB3 callback has imported the library, so this never imports torch.
    library = sys.modules.get("stable_baselines3.common.callbacks")
    if library is not None and isinstance(callback, library.BaseCallback):
        from sa_rl.agents.callbacks_sb3 import StableBaselinesCallback

        return [StableBaselinesCallback(agent, callback)]
    if callable(callback) and not isinstance(callback, type):
        return [_FunctionCallback(agent, callback)]
    raise TypeError(
        "callback must be a function of the agent, an instance of a Stable-Baselines3 callback "
        f"or a list of them, got {callback!r}."
    )
