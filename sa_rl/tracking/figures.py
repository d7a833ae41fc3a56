"""Matplotlib figures of a history. This module uses neither pyplot nor global settings."""

import io
import os
from collections.abc import Mapping, Sequence
from itertools import cycle
from pathlib import Path
from typing import Any

import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.lines import Line2D
from matplotlib.ticker import LogFormatterSciNotation, NullLocator

from sa_rl.bounds.registry import BOUNDS
from sa_rl.tracking import tags
from sa_rl.tracking.history import History

COLORS = ("#0072B2", "#D55E00", "#009E73", "#CC79A7", "#E69F00", "#56B4E9", "#000000", "#999999")
"""The Okabe-Ito palette for color-blind readers, with gray in place of yellow."""

PANEL_INCHES = (5.6, 3.8)
SCREEN_DPI = 120
_MAX_AXIS_RATIO = 1e3
"""The maximum ratio of the top of the y-axis to the largest measured error."""

_NORM_NAMES = {"sup": "sup norm", "span": "span", "rms": "root mean square over entries"}
_SUPERSCRIPTS = str.maketrans("-0123456789", "⁻⁰¹²³⁴⁵⁶⁷⁸⁹")
_CONFIDENCE = f"{1 - tags.DELTA:.0%}"
_BOUND_COLORS = (COLORS[1], COLORS[3], COLORS[4], "#882255", "#332288")
_CURVE_STYLES: dict[str, dict[str, Any]] = {
    tags.BEST_BOUND: {"label": f"best bound ({_CONFIDENCE})", "color": "0.8", "lw": 4.5},
    **{
        tags.BOUND + spec.name: {
            "label": f"{spec.title} ({_CONFIDENCE})" if spec.is_high_probability else spec.title,
            "color": color,
        }
        for spec, color in zip(BOUNDS.values(), cycle(_BOUND_COLORS))
    },
    tags.CERTIFICATE: {"label": f"certificate ({_CONFIDENCE})", "color": COLORS[2]},
    tags.FORECAST: {"label": "forecast (an estimate)", "color": COLORS[6], "ls": "--", "lw": 1.1},
    tags.ERROR: {"label": "error to the fixed point", "color": COLORS[0], "lw": 2.0},
    tags.TRUE_ERROR: {"label": "error to the true values", "color": COLORS[5], "lw": 2.0},
    tags.RESIDUAL: {"label": "residual", "color": COLORS[7], "ls": "-."},
    tags.BIAS: {"label": "bias of the fixed point", "color": COLORS[7], "ls": ":"},
    tags.VALUE_CHANGE: {"label": "change between logged steps", "color": COLORS[7]},
}


class NotebookFigure(Figure):
    """A figure that Jupyter displays even if pyplot's inline backend is not active."""

    def _repr_png_(self) -> bytes:
        return render_png(self)


def render_png(figure: Figure) -> bytes:
    """Return `figure` as PNG bytes, at screen resolution."""
    png = io.BytesIO()
    figure.savefig(png, format="png", dpi=SCREEN_DPI, pil_kwargs={"compress_level": 3})
    return png.getvalue()


class _PlainTextLogFormatter(LogFormatterSciNotation):
    """Formats ticks as plain text, because mathtext starts slowly and leaks stack frames."""

    def __call__(self, x: float, pos: int | None = None) -> str:
        if not super().__call__(x, pos):
            return ""
        digits, exponent = f"{x:.5e}".split("e")
        if float(digits) != 1 and abs(int(exponent)) < 4:
            return f"{x:g}"  # Such ticks come with a narrow range, and would not fit the margin.
        factor = "" if float(digits) == 1 else f"{float(digits):g}×"
        return f"{factor}10{str(int(exponent)).translate(_SUPERSCRIPTS)}"


def append_norm_name(label: str, norm: str | None) -> str:
    """Return `label` followed by the name of `norm`, unless `norm` is None."""
    return label if norm is None else f"{label} ({_NORM_NAMES.get(norm, norm)})"


def escape_label(text: str) -> str:
    """Escape `text` so that matplotlib neither parses it as mathtext nor omits it from a legend."""
    return (" " if text.startswith("_") else "") + text.replace("$", r"\$")


def create_figure(
    rows: int = 1, columns: int = 1, size: tuple[float, float] | None = None, **subplots: Any
) -> tuple[Figure, Any]:
    """Create a styled figure of `size` inches. Return it and the result of `Figure.subplots`."""
    size = size or (PANEL_INCHES[0] * columns, PANEL_INCHES[1] * rows)
    figure = NotebookFigure(figsize=size, dpi=150, layout="constrained")
    panels = figure.subplots(rows, columns, **subplots)
    for axes in figure.axes:
        axes.set_prop_cycle(color=COLORS * 3, linestyle=np.repeat(["-", "--", ":"], len(COLORS)))
        axes.spines[["top", "right"]].set_visible(False)
        axes.grid(color="0.9", linewidth=0.6)
        axes.set_axisbelow(True)
        axes.tick_params(labelsize=9)
    return figure, panels


