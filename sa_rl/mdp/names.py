"""Format states and actions for error messages, with the user's labels instead of indices."""

from collections.abc import Callable
from typing import NamedTuple, SupportsInt


class Names(NamedTuple):
    """Functions from an index to a label, called only to build a message. The default is `int`."""

    state_label: Callable[[int], object] = int
    action_label: Callable[[int], object] = int

    def format_state(self, state: SupportsInt) -> str:
        return f"state {self.state_label(int(state))}"

    def format_action(self, action: SupportsInt) -> str:
        return f"action {self.action_label(int(action))}"

    def format_pair(self, state: SupportsInt, action: SupportsInt) -> str:
        return f"{self.format_action(action)} in {self.format_state(state)}"


BY_INDEX = Names()
