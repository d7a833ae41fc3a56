"""Give indices to the states and actions of a dataset, and align policies with them."""

from collections.abc import Hashable, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from os import PathLike
from typing import Any

import numpy as np
from numpy.typing import NDArray

from sa_rl._util.types import Bools, Floats, Ints
from sa_rl._util.validation import format_suggestion
from sa_rl.mdp.columns import convert_to_floats, is_unit_sum
from sa_rl.mdp.formats.table import factorize_labels, normalize_heading
from sa_rl.mdp.limits import validate_model_size
from sa_rl.mdp.names import Names
from sa_rl.mdp.policies import build_policy_table
from sa_rl.mdp.transitions import Transitions
from sa_rl.offline.policy_table import (
    PolicyTable,
    open_policy_rows,
    read_policy_rows,
    tabulate_choices,
)

# Larger integers are labels such as postal codes, unless a policy array shows that they index it.
_MAX_INFERRED_PAIR_COUNT = 2_000_000


@dataclass(frozen=True, eq=False)
class IndexedDataset:
    """The rows of a dataset as indices into `state_labels` and `action_labels`."""

    state_labels: Sequence[Hashable]
    action_labels: Sequence[Hashable]
    states: Ints
    actions: Ints
    rewards: Floats
    next_states: Ints
    terminated: Bools
    is_last: Bools
    """Whether each row is the last of its episode."""
    propensities: Floats | None = None
    discontinuity_count: int = 0
    """The number of episodes that end with neither flag, because the next row starts elsewhere."""
    is_selected_by_outcome: bool = False
    """Whether truncated rows were dropped and terminated ones kept, as in `Transitions`."""
    has_all_states: bool = False
    """Whether a policy array declares the state space. Otherwise unlogged states may exist."""

    @property
    def shape(self) -> tuple[int, int]:
        return len(self.state_labels), len(self.action_labels)

    @property
    def names(self) -> Names:
        return Names(self.state_labels.__getitem__, self.action_labels.__getitem__)

    @cached_property
    def pairs(self) -> Ints:
        return self.states * self.shape[1] + self.actions

    @cached_property
    def first_rows(self) -> Ints:
        """The index of each episode's first row."""
        return np.flatnonzero(np.append(True, self.is_last[:-1]))

    @cached_property
    def episode_lengths(self) -> Ints:
        return np.diff(self.first_rows, append=len(self.states))

    @cached_property
    def start_distribution(self) -> Floats:
        """The frequency of each state among the first states of the episodes."""
        counts = np.bincount(self.states[self.first_rows], minlength=self.shape[0])
        return counts / len(self.first_rows)

    def select_rows(self, is_selected: Bools) -> IndexedDataset:
        """Return the rows that the mask `is_selected` selects. An episode ends before each gap."""
        names = "states", "actions", "rewards", "next_states", "terminated", "propensities"
        columns = {x: getattr(self, x)[is_selected] for x in names if getattr(self, x) is not None}
        is_last = self.is_last | np.append(~is_selected[1:], True)
        return replace(self, is_last=is_last[is_selected], **columns)

    def read_start(self, start: Any) -> Floats:
        """Return the distribution for `start`: a label, a dict of probabilities, or an array."""
        distribution = np.zeros(self.shape[0])
        if isinstance(start, list | np.ndarray) and np.ndim(start):
            distribution = convert_to_floats(start, "start")
        else:
            weights = start if isinstance(start, Mapping) else {start: 1.0}
            indices = _match_labels(list(weights), self.state_labels)
            if (indices < 0).any():
                label = list(weights)[indices.argmin()]
                raise ValueError(f"start has the state {label!r}, which is not in the dataset.")
            distribution[indices] = list(weights.values())
        is_valid = distribution.shape == self.shape[:1] and (distribution >= 0).all()
        if not (is_valid and is_unit_sum(distribution.sum(), self.shape[0])):
            raise ValueError(
                f"start must be a state, or {self.shape[0]:,} probabilities that sum to 1, got "
                f"shape {distribution.shape} with sum {distribution.sum():g}."
            )
        return distribution / distribution.sum()