def plot_metric(
    axes: Axes, history: History, tag: str, label: str | None = None, **style: Any
) -> Line2D | None:
    """Plot the column `tag` and its band against steps. Return None if no point is visible."""
    steps, values = np.asarray(history[tags.STEP]), np.asarray(history.get(tag, np.nan))
    is_visible = np.isfinite(values) & (np.abs(values) < 1e200)  # Axis margins overflow above.
    if (informative_tag := tags.get_informative_tag(tag)) and informative_tag in history:
        is_visible = is_visible & (np.asarray(history[informative_tag]) != 0)
    if axes.get_xscale() == "log":
        is_visible = is_visible & (steps > 0)
    if axes.get_yscale() == "log":
        is_visible = is_visible & (values > 0)
    if not is_visible.any():
        return None
    if is_visible.sum() == 1:
        style.setdefault("marker", "o")
    (line,) = axes.plot(
        steps[is_visible], values[is_visible], label=label and escape_label(label), **style
    )
    if tag + tags.LOW in history:
        low, high = (
            np.asarray(history[tag + suffix])[is_visible] for suffix in (tags.LOW, tags.HIGH)
        )
        axes.fill_between(
            steps[is_visible], low, high, color=line.get_color(), alpha=0.2, linewidth=0
        )
    return line


def plot_error(axes: Axes, history: History, norm: str | None = None) -> None:
    """Plot the error in `history`, its band, bounds, forecast and certificate on log-log `axes`."""
    axes.set(xscale="log", yscale="log", xlabel="steps", ylabel=append_norm_name("error", norm))
    hidden_tags = set()
    if tags.ERROR in history or tags.TRUE_ERROR in history:
        hidden_tags.add(tags.VALUE_CHANGE)
    if tags.ERROR in history and not np.any(np.asarray(history.get(tags.BIAS, 0.0)) > 0):
        hidden_tags.add(tags.TRUE_ERROR)
    lines = {
        tag: line
        for tag, style in _CURVE_STYLES.items()
        if tag not in hidden_tags and (line := plot_metric(axes, history, tag, **style))
    }
    if lines:
        _clip_y_axis(axes, lines)
        add_legend(axes)


def _clip_y_axis(axes: Axes, lines: Mapping[str, Line2D]) -> None:
    """Clip the y-axis of `axes` at `_MAX_AXIS_RATIO` times the error; label `lines` above it."""
    y_values = {tag: np.asarray(line.get_ydata()) for tag, line in lines.items()}
    max_errors = [values.max() for tag, values in y_values.items() if tag.startswith("error/")]
    if not max_errors or axes.dataLim.y1 <= _MAX_AXIS_RATIO * max(max_errors):
        return
    y_max = _MAX_AXIS_RATIO * max(max_errors)
    axes.set_ylim(min(values.min() for values in y_values.values()) / 2, y_max)
    for tag, values in y_values.items():
        if values.min() > y_max:
            lines[tag].set_label(f"{lines[tag].get_label()}: above {values.min():.0e}")


def add_legend(axes: Axes) -> None:
    """Add a legend to `axes` and remove dense minor ticks. Call this after plotting every curve."""
    # Over many decades, minor ticks are unreadable and dominate the rendering time.
    for axis in (axes.xaxis, axes.yaxis):
        low, high = axis.get_view_interval()
        if axis.get_scale() == "log" and high > 100 * low:
            axis.set_minor_locator(NullLocator())
    axes.legend(fontsize=8, framealpha=0.85, edgecolor="none")


def error_figure(history: History, title: str = "", norm: str | None = None) -> Figure:
    """Plot a run's error, bounds, forecast and certificate on log-log axes.

    Args:
        history: Columns by tag, such as `agent.history`.
        title: The figure's title, which is shown literally.
        norm: The norm of the errors ("sup", "span" or "rms"), for the y-axis label.

    Returns:
        A matplotlib figure with one panel.

    Raises:
        KeyError: If `history` has no "step" column.
    """
    figure, axes = create_figure()
    # Fixed margins fit all logarithmic labels, and avoid the layout engine's second rendering pass.
    figure.set_layout_engine(None)
    figure.subplots_adjust(left=0.16, right=0.97, bottom=0.13, top=0.92)
    plot_error(axes, history, norm)
    for axis in (axes.xaxis, axes.yaxis):
        axis.set_major_formatter(_PlainTextLogFormatter())
        axis.set_minor_formatter(_PlainTextLogFormatter())
    axes.set_title(escape_label(title), fontsize=10)
    return figure


def save_figure(
    figure: Figure, stem: str | os.PathLike[str], formats: Sequence[str] = ("png", "pdf")
) -> list[Path]:
    """Save `figure` once in each format, creating parent directories as needed.

    Args:
        figure: A matplotlib figure.
        stem: The output path without an extension.
        formats: The file extensions.

    Returns:
        The paths of the files.

    Raises:
        OSError: If a file cannot be written.
    """
    paths = [Path(f"{os.fspath(stem)}.{extension}") for extension in formats]
    for path in paths:
        path.parent.mkdir(parents=True, exist_ok=True)
        figure.savefig(path)
    return paths
