"""Read and write models in the transition-list CSV format of CRAAM and MDPs.jl.

Optional columns store what that format cannot: termination, the start distribution and the time
limit.
"""

import csv
import io
from collections.abc import Collection, Hashable, Sequence
from os import PathLike
from pathlib import Path
from typing import Any, TextIO

import numpy as np

from sa_rl._util.atomic_files import open_atomic_text
from sa_rl._util.types import Bools, Floats, Ints
from sa_rl.mdp.formats import cells
from sa_rl.mdp.formats.table import CsvTable, factorize_labels
from sa_rl.mdp.formats.terminal_names import TerminalStates, resolve_terminal_states
from sa_rl.mdp.model_arrays import ModelArrays
from sa_rl.mdp.outcomes import find_absorbing_states

_VERSION = 1
_NAMES = {
    "from": ("idstatefrom", "state_from", "from_state", "from", "state"),
    "action": ("idaction", "action"),
    "to": ("idstateto", "state_to", "to_state", "to", "next_state"),
    "probability": ("probability", "prob"),
    "reward": ("reward",),
    "model": ("idoutcome", "idmodel"),
    "terminated": ("terminated", "terminal", "done"),
    "start": ("start",),
    "time_limit": ("time_limit",),
    "estimated": ("estimated",),
    "version": ("sa_rl_version",),
}
_REQUIRED = list(_NAMES)[:5]
_ROWS_PER_WRITE = 100_000


def read_model_csv(
    path: str | PathLike[str], model: Hashable, decimal: str | None, terminal_states: TerminalStates
) -> dict[str, Any]:
    """Return the `FiniteMDP.from_outcomes` arguments of the rows of `path` for the id `model`."""
    table = CsvTable(path, _NAMES, _REQUIRED, decimal)
    if "version" in table and (version := table.read_numbers("version").max()) > _VERSION:
        raise ValueError(
            f"{path} has format version {version:g}, and this release reads up to {_VERSION}. "
            "Upgrade sa_rl."
        )
    rows = _select_model_rows(table, model)
    state_labels, (state, next_state) = factorize_labels(
        *(x[rows] for x in table.read_labels("from", "to"))
    )
    action_labels, (action,) = factorize_labels(table.read_labels("action")[0][rows])
    confirmed_labels = resolve_terminal_states(terminal_states, state_labels)
    _validate_spelling(path, state_labels, confirmed_labels)
    _validate_spelling(path, action_labels)
    probability = table.read_numbers("probability")[rows]
    reward = table.read_numbers("reward")[rows]
    terminated = (
        table.read_flags("terminated")[rows]
        if "terminated" in table
        else np.zeros(len(state), bool)
    )
    start = _read_state_column(table, "start", rows, state, len(state_labels))
    time_limits = _read_state_column(table, "time_limit", rows, np.zeros_like(state), 1)
    return {
        "states": state,
        "actions": action,
        "probability": probability,
        "next_state": next_state,
        "reward": reward,
        "terminated": terminated,
        "start": start,
        "time_limit": None if time_limits is None else time_limits.item(),
        "state_labels": state_labels,
        "action_labels": action_labels,
        "estimated": "estimated" in table and bool(table.read_flags("estimated").any()),
        "absorbing_ends": "version" not in table,
    }


def is_saved_verbatim(mdp: ModelArrays, path: str | PathLike[str]) -> bool:
    """Return whether the file at `path` equals the CSV output of `mdp.save`."""
    text = io.StringIO()
    _write_rows(mdp, text)
    return text.getvalue() == Path(path).read_text(encoding="utf-8-sig", errors="replace")


def write_model_csv(mdp: ModelArrays, path: str | PathLike[str]) -> None:
    """Write `mdp` to `path` as CSV, with optional columns only if a round trip needs them."""
    with open_atomic_text(path) as text:
        _write_rows(mdp, text)


def _write_rows(mdp: ModelArrays, text: TextIO) -> None:
    names = _format_labels(mdp.state_labels), _format_labels(mdp.action_labels)
    state, action = np.divmod(mdp.outcome_pair, mdp.n_actions)
    columns = [state, action, mdp.next_state, mdp.probability, mdp.reward, mdp.terminated]
    if not _has_all_labels(mdp, state, action):
        columns = _insert_placeholders(mdp, columns)
    state, action, next_state, probability, reward, terminated = columns
    fields = {
        "from": names[0][state],
        "action": names[1][action],
        "to": names[0][next_state],
        "probability": probability,
        "reward": reward,
    }
    if not _has_default_settings(mdp):
        fields |= {"terminated": terminated.view(np.int8), "start": mdp.start[state]}
        constants = {"time_limit": mdp.time_limit, "estimated": mdp.estimated, "version": _VERSION}
        fields |= {name: np.full(len(state), int(x)) for name, x in constants.items() if x}
    writer = csv.writer(text, lineterminator="\n")
    writer.writerow(_NAMES[name][0] for name in fields)
    for first in range(0, len(state), _ROWS_PER_WRITE):
        block = (x[first : first + _ROWS_PER_WRITE].tolist() for x in fields.values())
        writer.writerows(zip(*block, strict=True))


