"""An experiment's output directory. Results are written as they arrive, so a sweep can resume."""

import csv
import json
import math
import os
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

from filelock import FileLock, Timeout

from sa_rl._util.atomic_files import open_atomic_text
from sa_rl.experiment.design import deduplicate_names
from sa_rl.experiment.inputs import write_files
from sa_rl.experiment.result import Result
from sa_rl.experiment.table import build_summary_report
from sa_rl.tracking import tags
from sa_rl.tracking.directories import ensure_matplotlib_cache, new_run_directory, sanitize_name
from sa_rl.tracking.history import escape_spreadsheet_cell
from sa_rl.tracking.overview import Overview
from sa_rl.tracking.report import Report
from sa_rl.tracking.run_log import EVENTS_FILE, METRICS_FILE, RunLog, write_run

SETTINGS_FILE, RESULTS_FILE, SUMMARY_FILE = "settings.json", "results.csv", "summary.txt"
FIGURES_DIRECTORY, INPUTS_DIRECTORY = "figures", "inputs"
COMPARISON_DIRECTORY = "comparison"
_RESULT_FILE, _ERROR_FILE, _LOCK_FILE, _UNFINISHED_MARKER = (
    "result.npz",
    "error.txt",
    ".lock",
    ".unfinished",
)


class OutputDirectory:
    """Reads and writes the output files of the experiment that `record` describes."""

    def __init__(self, path: Path, record: Mapping[str, Any]) -> None:
        self.path = path
        labels = [configuration["label"] for configuration in record["configurations"]]
        reserved_names = [
            SETTINGS_FILE,
            RESULTS_FILE,
            SUMMARY_FILE,
            FIGURES_DIRECTORY,
            INPUTS_DIRECTORY,
            COMPARISON_DIRECTORY,
        ]
        names = deduplicate_names([*reserved_names, *map(sanitize_name, labels)], "_")[
            len(reserved_names) :
        ]
        self._run_directories = {
            label: path / name for label, name in zip(labels, names, strict=True)
        }

    def load_results(self) -> dict[str, Result]:
        """Load the results that were saved completely, keyed by label."""
        files = {label: run / _RESULT_FILE for label, run in self._run_directories.items()}
        return {label: Result.load(file) for label, file in files.items() if file.exists()}

    def write_result(self, result: Result) -> None:
        run = self._run_directories[result.label]
        # Remove the files of an incomplete attempt. The result file is written last, atomically.
        for file_name in (_ERROR_FILE, METRICS_FILE, EVENTS_FILE):
            (run / file_name).unlink(missing_ok=True)
        if result.status == "failed":
            _write_text(run / _ERROR_FILE, result.traceback or result.message)
            return
        hparams = result.settings | result.parameters | {"name": result.algorithm}
        title, norm = result.label, result.norm(tags.ERROR)
        report = Report.from_sections(result.report_sections)
        write_run(
            run,
            result.history,
            hparams=hparams,
            report=report,
            title=title,
            norm=norm,
            overview=Overview(result.environment, result.metric),
            value_map=result.value_map,
        )
        result.save(run / _RESULT_FILE)

    def write_summary(self, results: Sequence[Result]) -> None:
        """Write the CSV file, the table and the figures of `results`.

        If no trial failed, mark the sweep as finished.
        """
        ensure_matplotlib_cache(self.path)
        from sa_rl.experiment.figures import save_figures  # matplotlib is slow to import

        _write_tidy_csv(self.path / RESULTS_FILE, results)
        report = build_summary_report(results)
        _write_text(self.path / SUMMARY_FILE, f"{report}\n")
        run = self.path / COMPARISON_DIRECTORY
        (run / EVENTS_FILE).unlink(missing_ok=True)  # A resumed sweep replaces it.
        run_log = RunLog(run)
        last_step = max((int(result.steps[-1]) for result in results if result.curves), default=0)
        run_log.write_report(report, last_step, "comparison")
        for environment, figure in save_figures(results, self.path / FIGURES_DIRECTORY):
            run_log.write_image(Overview(environment).build_tag("3 figure"), figure, last_step)
        if sum(result.status != "failed" for result in results) == len(self._run_directories):
            (self.path / _UNFINISHED_MARKER).unlink()


