"""Decide when to measure a run, so that measuring takes a small fraction of the training time.

Without a TensorBoard log, a logged step only copies the weights and counts episodes. The exact
solution, the errors, the bounds and the forecast are computed when the history is read.
"""

import math
import sys
import time
from collections.abc import Callable, Mapping
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import ArrayLike

from sa_rl._util.types import Floats
from sa_rl.analysis.a_priori import APrioriMetrics, compute_a_priori_metrics
from sa_rl.analysis.errors import Analysis
from sa_rl.analysis.report import Measurements, build_report
from sa_rl.analysis.skipping import skip_if_unavailable
from sa_rl.monitoring.metrics import MetricCollector
from sa_rl.monitoring.store import NO_STEP_LIMIT, MetricStore
from sa_rl.monitoring.tensorboard_logger import TensorBoardLogger
from sa_rl.tracking import tags
from sa_rl.tracking.history import (
    COARSE_GRID,
    FINE_GRID,
    History,
    Row,
    build_log_steps,
    validate_log_at,
)
from sa_rl.tracking.report import Report
from sa_rl.training.estimate_reader import ALL_RUNS
from sa_rl.training.run_state import SampleOrigin

_SMALL_WEIGHT_COUNT = 2**13  # Copying this many weights costs less than pausing the kernel.
_MAX_SNAPSHOT_WEIGHT_COUNT = 2**22  # The total over all snapshots: 32 MB.
_STEPS_PER_SNAPSHOT = 20  # Per weight, so that a copy costs a few percent of the preceding steps.
_STEPS_PER_SOLVE = 2000  # Per weight, likewise for the exact solution.
_SECONDS_PER_DECADE = 0.012  # The time budget of an expensive metric, per decade of steps.
_TRAINING_TO_METRIC_RATIO = 200  # It is also measured once training took this multiple of its cost.


