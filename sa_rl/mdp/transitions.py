"""Datasets of recorded transitions, from arrays, tables or Minari."""

from __future__ import annotations  # Lets `inspect.signature` work with TYPE_CHECKING imports.

import re
from collections.abc import Callable, Hashable, Mapping, Sequence
from dataclasses import dataclass, field
from itertools import chain
from numbers import Number
from os import PathLike
from pathlib import Path
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np

from sa_rl._util.types import Bools, Floats, Ints
from sa_rl.mdp.columns import (
    convert_to_booleans,
    convert_to_floats,
    copy_column,
    count_rows,
    take_rows,
)

if TYPE_CHECKING:
    from sa_rl.mdp.model import FiniteMDP
    from sa_rl.mdp.spaces import SpaceIndex


class IndexedTransitions(NamedTuple):
    """Validated, contiguous columns that a kernel can read."""

    states: Any
    """The int64 state indices, or the array of observations if the space has no index."""
    actions: Ints
    rewards: Floats
    next_states: Any
    terminated: Bools
    truncated: Bools
    """Also set at each discontinuity in the dataset that is no termination, and in its last row."""
    behavior_probabilities: Floats | None


@dataclass(frozen=True, eq=False, repr=False)
class Transitions:
    """A dataset of transitions, with one row per step, in chronological order.

    The columns are read-only copies of the arguments.

    Args:
        states: The environment's observations, a model's labels, or names. Without
            `next_states`, one more than there are rewards, or as many.
        actions: The environment's actions, a model's labels, or names.
        rewards: Finite numbers.
        next_states: By default each row leads to the state of the following row. A row that is
            truncated, or is the last, then has no known successor and is dropped unless it is
            terminated.
        terminated: Where an episode reached its end. By default no row terminates.
        truncated: Where an episode was interrupted, as by a time limit.
        behavior_probabilities: The probability with which each row's action was chosen.
        labelled: Whether integers are a model's labels or its indices, if they could be both.

    Raises:
        TypeError: If a column is not a sequence of the right type.
        ValueError: If the columns differ in length, or a value is invalid.
    """

    states: Any
    actions: Any
    rewards: Any
    next_states: Any = None
    terminated: Any = None
    truncated: Any = None
    behavior_probabilities: Any = None
    labelled: bool | None = None
    is_selected_by_outcome: bool = field(default=False, init=False)
    """Whether truncated rows were dropped for lack of `next_states`, and terminated ones kept."""

    def __post_init__(self) -> None:
        rewards = self._store_column("rewards", convert_to_floats)
        if len(rewards) == 0:
            raise ValueError("There are no transitions: every column is empty.")
        _validate_rows(np.isfinite(rewards), rewards, "The reward", "be a finite number")
        for name in "terminated", "truncated":
            if getattr(self, name) is None:
                object.__setattr__(self, name, np.zeros(len(rewards), dtype=bool))
            self._store_column(name, convert_to_booleans)
        if self.behavior_probabilities is not None:
            probabilities = self._store_column("behavior_probabilities", convert_to_floats)
            requirement = "be above 0, since the action was taken, and at most 1"
            _validate_rows(
                (probabilities > 0) & (probabilities <= 1),
                probabilities,
                "The behavior probability",
                requirement,
            )
        for name in "states", "actions", "next_states":
            if name == "next_states" and self.next_states is None:
                self._derive_next_states()
            else:
                object.__setattr__(self, name, copy_column(getattr(self, name), name))
        for name in "states", "actions", "next_states":
            # A tuple or dict may be a batch with one array for each component of the space.
            if not isinstance(column := getattr(self, name), tuple | Mapping):
                self._validate_length(name, len(column))

    def _derive_next_states(self) -> None:
        """Set `next_states` from `states`, and drop the rows whose successor is unknown."""
        row_count, state_count = len(self), count_rows(self.states)
        self._validate_length("actions", count_rows(self.actions))
        rows, has_ended = np.arange(row_count), self.terminated | self.truncated
        episode_count = int(has_ended[:-1].sum()) + 1
        is_kept = self.terminated | ~self.truncated
        if state_count == row_count + episode_count:  # Each episode has its final observation.
            rows += np.cumsum(has_ended) - has_ended
            next_rows, is_kept = rows + 1, np.ones(row_count, bool)
        elif state_count in (row_count, row_count + 1):
            next_rows = np.where(self.terminated, rows, rows + 1)
            is_kept[-1] = self.terminated[-1] or (state_count > row_count and is_kept[-1])
        else:
            raise ValueError(
                f"states has {state_count:,} rows and rewards has {row_count:,}. Without "
                f"next_states, pass one state for each reward, or {row_count + episode_count:,} "
                "to include the final state of each episode."
            )
        if not is_kept.any():
            raise ValueError(
                f"No row has a known successor ({row_count:,} rows, next_states=None). "
                "Pass next_states or terminated."
            )
        columns = {
            "states": take_rows(self.states, rows[is_kept]),
            "next_states": take_rows(self.states, next_rows[is_kept]),
            "truncated": self.truncated | (np.append(~is_kept[1:], False) & ~self.terminated),
        }
        for name in "actions", "rewards", "terminated", "truncated", "behavior_probabilities":
            if (column := columns.get(name, getattr(self, name))) is not None:
                columns[name] = take_rows(column, np.flatnonzero(is_kept))
        # Dropping only the final row leaves a prefix, which time-uniform bounds allow.
        columns["is_selected_by_outcome"] = bool(self.terminated.any() and not is_kept[:-1].all())
        for name, column in columns.items():
            object.__setattr__(self, name, column)

    @classmethod
    def from_csv(
        cls, path: str | PathLike[str], *, decimal: str | None = None, labelled: bool | None = None
    ) -> Transitions:
        """Read a dataset from a CSV file.

        Args:
            path: A file with the columns state, action and reward. Optional columns are next_state,
                terminated, truncated, behavior_probability, and episode, whose changes truncate.
            decimal: The decimal mark, "." or ",", if the file's numbers do not determine it.
            labelled: Whether integers are a model's labels or its indices, if they could be both.

        Returns:
            The dataset.

        Raises:
            ValueError: If a required column is missing, or a row or a cell is invalid.
        """
        from sa_rl.mdp.formats.transitions_csv import read_transitions

        return cls(**read_transitions(path, decimal), labelled=labelled)

    @classmethod
    def from_dataframe(cls, frame: Any, *, labelled: bool | None = None) -> Transitions:
        """Read a dataset from a pandas DataFrame.

        Args:
            frame: A DataFrame with the columns that `from_csv` reads.
            labelled: Whether integers are a model's labels or its indices, if they could be both.

        Returns:
            The dataset.

        Raises:
            ValueError: If a required column is missing, a cell is invalid, or episodes interleave.
        """
        from sa_rl.mdp.formats.transitions_csv import read_frame_transitions

        return cls(**read_frame_transitions(frame, "The DataFrame"), labelled=labelled)

    @classmethod
    def from_parquet(
        cls, path: str | PathLike[str], *, labelled: bool | None = None
    ) -> Transitions:
        """Read a dataset from a local Parquet file. This requires the extra `parquet`.

        Args:
            path: A file or a directory of files, with the columns that `from_csv` reads.
            labelled: Whether integers are a model's labels or its indices, if they could be both.

        Returns:
            The dataset.

        Raises:
            ValueError: If a required column is missing, a cell is invalid, or episodes interleave.
        """
        from sa_rl.mdp.formats.frames import import_extra
        from sa_rl.mdp.formats.transitions_csv import read_frame_transitions

        import_extra("pyarrow", "parquet")
        frame = import_extra("pandas", "parquet").read_parquet(Path(path).resolve(strict=True))
        return cls(**read_frame_transitions(frame, str(path)), labelled=labelled)

    @classmethod
    def from_minari(cls, dataset: Any) -> Transitions:
        """Read a Minari dataset. This requires the extra `minari`, and downloads nothing.

        Args:
            dataset: A `MinariDataset`, or the id of a local one.

        Returns:
            The dataset.

        Raises:
            FileNotFoundError: If no local dataset has that id.
        """
        from sa_rl.mdp.formats.minari_episodes import read_minari_episodes

        return cls(**read_minari_episodes(dataset))

    @property
    def state_labels(self) -> list[Hashable]:
        """The distinct scalar states, in order of first appearance in states, then next_states."""
        return _list_distinct_values(self.states, self.next_states)

    @property
    def action_labels(self) -> list[Hashable]:
        """The distinct scalar actions, in order of first appearance."""
        return _list_distinct_values(self.actions)

    def __len__(self) -> int:
        return len(self.rewards)

    def __repr__(self) -> str:
        return f"Transitions({len(self):,} rows)"

    def convert_to_indices(
        self, observations: SpaceIndex | None, actions: SpaceIndex, model: FiniteMDP | None = None
    ) -> IndexedTransitions:
        """Return the rows as indices. `model` supplies labels, and restricts the legal actions."""
        states, action_indices, next_states = self._read_index_columns(observations, actions, model)
        for name, column in (
            ("states", states),
            ("actions", action_indices),
            ("next_states", next_states),
        ):
            self._validate_length(name, len(column))
        if model is not None:
            _validate_legal_actions(model, states, action_indices, next_states, self.terminated)
        is_discontinuous = (states[1:] != next_states[:-1]).any(axis=tuple(range(1, states.ndim)))
        truncated = self.truncated | (np.append(is_discontinuous, True) & ~self.terminated)
        columns = states, action_indices, self.rewards, next_states, self.terminated, truncated
        return IndexedTransitions(
            *map(_make_contiguous_array, (*columns, self.behavior_probabilities))
        )

    def _store_column(self, name: str, convert: Callable[[Any, str], Any]) -> Any:
        column = convert(getattr(self, name), name)
        if column.ndim == 0 or column.size != len(column):
            raise ValueError(f"{name} must have one value for each row, got shape {column.shape}.")
        column = copy_column(column.ravel(), name)
        object.__setattr__(self, name, column)
        self._validate_length(name, len(column))
        return column

    def _validate_length(self, name: str, length: int) -> None:
        if length != len(self):
            raise ValueError(f"{name} has {length:,} rows and rewards has {len(self):,}.")

    def _read_index_columns(
        self, observations: SpaceIndex | None, actions: SpaceIndex, model: FiniteMDP | None
    ) -> list[Any]:
        """Return states, actions and next states, all read as labels or all read as indices."""
        columns = self.states, self.actions, self.next_states
        if observations is None:
            states, next_states = (convert_to_floats(column, "states") for column in columns[::2])
            if states.shape != next_states.shape or not np.isfinite([states, next_states]).all():
                raise ValueError(
                    "states and next_states must be finite and have equal shapes, got "
                    f"{states.shape} and {next_states.shape}."
                )
            return [states, actions.get_indices(self.actions), next_states]
        spaces = observations, actions, observations
        labels = (model.state_labels, model.action_labels, model.state_labels) if model else ()
        names, interpretations, errors = ("states", "actions", "next_states"), [], []
        for labelled in (True, False) if self.labelled is None else (self.labelled,):
            try:
                interpretations.append(
                    [
                        _index_column(*arguments, labelled)
                        for arguments in zip(
                            columns, names, spaces, labels or [None] * 3, strict=True
                        )
                    ]
                )
            except ValueError as error:
                errors.append(error)
            if all(
                not isinstance(model_labels[0], int)
                or (isinstance(model_labels, range) and model_labels == space.list_labels())
                for model_labels, space in zip(labels, spaces, strict=False)
            ):
                break  # No label can be confused with an index.
        if not interpretations:
            raise errors[0]
        if len(interpretations) > 1 and not all(map(np.array_equal, *interpretations, strict=True)):
            raise ValueError(
                "The states and actions are valid both as the model's labels and as its "
                "zero-based indices. Pass labelled=True or labelled=False to Transitions."
            )
        return interpretations[0]


