"""The efficiency of bootstrapping: n-step TD and TD(λ) on the 19-state random walk, with γ = 1."""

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
from sa_rl.agents import NStepTD, TDLambda
from sa_rl.experiment import compute_mean_band, estimate_mean

STEPS = 20_000
STEPSIZES = (0.01, 0.03, 0.1)
FAMILIES = {
    "n": (NStepTD, (1, 2, 4, 8, 16, 32, 64)),
    "lam": (TDLambda, (0.0, 0.5, 0.75, 0.875, 0.94, 0.97, 0.985)),
}


def collect_data(n_runs=400, stepsizes=STEPSIZES):
    """Return the errors (runs, settings) and their forecasts, for each family and stepsize."""
    walk, data = sa_rl.envs.random_walk(), {}
    for name, (agent_class, settings) in FAMILIES.items():
        for alpha in stepsizes:
            shared_settings = {"gamma": 1.0, "stepsize": alpha, "n_runs": n_runs, "seed": 0}
            agents = [
                agent_class(walk, **{name: setting}, **shared_settings).learn(STEPS)
                for setting in settings
            ]
            errors = np.transpose([agent.errors("rms") for agent in agents])
            data[name, alpha] = errors, np.array([agent.forecast(norm="rms") for agent in agents])
    return data


def summarize_results(data):
    summary = {}
    for (name, alpha), (errors, forecast) in data.items():
        settings, (error, _) = FAMILIES[name][1], compute_mean_band(errors, rms=True)
        best, suffix = error.argmin(), f"α = {alpha}"
        summary[f"best {name}, {suffix}"] = settings[best]
        summary[f"best {name} by the forecast, {suffix}"] = settings[forecast.argmin()]
        for index in sorted({0, best, len(settings) - 1}):
            label = f"error, {name} = {settings[index]}, {suffix}"
            summary[label] = estimate_mean(errors[:, index], rms=True)
        summary[f"minimum forecast / error over {name}, {suffix}"] = (forecast / error).min()
        summary[f"maximum forecast / error over {name}, {suffix}"] = (forecast / error).max()
    return summary


def draw_figure(data):
    figure, panels = create_panels(
        "n-step TD", "TD(λ)", xscale="log", yscale="log", ylim=(0.03, 0.6)
    )
    for axes, (name, (_, settings)) in zip(panels, FAMILIES.items(), strict=True):
        horizons = np.array(settings) if name == "n" else 1 / (1 - np.array(settings))
        for (family, alpha), (errors, forecast) in data.items():
            if family == name:
                color = plot_points(axes, horizons, errors, f"α = {alpha}")
                axes.plot(horizons, forecast, color=color, **FORECAST_STYLE)
        add_legend_entry(axes, "forecast", **FORECAST_STYLE)
        place_legend(axes, loc="lower right", ncols=2)
        set_tick_labels(axes.xaxis, settings, positions=horizons)
        set_tick_labels(axes.yaxis, (0.05, 0.1, 0.2, 0.5))
    panels[0].set(xlabel="n", ylabel=f"RMS error after {STEPS:,} steps")
    panels[1].set(xlabel="λ, spaced by 1/(1 − λ)")
    return figure


if __name__ == "__main__":
    run_experiment("bootstrapping", collect_data, summarize_results, draw_figure)