def is_dataframe(value: Any) -> bool:
    """Return whether `value` is a pandas DataFrame, without importing pandas."""
    return hasattr(value, "iloc") and hasattr(value, "columns")


def is_dataset(value: Any) -> bool:
    """Return whether `index_dataset` accepts `value`."""
    return isinstance(value, Transitions) or is_dataframe(value)


def index_dataset(source: Any, **policies: Any) -> tuple[IndexedDataset, list[Floats]]:
    """Return `source` as indices, and the (S, A) table of each policy that is not None.

    Nonnegative integer ids are their own indices, and a policy array then fixes S and A. Other
    labels are indexed as in `Transitions.state_labels` and `Transitions.action_labels`.
    """
    if not is_dataset(source):
        raise TypeError(
            f"dataset must be a Transitions or a pandas DataFrame, got {type(source).__name__}. "
            "Read a file with Transitions.from_csv or Transitions.from_parquet."
        )
    rows = source if isinstance(source, Transitions) else Transitions.from_dataframe(source)
    states, actions, next_states = map(
        _flatten_column, (rows.states, rows.actions, rows.next_states)
    )
    has_ids = all(column.dtype != object for column in (states, actions, next_states))
    policies = {
        name: _unwrap_policy(x, name, has_ids) for name, x in policies.items() if x is not None
    }
    shapes = [x.shape for x in policies.values() if isinstance(x, np.ndarray) and x.ndim]
    action_count = next((shape[1] for shape in shapes if len(shape) == 2), None)
    action_labels, (actions,) = _index_columns(
        {"action": actions}, action_count, _MAX_INFERRED_PAIR_COUNT // 1000
    )
    state_labels, (states, next_states) = _index_columns(
        {"state": states, "next_state": next_states},
        shapes[0][0] if shapes else None,
        _MAX_INFERRED_PAIR_COUNT // len(action_labels),
        rows.terminated,
    )
    if not len(states) == len(actions) == len(next_states) == len(rows):
        raise ValueError(
            f"states, actions and next_states must each have {len(rows):,} rows, "
            f"got {len(states):,}, {len(actions):,} and {len(next_states):,}."
        )
    for name, policy in policies.items():
        if not isinstance(policy, np.ndarray):
            acted_states = [state_labels[i] for i in np.flatnonzero(np.bincount(states)).tolist()]
            policy = policies[name] = _read_policy(policy, name, acted_states, action_labels)
            is_new = _match_labels(policy.action_labels, action_labels) < 0
            if is_new.any():
                action_labels = _add_actions(action_labels, policy.action_labels, is_new)
        elif policy.ndim == 1 and action_count is None and isinstance(action_labels, range):
            max_action = int(np.max(policy, where=np.isfinite(policy), initial=0))
            action_labels = range(max(len(action_labels), max_action + 1))
    validate_model_size(len(state_labels), len(action_labels), remedy=" Group the states.")
    has_ended = rows.terminated | rows.truncated
    has_ended[-1] = True
    is_discontinuous = np.append(states[1:] != next_states[:-1], False) & ~has_ended
    dataset = IndexedDataset(
        state_labels,
        action_labels,
        states,
        actions,
        rows.rewards,
        next_states,
        rows.terminated,
        has_ended | is_discontinuous,
        rows.behavior_probabilities,
        int(is_discontinuous.sum()),
        rows.is_selected_by_outcome,
        bool(shapes) and isinstance(state_labels, range),
    )
    return dataset, [_align_policy(dataset, policy, name) for name, policy in policies.items()]