def _select_model_rows(table: CsvTable, model: Hashable) -> Bools | slice:
    if "model" not in table:
        if model is not None:
            raise ValueError(f"{table.path} has no column idoutcome. Omit model={model!r}.")
        return slice(None)
    ids, (index,) = factorize_labels(*table.read_labels("model"))
    if model is None and len(ids) == 1:
        return slice(None)
    if model not in ids:
        suffix = "" if model is None else f", and none is {model!r}"
        raise ValueError(
            f"{table.path} holds {len(ids)} models, with idoutcome from {ids[0]!r} to {ids[-1]!r}"
            f"{suffix}. Choose one with model={ids[0]!r}."
        )
    return index == ids.index(model)


def _validate_spelling(
    path: str | PathLike[str], labels: Sequence[Any], confirmed_labels: Collection[Hashable] = ()
) -> None:
    """Raise a ValueError if two `labels` are equal after normalization, as "Low" and "low"."""
    if not isinstance(labels[0], str):
        return
    label_by_key: dict[str, str] = {}
    for label in labels:
        if label in confirmed_labels:
            continue
        if (first := label_by_key.setdefault(cells.normalize_label(label), label)) != label:
            raise ValueError(
                f"{path} has both {first!r} and {label!r}. Use one spelling if they are the same "
                "label, and rename one otherwise."
            )


def _read_state_column(
    table: CsvTable, name: str, rows: Bools | slice, state: Ints, count: int
) -> Floats | None:
    """Return one value per state from the column `name`, which repeats it on the state's rows."""
    if name not in table:
        return None
    column, values = table.read_numbers(name), np.zeros(count)
    values[state] = column[rows]
    if (differs := values[state] != column[rows]).any():
        row = np.arange(len(column))[rows][differs.argmax()]
        raise table.build_cell_error(
            name, int(row), "differs from a later row, which must repeat it"
        )
    return values


def _format_labels(labels: Sequence[Hashable]) -> Any:
    if isinstance(labels, range):
        return np.arange(labels.start, labels.stop, labels.step)
    texts = [cells.escape_formula(str(label)) for label in labels]
    parsed_labels: set[Any] = {
        cells.normalize_label(name) for name in map(cells.parse_label, texts) if name
    }
    if all(map(str.isdecimal, texts)):
        parsed_labels = set(map(int, texts))
    if len(parsed_labels) < len(texts):
        raise ValueError(
            "Some labels are empty, or would be indistinguishable when read from CSV. Save the "
            f"model as .npz. Got {len(parsed_labels):,} distinct values for {len(texts):,} labels."
        )
    return np.array(texts, dtype=object)


def _has_default_settings(mdp: ModelArrays) -> bool:
    """Return whether the reader's defaults reproduce `mdp`'s terminations, start and time limit."""
    state = mdp.outcome_pair // mdp.n_actions
    terminal = find_absorbing_states(state, mdp.next_state, mdp.reward, mdp.n_states)
    return (
        not (mdp.time_limit or mdp.estimated or terminal.all())
        and np.array_equal(mdp.terminated, terminal[mdp.next_state])
        and np.array_equal(mdp.start, ~terminal / np.sum(~terminal))
    )


def _has_all_labels(mdp: ModelArrays, state: Ints, action: Ints) -> bool:
    """Return whether the outcomes of `mdp` contain every label, with text labels in order."""
    for labels, column in (
        (mdp.state_labels, np.concatenate((state, mdp.next_state))),
        (mdp.action_labels, action),
    ):
        if not np.bincount(column, minlength=len(labels)).all():
            return False
        if not isinstance(labels, range):
            first_rows = np.unique(column, return_index=True)[1]
            if (np.diff(first_rows) < 0).any() and not all(isinstance(x, int) for x in labels):
                return False
    return True


def _insert_placeholders(mdp: ModelArrays, columns: list[Any]) -> list[Any]:
    """Return `columns` with rows of probability 0 that declare the labels of `mdp`."""
    needs_placeholder = np.zeros_like(mdp.legal)
    needs_placeholder[0] = ~mdp.legal[0]
    needs_placeholder[:, 0] |= ~mdp.can_act
    pairs = np.flatnonzero(needs_placeholder)
    state, action = np.divmod(pairs, mdp.n_actions)
    placeholders: tuple[Any, ...] = state, action, state, 0, 0, False
    return [
        np.insert(x, mdp.offsets[pairs], values)
        for x, values in zip(columns, placeholders, strict=True)
    ]
