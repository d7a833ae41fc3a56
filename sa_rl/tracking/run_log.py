"""One run's directory: TensorBoard events, and the same numbers in full precision as CSV."""

import io
import os
import time
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any

from tensorboard.compat.proto.event_pb2 import Event
from tensorboard.compat.proto.summary_pb2 import Summary
from tensorboard.summary.writer.record_writer import RecordWriter

from sa_rl.tracking import summaries, tags
from sa_rl.tracking.directories import ensure_matplotlib_cache
from sa_rl.tracking.history import History, convert_to_rows, write_csv
from sa_rl.tracking.overview import FINAL_POINT_COUNT, Overview
from sa_rl.tracking.report import Report
from sa_rl.tracking.value_map import ValueMap

METRICS_FILE = "metrics.csv"
EVENTS_FILE = "events.out.tfevents.sa_rl"
REPORT_TAG = "report"
FIGURE_TAG, VALUES_TAG = "figure/error", "figure/values"
_DEFAULT_OVERVIEW = Overview()


class RunLog:
    """An append-only run directory. Each method closes its files, so there is no `close`."""

    def __init__(
        self, directory: str | os.PathLike[str], overview: Overview = _DEFAULT_OVERVIEW
    ) -> None:
        self.directory, self._overview = Path(directory).absolute(), overview
        self.directory.mkdir(parents=True, exist_ok=True)
        try:
            (self.directory / EVENTS_FILE).touch(exist_ok=False)
        except FileExistsError:
            raise FileExistsError(
                f"{self.directory} already contains a run. Create another with new_run_directory()."
            ) from None
        ensure_matplotlib_cache(self.directory)
        self._start_time = time.time()
        self._last_step_by_tag: dict[str, int] = {}
        self._described_tags: set[str] = set()
        self._complete_size = 0
        self._pending_records = b""
        self._append_events([Event(wall_time=self._start_time, file_version="brain.Event:2")])
        self._append_summary(summaries.build_layout())

    def write(self, history: History) -> None:
        """Append the unwritten points of `history` as events, and rewrite the CSV file."""
        events = []
        for step, row in convert_to_rows(history).items():
            points = {}
            for tag, value in row.items():
                if step > self._last_step_by_tag.get(tag, -1):
                    self._last_step_by_tag[tag] = step
                    is_charted = row.get(tags.get_informative_tag(tag) or "") != 0
                    points.update(summaries.compute_chart_points(tag, value, is_charted))
            if points:
                # Rows arrive in batches; this puts training time on TensorBoard's relative axis.
                wall_time = (
                    self._start_time + row[tags.SECONDS] if tags.SECONDS in row else time.time()
                )
                summary = summaries.build_scalars(points, self._described_tags)
                events.append(Event(wall_time=wall_time, step=step, summary=summary))
        for tag, series in self._overview.build_series(history).items():
            events += self._build_new_events(tag, series)
        self._append_events(events)
        write_csv(self.directory / METRICS_FILE, history)

    def write_final_points(self, history: History) -> None:
        """Write the last point of each overview series in `history` again. Call `write` first."""
        events = []
        for tag, series in self._overview.build_series(history).items():
            step, value = series.popitem()
            copies = dict.fromkeys(range(step, step + FINAL_POINT_COUNT), value)
            events += self._build_new_events(tag, copies)
        self._append_events(events)

    def write_final_row(self, history: History) -> None:
        """Append the last metric and bound values in `history`, for the HParams table."""
        for tag, value in self._overview.build_final_row(history).items():
            self._append_events(self._build_new_events(tag, {_get_last_step(history): value}))

    def _build_new_events(self, tag: str, series: Mapping[int, float]) -> list[Event]:
        events, wall_time = [], time.time()
        for step, value in series.items():
            if step > self._last_step_by_tag.get(tag, -1):
                self._last_step_by_tag[tag] = step
                summary = summaries.build_scalars({tag: value}, self._described_tags)
                events.append(Event(wall_time=wall_time, step=step, summary=summary))
        return events

    def write_hparams(self, settings: Mapping[str, object]) -> None:
        # The HParams table truncates long names, so the run's directory name comes first.
        run = f"{self.directory.name} in {'/'.join(self.directory.parts[-3:-1])}"
        self._append_summary(summaries.build_hparams(settings, run))

    def write_report(self, report: Report, step: int, tag: str = REPORT_TAG) -> None:
        self._append_summary(summaries.build_text(tag, report.render_markdown()), step)

    def write_figure(self, history: History, title: str = "", norm: str | None = None) -> None:
        """Append the log-log error figure, if `history` contains an error or a bound."""
        if not any(map(tags.is_error_scale, history)):
            return
        from sa_rl.tracking.figures import error_figure  # matplotlib is slow to import

        self.write_image(FIGURE_TAG, error_figure(history, title, norm), _get_last_step(history))

    def write_value_map(self, value_map: ValueMap, step: int) -> None:
        """Append an image of the values and the policy in `value_map` at `step`."""
        from sa_rl.tracking.value_figures import build_logged_figure  # It imports matplotlib.

        self.write_image(VALUES_TAG, build_logged_figure(value_map), step)

    def write_image(self, tag: str, figure: Any, step: int) -> None:
        """Append the matplotlib `figure` as an image under `tag` at `step`."""
        from sa_rl.tracking.figures import SCREEN_DPI, render_png

        width, height = map(int, figure.get_size_inches() * SCREEN_DPI)
        self._append_summary(summaries.build_image(tag, render_png(figure), width, height), step)

    def _append_summary(self, summary: Summary, step: int = 0) -> None:
        self._append_events([Event(wall_time=time.time(), step=step, summary=summary)])

    def _append_events(self, events: Iterable[Event]) -> None:
        """Append `events`, after the remainder of any earlier write that failed.

        A partial record, as a full disk leaves, hides all later ones. It is completed rather than
        truncated, because a running TensorBoard may already have read its first bytes.
        """
        records = io.BytesIO()
        writer = RecordWriter(records)
        for event in events:
            writer.write(event.SerializeToString())
        self._pending_records += records.getvalue()
        with (self.directory / EVENTS_FILE).open("ab") as file:
            self._complete_size = min(self._complete_size, file.tell())  # It may have been deleted.
            file.write(self._pending_records[file.tell() - self._complete_size :])
            size = file.tell()
        self._complete_size, self._pending_records = size, b""


