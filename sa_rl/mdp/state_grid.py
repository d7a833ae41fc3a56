"""Arrange the states on a grid for plots, from their labels or from the model's transitions."""

from collections.abc import Hashable, Sequence
from numbers import Real
from typing import Any, NamedTuple

import numpy as np

from sa_rl._util.types import Ints
from sa_rl.mdp.model import FiniteMDP

_DIRECTIONS = {"up": (-1, 0), "right": (0, 1), "down": (1, 0), "left": (0, -1)}
_MIN_UNIT_MOVE_FRACTION = 0.8  # Of the probability of all moves. The rest may be jumps or wind.
_MAX_CELLS_PER_STATE = 20


class StateGrid(NamedTuple):
    """The cell of each state.

    Attributes:
        cells: The (S, 2) row and column indices.
        row_labels: The label of each row.
        column_labels: The label of each column.
        directions: The (A, 2) change of row and column that each action aims at, or None if the
            actions are not moves.
    """

    cells: Ints
    row_labels: Sequence[Hashable]
    column_labels: Sequence[Hashable]
    directions: Ints | None


def find_state_grid(
    state_labels: Sequence[Hashable], action_labels: Sequence[Hashable], model: FiniteMDP | None
) -> StateGrid | None:
    """Return the grid if `state_labels` are pairs or `model` is a gridworld, else None."""
    labels: Sequence[Any] = state_labels
    if not all(isinstance(label, tuple) and len(label) == 2 for label in labels):
        return None if model is None else _infer_numbered_grid(model)
    (row_labels, rows), (column_labels, columns) = map(_index_component, zip(*labels, strict=True))
    if len(row_labels) * len(column_labels) > _MAX_CELLS_PER_STATE * len(labels):
        return None
    cells = np.column_stack([rows, columns])
    if set(action_labels) == set(_DIRECTIONS):
        directions: Any = np.array([_DIRECTIONS[str(label)] for label in action_labels])
    else:
        directions = None if model is None else _infer_directions(model, cells)
    return StateGrid(cells, row_labels, column_labels, directions)


def _index_component(values: Sequence[Any]) -> tuple[list[Hashable], list[int]]:
    labels = list(dict.fromkeys(values))
    if all(isinstance(label, Real) for label in labels):
        labels.sort()
    indices = {label: index for index, label in enumerate(labels)}
    return labels, [indices[value] for value in values]


def _infer_numbered_grid(model: FiniteMDP) -> StateGrid | None:
    """Infer a grid whose width is the most probable state index change above 1 in `model`."""
    if model.n_actions not in (4, 5):
        return None
    distances = np.abs(model.next_state - model.outcome_pair // model.n_actions)
    width = 2 + int(np.bincount(distances, model.probability, minlength=3)[2:].argmax())
    if model.n_states % width:
        return None
    cells = np.column_stack(np.divmod(np.arange(model.n_states), width))
    if (directions := _infer_directions(model, cells)) is None:
        return None
    return StateGrid(cells, range(model.n_states // width), range(width), directions)


def _infer_directions(model: FiniteMDP, cells: Ints) -> Ints | None:
    """Return each action's main direction on `cells`, if `model` moves in all four directions."""
    if model.n_actions not in (4, 5):
        return None
    states, actions = np.divmod(model.outcome_pair, model.n_actions)
    moves = cells[model.next_state] - cells[states]
    lengths, weights = np.abs(moves).sum(axis=1), model.probability * model.reachable[states]
    if weights[lengths == 1].sum() <= _MIN_UNIT_MOVE_FRACTION * weights[lengths > 0].sum():
        return None
    totals = np.zeros((model.n_actions, 2))
    np.add.at(totals, actions, moves * (weights * (lengths == 1))[:, None])
    is_main_axis = np.abs(totals).argmax(axis=1)[:, None] == np.arange(2)
    directions = np.sign(totals).astype(np.int64) * is_main_axis
    return directions if set(_DIRECTIONS.values()) <= set(map(tuple, directions.tolist())) else None
