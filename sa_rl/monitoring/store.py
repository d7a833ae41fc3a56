"""The metrics that have been logged so far, and the steps at which their bounds are valid."""

import math
from collections.abc import Mapping

import numpy as np
from numpy.typing import ArrayLike

from sa_rl.tracking import tags
from sa_rl.tracking.history import History, Row, build_history, convert_to_rows
from sa_rl.training.run_state import RunState

NO_STEP_LIMIT = 10**18
_BOUND_PREFIXES = tags.BOUND, tags.INFORMATIVE
_STOP_COLUMN = "monitor/stopped_by_samples"  # Saved: 1 from the first data-dependent stop onward.


class MetricStore:
    """The rows of an agent's history.

    Attributes:
        measured_rows: The metrics that depend on the samples, by step.
        a_priori_rows: The metrics that depend only on the step. They may include future steps.
        skip_reasons: Why each missing metric is unavailable.
        notes: Events during training, such as a divergence.
    """

    def __init__(self, run_state: RunState) -> None:
        self._state = run_state
        self.measured_rows: dict[int, Row] = {}
        self.a_priori_rows: dict[int, Row] = {}
        self.skip_reasons: dict[str, str] = {}
        self.notes: list[str] = []
        self._first_stop_step = NO_STEP_LIMIT

    @property
    def _first_invalid_step(self) -> int:
        """The first step at which a data-dependent stop invalidates the bounds."""
        if not self._state.validity.has_data_dependent_stop:
            return NO_STEP_LIMIT
        return min(self._first_stop_step, self._state.step_count)

    def record_stop_step(self) -> None:
        """Record that a run has stopped. After a data-dependent stop, bounds are invalid."""
        self._first_stop_step = self._first_invalid_step

    def add_metrics(self, step: int, metrics: Mapping[str, float]) -> None:
        """Add `metrics` to the row of `step`. A NaN is skipped, with a reason."""
        row = self.measured_rows.setdefault(step, {})
        for tag, value in metrics.items():
            if np.isnan(value):
                self.skip_reasons.setdefault(tag, f"The value was NaN at step {step:,}.")
            else:
                row[tag] = value

    def build_history(self, *, may_stop: bool = False) -> History:
        """Return all computed columns, with NaN for each invalid bound.

        Args:
            may_stop: Whether the samples can still stop the run at the current step.
        """
        end = min(self._first_invalid_step, self._state.step_count if may_stop else NO_STEP_LIMIT)
        rows = {}
        for step, measured_row in self.measured_rows.items():
            row = self.a_priori_rows.get(step, {})
            if step >= end:
                row = row | {tag: math.nan for tag in row if tag.startswith(_BOUND_PREFIXES)}
            rows[step] = row | measured_row
        return build_history(rows)

    def export_columns(self) -> History:
        """Return the measured columns, as they are saved."""
        columns = build_history(self.measured_rows)
        if self._state.validity.has_data_dependent_stop:
            is_invalid = columns[tags.STEP] >= self._first_invalid_step
            columns[_STOP_COLUMN] = is_invalid.astype(np.float64)
        return columns

    def restore_columns(self, columns: Mapping[str, ArrayLike]) -> None:
        """Replace the measured rows by `columns`, a result of `export_columns`."""
        self.measured_rows = convert_to_rows(columns)
        # In a file without the column, the stop may have been at any step.
        stops = [step for step, row in self.measured_rows.items() if row.pop(_STOP_COLUMN, True)]
        if self._state.validity.has_data_dependent_stop:
            self._first_stop_step = min(stops, default=self._state.step_count)
