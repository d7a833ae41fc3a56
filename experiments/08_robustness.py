"""Robust against nominal policies: learn beside a row of holes, then make the floor slippery."""

import numpy as np
from reproduction import (
    build_geometric_steps,
    create_panels,
    fit_final_slope,
    place_legend,
    plot_curve,
    record_error_curves,
    run_experiment,
)

import sa_rl
from sa_rl.agents import QLearning, RobustQLearning
from sa_rl.experiment import estimate_mean

LAYOUT = ("......", "......", "......", "SHHHHG")
GAMMA, TRAINING_SLIP = 0.95, 0.02
SLIPS = (0.0, TRAINING_SLIP, 0.05, 0.1, 0.15, 0.2, 0.25, 0.3, 0.35, 0.4)
SETS = {
    "nominal": None,
    "KL 0.1": sa_rl.KullbackLeibler(0.1),
    "χ² 0.3": sa_rl.ChiSquare(0.3),
    "contamination 0.1": sa_rl.Contamination(0.1),
}


def build_gridworld(slip):
    return sa_rl.envs.gridworld(LAYOUT, slip=slip, rewards={"H": 0.0})


def collect_data(total_timesteps=10**7, n_runs=8, sets=SETS):
    steps, gridworlds = (
        build_geometric_steps(10**4, total_timesteps),
        [build_gridworld(slip) for slip in SLIPS],
    )
    shared_settings, agents = (
        {"gamma": GAMMA, "sampling": "synchronous", "n_runs": n_runs, "seed": 0},
        {},
    )
    for label, uncertainty in sets.items():
        agent_class, settings = (
            (RobustQLearning, {"uncertainty": uncertainty}) if uncertainty else (QLearning, {})
        )
        agent = agent_class(build_gridworld(TRAINING_SLIP), **settings, **shared_settings)
        errors = record_error_curves(agent, steps)
        returns = [
            [sa_rl.evaluate(shifted, policy, GAMMA).start_value for shifted in gridworlds]
            for policy in agent.all_policies
        ]
        agents[label] = {"errors": errors, "returns": np.array(returns)}
    optimal_returns = [sa_rl.solve(shifted, GAMMA).start_value for shifted in gridworlds]
    return {"steps": steps, "agents": agents, "best": optimal_returns}


def summarize_results(data):
    summary = {}
    for label, agent in data["agents"].items():
        summary[f"slope, {label}"] = fit_final_slope(data["steps"], agent["errors"])
        summary[f"error, {label}"] = estimate_mean(agent["errors"][:, -1], rms=True)
        for slip in TRAINING_SLIP, 0.3:
            returns = agent["returns"][:, SLIPS.index(slip)]
            summary[f"return at slip {slip}, {label}"] = estimate_mean(returns)
    return summary | {"best return at slip 0.3": data["best"][SLIPS.index(0.3)]}


def draw_figure(data):
    figure, (learning, shift) = create_panels(
        "learning the robust values", "the policies, after a shift"
    )
    for (label, agent), line_style in zip(
        data["agents"].items(), ("-", "-", "--", "--"), strict=False
    ):
        plot_curve(learning, data["steps"], agent["errors"], label, ls=line_style)
        plot_curve(shift, SLIPS, agent["returns"], label, rms=False, ls=line_style)
    learning.set(xscale="log", yscale="log", xlabel="samples", ylabel="error to its own exact Q")
    shift.plot(SLIPS, data["best"], "k:", lw=1.2, label="best for each slip")
    shift.axvline(TRAINING_SLIP, color="0.6", lw=0.8, label="slip in training")
    shift.set(xlabel="slip probability", ylabel="exact discounted return")
    place_legend(learning, loc="lower left")
    place_legend(shift, loc="upper right")
    return figure


if __name__ == "__main__":
    run_experiment("robustness", collect_data, summarize_results, draw_figure)