def _unwrap_policy(policy: Any, name: str, has_ids: bool) -> Any:
    """Return `policy` as an array if it is indexed by position, and otherwise in labelled form."""
    if isinstance(getattr(policy, "policy_table", None), PolicyTable):
        return policy.policy_table
    if is_dataframe(policy):
        return policy
    if hasattr(policy, "iloc"):
        return policy.to_dict()
    if isinstance(getattr(policy, "policy", None), np.ndarray):
        if has_ids:
            policy = policy.policy
        elif not hasattr(policy, "predict"):
            raise TypeError(
                f"The dataset has named states or actions, but {name} has no labels to match them "
                "to. Pass PolicyTable(solution.policy, model.state_labels, model.action_labels)."
            )
    is_array = isinstance(policy, list | tuple) or hasattr(policy, "__array__")
    return convert_to_floats(policy, name) if is_array else policy


def _flatten_column(column: Any) -> NDArray[Any]:
    """Return `column` as int64, or as objects with a tuple for each composite element."""
    if isinstance(column, Mapping | tuple):
        parts = column.values() if isinstance(column, Mapping) else column
        column = list(zip(*(_flatten_column(part).tolist() for part in parts), strict=True))
    elif isinstance(column, np.ndarray):
        if column.size == len(column):
            column = column.ravel()
            if column.dtype.kind in "biu" or (column.dtype.kind == "f" and (column % 1 == 0).all()):
                return column.astype(np.int64, copy=False)
            return column.astype(object, copy=False)
        column = column.reshape(len(column), -1).tolist()
    return np.fromiter(map(_make_hashable, column), object, len(column))


def _make_hashable(element: Any) -> Hashable:
    if isinstance(element, np.ndarray | np.generic):
        element = element.tolist()
    if isinstance(element, Mapping):
        element = list(element.values())
    return tuple(map(_make_hashable, element)) if isinstance(element, list | tuple) else element


def _index_columns(
    columns: dict[str, Any], size: int | None, max_size: int, terminated: Bools | None = None
) -> tuple[Sequence[Hashable], list[Ints]]:
    """Return the labels that `columns` share, and each column as indices into those labels.

    `size` is the length of the corresponding axis of a policy array, if there is one.
    """
    arrays = list(columns.values())
    if all(array.dtype != object for array in arrays):
        if size is not None:
            if terminated is not None:  # The id of a terminal state needs no row in the policy.
                is_outside = (arrays[1] < 0) | (arrays[1] >= size)
                arrays[1] = np.where(terminated & is_outside, arrays[0], arrays[1])
            for name, array in zip(columns, arrays, strict=True):
                if (is_outside := (array < 0) | (array >= size)).any():
                    row = int(is_outside.argmax())
                    raise ValueError(
                        f"The dataset, row {row}: {array[row]} in the column {name} is outside "
                        f"the policy array, whose indices are 0 to {size - 1}. Pass a larger "
                        "array, or a policy with labels, such as a dict."
                    )
            return range(size), arrays
        if min(map(np.min, arrays)) >= 0 and (high := int(max(map(np.max, arrays)))) < max_size:
            return range(high + 1), arrays
    labels, indices = factorize_labels(*(array.astype(object, copy=False) for array in arrays))
    for index, label in enumerate(labels):
        if label is None or label != label:
            for name, array in zip(columns, indices, strict=True):
                if len(rows := np.flatnonzero(array == index)):
                    raise ValueError(
                        f"The dataset, row {rows[0]}: {label!r} in the column {name} is a missing "
                        "value."
                    )
    return labels, indices


def _match_labels(labels: Sequence[Hashable], known_labels: Sequence[Hashable]) -> Ints:
    """Return the index in `known_labels` of each of `labels`, or −1 if it is absent.

    A label also matches its string representation.
    """
    index_by_text = {str(label): index for index, label in enumerate(known_labels)}
    index_by_label = {label: index for index, label in enumerate(known_labels)}
    indices = [index_by_label.get(label, index_by_text.get(str(label), -1)) for label in labels]
    return np.array(indices, np.int64)


