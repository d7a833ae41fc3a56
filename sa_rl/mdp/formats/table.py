"""Read named columns from a CSV file, tolerating the variations that spreadsheets produce."""

import csv
import re
import warnings
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from functools import cached_property
from itertools import islice
from os import PathLike
from typing import Any, TextIO

import numpy as np
from numpy.typing import NDArray

from sa_rl._util.types import Bools, Floats, Ints
from sa_rl.mdp.formats import cells

_DELIMITERS = ",;\t| "
_HEAD_LINES = 100
_SWAP_MARKS = str.maketrans(",.", ".,")


class CsvTable:
    """The named columns of a CSV file.

    Other columns, empty rows, repeated headers and lines above the header are ignored.

    Args:
        path: The file.
        names: The accepted headings of each column, with the standard heading first.
        required: The keys of `names` whose columns must be present.
        decimal: The decimal mark, "." or ",". By default it is inferred.
    """

    def __init__(
        self,
        path: str | PathLike[str],
        names: Mapping[str, Sequence[str]],
        required: Sequence[str],
        decimal: str | None = None,
    ) -> None:
        if decimal not in (None, ".", ","):
            raise ValueError(f'decimal must be "." or ",", not {decimal!r}.')
        self.path, self._decimal = path, decimal
        self._find_header(names, required)
        self._columns = self._read_with_numpy() or self._read_with_csv()

    def __contains__(self, name: str) -> bool:
        return name in self._positions

    @property
    def ignored_headings(self) -> list[str]:
        """The headings of the columns that match none of `names`."""
        used_positions = self._positions.values()
        return [
            heading.strip()
            for index, heading in enumerate(self._header)
            if index not in used_positions
        ]

    def read_numbers(self, name: str) -> Floats:
        """Return the column `name` as finite floats."""
        column = self._columns[name]
        if column.dtype == object:
            column = self._convert_column(name, self._parse_number, float, "a number")
        if not np.isfinite(column).all():
            raise self.build_cell_error(
                name, int(np.argmin(np.isfinite(column))), "is not a finite number"
            )
        return column.astype(np.float64)

    def read_flags(self, name: str) -> Bools:
        """Return the column `name` as booleans."""
        column = self._columns[name]
        if column.dtype != object and ((column == 0) | (column == 1)).all():
            return column == 1
        return self._convert_column(name, cells.parse_flag, bool, "true or false, or 1 or 0")

    def read_labels(self, *names: str) -> list[NDArray[Any]]:
        """Return columns that share one label set: as int64 if all are integers, else as text."""
        columns = [self._columns[name] for name in names]
        if all(x.dtype != object and ((x % 1 == 0) & (abs(x) < 2**53)).all() for x in columns):
            return [column.astype(np.int64) for column in columns]
        if all(
            self._is_integer(text)
            for name in names
            for text in dict.fromkeys(self._read_text(name))
        ):
            self._validate_zero_padding(names)
            return [
                self._convert_column(name, self._parse_number, np.int64, "a number")
                for name in names
            ]
        return [self._convert_column(name, cells.parse_label, object, "a name") for name in names]

    def build_cell_error(self, name: str, row: int, problem: str) -> ValueError:
        """Return an error that reports `problem` for the cell at `row` of the column `name`."""
        line, record = next(islice(self._iterate_records(), row, None))
        position = self._positions[name]
        hint = f" (in the row {self._delimiter.join(record)!r})" if len(record) < 12 else ""
        return ValueError(
            f"{self.path}, line {line}: {record[position].strip()!r} in the column "
            f"{self._header[position].strip()} {problem}{hint}."
        )

    @contextmanager
    def _open_file(self, skipped_line_count: int = 0) -> Iterator[TextIO]:
        try:
            with open(self.path, encoding="utf-8-sig") as file:
                for _ in range(skipped_line_count):
                    file.readline()
                yield file
        except UnicodeError:
            raise ValueError(f"{self.path} is not UTF-8 text. Save it as CSV UTF-8.") from None
        except csv.Error as error:
            raise ValueError(f"{self.path} is not valid CSV: {error}. Check its quotes.") from None

    def _find_header(self, names: Mapping[str, Sequence[str]], required: Sequence[str]) -> None:
        name_by_heading = {
            normalize_heading(alias): name for name, aliases in names.items() for alias in aliases
        }
        with self._open_file() as file:
            head = [file.readline(2**16) for _ in range(_HEAD_LINES)]
        missing = list(required)
        for line_number, line in enumerate(head, start=1):
            for delimiter in _DELIMITERS:
                header = next(csv.reader([line], delimiter=delimiter, skipinitialspace=True), [])
                column_names = [name_by_heading.get(normalize_heading(cell)) for cell in header]
                missing = min(
                    missing, [name for name in required if name not in column_names], key=len
                )
                if missing:
                    continue
                if duplicates := [name for name in names if column_names.count(name) > 1]:
                    raise ValueError(
                        f"{self.path}, line {line_number}: two columns are read as "
                        f"{names[duplicates[0]][0]}. Remove or rename one."
                    )
                self._header, self._delimiter, self._header_line = header, delimiter, line_number
                self._positions = {name: index for index, name in enumerate(column_names) if name}
                return
        raise ValueError(
            f"{self.path} has no column {', '.join(names[name][0] for name in missing)}. It needs "
            f"a header line such as {','.join(names[name][0] for name in required)}."
        )

    def _iterate_records(self) -> Iterator[tuple[int, list[str]]]:
        """Yield the line number and the cells of each data row."""
        width = len(self._header)
        with self._open_file(self._header_line) as file:
            reader = csv.reader(file, delimiter=self._delimiter, skipinitialspace=True)
            for record in reader:
                if record == self._header or not "".join(record).strip(" \t\x1a\u00a0"):
                    continue
                line = self._header_line + reader.line_num
                if len(record) != width and (
                    len(record) <= max(self._positions.values()) or "".join(record[width:]).strip()
                ):
                    if record[0].startswith("#"):
                        continue
                    raise ValueError(
                        f"{self.path}, line {line}: {self._delimiter.join(record)[:80]!r} has "
                        f"{len(record)} cells and the header has {width}. Complete or remove the "
                        "line, and put quotes around a cell that contains the separator."
                    )
                yield line, record

    def _read_with_numpy(self) -> dict[str, NDArray[Any]] | None:
        """Return the columns from NumPy's C parser, or None if the rows differ in format."""
        sample = [record for _, record in islice(self._iterate_records(), _HEAD_LINES)]
        if not sample:
            raise ValueError(f"{self.path} has a header and no rows.")
        observed_marks = {
            cells.infer_decimal_mark(x[index]) for x in sample for index in self._positions.values()
        }
        if self._decimal is None and len(observed_marks - {None}) == 1:
            (self._decimal,) = observed_marks - {None}
        swaps_marks = self._decimal == "," != self._delimiter
        defaults_to_point = (
            self._decimal is None and self._delimiter == "," and observed_marks == {None}
        )
        has_points = self._decimal == "." or defaults_to_point
        simple_number = re.compile(
            rf"\s*[-+]?(?!0\d)[\d{',' if swaps_marks else '.'}]+([eE][-+]?\d+)?\s*"
        )
        dtypes = ["U1"] * len(self._header)
        for index in self._positions.values():
            is_numeric = all(simple_number.fullmatch(record[index]) for record in sample)
            dtypes[index] = "f8" if is_numeric and (swaps_marks or has_points) else "O"
        with self._open_file(self._header_line) as file, warnings.catch_warnings():
            warnings.simplefilter("ignore")  # NumPy warns about empty lines.
            lines = (line.translate(_SWAP_MARKS) for line in file) if swaps_marks else file
            try:
                data = np.loadtxt(
                    lines, ",".join(dtypes), None, self._delimiter, quotechar='"', ndmin=1
                )
            except ValueError:
                return None
        columns = {name: data[f"f{index}"] for name, index in self._positions.items()}
        for name, column in columns.items():
            if column.dtype != object:
                continue
            # Empty rows, repeated headers and quotes after a space need the slower reader.
            texts, heading = set(column.tolist()), self._header[self._positions[name]]
            if any(text.strip() in ("", heading) or '"' in text for text in texts):
                return None
            if swaps_marks and any("." in text or "," in text for text in texts):
                column[:] = [text.translate(_SWAP_MARKS) for text in column]
        return columns

    def _read_with_csv(self) -> dict[str, NDArray[Any]]:
        columns: dict[str, list[str]] = {name: [] for name in self._positions}
        appenders = [(columns[name].append, index) for name, index in self._positions.items()]
        interned_texts: dict[str, str] = {}
        for _, record in self._iterate_records():
            for append, index in appenders:
                append(interned_texts.setdefault(record[index], record[index]))
        return {name: np.array(column, dtype=object) for name, column in columns.items()}

    def _read_text(self, name: str) -> list[str]:
        if self._columns[name].dtype != object:
            self._columns = self._read_with_csv()
        return self._columns[name].tolist()

    @cached_property
    def _marks(self) -> str:
        """The decimal marks that are consistent with the file."""
        if self._decimal:
            return self._decimal
        texts = (set(x.tolist()) for x in self._columns.values() if x.dtype == object)
        observed_marks = {cells.infer_decimal_mark(text) for column in texts for text in column}
        return "." if "." in observed_marks else "," if "," in observed_marks else ".,"

    def _parse_candidates(self, text: str) -> set[float]:
        marks = self._marks
        if marks == ".," and self._delimiter == "," and "," not in text:
            marks = "."
        return {value for mark in marks if (value := cells.parse_number(text, mark)) is not None}

    def _parse_number(self, text: str) -> float | None:
        candidates = self._parse_candidates(text)
        return candidates.pop() if len(candidates) == 1 else None

    def _is_integer(self, text: str) -> bool:
        value = self._parse_number(text)
        return value is not None and value.is_integer() and abs(value) < 2**53 and "/" not in text

    def _validate_zero_padding(self, names: Sequence[str]) -> None:
        """Raise a ValueError if the columns `names` spell one integer in two ways, as 01 and 1."""
        spelling_by_value: dict[int, str] = {}
        for name in names:
            for text in dict.fromkeys(texts := self._read_text(name)):
                digits = text.strip()
                if (
                    digits.isdecimal()
                    and (first := spelling_by_value.setdefault(int(digits), digits)) != digits
                ):
                    raise self.build_cell_error(
                        name,
                        texts.index(text),
                        f"is also spelled {first!r}. Use one spelling if they are equal, and put "
                        "a letter before each if they are not",
                    )

    def _convert_column(
        self, name: str, parse: Callable[[str], Any], dtype: Any, expected: str
    ) -> Any:
        """Return the column `name` converted by `parse`, which is called once per distinct cell."""
        texts = self._read_text(name)
        values = {text: parse(text) for text in dict.fromkeys(texts)}
        for text, value in values.items():
            if value is not None:
                continue
            problem = f"is not {expected}"
            if dtype is float and len(candidates := sorted(self._parse_candidates(text))) > 1:
                problem = (
                    f'is ambiguous: {candidates[0]:g} or {candidates[1]:g}. Pass decimal="." or '
                    'decimal=","'
                )
            elif dtype is float and cells.infer_decimal_mark(text):
                problem = f"does not use the file's decimal mark, {self._marks!r}"
            raise self.build_cell_error(name, texts.index(text), problem)
        return np.fromiter(map(values.__getitem__, texts), dtype, len(texts))


def factorize_labels(*columns: NDArray[Any]) -> tuple[Sequence[Any], list[Ints]]:
    """Return the distinct labels, and each column as indices into them.

    Integer labels are sorted, and text labels are in order of first appearance.
    """
    if columns[0].dtype == object:
        lists = [column.tolist() for column in columns]
        distinct_labels = dict.fromkeys(label for values in lists for label in values)
        index_by_label = {label: index for index, label in enumerate(distinct_labels)}
        return list(distinct_labels), [
            np.fromiter(map(index_by_label.__getitem__, x), np.int64) for x in lists
        ]
    low, high = int(min(map(np.min, columns))), int(max(map(np.max, columns)))
    if high - low < sum(map(len, columns)):
        is_present = np.zeros(high - low + 1, dtype=bool)
        for column in columns:
            is_present[column - low] = True
        if is_present.all():
            return range(low, high + 1), [column - low for column in columns]
    ids = np.unique(np.concatenate(columns))
    return ids.tolist(), [ids.searchsorted(column) for column in columns]


def normalize_heading(heading: str) -> str:
    """Return `heading` without case, spaces and punctuation."""
    return re.sub(r"[^a-z0-9']", "", heading.lower())
