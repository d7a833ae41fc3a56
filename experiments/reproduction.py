"""Shared code of the numbered scripts: their command line, and curves with 95% intervals.

Each script defines `collect_data(...)`, whose defaults are the full size,
`summarize_results(data)`, which returns numbers by name, and `draw_figure(data)`.
"""

import argparse
from pathlib import Path

import numpy as np

from sa_rl.experiment import compute_mean_band, fit_slope
from sa_rl.tracking.directories import new_run_directory
from sa_rl.tracking.figures import add_legend, create_figure, save_figure

PANEL_INCHES = (3.9, 3.4)
SLOPE_SPAN = 30
"""A slope is fitted from the last step divided by this, to the last step."""
FORECAST_STYLE = {"ls": "--", "lw": 1.1}
BOUND_STYLE = {"ls": ":", "lw": 1.4}


def run_experiment(name, collect_data, summarize_results, draw_figure):
    parser = argparse.ArgumentParser(description=f"Write {name}.png, .pdf and .txt.")
    parser.add_argument(
        "output_directory", nargs="?", type=Path, help=f"by default a new runs/{name}_N"
    )
    output_directory = parser.parse_args().output_directory
    data = collect_data()
    text = "".join(f"{label}: {number:.3g}\n" for label, number in summarize_results(data).items())
    print(text, end="")
    output_directory = output_directory or new_run_directory("runs", name)
    save_figure(draw_figure(data), output_directory / name)
    (output_directory / f"{name}.txt").write_text(text, encoding="utf-8")
    print(f"Wrote {output_directory / name}.png, .pdf and .txt")


def create_panels(*titles, **axis_settings):
    """Create a row of lettered panels, and apply `axis_settings` to each."""
    size = PANEL_INCHES[0] * len(titles), PANEL_INCHES[1]
    figure, panels = create_figure(1, len(titles), size)
    for letter, title, axes in zip("abcd", titles, panels, strict=False):
        axes.set_title(f"({letter}) {title}", fontsize=10, loc="left")
        axes.set(**axis_settings)
    return figure, panels


def place_legend(axes, **placement):
    add_legend(axes)
    axes.legend(fontsize=8, framealpha=0.85, edgecolor="none", **placement)


def set_tick_labels(axis, numbers, positions=None):
    """Label ticks with decimal numbers, for a logarithmic axis that spans few decades."""
    axis.set_ticks(
        numbers if positions is None else positions, [f"{number:g}" for number in numbers]
    )
    axis.set_ticks([], minor=True)


def add_legend_entry(axes, label, **style):
    """Add a legend entry for a line style that curves of several colors share."""
    axes.plot([], [], label=label, **{"color": "0.3", **style})


def plot_curve(axes, x, runs, label=None, *, rms=True, **style):
    """Plot the root mean square or mean of `runs` with its confidence band. Return its color."""
    center, margin = compute_mean_band(runs, rms=rms)
    (line,) = axes.plot(x, center, label=label, **style)
    axes.fill_between(x, center - margin, center + margin, color=line.get_color(), alpha=0.2, lw=0)
    return line.get_color()


def plot_points(axes, x, runs, label=None, *, rms=True, **style):
    """Plot the root mean square or mean of `runs` with error bars. Return its color."""
    style = {"marker": "o", "ms": 3.5, "ls": "none", "elinewidth": 1, **style}
    return axes.errorbar(x, *compute_mean_band(runs, rms=rms), label=label, **style)[0].get_color()


def fit_final_slope(steps, errors):
    """Fit the log-log slope of the root mean square of `errors` over the last steps."""
    is_final = steps >= steps[-1] / SLOPE_SPAN
    return fit_slope(steps[is_final], errors[:, is_final], rms=True)


def build_geometric_steps(first, last, per_decade=8):
    count = round(per_decade * np.log10(last / first)) + 1
    return np.unique(np.geomspace(first, last, count).round().astype(np.int64))


def record_error_curves(agent, steps, measure=lambda agent: agent.errors()):
    """Train `agent`, and return `measure(agent)` at each of `steps`, stacked along axis 1."""
    columns = []
    for step in steps:
        agent.learn(int(step) - agent.num_timesteps, progress_bar=False)
        columns.append(measure(agent))
    return np.stack(columns, axis=1)
