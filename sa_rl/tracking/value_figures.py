"""Matplotlib figures of values and policies: heat maps on a grid, otherwise lines or bars."""

from collections.abc import Hashable, Sequence
from typing import Any

import numpy as np
from matplotlib import colormaps
from matplotlib.axes import Axes
from matplotlib.axis import Axis
from matplotlib.figure import Figure
from matplotlib.ticker import MaxNLocator

from sa_rl._util.types import Floats
from sa_rl.mdp.labeled_results import build_label_array
from sa_rl.mdp.state_grid import StateGrid
from sa_rl.tracking.figures import COLORS, PANEL_INCHES, create_figure, escape_label
from sa_rl.tracking.value_map import ValueMap

_MAX_BAR_COUNT, _MAX_ARROW_CELL_COUNT, _MAX_TICK_COUNT, _MAX_LABEL_LENGTH = 40, 2500, 12, 14
_MAX_TICK_CHARACTERS = 50  # Longer labels on the x-axis are rotated.
_INACTIVE_COLOR = "0.88"


def build_values_figure(value_map: ValueMap) -> Figure:
    """Plot the state values of `value_map`, with the policy's arrows on a gridworld."""
    figure, axes = create_figure()
    _plot_values(axes, value_map)
    axes.set_title(escape_label(f"{value_map.title}: values"), fontsize=10)
    return figure


def build_policy_figure(value_map: ValueMap) -> Figure:
    """Plot the policy of `value_map`, as arrows over the values on a gridworld."""
    figure, axes = create_figure()
    (_plot_values if _has_arrows(value_map) else _plot_policy)(axes, value_map)
    axes.set_title(escape_label(f"{value_map.title}: policy"), fontsize=10)
    return figure


def build_logged_figure(value_map: ValueMap) -> Figure:
    """Plot the values and the policy of `value_map` in one figure, for TensorBoard.

    Fixed margins avoid a second rendering pass.
    """
    panel_count = 1 if _has_arrows(value_map) else 2
    figure, _ = create_figure(panel_count, size=(PANEL_INCHES[0], 1 + 2.6 * panel_count))
    figure.set_layout_engine(None)
    figure.subplots_adjust(left=0.16, right=0.9, bottom=0.15, top=0.92, hspace=0.45)
    for axes, plot in zip(list(figure.axes), (_plot_values, _plot_policy), strict=False):
        plot(axes, value_map)
    figure.axes[0].set_title(escape_label(f"{value_map.title}: values and policy"), fontsize=10)
    return figure


def _has_arrows(value_map: ValueMap) -> bool:
    grid = value_map.grid
    is_gridworld = grid is not None and grid.directions is not None
    return is_gridworld and len(value_map.values) <= _MAX_ARROW_CELL_COUNT


def _plot_values(axes: Axes, value_map: ValueMap) -> None:
    values, grid = value_map.values, value_map.grid
    values = np.where(value_map.is_active & (np.abs(values) < 1e200), values, np.nan)
    if grid is not None:
        image = _plot_heat_map(axes, grid, values, colormaps["viridis"])
        _add_color_bar(axes, image).set_label("value")
        if _has_arrows(value_map):
            _plot_arrows(axes, value_map, grid)
        return
    if len(values) <= _MAX_BAR_COUNT:
        axes.bar(np.arange(len(values)), values, color=COLORS[0])
    else:
        axes.plot(values, marker="." if np.isnan(values).any() else "", markersize=3, linewidth=1)
    axes.set(xlabel="state", ylabel="value")
    _label_ticks(axes.xaxis, value_map.state_labels, len(values))