def _index_column(
    column: Any, name: str, space: SpaceIndex, labels: Sequence[Hashable] | None, labelled: bool
) -> Ints:
    """Return the indices of `column`. Integers are read as `labels` only if `labelled` is set."""
    if space.space.shape == () and getattr(column, "shape", ())[1:] == (1,):
        column = np.asarray(column)[:, 0]  # Replay buffers store scalars with shape (n, 1).
    first = column[0] if isinstance(column, list | tuple) else None
    dtype_kind = getattr(getattr(column, "dtype", None), "kind", "O")
    if dtype_kind in "OU" and first is None and not isinstance(column, Mapping):
        first = next(iter(column))
    is_text = isinstance(first, str)
    is_scalar = space.space.shape == ()
    try:
        if labels is not None and is_scalar:
            is_number = (
                np.ndim(column) == 1 if dtype_kind not in "OU" else isinstance(first, Number)
            )
            if not is_number or (labelled and isinstance(labels[0], int)):
                return look_up_labels(column, labels)
        return look_up_labels(column, space.list_labels()) if is_text else space.get_indices(column)
    except (TypeError, ValueError) as error:
        raise ValueError(f"The recorded {name} do not fit the environment. {error}") from None


def _list_distinct_values(*columns: Any) -> list[Hashable]:
    lists = (column.tolist() if isinstance(column, np.ndarray) else column for column in columns)
    return list(dict.fromkeys(chain.from_iterable(lists)))


