"""Write an agent's TensorBoard run at a limited rate, so that logging barely delays training."""

import importlib
import os
import threading
import time
from contextlib import suppress
from pathlib import Path
from typing import TYPE_CHECKING

from sa_rl.analysis.a_priori import APrioriMetrics, compute_a_priori_metrics
from sa_rl.analysis.errors import Analysis
from sa_rl.analysis.report import Measurements, build_report, describe_settings
from sa_rl.analysis.value_table import build_logged_value_map
from sa_rl.monitoring.metrics import MetricCollector
from sa_rl.monitoring.store import MetricStore
from sa_rl.tracking.directories import new_run_directory
from sa_rl.tracking.history import History
from sa_rl.tracking.overview import Overview

if TYPE_CHECKING:
    from sa_rl.tracking.run_log import RunLog

_SECONDS_BETWEEN_WRITES = 1.0


class _APrioriThread(threading.Thread):
    """Computes the a-priori curves while the kernels, which release the GIL, continue training."""

    def __init__(self, analysis: Analysis, steps: list[int]) -> None:
        super().__init__(name="sa_rl a-priori metrics", daemon=True)
        self._analysis, self._steps = analysis, steps
        self.result: APrioriMetrics | None = None
        self.start()

    def run(self) -> None:
        with suppress(Exception):  # The end of `learn` repeats the computation, and raises there.
            self.result = compute_a_priori_metrics(self._analysis, self._steps)
            importlib.import_module("sa_rl.tracking.value_figures")


class TensorBoardLogger:
    """Writes one run directory inside `parent_directory`. Every call of `learn` continues it."""

    def __init__(
        self,
        parent_directory: str | os.PathLike[str],
        analysis: Analysis,
        store: MetricStore,
        collector: MetricCollector,
    ) -> None:
        self._parent_directory = Path(parent_directory).expanduser().absolute()
        self._analysis, self._store, self._collector = analysis, store, collector
        self._resolved, self._state = analysis.resolved, analysis.run_state
        self._run_log: RunLog | None = None
        self._scheduled_steps: list[int] = []
        self._end_step: int | None = None
        self._thread: _APrioriThread | None = None
        self._a_priori: APrioriMetrics | None = None
        self._write_time = 0.0
        self._figure_step = self._value_map_step = 0

    @property
    def directory(self) -> Path | None:
        """The run directory, or None before anything is written."""
        return None if self._run_log is None else self._run_log.directory

    def set_schedule(self, steps: list[int], end_step: int | None) -> None:
        """Set the logged `steps` of the next `learn` call, and its `end_step` if that is known."""
        self._scheduled_steps, self._end_step = steps, end_step

    def open_run(self) -> None:
        """Create the directory, so that an unwritable path raises before training."""
        self._get_run_log().directory.mkdir(parents=True, exist_ok=True)
        self._write_time = time.monotonic()
        self._a_priori = None

    def write_progress(self, step: int) -> None:
        """Write the history up to `step`, unless the previous write was too recent."""
        a_priori_rows = self._store.a_priori_rows
        if not a_priori_rows and self._thread is None and step < (self._end_step or 0):
            self._start_thread(step)  # The first chunks are too short to use every core.
        if time.monotonic() - self._write_time < _SECONDS_BETWEEN_WRITES:
            return
        if self._thread is not None and not self._thread.is_alive():
            self._write_report(self.collect_a_priori(wait=True))
        # Events cannot be retracted, so this step's bounds are written after the run continues.
        history = self._store.build_history(may_stop=True)
        is_exhausted = self._a_priori is None or self._a_priori.steps[-1] < step
        if self._thread is None and step not in a_priori_rows and is_exhausted:
            self._start_thread(step)
        self._get_run_log().write(history)
        self._write_time = time.monotonic()

    def collect_a_priori(self, wait: bool) -> APrioriMetrics | None:
        """Add the background thread's results to the store, and return the latest results."""
        thread, self._thread = self._thread, None
        if thread is not None:
            thread.join(None if wait else 0)
            if thread.result is not None:
                self._a_priori = thread.result
                self._store.a_priori_rows |= self._a_priori.to_rows()
        return self._a_priori

    def write_final_results(self, a_priori: APrioriMetrics | None) -> None:
        """Write the history, the report and the figures at the end of a call of `learn`."""
        history = self._store.build_history()
        self._get_run_log().write(history)
        self._get_run_log().write_final_row(history)
        self._write_report(a_priori)
        # On a logarithmic axis, a few percent more steps would not change the figure.
        if self._state.step_count >= 1.05 * self._figure_step or self._store.notes:
            self._get_run_log().write_final_points(history)
            self._write_figures(history)
            self._figure_step = self._state.step_count

    def _get_run_log(self) -> RunLog:
        if self._run_log is None:
            from sa_rl.tracking.run_log import RunLog  # TensorBoard is slow to import.

            directory = new_run_directory(self._parent_directory, self._resolved.config.name)
            self._run_log = RunLog(directory, Overview(self._resolved.environment.name))
            self._run_log.write_hparams(describe_settings(self._resolved, self._state))
        return self._run_log

    def _start_thread(self, step: int) -> None:
        last_step = 10 * step if self._end_step is None else self._end_step
        steps = {*self._store.measured_rows, *(k for k in self._scheduled_steps if k <= last_step)}
        missing_steps = sorted(steps - self._store.a_priori_rows.keys())
        self._thread = _APrioriThread(self._analysis, missing_steps)

    def _write_report(self, a_priori: APrioriMetrics | None) -> None:
        step, store = self._state.step_count, self._store
        row, certificate = store.measured_rows.get(step, {}), self._collector.last_certificate
        measurements = Measurements(row, certificate, store.skip_reasons, store.notes)
        self._get_run_log().write_report(build_report(self._analysis, measurements, a_priori), step)

    def _write_figures(self, history: History) -> None:
        environment = self._resolved.environment
        title = f"{self._resolved.config.name} on {environment.name}"
        if environment.model is not None and environment.model.estimated:
            title += " (estimated model: no guarantee)"
        self._get_run_log().write_figure(history, title, self._analysis.norm)
        if self._state.step_count < 2 * self._value_map_step:
            return
        self._value_map_step = self._state.step_count
        if (value_map := build_logged_value_map(self._analysis)) is not None:
            self._get_run_log().write_value_map(value_map, self._state.step_count)
