"""Q-learning: the measured error, every bound, the forecast and the certificate.

The samples come in sweeps over all pairs, the one setting in which a single run with a falling
stepsize meets the conditions of all three bounds.
"""

import numpy as np
from reproduction import (
    build_geometric_steps,
    fit_final_slope,
    plot_curve,
    record_error_curves,
    run_experiment,
)

import sa_rl
from sa_rl.agents import QLearning
from sa_rl.experiment import estimate_mean
from sa_rl.tracking.figures import COLORS, create_figure

GAMMA, DELTA = 0.9, 0.05
STEPSIZE = sa_rl.Polynomial(20, 20, 1)
FIRST_STEP, HORIZON = 100, 1e12
ERROR_COLOR, CERTIFICATE_COLOR = COLORS[0], COLORS[2]
BOUNDS = {
    "tail": ("tail bound (95%)", COLORS[3]),
    "lyapunov": ("mean-square bound", COLORS[1]),
    "visit": ("visit bound (95%)", COLORS[4]),
}


def collect_data(total_timesteps=10**9, n_runs=8):
    agent = QLearning(
        sa_rl.envs.garnet(10, 3, 3, seed=0),
        gamma=GAMMA,
        sampling="synchronous",
        stepsize=STEPSIZE,
        n_runs=n_runs,
        seed=0,
    )
    steps, predicted_steps = (
        build_geometric_steps(FIRST_STEP, total_timesteps),
        build_geometric_steps(FIRST_STEP, HORIZON),
    )
    rows = record_error_curves(
        agent, steps, lambda agent: [*agent.errors(), agent.certify(DELTA).error]
    )
    predictions = {
        kind: bound.value for kind, bound in agent.bounds(predicted_steps, DELTA).items()
    }
    return {
        "steps": steps,
        "errors": rows[:-1],
        "certificate": rows[-1],
        "predicted_steps": predicted_steps,
        "predictions": predictions | {"forecast": agent.forecast(predicted_steps)},
    }


def summarize_results(data):
    steps, errors = data["steps"], data["errors"]
    error = estimate_mean(errors[:, -1], rms=True)
    summary = {"error": error, "slope": fit_final_slope(steps, errors)}
    summary["certificate / first run's error"] = data["certificate"][-1] / errors[0, -1]
    summary["certificate / error"] = data["certificate"][-1] / error.value
    for name, values in data["predictions"].items():
        summary[f"{name} / error"] = (
            np.interp(steps[-1], data["predicted_steps"], values) / error.value
        )
        summary[f"{name} at {HORIZON:.0e}"] = values[-1]
    return summary


def draw_figure(data):
    figure, axes = create_figure(size=(7.6, 4.4))
    steps, predicted_steps, predictions = (
        data["steps"],
        data["predicted_steps"],
        data["predictions"],
    )
    for kind, (label, color) in BOUNDS.items():
        axes.plot(predicted_steps, predictions[kind], color=color, lw=1.6, label=label)
    axes.plot(
        predicted_steps,
        predictions["forecast"],
        "k--",
        lw=1.1,
        label="forecast (an estimate)",
        zorder=3,
    )
    axes.plot(
        steps, data["certificate"], color=CERTIFICATE_COLOR, lw=1.6, label="certificate (95%)"
    )
    label = f"measured error ({len(data['errors'])} runs)"
    plot_curve(axes, steps, data["errors"], label, color=ERROR_COLOR, lw=2.4)
    axes.set(xscale="log", yscale="log", xlim=(FIRST_STEP, HORIZON), xlabel="samples")
    axes.set_ylabel(r"error $\|Q - Q^*\|_\infty$")
    axes.set_title(f"Q-learning on a random MDP: 10 states, 3 actions, γ = {GAMMA}", fontsize=11)
    axes.minorticks_off()
    style = {"fontsize": 9, "title_fontsize": 9, "alignment": "left", "edgecolor": "none"}
    lines = list(axes.lines)
    first_legend = axes.legend(
        handles=lines[:4], title="Before training", loc="upper right", **style
    )
    axes.add_artist(first_legend)
    axes.legend(handles=lines[4:], title="From the runs", loc="lower left", **style)
    return figure


if __name__ == "__main__":
    run_experiment("q-learning", collect_data, summarize_results, draw_figure)
