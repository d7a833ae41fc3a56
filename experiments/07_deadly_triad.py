"""The deadly triad, and its stabilization by a target network with truncation.

There are two states, and action i leads to state i. The rewards, and the one feature, are 1, 2, 2
and 4, so that no value exceeds 40 at γ = 0.9.
"""

import math

import numpy as np
from reproduction import (
    build_geometric_steps,
    create_panels,
    place_legend,
    plot_curve,
    run_experiment,
)

import sa_rl
from sa_rl.agents import QLearning
from sa_rl.experiment import estimate_mean
from sa_rl.tracking.figures import COLORS

REWARDS = np.array([[1.0, 2.0], [2.0, 4.0]])
GAMMA, STEPSIZE, MAX_VALUE = 0.9, 0.001, 40.0
DIVERGENCE_THRESHOLD = 1e7
"""A run stops here, long before it overflows."""

LINEAR = {"features": REWARDS.reshape(-1, 1)}
TRIAD = LINEAR | {"stable": False}
ABLATIONS = {
    "plain": TRIAD,
    "a table, no features": {},
    "no bootstrapping (γ = 0)": TRIAD | {"gamma": 0.0},
    "behavior 90% optimal": TRIAD | {"behavior": [[0.1, 0.9], [0.1, 0.9]]},
}
STABILIZERS = {
    "plain": TRIAD,
    "target network alone": LINEAR | {"target_every": 1000, "clip": math.inf},
    "target and truncation": LINEAR | {"target_every": 1000, "clip": MAX_VALUE},
    "truncation alone": LINEAR | {"target_every": 1, "clip": MAX_VALUE},
}


def collect_data(total_timesteps=10**6, n_runs=32):
    mdp = sa_rl.FiniteMDP.from_arrays(np.tile(np.eye(2), (2, 1, 1)), REWARDS, layout="sas")
    shared_settings, data = {"gamma": GAMMA, "stepsize": STEPSIZE, "n_runs": n_runs, "seed": 0}, {}
    for label, settings in (ABLATIONS | STABILIZERS).items():
        agent, sizes = QLearning(mdp, **shared_settings | settings), {}
        for step in build_geometric_steps(100, total_timesteps, per_decade=16):
            agent.learn(int(step) - agent.num_timesteps)
            sizes[step] = np.abs(agent.all_values).max(axis=(1, 2))
            if sizes[step].min() > DIVERGENCE_THRESHOLD:
                break
        data[label] = {"steps": list(sizes), "sizes": np.transpose(list(sizes.values()))}
        if (
            agent.num_timesteps == total_timesteps
            and sizes[total_timesteps].max() < DIVERGENCE_THRESHOLD
        ):
            data[label] |= {"weights": agent.all_weights[:, -1], "errors": agent.errors(to="true")}
    return data


def summarize_results(data):
    summary = {}
    for label, run in data.items():
        if "weights" in run:
            summary[f"last weight, {label}"] = estimate_mean(run["weights"])
            summary[f"error to Q*, {label}"] = estimate_mean(run["errors"], rms=True)
        else:
            summary[f"steps to pass {DIVERGENCE_THRESHOLD:.0e}, {label}"] = run["steps"][-1]
    return summary


def draw_figure(data):
    titles = "removing one of the three", "keeping all three"
    figure, panels = create_panels(
        *titles, xscale="log", yscale="log", xlabel="steps", ylim=(0.3, 1e6)
    )
    for axes, group, colors in zip(
        panels, (ABLATIONS, STABILIZERS), (COLORS[3:6], COLORS[:3]), strict=True
    ):
        for label, color, line_style in zip(
            group, ("k", *colors), ("-", "-", "-", "--"), strict=True
        ):
            run = data[label]
            plot_curve(
                axes, run["steps"], run["sizes"], label, rms=False, color=color, ls=line_style
            )
        axes.axhline(MAX_VALUE, color="0.4", ls=":", lw=1, label="largest true value")
        place_legend(axes, loc="upper center", bbox_to_anchor=(0.5, -0.2), ncols=2, columnspacing=1)
    panels[0].set_ylabel("largest |Q|")
    figure.set_figheight(3.9)
    return figure


if __name__ == "__main__":
    run_experiment("deadly-triad", collect_data, summarize_results, draw_figure)