@contextmanager
def open_output_directory(
    parent: Path, name: str, record: Mapping[str, Any], files: dict[str, bytes], resume: bool
) -> Iterator[OutputDirectory]:
    """Lock and yield an output directory `name_N` in `parent`.

    If `resume` is true, an unfinished directory with the fingerprint of `record` is reused.
    """
    for path in _find_unfinished_directories(parent, name, record["fingerprint"]) if resume else ():
        lock = FileLock(path / _LOCK_FILE)
        try:
            lock.acquire(blocking=False)
        except Timeout:
            continue
        try:
            if (path / _UNFINISHED_MARKER).exists():
                yield OutputDirectory(path, record)
                return
        finally:
            lock.release()
    path = new_run_directory(parent, name)
    with FileLock(path / _LOCK_FILE):
        if files:
            root = os.path.commonpath([os.path.dirname(file) for file in files])
            write_files(files, path / INPUTS_DIRECTORY, root)
        _write_text(path / SETTINGS_FILE, json.dumps(record, indent=2, ensure_ascii=False) + "\n")
        _write_text(path / _UNFINISHED_MARKER, record["fingerprint"] or "")
        yield OutputDirectory(path, record)


def _find_unfinished_directories(
    parent: Path, name: str, fingerprint: str | None
) -> Iterator[Path]:
    markers = parent.glob(f"{sanitize_name(name)}_*/{_UNFINISHED_MARKER}")
    for marker in sorted(markers, key=lambda path: (len(str(path)), path), reverse=True):
        with suppress(FileNotFoundError):  # Another process may remove the marker concurrently.
            if marker.read_text() == fingerprint:
                yield marker.parent


def read_results(path: Path) -> list[Result]:
    if not (path / SETTINGS_FILE).is_file():
        raise ValueError(
            f"{path} is not an experiment's output directory: it has no {SETTINGS_FILE}."
        )
    record = json.loads((path / SETTINGS_FILE).read_text(encoding="utf-8"))
    return list(OutputDirectory(path, record).load_results().values())


def _write_text(path: Path, text: str) -> None:
    with open_atomic_text(path) as file:
        file.write(text)


def _write_tidy_csv(path: Path, results: Sequence[Result]) -> None:
    keys = list(dict.fromkeys(key for result in results for key in result.parameters))
    with open_atomic_text(path) as text:
        writer = csv.writer(text)
        header = "environment", "algorithm", *keys, "status", "metric", "run", "samples", "value"
        writer.writerow(map(_escape_cell, header))
        for result in results:
            names = result.environment, result.algorithm, *map(result.parameters.get, keys)
            prefix = [*map(_escape_cell, names), result.status]
            rows = ([*prefix, *row] for row in _iterate_observations(result))
            writer.writerows(rows if result.curves else [[*prefix, None, None, None, None]])


def _iterate_observations(result: Result) -> Iterator[tuple[str, int | None, int, float]]:
    """Yield the measurements of each run of `result`, then its bounds and its forecast.

    The bounds and the forecast have the run index None.
    """
    series: list[tuple[str, int | None, Any, Any]] = [
        (tag, run, result.steps, values)
        for tag, runs in result.curves.items()
        for run, values in enumerate(runs)
    ]
    for tag, values in result.history.items():
        if tag.startswith(tags.BOUND) or tag == tags.FORECAST:
            series.append((tag, None, result.history[tags.STEP], values))
    for tag, run, steps, values in series:
        name = _escape_cell(tag)
        for step, value in zip(steps.tolist(), values.tolist(), strict=True):
            if not math.isnan(value):
                yield name, run, step, value


def _escape_cell(value: Any) -> Any:
    return escape_spreadsheet_cell(value) if isinstance(value, str) else value
