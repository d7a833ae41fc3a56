"""`PolicyTable`: a policy with the user's labels for its states and actions."""

import csv
from collections.abc import Callable, Hashable, Mapping, Sequence
from dataclasses import dataclass
from os import PathLike
from typing import Any

import numpy as np

from sa_rl._util.atomic_files import open_atomic_text
from sa_rl._util.types import Floats
from sa_rl.mdp.columns import convert_to_floats, is_unit_sum
from sa_rl.mdp.formats.cells import escape_formula
from sa_rl.mdp.formats.frames import FrameTable, import_extra
from sa_rl.mdp.formats.table import CsvTable, factorize_labels
from sa_rl.mdp.limits import validate_model_size
from sa_rl.mdp.names import Names
from sa_rl.mdp.policies import build_policy_table

_NAMES = {
    "state": ("state", "states", "s", "obs", "observation", "idstate"),
    "action": ("action", "actions", "a", "idaction", "best_action"),
    "probability": ("probability", "probabilities", "prob", "p"),
}
_REQUIRED = ("state", "action")


@dataclass(frozen=True, eq=False)
class PolicyTable:
    """A policy with labels. Functions that take a dataset match it to the rows by those labels.

    Args:
        probabilities: The (S, A) action probabilities. A state with no action has a row of zeros.
        state_labels: The label of each row.
        action_labels: The label of each column.

    Raises:
        ValueError: If a label is repeated, or a row is not a probability distribution.
    """

    probabilities: Floats
    state_labels: Sequence[Hashable]
    action_labels: Sequence[Hashable]

    def __post_init__(self) -> None:
        for name in "state_labels", "action_labels":
            object.__setattr__(self, name, labels := list(getattr(self, name)))
            if len(set(labels)) < len(labels):
                raise ValueError(f"The {name} of a policy must be distinct, got {labels[:20]}.")
        table = convert_to_floats(self.probabilities, "The policy")
        legal = np.ones((len(self.state_labels), len(self.action_labels)), bool)
        if table.shape == legal.shape:  # A solution has a row of zeros for a terminal state.
            legal &= table.any(axis=1, keepdims=True)
        table = build_policy_table(
            table,
            legal,
            names=Names(self.state_labels.__getitem__, self.action_labels.__getitem__),
        )
        object.__setattr__(self, "probabilities", table)

    @classmethod
    def from_csv(cls, path: str | PathLike[str], *, decimal: str | None = None) -> PolicyTable:
        """Read a policy from a CSV file.

        Args:
            path: A file with the columns state and action, and optionally probability.
            decimal: The decimal mark, "." or ",", if the file's numbers do not determine it.

        Returns:
            The policy.

        Raises:
            ValueError: If a cell is invalid, or the probabilities of a state do not sum to 1.
        """
        return read_policy_rows(open_policy_rows(path, decimal))

    def to_columns(self) -> dict[str, list[Any]]:
        """Return the columns state, action and probability, for each positive probability."""
        states, actions = np.nonzero(self.probabilities)
        return {
            "state": [self.state_labels[state] for state in states.tolist()],
            "action": [self.action_labels[action] for action in actions.tolist()],
            "probability": self.probabilities[states, actions].tolist(),
        }

    def to_dataframe(self) -> Any:
        """Return `to_columns` as a pandas DataFrame."""
        return import_extra("pandas", "pandas").DataFrame(self.to_columns())

    def to_csv(self, path: str | PathLike[str]) -> None:
        """Write the policy to the CSV file `path`, in the format that `from_csv` reads.

        Args:
            path: The file, which is replaced if it exists.
        """
        write_policy_csv(path, self.to_columns())


def write_policy_csv(path: str | PathLike[str], columns: Mapping[str, Any]) -> None:
    """Write `columns` to `path`, with cells escaped so that a spreadsheet evaluates none."""
    with open_atomic_text(path) as file:
        writer = csv.writer(file)
        writer.writerow(columns)
        for row in zip(*columns.values(), strict=True):
            writer.writerow([escape_formula(str(cell)) for cell in row])


def open_policy_rows(source: Any, decimal: str | None = None) -> CsvTable | FrameTable:
    """Return the columns of a policy in `source`, which is a CSV file or a DataFrame."""
    if isinstance(source, str | PathLike):
        return CsvTable(source, _NAMES, _REQUIRED, decimal)
    return FrameTable(source, _NAMES, _REQUIRED, "The policy")


def read_policy_rows(table: CsvTable | FrameTable) -> PolicyTable:
    """Return the policy in `table`, which has one row for each state and action."""
    state_labels, (states,) = factorize_labels(*table.read_labels("state"))
    action_labels, (actions,) = factorize_labels(*table.read_labels("action"))
    validate_model_size(len(state_labels), len(action_labels), remedy="")

    def validate_rows(column: str, is_valid: Any, problem: str) -> None:
        if not is_valid.all():
            raise table.build_cell_error(column, int(is_valid.argmin()), problem)

    keys: Any
    if "probability" in table:
        weights, keys = table.read_numbers("probability"), states * len(action_labels) + actions
        validate_rows("probability", (weights >= 0) & (weights <= 1), "is not between 0 and 1")
        column, problem = "action", "is listed twice for its state"
    else:
        weights, keys = np.ones(len(states)), states
        column, problem = "state", "is listed twice, but there is no column probability"
    is_first = np.zeros(len(keys), bool)
    is_first[np.unique(keys, return_index=True)[1]] = True
    validate_rows(column, is_first, problem)
    is_normalized = is_unit_sum(np.bincount(states, weights), len(action_labels))
    validate_rows("state", is_normalized[states], "has probabilities that do not sum to 1")
    probabilities = np.zeros((len(state_labels), len(action_labels)))
    probabilities[states, actions] = weights
    return PolicyTable(probabilities, state_labels, action_labels)


def tabulate_choices(
    choose: Callable[[Any], Any], states: Sequence[Hashable], actions: Sequence[Hashable]
) -> PolicyTable:
    """Return the policy that `choose` defines on `states`.

    `choose` returns an action, a dict of probabilities, or a list or array with the probability of
    each of `actions`.
    """
    rows: list[Mapping[Any, float]] = []
    for state in states:
        choice = choose(state)
        if isinstance(choice, list | np.ndarray) and np.ndim(choice) == 1:
            if len(choice) != len(actions):
                raise ValueError(
                    f"The policy gives {len(choice)} probabilities in state {state!r}, but the "
                    f"dataset has {len(actions)} actions. Use a dict from action to probability."
                )
            choice = dict(zip(actions, choice, strict=True))
        elif isinstance(choice, np.ndarray | np.generic):
            choice = choice.item()
        rows.append(choice if isinstance(choice, Mapping) else {choice: 1.0})
    labels = list(dict.fromkeys(action for row in rows for action in row))
    probabilities = np.array([[row.get(action, 0.0) for action in labels] for row in rows])
    return PolicyTable(probabilities, states, labels)