def write_run(
    directory: str | os.PathLike[str],
    history: History,
    *,
    hparams: Mapping[str, object] | None = None,
    report: Report | None = None,
    title: str = "",
    norm: str | None = None,
    figure: bool = True,
    overview: Overview = _DEFAULT_OVERVIEW,
    value_map: ValueMap | None = None,
) -> None:
    """Write a finished run as TensorBoard events and `metrics.csv`.

    Args:
        directory: The run directory, such as one from `new_run_directory`.
        history: Equal-length columns by tag, including "step".
        hparams: The settings for the HParams page.
        report: The report for the Text page.
        title: The title of the error figure.
        norm: The norm of the errors, for the figure's y-axis label.
        figure: Whether to write the error figure.
        overview: The group and the metric of the charts on TensorBoard's first screen.
        value_map: The values and the policy to draw, if any.

    Raises:
        ValueError: If `history` is malformed.
        FileExistsError: If `directory` already contains a run.
    """
    convert_to_rows(history)  # Validate the history before creating any file.
    run_log = RunLog(directory, overview)
    run_log.write(history)
    run_log.write_final_row(history)
    run_log.write_final_points(history)
    if hparams:
        run_log.write_hparams(hparams)
    if report:
        run_log.write_report(report, _get_last_step(history))
    if figure:
        run_log.write_figure(history, title, norm)
    if value_map is not None:
        run_log.write_value_map(value_map, _get_last_step(history))


def _get_last_step(history: History) -> int:
    return int(max(history[tags.STEP], default=0))
