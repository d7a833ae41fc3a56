"""Figures of a comparison."""

import math
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path

import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure

from sa_rl.experiment.design import deduplicate_names
from sa_rl.experiment.metrics import METRIC_TITLES, STATE_ERROR
from sa_rl.experiment.result import Result
from sa_rl.experiment.table import get_short_label, group_by_environment
from sa_rl.tracking import tags
from sa_rl.tracking.directories import sanitize_name
from sa_rl.tracking.figures import (
    add_legend,
    append_norm_name,
    create_figure,
    escape_label,
    plot_metric,
    save_figure,
)

_MAX_COLUMN_COUNT = 3
_MAX_LEGEND_ROWS = 8  # A longer legend goes beside its panel.
_LEGEND_INCHES = 2
_MAX_RESULTS_WITH_BOUNDS = 4
_MAX_AXIS_RATIO = 100  # The maximum ratio of the top of the y-axis to the largest finished curve.


def build_curves_figure(results: Sequence[Result], metric: str | None = None) -> Figure:
    """Build a figure of `metric` against samples, with one panel for each environment."""
    groups = group_by_environment(results)
    column_count = min(len(groups), _MAX_COLUMN_COUNT)
    figure, _ = create_figure(math.ceil(len(groups) / column_count), column_count)
    for unused_axes in figure.axes[len(groups) :]:
        unused_axes.remove()
    for axes, (environment, group) in zip(figure.axes, groups.items(), strict=True):
        plot_curves(axes, group, metric)
        axes.set_title(escape_label(environment), fontsize=10)
    if any(len(axes.lines) > _MAX_LEGEND_ROWS for axes in figure.axes):
        figure.set_figwidth(figure.get_figwidth() + _LEGEND_INCHES * column_count)
    return figure


def plot_curves(
    axes: Axes, results: Iterable[Result], metric: str | None = None, *, bounds: bool = True
) -> None:
    """Plot each result's metric against samples, with its 95% confidence band.

    Args:
        axes: The matplotlib axes to draw on.
        results: The results. Those without the metric are skipped.
        metric: The metric's tag. The default is the first result's shared metric.
        bounds: Whether to draw each result's smallest informative bound as a dashed line. Bounds
            are omitted for more than four results.
    """
    results = list(results)
    tag = metric or results[0].metric
    axes.set(xscale="log", yscale="log" if tags.is_error_scale(tag) else "linear")
    norms = {result.norm(tag) for result in results if tag in result.curves}
    shared_norm = next(iter(norms)) if len(norms) == 1 else None
    axes.set(
        xlabel="samples",
        ylabel=escape_label(append_norm_name(METRIC_TITLES.get(tag, tag), shared_norm)),
    )
    finished_curves, bound_curves = [], []
    for result in (result for result in results if tag in result.curves):
        center, margin = result.band(tag)
        low = np.maximum(center - margin, center / 10 if tags.is_error_scale(tag) else -np.inf)
        band = {tag: center, tag + tags.LOW: low, tag + tags.HIGH: center + margin}
        label = append_norm_name(get_short_label(result), None if shared_norm else result.norm(tag))
        label += " (diverged)" * (result.status == "diverged")
        line = plot_metric(axes, {tags.STEP: result.steps, **band}, tag, label)
        if line is not None and result.status == "finished":
            finished_curves.append(np.asarray(line.get_ydata()))
            bound_curves += [(result, line.get_color())] * _has_applicable_bound(result, tag)
    bound_curves = bound_curves if bounds and len(results) <= _MAX_RESULTS_WITH_BOUNDS else []
    for result, color in bound_curves:
        kind = result.bound[0] if result.bound else ""
        # The results that earlier releases saved have no best bound.
        bound_tag = tags.BEST_BOUND if tags.BEST_BOUND in result.history else tags.BOUND + kind
        label = f"{get_short_label(result)}: {bound_tag.removeprefix(tags.BOUND)} bound"
        plot_metric(axes, result.history, bound_tag, label, color=color, ls="--", lw=1.5)
    has_diverged = any(result.status == "diverged" for result in results)
    if finished_curves and tags.is_error_scale(tag) and (has_diverged or bound_curves):
        y_values = np.concatenate(finished_curves)
        axes.set_ylim(y_values.min() / 2, min(axes.get_ylim()[1], y_values.max() * _MAX_AXIS_RATIO))
    optima = {result.last(tags.OPTIMAL_RETURN) for result in results} - {None}
    if tag == tags.RETURN and len(optima) == 1:
        axes.axhline(optima.pop() or 0.0, color="0.3", ls=":", lw=1, label="optimum")
    if axes.lines:
        add_legend(axes)
    if len(axes.lines) > _MAX_LEGEND_ROWS:
        axes.legend(fontsize=6, loc="upper left", bbox_to_anchor=(1, 1), frameon=False)


def _has_applicable_bound(result: Result, tag: str) -> bool:
    # A state's value is a mean of its action values, so their bound applies to it too.
    is_fixed_point_error = tag == tags.ERROR or (
        tag in (tags.TRUE_ERROR, STATE_ERROR) and not result.last(tags.BIAS)
    )
    return is_fixed_point_error and result.bound is not None


def save_figures(results: Sequence[Result], output_directory: Path) -> Iterator[tuple[str, Figure]]:
    """Save a PNG and a PDF figure of `results` for each environment in `output_directory`.

    Yield each environment's name and figure.
    """
    groups = group_by_environment([result for result in results if result.curves])
    stems = deduplicate_names(list(map(sanitize_name, groups)), "_")
    for stem, (environment, group) in zip(stems, groups.items(), strict=True):
        figure = build_curves_figure(group)
        figure.get_layout_engine().execute(figure)  # type: ignore[union-attr]
        figure.set_layout_engine(None)  # Otherwise each format repeats the layout.
        save_figure(figure, output_directory / stem)
        yield environment, figure
