"""Gymnasium environments whose observation is not a Markov state under certain options."""

from typing import Any

import gymnasium as gym

from sa_rl.envs.adapters.vector import VectorEnvView


def get_hidden_state_reason(env: gym.Env[Any, Any]) -> str | None:
    """Return sentences that name the hidden state and the option that removes it, or None."""
    base_env: Any = env.unwrapped
    if isinstance(base_env, VectorEnvView):
        sub_envs = getattr(base_env.vector_env.unwrapped, "envs", ())
        return next(filter(None, map(get_hidden_state_reason, sub_envs)), None)
    # Classes are matched by name, so that the toy-text modules need not be imported.
    class_names = {
        base.__name__ for base in type(base_env).__mro__ if base.__module__.startswith("gymnasium.")
    }
    if "BlackjackEnv" in class_names and (base_env.sab or base_env.natural):
        option = "sab=True" if base_env.sab else "natural=True"
        return (
            f"With {option}, Blackjack's reward depends on whether a hand of 21 is a natural (two "
            "cards), which the observation does not show. Make the environment with sab=False, "
            "natural=False."
        )
    if "TaxiEnv" in class_names and base_env.fickle_passenger and base_env.fickle_probability > 0:
        return (
            "With fickle_passenger=True, Taxi's next state depends on whether the passenger has "
            "yet to change destination, which the observation does not show. Make the environment "
            "with fickle_passenger=False."
        )
    return None
