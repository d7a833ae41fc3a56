"""Helpers that assemble the built-in MDPs from groups of outcomes."""

from collections.abc import Iterable, Sequence
from typing import Any

import numpy as np

from sa_rl._util.types import Ints
from sa_rl._util.validation import validate_integer
from sa_rl.mdp.limits import validate_model_size
from sa_rl.mdp.model import FiniteMDP


def assemble_mdp(outcomes: Iterable[Sequence[Any]], **options: Any) -> FiniteMDP:
    """Build a model from (state, action, probability, next state, reward, terminated) tuples.

    The members of a tuple are broadcast together, so that one tuple can cover many states.
    """
    columns = [[column.ravel() for column in np.broadcast_arrays(*group)] for group in outcomes]
    return FiniteMDP.from_outcomes(*map(np.concatenate, zip(*columns, strict=True)), **options)


def create_state_indices(n_states: int, *, minimum: int, n_actions: int) -> Ints:
    """Validate `n_states`, and return the state indices 0, ..., n_states − 1."""
    n_states = validate_integer("n_states", n_states, minimum)
    validate_model_size(n_states, n_actions)
    return np.arange(n_states)
