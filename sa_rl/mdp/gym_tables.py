"""Build models from Gymnasium's transition tables.

In such a table, `P[state][action]` lists (probability, next state, reward, terminated).
"""

from collections.abc import Hashable, Iterable, Mapping, Sequence
from numbers import Integral
from typing import Any

import numpy as np

from sa_rl.mdp.model import FiniteMDP
from sa_rl.mdp.spaces import SpaceIndex

# Integers that are sparser than this, such as database ids, are labels and not indices.
_MAX_SPARSITY = 1000


class NotATable(ValueError):
    """The error for a `P` that does not have the layout of Gymnasium's transition tables."""


def read_gym_table(
    table: Any, observations: SpaceIndex, actions: SpaceIndex, start: Any
) -> FiniteMDP:
    """Build the model of an environment's transition table.

    Args:
        table: The table, in which a missing or empty entry is an illegal action. A dict is keyed by
            the space's elements, and a list by their indices.
        observations: The index of the observation space.
        actions: The index of the action space.
        start: None, a distribution over state indices, or a dict from states to probabilities.

    Raises:
        NotATable: If `table` is empty or has another layout.
    """
    rows = []
    try:
        for state, outcomes_by_action in _iterate_entries(table, observations):
            for action, outcomes in _iterate_entries(outcomes_by_action, actions):
                rows += [
                    (state, action, probability, observations.index(next_state), reward, terminated)
                    for probability, next_state, reward, terminated in outcomes
                ]
    except (TypeError, ValueError) as error:
        raise _build_layout_error(error) from None
    if not rows:
        raise NotATable("its P is empty")
    if isinstance(start, Mapping):
        states = [observations.index(state) for state in start]
        start = np.bincount(states, list(start.values()), observations.size)
    return FiniteMDP.from_outcomes(
        *zip(*rows, strict=True),
        start=start,
        state_labels=observations.list_labels(),
        action_labels=actions.list_labels(),
    )


def read_bare_table(
    table: Mapping[Any, Any], /, *, start: Any = None, time_limit: int | None = None
) -> FiniteMDP:
    """Build the model of a table that comes without an environment.

    Args:
        table: `table[state][action]` lists (probability, next state, reward, terminated).
            Non-negative integer states and actions are indices; other hashable values are labels.
        start: A state, a dict from states to probabilities, or a distribution over the indices.
            The default is uniform over the states that are not terminal.
        time_limit: The number of steps after which an episode is truncated.

    Returns:
        The model.

    Raises:
        ValueError: If `table` has another layout, or `start` names an unknown state.
    """
    try:
        rows = [
            (state, action, probability, next_state, reward, terminated)
            for state, outcomes_by_action in table.items()
            for action, outcomes in (
                outcomes_by_action.items()
                if isinstance(outcomes_by_action, Mapping)
                else enumerate(outcomes_by_action)
            )
            for probability, next_state, reward, terminated in outcomes
        ]
        state_indices = _index_labels([*table, *(row[3] for row in rows)])
        action_indices = _index_labels([row[1] for row in rows])
    except (TypeError, ValueError) as error:
        raise ValueError(f"The dict is not an environment: {_build_layout_error(error)}.") from None
    if not rows:
        raise ValueError("The table P has no outcomes. Pass a non-empty P[state][action].")
    if start is not None and isinstance(start, Hashable):
        start = {start: 1.0}
    if isinstance(start, Mapping):
        for state in start.keys() - state_indices.keys():
            raise ValueError(f"start names the state {state!r}, which is not in the table P.")
        start = [start.get(state, 0.0) for state in state_indices]
    states, actions, probabilities, next_states, rewards, terminations = zip(*rows, strict=True)
    return FiniteMDP.from_outcomes(
        [state_indices[state] for state in states],
        [action_indices[action] for action in actions],
        probabilities,
        [state_indices[state] for state in next_states],
        rewards,
        terminations,
        start=start,
        time_limit=time_limit,
        state_labels=list(state_indices),
        action_labels=list(action_indices),
    )


def _index_labels(labels: list[Any]) -> dict[Hashable, int]:
    """Map each of `labels` to an index: itself for non-negative integers, else by first use."""
    unique_labels: Iterable[Any] = dict.fromkeys(labels)
    if labels and all(isinstance(label, Integral) and int(label) >= 0 for label in unique_labels):
        label_count = int(max(unique_labels)) + 1
        if label_count <= _MAX_SPARSITY * len(labels):
            unique_labels = range(label_count)
    return {label: index for index, label in enumerate(unique_labels)}


def _build_layout_error(error: Exception) -> NotATable:
    return NotATable(
        "its P is not a table in which P[state][action] lists (probability, next state, "
        f"reward, terminated): {str(error).rstrip('.')}"
    )


def _iterate_entries(container: Any, keys: SpaceIndex) -> Iterable[tuple[int, Any]]:
    if isinstance(container, Mapping):
        return ((keys.index(key), value) for key, value in container.items())
    if not isinstance(container, Sequence) or len(container) > keys.size:
        raise TypeError(f"found {type(container).__name__} for a dict or list over {keys.space}")
    return enumerate(container)
