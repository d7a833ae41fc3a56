"""The results of all configurations of an experiment."""

from __future__ import annotations  # `inspect.signature` cannot resolve TYPE_CHECKING imports.

import os
from collections.abc import Iterable, Iterator, Mapping
from pathlib import Path
from typing import TYPE_CHECKING, Any, Self

import numpy as np

from sa_rl._util.validation import format_suggestion
from sa_rl.experiment.output_directory import read_results
from sa_rl.experiment.result import Result
from sa_rl.experiment.rows import build_rows
from sa_rl.experiment.statistics import Estimate, fit_slope
from sa_rl.experiment.table import build_summary_report
from sa_rl.mdp.formats.frames import import_extra
from sa_rl.tracking import tags

if TYPE_CHECKING:
    from matplotlib.figure import Figure


class Comparison(Mapping[str, Result]):
    """A mapping from each configuration's label to its `Result`. It prints as the summary table.

    Args:
        results: The result of each configuration.
        folder: The output directory that contains the results, if any.

    Attributes:
        folder: The output directory, or None if nothing was written.
        failures: The results of the configurations that failed or diverged.
    """

    def __init__(self, results: Iterable[Result], folder: Path | None = None) -> None:
        self._results = {result.label: result for result in results}
        self.folder = folder

    @classmethod
    def load(cls, folder: str | os.PathLike[str]) -> Self:
        """Load the results that an experiment wrote.

        Args:
            folder: The output directory, such as runs/quickstart_1.

        Returns:
            The results of the configurations that finished or diverged.

        Raises:
            ValueError: If `folder` is not an experiment's output directory.
        """
        return cls(read_results(Path(folder)), Path(folder))

    def __getitem__(self, label: str) -> Result:
        if label not in self._results:
            raise KeyError(f"Unknown result label {label!r}. {format_suggestion(str(label), self)}")
        return self._results[label]

    def __iter__(self) -> Iterator[str]:
        return iter(self._results)

    def __len__(self) -> int:
        return len(self._results)

    def __repr__(self) -> str:
        return build_summary_report(list(self.values())).render_text()

    def _repr_html_(self) -> str:
        return build_summary_report(list(self.values())).render_html()

    @property
    def failures(self) -> list[Result]:
        """The results whose status is "failed" or "diverged"."""
        return [result for result in self.values() if result.status != "finished"]

    def select(self, where: Mapping[str, Any] | None = None, **values: Any) -> Comparison:
        """Select the results whose attributes equal the given values.

        Args:
            where: Values by key, for keys such as "stepsize.a" that are not identifiers.
            values: Values of `algorithm`, `environment`, grid keys or settings.

        Returns:
            A comparison of the matching results.

        Raises:
            ValueError: If no result matches.
        """
        criteria = {**(where or {}), **values}
        matches = [
            result
            for result in self.values()
            if criteria.items() <= _get_attributes(result).items()
        ]
        if not matches:
            raise ValueError(f"No result has {criteria}. The labels are: {', '.join(self)}.")
        return Comparison(matches, self.folder)

    def slope(self, against: str, metric: str | None = None, confidence: float = 0.95) -> Estimate:
        """Fit the log-log slope of the final metric against a grid key or setting.

        For an error it is the slope of the root mean square, which is half that of the mean square.

        Args:
            against: The grid key or setting, such as "n".
            metric: The metric's tag. The default is the shared metric.
            confidence: The confidence level of the interval.

        Returns:
            The slope and its confidence interval.

        Raises:
            ValueError: If a configuration did not finish, the values of `against` are not distinct
                numbers, or the run counts differ.
        """
        results = list(self.values())
        x: list[Any] = [_get_attributes(result).get(against) for result in results]
        if self.failures:
            raise ValueError(
                f"{self.failures[0].label!r} did not finish, so it has no final value."
            )
        if not all(isinstance(value, int | float) for value in x) or len(set(x)) < len(x):
            raise ValueError(
                f"slope() requires a distinct numeric {against} in each result, got {x}. "
                "Filter the results with select()."
            )
        tag = metric or results[0].metric
        final_values = [result.runs(tag)[:, -1] for result in results]
        if len(set(map(len, final_values))) > 1:
            raise ValueError(
                f"slope() requires equal n_runs in all results, got {list(map(len, final_values))}."
            )
        return fit_slope(x, np.transpose(final_values), confidence, rms=tags.is_error_scale(tag))

    def to_dataframe(self, curves: bool = False) -> Any:
        """Return the shared metric of each configuration as a pandas DataFrame.

        Args:
            curves: If True, return a row for each measured step of each configuration, instead of
                one for its last step.

        Returns:
            A pandas DataFrame. The notebooks page of the manual lists its columns.

        Raises:
            ImportError: If pandas is not installed.
        """
        rows = [row for result in self.values() for row in build_rows(result, curves)]
        return import_extra("pandas", "pandas").DataFrame(rows)

    def figure(self, metric: str | None = None) -> Figure:
        """Plot a metric against samples, with confidence bands.

        Args:
            metric: The metric's tag. The default is the shared metric.

        Returns:
            A matplotlib figure with one panel for each environment.
        """
        from sa_rl.experiment.figures import build_curves_figure  # matplotlib is slow to import

        return build_curves_figure(list(self.values()), metric)


def _get_attributes(result: Result) -> dict[str, Any]:
    names = {"algorithm": result.algorithm, "environment": result.environment}
    return result.settings | result.parameters | names