def look_up_labels(column: Any, labels: Sequence[Hashable]) -> Ints:
    """Return the index in `labels` of each value of `column`, or raise a ValueError."""
    if isinstance(labels, range) and isinstance(column, np.ndarray) and column.dtype.kind in "iu":
        indices = column.astype(np.int64, copy=False)
        indices = indices - labels.start if labels.start else indices
        # The unsigned view also rejects negative indices.
        if labels.step == 1 and indices.view(np.uint64).max() < len(labels):
            return indices
    values = column.tolist() if isinstance(column, np.ndarray) else column
    values = [tuple(value) if isinstance(value, list) else value for value in values]
    index_by_label = {label: index for index, label in enumerate(labels)}
    if unknown_values := [value for value in dict.fromkeys(values) if value not in index_by_label]:
        index_by_tokens = {_tokenize_label(label): index for label, index in index_by_label.items()}
        for value in unknown_values:
            if len(index_by_tokens) < len(labels) or _tokenize_label(value) not in index_by_tokens:
                examples = ", ".join(map(repr, labels[:5])) + (", ..." if len(labels) > 5 else "")
                raise ValueError(f"Row {values.index(value)} has {value!r}, not one of {examples}.")
            index_by_label[value] = index_by_tokens[_tokenize_label(value)]
    return np.fromiter(map(index_by_label.__getitem__, values), np.int64, len(values))