class Monitor:
    """Maintains `agent.history`, and the TensorBoard run if there is one.

    Attributes:
        detailed: If True, every metric is measured at every logged step, whatever the cost.
        policy_runs: The number of runs over which the policy's exact return is averaged.
        collector: Measures the metrics.
        store: Holds the logged metrics, the reasons for missing ones, and the notes.
    """

    def __init__(self, analysis: Analysis) -> None:
        self.detailed, self.policy_runs = False, 1
        self._analysis, self._state = analysis, analysis.run_state
        self.collector, self.store = MetricCollector(analysis), MetricStore(self._state)
        config = analysis.resolved.config
        self._run_count, self._weight_count = config.n_runs, analysis.resolved.initial.size
        self._logger = None
        if config.tensorboard_log is not None:
            directory = config.tensorboard_log
            self._logger = TensorBoardLogger(directory, analysis, self.store, self.collector)
        self._snapshots: dict[int, Floats] = {}
        self._a_priori: APrioriMetrics | None = None
        self._requested_steps: frozenset[int] = frozenset()
        self._last_calls: dict[str, tuple[int, float, float]] = {}  # (step, training time, cost)
        self._training_seconds, self._resume_time = 0.0, math.nan
        self._last_step, self._last_seconds, self._completed_step = 0, 0.0, -1

    @property
    def directory(self) -> Path | None:
        """The directory of the TensorBoard run, once `learn` has created it."""
        return None if self._logger is None else self._logger.directory

    @property
    def measured(self) -> History:
        """The history so far, without the columns that depend only on the step."""
        self._evaluate_snapshots()
        return self.store.export_columns()

    @property
    def history(self) -> History:
        """All metric columns, up to the current step."""
        self._complete_current_row()
        self._fill_a_priori_rows()
        return self.store.build_history()

    def add(self, numbers: Mapping[str, float]) -> None:
        """Log custom metrics at the current step.

        Args:
            numbers: The value of each metric, by tag.
        """
        step = self._state.step_count
        self._measure_row(step, measure_all=self.detailed)
        self.store.add_metrics(step, {tag: float(number) for tag, number in numbers.items()})
        if self._logger is not None:
            self._logger.write_progress(step)

    def get_latest_row(self) -> Row:
        """Return every metric at the current step, measuring those that are missing."""
        self._complete_current_row()
        return self.store.measured_rows.get(self._state.step_count, {})

    def get_a_priori_metrics(self) -> APrioriMetrics:
        """Return the bounds, the forecast and the constants, ending at the current step."""
        step = self._state.step_count
        if self._a_priori is None or self._a_priori.steps[-1] != step:
            self._a_priori = compute_a_priori_metrics(self._analysis, [step], self._a_priori)
        return self._a_priori

    def build_report(self) -> Report:
        """Build the report for the current step."""
        row, certificate = self.get_latest_row(), self.collector.last_certificate
        measurements = Measurements(row, certificate, self.store.skip_reasons, self.store.notes)
        return build_report(self._analysis, measurements, self.get_a_priori_metrics())

    def restore_history(self, columns: Mapping[str, ArrayLike]) -> None:
        """Continue from the `measured` columns of an agent whose run state was just loaded."""
        self.store.restore_columns(columns)
        rows = self.store.measured_rows
        self._last_step = max(rows, default=0)
        seconds = (row.get(tags.SECONDS, 0.0) for row in rows.values())
        self._training_seconds = self._last_seconds = max(seconds, default=0.0)
        self.collector.measure_rollouts()

    # The next five methods implement `TrainingMonitor`.

    def schedule_steps(self, start: int, end: int | None, log_at: ArrayLike | None) -> list[int]:
        """Return the steps in (start, end] at which to log. They include `end`, if it is known."""
        last = NO_STEP_LIMIT if end is None else end
        requested = [] if log_at is None else validate_log_at(log_at)
        self._requested_steps = frozenset(requested)
        if log_at is not None:
            steps = [step for step in requested if start < step < last] + [last] * (last > start)
        elif self._is_eager:
            steps = build_log_steps(start, last, FINE_GRID)
        else:
            steps = build_log_steps(max(start, min(self._first_step, last) - 1), last, COARSE_GRID)
        if self._logger is not None:
            self._logger.set_schedule(steps, end)
        return steps if end is not None else steps[:-1]

    def start_training(self) -> None:
        """Open the log, and start the training clock."""
        if self._logger is not None:
            self._logger.open_run()
        if self._state.step_count in self._requested_steps:
            self.record_step()
        self._resume_time = time.perf_counter()

    def record_step(self) -> None:
        """Record the metrics at the current step count."""
        step, was_running = self._state.step_count, self._pause_clock()
        # Each short call of `learn` ends on a scheduled step, but need not add a row.
        is_due = step >= max(self._first_step, 1.1 * self._last_step)
        if self._is_eager or step in self._requested_steps or is_due:
            self._measure_row(step, measure_all=self.detailed)
            if self._logger is not None:
                self._logger.write_progress(step)
        if was_running:
            self._resume_time = time.perf_counter()

    def add_note(self, text: str) -> None:
        """Add `text` to the report."""
        self.store.notes.append(text)

    def finish_training(self) -> None:
        """Stop the training clock, and complete the logs."""
        self._pause_clock()
        store = self.store
        store.record_stop_step()
        if self._logger is None:
            if self.detailed:
                self._complete_current_row()
            return
        # After Ctrl-C, write what is available and wait for no analysis.
        is_interrupted = isinstance(sys.exception(), KeyboardInterrupt)
        try:
            if is_interrupted:
                self._measure_row(self._state.step_count, measure_all=False)
            else:
                self._complete_current_row()
            self._a_priori = self._logger.collect_a_priori(not is_interrupted) or self._a_priori
            if not is_interrupted:
                self._fill_a_priori_rows()
                self.get_a_priori_metrics()  # The background results may end after an early stop.
        finally:  # An exception or Ctrl-C during the analysis must not lose the measurements.
            # A later call of `learn_from` would invalidate the rows of future steps.
            for step in store.a_priori_rows.keys() - store.measured_rows.keys():
                del store.a_priori_rows[step]
            self._logger.write_final_results(self._a_priori)

    @property
    def _is_eager(self) -> bool:
        """Whether metrics are measured during training, rather than when the history is read."""
        return self.detailed or self._logger is not None

    @property
    def _first_step(self) -> int:
        is_small = self._weight_count * self._run_count <= _SMALL_WEIGHT_COUNT
        is_live = self._state.origin == SampleOrigin.LIVE
        return 100 if is_small or is_live else _STEPS_PER_SNAPSHOT * self._weight_count

    def _pause_clock(self) -> bool:
        """Stop the training clock, and return whether it was running."""
        elapsed, self._resume_time = time.perf_counter() - self._resume_time, math.nan
        self._training_seconds += 0.0 if math.isnan(elapsed) else elapsed
        return not math.isnan(elapsed)

    def _complete_current_row(self) -> None:
        step = self._state.step_count
        if step != self._completed_step and (step > 0 or step in self.store.measured_rows):
            self._measure_row(step, measure_all=True)
        self._evaluate_snapshots()

    def _fill_a_priori_rows(self) -> None:
        if steps := sorted(self.store.measured_rows.keys() - self.store.a_priori_rows.keys()):
            self._a_priori = compute_a_priori_metrics(self._analysis, steps, self._a_priori)
            self.store.a_priori_rows |= self._a_priori.to_rows()

    def _measure_row(self, step: int, measure_all: bool) -> None:
        store, collector = self.store, self.collector
        is_new = step not in store.measured_rows
        if is_new:
            if np.ptp(self._state.learners.steps):  # Some runs have finished their episodes.
                store.record_stop_step()
            store.add_metrics(step, self._measure_timing(step) | collector.measure_rollouts())
            self._record_metric(step, "extra metrics", collector.measure_algorithm)
            if self._analysis.resolved.environment.model is None or "error" in store.skip_reasons:
                self._record_metric(step, "value change", collector.measure_value_change)
        if tags.ERROR not in store.measured_rows[step] and (is_new or measure_all):
            self._schedule_errors(step, measure_all)
        if step != self._completed_step and (measure_all or (is_new and self._is_eager)):
            for name, measure in (
                ("certificate", collector.measure_certificate),
                ("policy return", partial(collector.measure_policy_return, self.policy_runs)),
                ("optimal return", collector.measure_optimal_return),
            ):
                if measure_all or step in self._requested_steps or self._is_in_budget(name, step):
                    self._record_metric(step, name, measure)
        if measure_all:
            self._completed_step = step

    def _measure_timing(self, step: int) -> Row:
        if self._pause_clock():
            self._resume_time = time.perf_counter()
        row = {tags.SECONDS: self._training_seconds}
        if (elapsed := self._training_seconds - self._last_seconds) > 0:
            row[tags.SPEED] = (step - self._last_step) * self._run_count / elapsed
        self._last_step, self._last_seconds = step, self._training_seconds
        return row

    def _schedule_errors(self, step: int, is_required: bool) -> None:
        """Measure the errors now, take a snapshot to measure them later, or skip this step."""
        is_unavailable = {"error", "true error"} <= self.store.skip_reasons.keys()
        if self._analysis.resolved.environment.model is None or is_unavailable:
            return
        size = self._weight_count * self._run_count
        fits_in_memory = size * (len(self._snapshots) + 1) <= _MAX_SNAPSHOT_WEIGHT_COUNT
        if not is_required and fits_in_memory and not self._is_eager:
            self._snapshots[step] = self._analysis.reader.get_weights(ALL_RUNS).copy()
        elif (
            is_required
            or step in self._requested_steps
            or (fits_in_memory and (size <= _SMALL_WEIGHT_COUNT or step >= self._weight_count))
            or self._is_solve_amortized(step)
        ):
            self._snapshots.pop(step, None)
            self._record_errors(step, None)

    def _record_errors(self, step: int, weights: Floats | None) -> None:
        collector, row = self.collector, self.store.measured_rows[step]
        self._record_metric(step, "error", partial(collector.measure_errors, weights))
        self._record_metric(
            step, "true error", partial(collector.measure_true_errors, row, weights)
        )

    def _evaluate_snapshots(self) -> None:
        while self._snapshots:
            self._record_errors(*self._snapshots.popitem())

    def _is_solve_amortized(self, step: int) -> bool:
        return step * self._run_count >= _STEPS_PER_SOLVE * self._weight_count

    def _is_in_budget(self, name: str, step: int) -> bool:
        """Return whether to measure expensive metric `name` at `step`: once a decade or more."""
        if self._weight_count > _SMALL_WEIGHT_COUNT and not self._is_solve_amortized(step):
            return False
        last_step, last_seconds, cost = self._last_calls.get(name, (0, 0.0, 0.0))
        return (
            step >= last_step * 10 ** min(cost / _SECONDS_PER_DECADE, 1)
            or self._training_seconds - last_seconds >= _TRAINING_TO_METRIC_RATIO * cost
        )

    def _record_metric(
        self, step: int, name: str, measure: Callable[[], Mapping[str, Any]]
    ) -> None:
        if name in self.store.skip_reasons:
            return
        start_time = time.thread_time()
        with skip_if_unavailable(name, self.store.skip_reasons):
            self.store.add_metrics(step, measure())
        # The time of the first call is mostly imports and compilation.
        cost = time.thread_time() - start_time if name in self._last_calls else 0.0
        self._last_calls[name] = step, self._training_seconds, cost
