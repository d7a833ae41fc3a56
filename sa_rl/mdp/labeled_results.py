"""Results as columns with the user's labels, for data frames and for HTML in Jupyter."""

from collections.abc import Hashable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from sa_rl._util.html_tables import render_paragraph, render_table
from sa_rl._util.types import Floats
from sa_rl.mdp.formats.frames import import_extra

type Columns = dict[str, NDArray[Any]]

_MAX_HTML_ROW_COUNT, _MAX_HTML_COLUMN_COUNT = 10, 12


class LabeledResult:
    """The base class of results that convert to a table. A subclass implements `to_columns`."""

    def to_columns(self) -> Columns:
        """Return the columns of `to_dataframe` as NumPy arrays, which does not require pandas."""
        raise NotImplementedError

    def to_dataframe(self) -> Any:
        """Tabulate the result with the labels of its states and actions.

        Returns:
            A pandas DataFrame with the columns of `to_columns`.

        Raises:
            ImportError: If pandas is not installed.
        """
        return import_extra("pandas", "pandas").DataFrame(self.to_columns()).infer_objects()

    def _repr_html_(self) -> str:
        columns = self.to_columns()
        header, row_count = list(columns)[:_MAX_HTML_COLUMN_COUNT], len(columns["state"])
        cells = [map(_format_cell, columns[name][:_MAX_HTML_ROW_COUNT]) for name in header]
        html = render_paragraph(repr(self)) + render_table(header, zip(*cells, strict=True))
        if row_count > _MAX_HTML_ROW_COUNT or len(columns) > len(header):
            html += render_paragraph(
                f"to_dataframe() returns all {row_count:,} rows and {len(columns):,} columns."
            )
        return html


@dataclass(frozen=True, eq=False)
class ValueTable:
    """Values and a policy with their labels. With a horizon, the first axis is the period.

    Attributes:
        v: The (S,) state values.
        q: The (S, A) action values, which are −inf for illegal actions, or None.
        policy: The (S, A) action probabilities, which are all 0 in a state with no legal action.
        state_labels: The labels of the first states. Any further state is labeled by its index.
        action_labels: The labels of the actions, likewise.
    """

    v: Floats
    q: Floats | None
    policy: Floats
    state_labels: Sequence[Hashable]
    action_labels: Sequence[Hashable]

    def to_columns(self) -> Columns:
        """Return one row for each state: its label, the policy, its value and its action values."""
        columns = build_policy_columns(self.policy, self.state_labels, self.action_labels)
        columns["value"] = self.v.flatten()
        if self.q is not None:
            columns |= _split_actions("q", self.q, self.action_labels)
        return columns


def build_label_array(labels: Sequence[Hashable], count: int) -> NDArray[Any]:
    """Return `labels` as an array of length `count`, in which a missing label is the index."""
    return np.fromiter([*labels, *range(len(labels), count)], object, count)


def build_state_columns(shape: tuple[int, ...], state_labels: Sequence[Hashable]) -> Columns:
    """Return the period and state columns for an array whose `shape` is (S,) or (H, S)."""
    *periods, states = np.indices(shape).reshape(len(shape), -1)
    columns = {"period": periods[0]} if periods else {}
    return columns | {"state": build_label_array(state_labels, shape[-1])[states]}


def build_policy_columns(
    policy: Floats, state_labels: Sequence[Hashable], action_labels: Sequence[Hashable]
) -> Columns:
    """Return each state's action, or each action's probability if `policy` is stochastic."""
    columns = build_state_columns(policy.shape[:-1], state_labels)
    if (np.count_nonzero(policy, axis=-1) > 1).any():
        return columns | _split_actions("probability", policy, action_labels)
    actions = build_label_array(action_labels, policy.shape[-1])[policy.argmax(axis=-1)]
    actions[~policy.any(axis=-1)] = None
    return columns | {"action": actions.ravel()}


def _split_actions(name: str, table: Floats, action_labels: Sequence[Hashable]) -> Columns:
    labels = build_label_array(action_labels, table.shape[-1])
    titles = [*map(str if len(set(map(str, labels))) == len(labels) else repr, labels)]
    return {f"{name}[{title}]": table[..., index].flatten() for index, title in enumerate(titles)}


def _format_cell(value: Any) -> str:
    return f"{value:.6g}" if isinstance(value, float) else "" if value is None else str(value)
