"""Validate columns of outcomes and pack them into the arrays of a model.

Every reader in `sa_rl.mdp.formats` produces such columns.
"""

from collections.abc import Hashable, Sequence
from typing import Any, NamedTuple, Self

import numpy as np
from numpy.typing import ArrayLike

from sa_rl._util.types import Bools, Floats, Ints
from sa_rl._util.validation import validate_integer
from sa_rl.mdp.columns import (
    convert_to_booleans,
    convert_to_floats,
    convert_to_integers,
    is_unit_sum,
)
from sa_rl.mdp.limits import validate_model_size


class OutcomeColumns(NamedTuple):
    """Columns of equal length, with one row per outcome."""

    state: Ints
    action: Ints
    probability: Floats
    next_state: Ints
    reward: Floats
    terminated: Bools

    @classmethod
    def from_columns(cls, *values: ArrayLike) -> Self:
        """Convert the six columns, broadcasting a scalar to every row."""
        converters = (
            convert_to_integers,
            convert_to_integers,
            convert_to_floats,
            convert_to_integers,
            convert_to_floats,
            convert_to_booleans,
        )
        columns = [
            convert(x, name)
            for convert, x, name in zip(converters, values, cls._fields, strict=True)
        ]
        shapes = {name: x.shape for name, x in zip(cls._fields, columns, strict=True) if x.ndim}
        shape = next(iter(shapes.values()), (1,))
        if len(shape) > 1 or len(set(shapes.values())) > 1:
            raise ValueError(
                "The outcome columns must be one-dimensional and of equal length, got the shapes "
                f"{shapes}."
            )
        if shape == (0,):
            raise ValueError("A model requires at least one outcome, but the columns are empty.")
        return cls._make(np.broadcast_to(column, shape) for column in columns)

    def take_rows(self, rows: Ints | Bools) -> OutcomeColumns:
        return OutcomeColumns._make(column[rows] for column in self)


class Labels(NamedTuple):
    """The labels of all states and actions. Their lengths are S and A."""

    states: Sequence[Hashable]
    actions: Sequence[Hashable]

    @classmethod
    def from_columns(
        cls,
        rows: OutcomeColumns,
        n_states: int | None,
        n_actions: int | None,
        states: Sequence[Hashable],
        actions: Sequence[Hashable],
    ) -> Self:
        """Validate the labels, and infer the counts that are None from them or from `rows`."""
        if n_states is None:
            n_states = len(states) or int(max(rows.state.max(), rows.next_state.max())) + 1
        if n_actions is None:
            n_actions = len(actions) or int(rows.action.max()) + 1
        n_states, n_actions = (
            validate_integer("n_states", n_states),
            validate_integer("n_actions", n_actions),
        )
        validate_model_size(n_states, n_actions, len(rows.state))
        return cls(
            _validate_labels(states, n_states, "state"),
            _validate_labels(actions, n_actions, "action"),
        )

    def format_pair(self, pair: int | np.integer) -> str:
        state, action = divmod(int(pair), len(self.actions))
        return f"state {self.states[state]!r}, action {self.actions[action]!r}"


def build_model_fields(
    rows: OutcomeColumns, labels: Labels, start: ArrayLike | None, absorbing_ends: bool
) -> dict[str, Any]:
    """Validate the outcomes in `rows`, and return the constructor arguments of `FiniteMDP`."""
    n_states, n_actions = len(labels.states), len(labels.actions)
    _validate_indices(rows, labels)
    _validate_numbers(rows, labels)
    if not rows.probability.all():
        rows = rows.take_rows(rows.probability > 0)
    rows, pair = _merge_duplicates(rows, n_states, n_actions)
    counts = np.bincount(pair, minlength=n_states * n_actions)

    terminal: Bools = counts.reshape(n_states, n_actions).sum(axis=1) == 0
    can_act = ~terminal
    if absorbing_ends:
        terminal = find_absorbing_states(rows.state, rows.next_state, rows.reward, n_states)
    return {
        "n_states": n_states,
        "n_actions": n_actions,
        "offsets": np.concatenate(([0], np.cumsum(counts)), dtype=np.int64),
        "probability": _normalize_probabilities(rows.probability, pair, counts),
        "next_state": rows.next_state,
        "reward": rows.reward,
        "terminated": rows.terminated | terminal[rows.next_state],
        "start": resolve_start_distribution(start, can_act, terminal, labels),
        "state_labels": labels.states,
        "action_labels": labels.actions,
    }


def find_absorbing_states(state: Ints, next_state: Ints, reward: Floats, n_states: int) -> Bools:
    """Return the mask of the states whose outcomes, if any, are all self-loops with reward 0."""
    absorbing = np.ones(n_states, dtype=bool)
    absorbing[state[(next_state != state) | (reward != 0)]] = False
    return absorbing


def _validate_labels(values: Sequence[Hashable], count: int, noun: str) -> Sequence[Hashable]:
    if len(values) == 0:
        return range(count)
    if len(values) != count:
        raise ValueError(
            f"There are {count:,} {noun}s but {len(values):,} {noun} labels. "
            f"{noun}_labels must have one label for each {noun}."
        )
    if isinstance(values, range):
        return values
    labels = tuple(values.tolist() if isinstance(values, np.ndarray) else values)
    if len(set(labels)) < count:
        raise ValueError(
            f"Two {noun}s have the same label. {noun}_labels must be unique, got "
            f"{len(set(labels)):,} distinct labels for {count:,} {noun}s."
        )
    return labels


