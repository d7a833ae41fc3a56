"""Read named columns from a pandas DataFrame, with the interface of `CsvTable`."""

from collections.abc import Mapping, Sequence
from importlib import import_module
from typing import Any

import numpy as np
from numpy.typing import NDArray

from sa_rl._util.types import Bools, Floats
from sa_rl.mdp.formats import cells
from sa_rl.mdp.formats.table import normalize_heading


def import_extra(module: str, extra: str) -> Any:
    """Return the optional dependency `module`, or raise an error that names its `extra`."""
    try:
        return import_module(module)
    except ImportError as error:
        raise ImportError(
            f"This requires {module}. Install it with: pip install 'sa-rl[{extra}]'"
        ) from error


class FrameTable:
    """The named columns of a DataFrame. Other columns are ignored.

    Args:
        frame: The DataFrame. Named levels of its index count as columns.
        names: The accepted headings of each column, with the standard heading first.
        required: The keys of `names` whose columns must be present.
        path: The name of the table in error messages.

    Raises:
        TypeError: If `frame` is not a DataFrame.
        ValueError: If a required column is absent, or a recognized one has a missing value.
    """

    def __init__(
        self, frame: Any, names: Mapping[str, Sequence[str]], required: Sequence[str], path: str
    ) -> None:
        self._pandas, self.path = import_extra("pandas", "pandas"), path
        if not isinstance(frame, self._pandas.DataFrame):
            raise TypeError(f"frame must be a pandas DataFrame, got {type(frame).__name__}.")
        self._index, self._columns = frame.index, dict[str, Any]()
        self.ignored_headings: list[str] = []
        if levels := [name for name in frame.index.names if name and name not in frame.columns]:
            frame = frame.reset_index(levels)
        name_by_heading = {
            normalize_heading(alias): name for name, aliases in names.items() for alias in aliases
        }
        for heading, column in frame.items():
            name = name_by_heading.get(normalize_heading(str(heading)))
            if name is None:
                self.ignored_headings.append(str(heading))
            elif self._columns.setdefault(name, column) is not column:
                raise ValueError(
                    f"{path}: two columns are read as {names[name][0]}. Remove or rename one."
                )
        if missing := [names[name][0] for name in required if name not in self]:
            raise ValueError(
                f"{path} has no column {', '.join(missing)}. Its columns are "
                f"{', '.join(map(str, frame.columns))}: rename the ones that have that meaning."
            )
        if len(frame) == 0:
            raise ValueError(f"{path} has no rows.")
        for name, column in self._columns.items():
            self._validate_cells(name, ~column.isna().to_numpy(), "is a missing value")

    def __contains__(self, name: str) -> bool:
        return name in self._columns

    def read_numbers(self, name: str) -> Floats:
        """Return the column `name` as finite floats."""
        column = self._columns[name]
        numbers = self._pandas.to_numeric(column, errors="coerce").to_numpy(np.float64)
        is_valid = np.isfinite(numbers) & (column.dtype.kind not in "mM")
        self._validate_cells(name, is_valid, "is not a finite number")
        return numbers

    def read_flags(self, name: str) -> Bools:
        """Return the column `name` as booleans."""
        if self._columns[name].dtype.kind == "b":
            return self._columns[name].to_numpy(bool, copy=True)
        codes, values = self._columns[name].factorize()
        flags = [cells.parse_flag(str(value)) for value in values]
        is_valid = np.array([flag is not None for flag in flags])
        self._validate_cells(name, is_valid[codes], "is not true or false, or 1 or 0")
        return np.array(flags, bool)[codes]

    def read_labels(self, *names: str) -> list[NDArray[Any]]:
        """Return the named columns: each as int64 if its labels are integers, else as objects."""
        return [self._read_label_column(name) for name in names]

    def build_cell_error(self, name: str, row: int, problem: str) -> ValueError:
        """Return an error that reports `problem` for the cell at `row` of the column `name`."""
        column, (label,) = self._columns[name], self._index[row : row + 1].tolist()
        (value,) = column.iloc[row : row + 1].tolist()
        index_text = "" if label == row else f" (index {label!r})"
        return ValueError(
            f"{self.path}, row {row}{index_text}: {value!r} in the column {column.name} {problem}."
        )

    def _read_label_column(self, name: str) -> NDArray[Any]:
        column = self._columns[name]
        if column.dtype.kind in "iu":
            return column.to_numpy(np.int64)
        if column.dtype.kind == "O" and isinstance(column.iloc[0], list | np.ndarray):
            column = column.map(lambda cell: tuple(np.ravel(cell).tolist()))
        codes, distinct_values = column.factorize()
        labels = distinct_values.tolist()
        if all(isinstance(x, int | float) and x % 1 == 0 and abs(x) < 2**53 for x in labels):
            return np.array(labels, np.int64)[codes]  # Series.shift turns integers into floats.
        is_blank = np.array([isinstance(label, str) and not label.strip() for label in labels])
        self._validate_cells(name, ~is_blank[codes], "is a missing value")
        return np.fromiter(labels, object, len(labels))[codes]

    def _validate_cells(self, name: str, is_valid: Bools, problem: str) -> None:
        if not is_valid.all():
            raise self.build_cell_error(name, int(is_valid.argmin()), problem)
