"""States for which a policy gives no action, where no model says which states are terminal."""

from collections.abc import Callable
from typing import Any

import numpy as np

from sa_rl._util.types import Bools, Ints
from sa_rl.mdp.names import Names

type Observe = Callable[[Any, Any, bool], int]


class OmittedStates:
    """Assumes that the omitted states are terminal, and raises an error when one is not."""

    def __init__(self, names: Names) -> None:
        self._names = names
        self._policy_names: dict[int, str] = {}

    def add_states(self, policy_name: str, states: Ints) -> Bools:
        """Record `states` as omitted by the policy `policy_name`, and allow all of them.

        This is the `may_omit` argument of `build_policy_table`.
        """
        self._policy_names |= dict.fromkeys(states.tolist(), policy_name)
        return np.ones(len(states), dtype=bool)

    def validate_states(self, states: Ints) -> None:
        """Raise a ValueError if any of `states`, in which an episode continues, was omitted."""
        if self._policy_names and (omitted := np.isin(states, list(self._policy_names))).any():
            raise self._create_error(int(states[omitted.argmax()]))

    def create_errors(self) -> dict[int, ValueError]:
        """Return the error to raise for each omitted state, if an episode continues in it."""
        return {state: self._create_error(state) for state in self._policy_names}

    def wrap_observe(self, observe: Observe) -> Observe:
        """Return `observe`, extended to validate each non-terminal observation."""
        if not self._policy_names:
            return observe

        def observe_and_validate(observation: Any, info: Any, terminal: bool) -> int:
            state = observe(observation, info, terminal)
            if not terminal and state in self._policy_names:
                raise self._create_error(state)
            return state

        return observe_and_validate

    def _create_error(self, state: int) -> ValueError:
        return ValueError(
            f"{self._policy_names[state]} gives no action in {self._names.format_state(state)}, "
            "which is "
            "not terminal. Give that state probabilities that sum to 1."
        )