def _validate_indices(rows: OutcomeColumns, labels: Labels) -> None:
    for noun, column, count in (
        ("state", rows.state, len(labels.states)),
        ("action", rows.action, len(labels.actions)),
        ("next state", rows.next_state, len(labels.states)),
    ):
        if column.min() < 0 or column.max() >= count:
            row = np.argmax((column < 0) | (column >= count))
            raise ValueError(
                f"The {noun} of an outcome of state {rows.state[row]}, action {rows.action[row]} "
                f"is {column[row]}. It must be an index from 0 to {count - 1}."
            )


def _validate_numbers(rows: OutcomeColumns, labels: Labels) -> None:
    pair = rows.state * len(labels.actions) + rows.action
    for noun, column, is_valid, requirement in (
        ("probability", rows.probability, rows.probability >= 0, "lie between 0 and 1"),
        ("reward", rows.reward, np.isfinite(rows.reward), "be a finite number"),
    ):
        if not is_valid.all():
            row = np.argmin(is_valid)
            raise ValueError(
                f"A {noun} of {labels.format_pair(pair[row])} is {column[row]}. It must "
                f"{requirement}."
            )
    totals = np.bincount(pair, rows.probability)
    is_invalid = (totals != 0) & ~is_unit_sum(totals, np.bincount(pair))
    # Zero probabilities mark an illegal action, unless a nonzero reward shows an input error.
    zero_rows = np.flatnonzero(rows.probability == 0)
    rewarded_pairs = pair[zero_rows[rows.reward[zero_rows] != 0]]
    is_invalid[rewarded_pairs[totals[rewarded_pairs] == 0]] = True
    if is_invalid.any():
        first = np.argmax(is_invalid)
        suffix = (
            f" (and likewise for {is_invalid.sum() - 1:,} more pairs)"
            if is_invalid.sum() > 1
            else ""
        )
        raise ValueError(
            f"The probabilities of {labels.format_pair(first)} sum to {totals[first]:.8g}, not "
            f"1{suffix}. List each of its outcomes once, with at least six digits."
        )
    if not totals.any():
        raise ValueError("Every probability is 0, so no state has a legal action.")


def _merge_duplicates(
    rows: OutcomeColumns, n_states: int, n_actions: int
) -> tuple[OutcomeColumns, Ints]:
    """Return `rows` sorted by pair and next state with duplicates merged, and their pairs."""
    key = (rows.state * n_actions + rows.action) * n_states + rows.next_state
    if not (key[1:] > key[:-1]).all():
        order = np.argsort(key, kind="stable")
        key = key[order]
        repeats = key[1:] == key[:-1]
        tied = np.flatnonzero(np.append(repeats, False) | np.append(False, repeats))
        tied_rows = order[tied]
        order[tied] = tied_rows[
            np.lexsort((rows.terminated[tied_rows], rows.reward[tied_rows], key[tied]))
        ]
        rows = rows.take_rows(order)
        for column in rows.reward, rows.terminated:
            repeats &= column[1:] == column[:-1]
        if repeats.any():
            group_starts = np.flatnonzero(np.append(True, ~repeats))
            probability = np.add.reduceat(rows.probability, group_starts)
            rows, key = (
                rows.take_rows(group_starts)._replace(probability=probability),
                key[group_starts],
            )
    return rows, key // n_states


def _normalize_probabilities(probability: Floats, pair: Ints, counts: Ints) -> Floats:
    totals = np.bincount(pair, probability, len(counts))
    # Sums within rounding error of 1 are not rescaled, so that a saved model loads bitwise equal.
    totals[np.abs(totals - 1) <= 2 * counts * np.finfo(float).eps] = 1
    return probability / totals[pair]


def resolve_start_distribution(
    start: ArrayLike | None, can_act: Bools, terminal: Bools, labels: Labels
) -> Floats:
    """Return `start` as a distribution, by default uniform over the non-`terminal` states."""
    n_states = len(can_act)
    if start is None:
        support = can_act if terminal.all() else ~terminal
        return support / support.sum()
    if np.ndim(start) == 0:
        state = int(convert_to_integers(start, "start"))
        if not 0 <= state < n_states:
            raise ValueError(f"start={state} is not a state's index, from 0 to {n_states - 1}.")
        distribution = np.zeros(n_states)
        distribution[state] = 1
    else:
        distribution = convert_to_floats(start, "start")
    if (
        distribution.shape != (n_states,)
        or not (distribution >= 0).all()
        or not is_unit_sum(distribution.sum(), n_states)
    ):
        raise ValueError(
            f"start must be a state's index, or {n_states:,} probabilities that sum to 1, got the "
            f"shape {distribution.shape}, the sum {distribution.sum():.8g} and "
            f"{(distribution < 0).sum()} negative entries."
        )
    if distribution[~can_act].any():
        label = labels.states[int(np.argmax((distribution > 0) & ~can_act))]
        raise ValueError(f"Episodes cannot start in state {label!r}, which has no legal action.")
    return (
        distribution if abs(distribution.sum() - 1) < 1e-13 else distribution / distribution.sum()
    )
