"""`ValueMap`: the plain data of a picture of values and a policy. It needs no matplotlib."""

from collections.abc import Hashable, Sequence
from typing import NamedTuple

from sa_rl._util.types import Bools, Floats
from sa_rl.mdp.state_grid import StateGrid


class ValueMap(NamedTuple):
    """The values and the policy of one period.

    Attributes:
        title: The agent and its environment.
        values: The (S,) state values.
        policy: The (S, A) action probabilities.
        is_active: The (S,) mask of states to draw, which excludes those that are never acted in.
        state_labels: The labels of the states.
        action_labels: The labels of the actions.
        grid: The cell of each state, or None if the states form no grid.
    """

    title: str
    values: Floats
    policy: Floats
    is_active: Bools
    state_labels: Sequence[Hashable]
    action_labels: Sequence[Hashable]
    grid: StateGrid | None
