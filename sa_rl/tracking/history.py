"""Histories: equal-length columns by tag, with a "step" column and NaN for missing values."""

import csv
import math
import os
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import ArrayLike, NDArray

from sa_rl.bounds.bound import Bound
from sa_rl.tracking.tags import BOUND, HIGH, INFORMATIVE, LOW, STEP

type History = dict[str, NDArray[Any]]
type Row = dict[str, float]

# Round numbers that are nearly evenly spaced on a logarithmic axis. The coarse grid is a subset.
FINE_GRID = (100, 125, 160, 200, 250, 320, 400, 500, 630, 800)
COARSE_GRID = (100, 200, 500)
_BAND_TAIL_FRACTION = 0.1
"""The fraction of runs that may lie beyond each edge of a band."""


def build_log_steps(start: int, end: int, grid: tuple[int, ...] = FINE_GRID) -> list[int]:
    """Return the steps of `grid` in the open interval (`start`, `end`), followed by `end`.

    The grid is fixed, so runs share it regardless of how training is split into calls.
    """
    decades = range(max(len(str(start)) - 1, 1), len(str(end)))
    steps = (mantissa * 10**decade // 100 for decade in decades for mantissa in grid)
    return [*(step for step in steps if start < step < end), end] if end > start else []


def validate_log_at(log_at: Any) -> list[int]:
    """Return the step counts in `log_at` as sorted, unique integers."""
    try:
        steps = np.array([step + 0.0 for step in log_at])
    except TypeError, ValueError:
        raise TypeError(f"log_at must be a sequence of step counts, got {log_at!r}.") from None
    if steps.ndim != 1 or not np.all((steps >= 0) & (steps < 2**62)):
        raise ValueError(f"log_at must be a 1-D sequence of step counts >= 0, got {log_at}.")
    return sorted({round(step) for step in steps.tolist()})


def summarize_errors(tag: str, errors: ArrayLike) -> Row:
    """Return the root mean square of `errors` over runs under `tag`, and its band."""
    runs = np.ravel(errors)
    # hypot does not overflow where the squares of a diverging run would.
    return {tag: float(np.hypot.reduce(runs / math.sqrt(runs.size))), **_compute_band(tag, runs)}


def summarize_values(tag: str, values: ArrayLike) -> Row:
    """Return the mean of `values` over runs under `tag`, and its band."""
    runs = np.ravel(values)
    return {tag: float(runs.mean()), **_compute_band(tag, runs)}


def _compute_band(tag: str, runs: NDArray[Any]) -> Row:
    if runs.size < 2:
        return {}
    sorted_values, tail_count = np.sort(runs), int(_BAND_TAIL_FRACTION * runs.size)
    return {
        tag + LOW: float(sorted_values[tail_count]),
        tag + HIGH: float(sorted_values[-1 - tail_count]),
    }


def build_bound_columns(bounds: Mapping[str, Bound]) -> History:
    """Return two columns for each applicable bound in `bounds`: values and an informative mask."""
    columns: History = {}
    for name, bound in bounds.items():
        if bound.applies:
            columns[BOUND + name] = np.asarray(bound.value)
            columns[INFORMATIVE + name] = np.asarray(bound.informative, dtype=np.float64)
    return columns


def build_history(rows: Mapping[int, Mapping[str, float]]) -> History:
    """Convert `rows`, of the form `{step: {tag: value}}`, to a history sorted by step and tag."""
    steps = sorted(rows)
    history: History = {STEP: np.array(steps, dtype=np.int64)}
    for tag in sorted({tag for row in rows.values() for tag in row}):
        history[tag] = np.array([rows[step].get(tag, np.nan) for step in steps], dtype=np.float64)
    return history


def convert_to_rows(history: Mapping[str, ArrayLike]) -> dict[int, Row]:
    """Validate `history` and convert it to `{step: {tag: value}}`, omitting NaN values."""
    if STEP not in history:
        raise ValueError(f'history requires a "{STEP}" column, got columns {list(history)}.')
    steps = np.asarray(history[STEP])
    if steps.ndim != 1 or np.any(np.diff(steps) <= 0) or np.any(steps != np.floor(steps)):
        raise ValueError(f'The "{STEP}" column must contain increasing integers, got {steps}.')
    rows: dict[int, Row] = {int(step): {} for step in steps}
    for tag, values in history.items():
        column = np.asarray(values, dtype=np.float64)
        if column.shape != steps.shape:
            raise ValueError(
                f"The column {tag!r} has shape {column.shape}, but there are {steps.size} steps. "
                "Fill in NaN where it was not measured."
            )
        if tag != STEP:
            for row, value in zip(rows.values(), column.tolist(), strict=True):
                if not math.isnan(value):
                    row[tag] = value
    return rows


def escape_spreadsheet_cell(text: str) -> str:
    """Escape `text` so that a spreadsheet does not evaluate it as a formula."""
    return "'" + text if text.lstrip().startswith(("=", "+", "-", "@")) else text


def write_csv(path: str | os.PathLike[str], history: Mapping[str, ArrayLike]) -> None:
    """Write `history` to `path` atomically, in full precision and with empty cells for NaN."""
    rows = convert_to_rows(history)
    tags = [tag for tag in history if tag != STEP]
    # This runs once a second during training, so it omits the fsync of an ordinary atomic write.
    temporary_path = Path(f"{os.fspath(path)}.partial")
    with temporary_path.open("w", newline="", encoding="utf-8") as file:
        writer = csv.writer(file)
        writer.writerow([STEP, *map(escape_spreadsheet_cell, tags)])
        writer.writerows([step, *map(row.get, tags)] for step, row in rows.items())
    temporary_path.replace(path)


def read_csv(path: str | os.PathLike[str]) -> History:
    """Read a history from a run's `metrics.csv`.

    Args:
        path: The CSV file.

    Returns:
        The columns by tag, with NaN for empty cells.

    Raises:
        OSError: If the file cannot be read.
        KeyError: If it has no "step" column.
    """
    with open(path, newline="", encoding="utf-8") as file:
        rows = {
            int(row.pop(STEP)): {tag: float(cell) for tag, cell in row.items() if cell}
            for row in csv.DictReader(file)
        }
    return build_history(rows)
