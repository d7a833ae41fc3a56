"""The outcome of one configuration: each run's curves, and the estimates that follow from them."""

import os
from dataclasses import dataclass, field
from typing import Any, Literal, Self

import numpy as np

from sa_rl._util.archive import read_archive, write_archive
from sa_rl._util.types import Floats, Ints
from sa_rl._util.validation import format_suggestion
from sa_rl.experiment.metrics import STATE_ERROR
from sa_rl.experiment.statistics import Estimate, compute_mean_band, estimate_mean, fit_slope
from sa_rl.tracking import tags
from sa_rl.tracking.history import History
from sa_rl.tracking.value_map import ValueMap

_ARCHIVE_KIND, _FORMAT_VERSION = "result", 2
_RATE_STEP_RATIO = 10
_STORED_KEYS = {
    "label": "label",
    "algorithm": "algorithm",
    "environment": "environment",
    "parameters": "parameters",
    "settings": "settings",
    "metric": "metric",
    "target": "target",
    "status": "status",
    "message": "message",
    "traceback": "traceback",
    "curves": "curves",
    "history": "history",
    "report_sections": "card",
    "bound": "bound",
    "error_norm": "error_norm",
}
"""The key under which each field of `Result` is saved. A renamed field keeps its key."""


@dataclass(frozen=True, eq=False, repr=False)
class Result:
    """The outcome of one configuration.

    Errors are summarized over runs by their root mean square, and other metrics by their mean.

    Attributes:
        label: The configuration's key in the `Comparison`.
        algorithm: The algorithm's name in the experiment.
        environment: The environment's name in the experiment.
        parameters: The configuration's value for each grid key.
        settings: The agent's hyperparameters, including defaults.
        metric: The tag of the shared metric, which is the default of every method.
        target: A string that is equal for results that estimate the same values.
        status: "finished", "diverged" or "failed".
        message: The cause of a failure, a divergence or a missing metric.
        traceback: The traceback of a failure.
        steps: The number of samples that each run had drawn at each measurement.
        curves: An array of shape (runs, steps) for each metric.
        history: The logged columns, including the bounds, the forecast and the certificate.
        report_sections: The agent's report, as `{title: {label: text}}`.
        bound: The kind and value of the smallest informative bound at the last step, or None.
        error_norm: The norm of the agent's errors. It is None for a baseline or without a model.
        value_map: The first run's final values and policy, for TensorBoard. It is not saved.
    """

    label: str
    algorithm: str
    environment: str
    parameters: dict[str, Any]
    settings: dict[str, Any]
    metric: str
    target: str
    status: Literal["finished", "diverged", "failed"] = "finished"
    message: str = ""
    traceback: str = ""
    steps: Ints = field(default_factory=lambda: np.zeros(0, np.int64))
    curves: dict[str, Floats] = field(default_factory=dict)
    history: History = field(default_factory=dict)
    report_sections: dict[str, dict[str, str]] = field(default_factory=dict)
    bound: tuple[str, float] | None = None
    error_norm: str | None = None
    value_map: ValueMap | None = None

    def runs(self, metric: str | None = None) -> Floats:
        """Return a metric for each run at each of `steps`.

        Args:
            metric: The metric's tag. The default is `self.metric`.

        Returns:
            An array of shape (runs, steps).

        Raises:
            KeyError: If the metric was not recorded.
        """
        tag = metric or self.metric
        if tag not in self.curves:
            reason = self.message or format_suggestion(tag, self.curves)
            raise KeyError(f"{self.label!r} has no metric {tag!r}. {reason}")
        return self.curves[tag]

    def band(self, metric: str | None = None, confidence: float = 0.95) -> tuple[Floats, Floats]:
        """Summarize a metric over runs at each of `steps`.

        Args:
            metric: The metric's tag. The default is `self.metric`.
            confidence: The confidence level of the intervals.

        Returns:
            The summary at each step, and the half-width of its confidence interval.

        Raises:
            KeyError: If the metric was not recorded.
        """
        return compute_mean_band(self.runs(metric), confidence, rms=self._is_error(metric))

    def final(self, metric: str | None = None, confidence: float = 0.95) -> Estimate:
        """Summarize a metric over runs at the last measured step.

        Args:
            metric: The metric's tag. The default is `self.metric`.
            confidence: The confidence level of the interval.

        Returns:
            The summary and its confidence interval.

        Raises:
            KeyError: If the metric was not recorded.
        """
        return estimate_mean(self.runs(metric)[:, -1], confidence, rms=self._is_error(metric))

    def rate(
        self,
        metric: str | None = None,
        confidence: float = 0.95,
        *,
        since: float | None = None,
        until: float | None = None,
    ) -> Estimate:
        """Fit the log-log slope of a metric against the sample count.

        Args:
            metric: The metric's tag. The default is `self.metric`.
            confidence: The confidence level of the interval.
            since: The minimum sample count of the fit. The default is a tenth of `until`.
            until: The maximum sample count of the fit. The default is the last step.

        Returns:
            The slope and its confidence interval.

        Raises:
            KeyError: If the metric was not recorded.
            ValueError: If the range has fewer than two steps, or the metric is not positive.
        """
        runs = self.runs(metric)
        until = self.steps[-1] if until is None else until
        since = until // _RATE_STEP_RATIO if since is None else since
        is_in_range = (since <= self.steps) & (self.steps <= until)
        return fit_slope(
            self.steps[is_in_range], runs[:, is_in_range], confidence, rms=self._is_error(metric)
        )

    def last(self, tag: str) -> float | None:
        """Return the most recent value of a column of `history`.

        Args:
            tag: The column's tag.

        Returns:
            The last value that is not NaN, or None if there is none.
        """
        column = np.asarray(self.history.get(tag, ()), dtype=np.float64)
        valid_values = column[~np.isnan(column)]
        return float(valid_values[-1]) if len(valid_values) else None

    def norm(self, metric: str | None = None) -> str | None:
        """Return the norm of `metric`, or None if it is not a built-in error."""
        tag = metric or self.metric
        if tag not in (tags.ERROR, tags.TRUE_ERROR):
            return "sup" if tag in (STATE_ERROR, tags.CERTIFICATE) else None
        return self.error_norm or ("sup" if "gamma" in self.settings else "span")

    def _is_error(self, metric: str | None) -> bool:
        return tags.is_error_scale(metric or self.metric)

    def save(self, path: str | os.PathLike[str]) -> None:
        metadata = {key: getattr(self, name) for name, key in _STORED_KEYS.items()}
        arrays = {"steps": self.steps}
        for group in (
            "curves",
            "history",
        ):  # Tags are arbitrary text, so arrays are named by index.
            arrays |= {f"{group}{i}": array for i, array in enumerate(metadata[group].values())}
            metadata[group] = list(metadata[group])
        write_archive(path, _ARCHIVE_KIND, _FORMAT_VERSION, metadata, arrays)

    @classmethod
    def load(cls, path: str | os.PathLike[str]) -> Self:
        metadata, arrays, version = read_archive(path, _ARCHIVE_KIND, _FORMAT_VERSION)
        if version == 1:
            metadata["error_norm"] = _migrate_error_norm(metadata["card"])
        for group in ("curves", "history"):
            metadata[group] = {tag: arrays[f"{group}{i}"] for i, tag in enumerate(metadata[group])}
        metadata["bound"] = metadata["bound"] and tuple(metadata["bound"])
        return cls(
            **{name: metadata[key] for name, key in _STORED_KEYS.items()}, steps=arrays["steps"]
        )

    def __repr__(self) -> str:
        return f"<Result of {self.label} on {self.environment}: {self.status}>"


def _migrate_error_norm(report_sections: dict[str, dict[str, str]]) -> str | None:
    """Return the error norm from `report_sections`, the only record of it in file format 1."""
    label = "norm of the errors"
    return next((rows[label] for rows in report_sections.values() if label in rows), None)
