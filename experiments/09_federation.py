"""The linear speed-up of N federated agents, and the cost of averaging rarely.

The shop is the custom environment in envs/. Mellowmax is the custom algorithm in agents/, which
federates with no code of its own.
"""

from pathlib import Path

import numpy as np
from reproduction import (
    FORECAST_STYLE,
    add_legend_entry,
    create_panels,
    place_legend,
    plot_points,
    run_experiment,
    set_tick_labels,
)

import sa_rl
from sa_rl.tracking import tags

ROOT = Path(__file__).resolve().parents[1]
SHOP = {
    "env": f"{ROOT / 'envs' / 'inventory.py'}:Inventory",
    "options": {"capacity": 3, "max_order": 3, "mean_demand": 1.5, "delivery_cost": 1.0},
}
ALGORITHMS = {
    "Q-learning": {"agent": "QLearning"},
    "Mellowmax": {"agent": f"{ROOT / 'agents' / 'mellowmax.py'}:MellowmaxQLearning", "beta": 0.5},
    "TD(0)": {"agent": "NStepTD"},
}
GAMMA, STEPSIZE, STEPS = 0.9, 0.1, 20_000
AGENT_COUNTS = (1, 2, 4, 8, 16, 32, 64)
PERIODS = (1, 3, 10, 30, 100, 300, 1000, 10_000)
SIZE, PERIOD = "federation.n_agents", "federation.sync_every"


def collect_data(n_runs=32, agent_counts=AGENT_COUNTS, periods=PERIODS, labels=tuple(ALGORITHMS)):
    def run_sweep(grid):
        return sa_rl.compare(
            {label: ALGORITHMS[label] for label in labels},
            STEPS,
            environments={"shop": SHOP},
            federation={"n_agents": agent_counts[-1], "sync_every": 1},
            grid=grid,
            steps_per_agent=True,
            metric=tags.ERROR,
            log_at=[STEPS],
            gamma=GAMMA,
            stepsize=STEPSIZE,
            n_runs=n_runs,
        )

    grids = {SIZE: list(agent_counts), PERIOD: list(periods)}
    return {"labels": labels} | {name: run_sweep({name: grids[name]}) for name in grids}


def get_final_errors(data, setting, label):
    """Return the values of `setting`, and each run's final error at each value."""
    results = data[setting].select(algorithm=label).values()
    errors = np.transpose([result.runs()[:, -1] for result in results])
    return [result.parameters[setting] for result in results], errors


def summarize_results(data):
    summary = {}
    for label in data["labels"]:
        summary[f"slope against N, {label}"] = data[SIZE].select(algorithm=label).slope(SIZE)
        for result in data[PERIOD].select(algorithm=label).values():
            summary[f"error at K = {result.parameters[PERIOD]}, {label}"] = result.final()
    return summary


def draw_figure(data):
    titles = "averaging at every step", f"{AGENT_COUNTS[-1]} agents"
    figure, (count_axes, period_axes) = create_panels(
        *titles, xscale="log", yscale="log", ylim=(0.1, 3.5)
    )
    for label in data["labels"]:
        sizes, errors = get_final_errors(data, SIZE, label)
        results = data[SIZE].select(algorithm=label).values()
        forecasts = [result.last(tags.FORECAST) for result in results]
        color = plot_points(count_axes, sizes, errors, label)
        count_axes.plot(sizes, forecasts, color=color, **FORECAST_STYLE)
        plot_points(period_axes, *get_final_errors(data, PERIOD, label), label, ls="-")
    add_legend_entry(count_axes, "forecast", **FORECAST_STYLE)
    count_axes.set(xlabel="agents N", ylabel=f"error after {STEPS:,} steps each")
    period_axes.set(xlabel="steps between averages K")
    place_legend(count_axes, loc="upper right")
    place_legend(period_axes, loc="upper left")
    set_tick_labels(count_axes.xaxis, AGENT_COUNTS)
    for axes in count_axes, period_axes:
        set_tick_labels(axes.yaxis, (0.1, 0.2, 0.5, 1, 2))
    return figure


if __name__ == "__main__":
    run_experiment("federation", collect_data, summarize_results, draw_figure)
