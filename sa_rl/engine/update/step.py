"""The transition that an update receives."""

from typing import Any, NamedTuple


class Step(NamedTuple):
    """One transition. The compiler removes the computation of fields that an update does not read.

    Attributes:
        state: The index of the state.
        pair: The index of the state-action pair, `state * n_actions + action`.
        reward: The reward.
        next_state: The index of the next state.
        terminated: True if `next_state` is terminal, so the update must not bootstrap from it.
        last: True if the episode ends here, by termination or truncation.
        chance: The probability with which the behavior policy took the action.
        opens: True if a multi-step update starts at this step. It is False only for the steps
            that complete an independently sampled window.
        noise: 64 independent random bits for the update's own use.
    """

    state: int
    pair: int
    reward: float
    next_state: int
    terminated: bool
    last: bool
    chance: float
    opens: bool
    noise: Any
