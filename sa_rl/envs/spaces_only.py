"""`SpacesOnly`: a placeholder environment for learning from a dataset."""

from typing import Any, NoReturn

import gymnasium as gym

from sa_rl._util.validation import validate_integer


class SpacesOnly(gym.Env[Any, Any]):
    """An environment with spaces and no dynamics, for an agent that uses `learn_from`.

    The spaces are not inferred from the dataset, because a certificate must account for the states
    that the dataset does not contain.

    Args:
        states: The observation space, or the number of states.
        actions: The action space, or the number of actions.

    Raises:
        ValueError: If a count is not a positive integer. `step` always raises it.
    """

    def __init__(self, states: int | gym.Space[Any], actions: int | gym.Space[Any]) -> None:
        self.observation_space = _convert_to_space("states", states)
        self.action_space = _convert_to_space("actions", actions)

    def reset(self, *, seed: int | None = None, options: Any = None) -> tuple[Any, dict[str, Any]]:
        super().reset(seed=seed)
        return self.observation_space.sample(), {}

    def step(self, action: Any) -> NoReturn:
        raise ValueError("SpacesOnly has no dynamics to step. Use agent.learn_from(transitions).")


def _convert_to_space(name: str, value: int | gym.Space[Any]) -> gym.Space[Any]:
    return (
        value
        if isinstance(value, gym.Space)
        else gym.spaces.Discrete(validate_integer(name, value))
    )