def _add_actions(
    labels: Sequence[Hashable], policy_labels: Sequence[Any], is_new: Bools
) -> Sequence[Hashable]:
    """Return `labels` extended by the `policy_labels` that the mask `is_new` selects.

    Integer ids remain their own indices.
    """
    new_labels = [label for label, flag in zip(policy_labels, is_new, strict=True) if flag]
    if isinstance(labels, range) and all(isinstance(x, int) and 0 <= x < 2000 for x in new_labels):
        return range(max(new_labels) + 1)
    return [*labels, *new_labels]


def _read_policy(
    policy: Any, name: str, states: Sequence[Hashable], actions: Sequence[Hashable]
) -> PolicyTable:
    """Convert `policy` to a `PolicyTable`. `name` identifies it in error messages.

    An action that is not in `actions` raises ValueError, unless `policy` is a `PolicyTable`.
    """
    if isinstance(policy, PolicyTable):
        return policy
    if is_dataframe(policy) and "action" not in (normalize_heading(str(x)) for x in policy.columns):
        return PolicyTable(policy.to_numpy(), policy.index.tolist(), policy.columns.tolist())
    rows = None
    if isinstance(policy, str | PathLike) or is_dataframe(policy):
        table = read_policy_rows(rows := open_policy_rows(policy))
    elif isinstance(policy, Mapping):
        table = tabulate_choices(policy.__getitem__, list(policy), actions)
    elif hasattr(policy, "predict"):
        table = tabulate_choices(
            lambda state: policy.predict(state, deterministic=True)[0], states, actions
        )
    elif callable(policy):
        table = tabulate_choices(policy, states, actions)
    else:
        raise TypeError(
            f"{name} must be an array, a dict, a function, a DataFrame, a PolicyTable or the path "
            f"of a CSV file, got {type(policy).__name__}."
        )
    for index in np.flatnonzero(_match_labels(table.action_labels, actions) < 0).tolist():
        label, weights = table.action_labels[index], table.probabilities[:, index]
        if isinstance(label, int) or not weights.any():
            continue
        problem = (
            f"is not an action of the dataset. {format_suggestion(str(label), map(str, actions))} "
            "To evaluate an action that was never logged, pass a PolicyTable"
        )
        if rows is not None:
            row = rows.read_labels("action")[0].tolist().index(label)
            raise rows.build_cell_error("action", row, problem)
        state = table.state_labels[int(weights.argmax())]
        raise ValueError(f"{name} takes {label!r} in state {state!r}, which {problem}.")
    return table


def _align_policy(dataset: IndexedDataset, policy: Floats | PolicyTable, name: str) -> Floats:
    """Return the (S, A) probabilities of `policy`, indexed by the labels of `dataset`.

    `policy` may omit the states in which no action was observed.
    """
    has_data = np.bincount(dataset.states, minlength=dataset.shape[0]) > 0
    if isinstance(policy, PolicyTable):
        rows = _match_labels(dataset.state_labels, policy.state_labels)
        if (is_unknown := (rows < 0) & has_data).any():
            row = int(is_unknown[dataset.states].argmax())
            label = dataset.state_labels[dataset.states[row]]
            suggestion = format_suggestion(str(label), map(str, policy.state_labels))
            raise ValueError(
                f"The dataset, row {row}: {label!r} in the column state is not a state of {name}. "
                + (suggestion if len(suggestion) < 200 else f"Add it to {name}.")
            )
        table = np.zeros(dataset.shape)
        columns = _match_labels(policy.action_labels, dataset.action_labels)
        table[:, columns] = policy.probabilities[rows] * (rows >= 0)[:, None]
        policy = table
    elif policy.ndim == 2 and isinstance(dataset.action_labels, range):
        # The other policy may have added actions.
        policy = np.pad(policy, ((0, 0), (0, max(dataset.shape[1] - policy.shape[1], 0))))
    return build_policy_table(
        policy,
        np.ones(dataset.shape, bool),
        name=name,
        names=dataset.names,
        may_omit=lambda states: ~has_data[states],
    )