def _tokenize_label(label: Hashable) -> tuple[str, ...]:
    """Return the tokens of `label`, so that (1, 0), "[1 0]" and "(1, False)" compare equal."""
    words = re.findall(r"[^\s,;()\[\]'\"]+", str(label))
    return tuple({"False": "0", "True": "1"}.get(word, word) for word in words)


def _validate_legal_actions(
    model: FiniteMDP, states: Ints, actions: Ints, next_states: Ints, terminated: Bools
) -> None:
    if model.legal.all():
        return
    if not (legal := model.legal[states, actions]).all():
        row = int(np.argmin(legal))
        raise ValueError(
            f"Row {row} takes action {model.action_labels[actions[row]]!r} in state "
            f"{model.state_labels[states[row]]!r}, where it is not legal."
        )
    if not (is_consistent := model.can_act[next_states] | terminated).all():
        row = int(np.argmin(is_consistent))
        raise ValueError(
            f"Row {row} leads to state {model.state_labels[next_states[row]]!r}, which has no "
            "legal action, so it must be terminated."
        )


def _validate_rows(is_valid: Bools, column: Floats, subject: str, requirement: str) -> None:
    if not is_valid.all():
        row = np.argmin(is_valid)
        raise ValueError(f"{subject} in row {row} is {column[row]}. It must {requirement}.")


def _make_contiguous_array(column: Any) -> Any:
    return None if column is None else np.require(column, requirements=["C", "A"])