def _plot_policy(axes: Axes, value_map: ValueMap) -> None:
    policy, grid = value_map.policy * value_map.is_active[:, None], value_map.grid
    state_count, action_count = policy.shape
    actions = np.where(policy.any(axis=1), policy.argmax(axis=1), np.nan)
    is_stochastic = (np.count_nonzero(policy, axis=1) > 1).any()
    if grid is not None:
        palette = colormaps["cividis"].resampled(max(action_count, 2))
        image = _plot_heat_map(axes, grid, actions, palette)
        image.set_clim(-0.5, action_count - 0.5)
        color_bar = _add_color_bar(axes, image)
        color_bar.set_label("most probable action" if is_stochastic else "action")
        _label_ticks(color_bar.ax.yaxis, value_map.action_labels, action_count)
        return
    if is_stochastic:
        image = axes.imshow(policy.T, cmap="Blues", vmin=0, vmax=1, aspect="auto", origin="lower")
        _add_color_bar(axes, image).set_label("probability")
        axes.grid(False)
    else:
        axes.plot(actions, "o", markersize=5 if state_count <= _MAX_BAR_COUNT else 2)
    axes.set(xlabel="state", ylabel="action", ylim=(-0.5, action_count - 0.5))
    _label_ticks(axes.xaxis, value_map.state_labels, state_count)
    _label_ticks(axes.yaxis, value_map.action_labels, action_count)


def _plot_heat_map(axes: Axes, grid: StateGrid, values: Floats, palette: Any) -> Any:
    table = np.full((len(grid.row_labels), len(grid.column_labels)), np.nan)
    table[tuple(grid.cells.T)] = values
    is_gridworld = grid.directions is not None
    image = axes.imshow(
        table,
        cmap=palette.with_extremes(bad=_INACTIVE_COLOR),
        origin="upper" if is_gridworld else "lower",
        aspect="equal" if is_gridworld else "auto",
        interpolation="nearest",
    )
    axes.grid(False)
    axes.set_xlabel("column" if is_gridworld else "state[1]")
    axes.set_ylabel("row" if is_gridworld else "state[0]")
    _label_ticks(axes.xaxis, grid.column_labels, table.shape[1])
    _label_ticks(axes.yaxis, grid.row_labels, table.shape[0])
    return image


def _plot_arrows(axes: Axes, value_map: ValueMap, grid: Any) -> None:
    """Draw the policy of `value_map` on `axes`, as arrows from the cell centers of `grid`.

    An arrow's length increases with the probability of its action.
    """
    states, actions = np.nonzero(value_map.policy * value_map.is_active[:, None])
    probabilities = value_map.policy[states, actions]
    arrows = grid.directions[actions] * 0.55 * np.sqrt(probabilities)[:, None]
    tails = grid.cells[states] - arrows / 2 * (probabilities == 1)[:, None]
    axes.quiver(
        *tails.T[::-1],
        *arrows.T[::-1],
        angles="xy",
        scale_units="xy",
        scale=1,
        units="xy",
        width=0.06,
        headwidth=4,
        headlength=4,
        headaxislength=3.6,
        color="white",
        edgecolor="black",
        linewidth=0.4,
    )


def _add_color_bar(axes: Axes, image: Any) -> Any:
    color_bar = axes.figure.colorbar(image, cax=axes.inset_axes((1.02, 0, 0.03, 1)))
    color_bar.ax.tick_params(labelsize=8)
    return color_bar


def _label_ticks(axis: Axis, labels: Sequence[Hashable], count: int) -> None:
    ticks = np.arange(count)
    if count > _MAX_TICK_COUNT:
        ticks = np.asarray(MaxNLocator(_MAX_TICK_COUNT, integer=True).tick_values(0, count - 1))
        ticks = ticks[(ticks >= 0) & (ticks < count)].astype(np.int64)
    texts = [str(label) for label in build_label_array(labels, count)[ticks]]
    texts = [text[:_MAX_LABEL_LENGTH] + "…" * (len(text) > _MAX_LABEL_LENGTH) for text in texts]
    is_crowded = (
        getattr(axis, "axis_name", "") == "x" and len("".join(texts)) > _MAX_TICK_CHARACTERS
    )
    style: dict[str, Any] = {"rotation": 30, "ha": "right"} if is_crowded else {}
    axis.set_ticks(ticks, list(map(escape_label, texts)), **style)
