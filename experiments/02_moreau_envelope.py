"""The Moreau envelope of the sup norm: its level sets, and its drift along Q-learning runs.

The runs start with one state overvalued, to which every state can move. The error spreads before it
fades, so that its Euclidean norm is no Lyapunov function.
"""

import numpy as np
from reproduction import (
    add_legend_entry,
    create_panels,
    place_legend,
    record_error_curves,
    run_experiment,
)

import sa_rl
from sa_rl.agents import QLearning
from sa_rl.sa import MoreauEnvelope, QuadraticFunction
from sa_rl.tracking.figures import COLORS

GAMMA, STEPSIZE, INITIAL_ERROR = 0.9, 0.01, 10.0
ENVELOPE = MoreauEnvelope(theta=0.15, p=8)
PLOTTED_ENVELOPES = (MoreauEnvelope(0.2), MoreauEnvelope(1.0), MoreauEnvelope(5.0))
NAMES = {"envelope": "Moreau envelope", "Euclidean": "½‖e‖₂²"}
PLOTTED_RUN_COUNT = 8


def collect_data(n_sweeps=8000, n_runs=32):
    mdp = sa_rl.envs.forest(n_states=20)
    initial = sa_rl.solve(mdp, GAMMA).q.copy()
    initial[0] += INITIAL_ERROR
    agent = QLearning(
        mdp,
        gamma=GAMMA,
        sampling="synchronous",
        stepsize=STEPSIZE,
        initial=initial,
        n_runs=n_runs,
        seed=0,
    )
    operator, sweeps = agent.operator, np.unique(np.geomspace(1, n_sweeps, 100).round())
    x = record_error_curves(
        agent,
        sweeps * operator.samples_per_update,
        lambda agent: operator.extract_coordinates(agent.all_weights),
    )
    errors, mean_update = x - operator.root, operator.mean(x)
    functions = {"envelope": ENVELOPE, "Euclidean": QuadraticFunction(np.eye(operator.dimension))}
    data = {"sweeps": sweeps, "level": {}, "drift": {}}
    for name, function in functions.items():
        level = function.value(errors)
        data["level"][name] = level / function.value(agent.start - operator.root)
        data["drift"][name] = np.sum(function.gradient(errors) * mean_update, axis=-1) / (2 * level)
    return data | {"rate": ENVELOPE.geometry(operator.dimension, operator.contraction_gap).rate}


def summarize_results(data):
    summary = {"proven drift": -data["rate"], "points": data["drift"]["envelope"].size}
    for name, drift in data["drift"].items():
        summary[f"largest drift, {name}"] = drift.max()
        summary[f"largest level, {name}"] = data["level"][name].max()
    return summary


def draw_figure(data):
    figure, (plane, levels, drifts) = create_panels(
        "level sets M = ½, for p = 2", "M along Q-learning runs", "its drift at those iterates"
    )
    angle = np.linspace(0, 2 * np.pi, 721)
    circle = np.column_stack((np.cos(angle), np.sin(angle)))
    plane.plot(*circle.T / np.abs(circle).max(axis=1), color="black", label="½‖e‖$_∞^2$")
    for envelope, color in zip(PLOTTED_ENVELOPES, COLORS[2:], strict=False):
        level_set = circle.T / np.sqrt(2 * envelope.value(circle))
        plane.plot(*level_set, color=color, label=f"θ = {envelope.theta:g}")
    plane.set(aspect="equal", xlabel="$e_1$", ylabel="$e_2$", xlim=(-2.7, 2.7), ylim=(-2.7, 3.9))
    place_legend(plane, loc="upper center", ncols=2)

    for (name, label), color in zip(NAMES.items(), COLORS, strict=False):
        for axes, runs in (levels, data["level"][name]), (drifts, data["drift"][name]):
            axes.plot(
                data["sweeps"], runs[:PLOTTED_RUN_COUNT].T, color=color, ls="-", lw=0.7, alpha=0.7
            )
            add_legend_entry(axes, label, color=color, ls="-")
    drifts.axhline(0, color="0.5", lw=0.8)
    drifts.axhline(-data["rate"], color="black", ls=":", label="−φ, the envelope's proven bound")
    drifts.set_ylim(-2.2, 1)
    levels.set(xscale="log", yscale="log", xlabel="sweeps k", ylabel="$M(e_k) / M(e_0)$")
    drifts.set(xscale="log", xlabel="sweeps k", ylabel="⟨∇M, Ḡ⟩ / 2M")
    place_legend(levels, loc="lower left")
    place_legend(drifts, loc="lower left")
    return figure


if __name__ == "__main__":
    run_experiment("moreau-envelope", collect_data, summarize_results, draw_figure)
