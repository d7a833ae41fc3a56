"""The charts on TensorBoard's first screen, which are readable at its default settings.

TensorBoard's axes are linear, so these series have logarithms as their steps and values. It sorts
tags that start with a digit first, and its HParams page sorts those with a parenthesis first.
"""

from typing import NamedTuple

import numpy as np

from sa_rl.tracking import tags
from sa_rl.tracking.history import History, Row

STEPS_PER_DECADE = 10**6
"""The axis then shows 10⁷ steps as "7M"."""

FINAL_POINT_COUNT = 60
"""The number of copies of the last point, at consecutive steps, which look like one point.

With them, the default smoothing ends at the last value, and the default scaling, which ignores the
lowest 5% of all points, keeps the best run in view.
"""

METRIC_PATTERN, BOUND_PATTERN = r"0 [^/]*/1 .*", r"0 [^/]*/2 .*"
_FALLBACK_METRICS = tags.TRUE_ERROR, tags.ERROR, tags.CERTIFICATE, tags.EPISODE_RETURN
_METRIC_NAMES = {
    tags.CERTIFICATE: "certified error",
    tags.RETURN: "return",
    tags.EPISODE_RETURN: "training return",
}


class Overview(NamedTuple):
    """Selects the series of a run that TensorBoard shows first.

    Attributes:
        group: The name under which runs share charts, which is usually their environment.
        metric: The tag on which runs are compared. By default it is the best one available.
    """

    group: str = "overview"
    metric: str | None = None

    def build_tag(self, name: str) -> str:
        """Return the tag of the chart `name` in this group."""
        return f"0 {self.group.replace('/', ' ')}/{name}"

    def build_series(self, history: History) -> dict[str, dict[int, float]]:
        """Return `{step: value}` of the metric and of the best informative bound in `history`."""
        series = {}
        for number, (name, tag) in enumerate(self._select_columns(history).items(), start=1):
            steps, values = np.asarray(history[tags.STEP]), np.asarray(history.get(tag, np.nan))
            is_charted = (steps > 0) & (np.asarray(history.get(_get_mask_tag(tag), 1)) != 0)
            if tags.is_error_scale(tag):
                with np.errstate(divide="ignore", invalid="ignore"):
                    name, values = f"log10 {name}", np.log10(values)
            is_charted &= np.abs(values) <= tags.MAX_SCALAR
            if is_charted.any():
                log_steps = np.rint(STEPS_PER_DECADE * np.log10(steps[is_charted])).astype(np.int64)
                points = zip(log_steps.tolist(), values[is_charted].tolist(), strict=True)
                series[self.build_tag(f"{number} {name}")] = dict(points)
        return series

    def build_final_row(self, history: History) -> Row:
        """Return the last metric and bound in `history`, the first columns of the HParams table."""
        names = {"bound": "upper bound"}  # The table is sorted, and the error comes first.
        return {
            f"(final)/{names.get(name, name)}": value
            for name, tag in self._select_columns(history).items()
            if len(history.get(tag, ()))
            and abs(value := float(history[tag][-1])) <= tags.MAX_SCALAR
        }

    def _select_columns(self, history: History) -> dict[str, str]:
        metric = self.metric or next((tag for tag in _FALLBACK_METRICS if tag in history), "")
        is_error = metric.startswith("error/")
        name = "error" if is_error else _METRIC_NAMES.get(metric, metric.replace("/", " "))
        return {name: metric, "bound": tags.BEST_BOUND}


def _get_mask_tag(tag: str) -> str:
    return tags.get_informative_tag(tag) or ""
