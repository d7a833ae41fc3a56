"""Independent against Markovian samples, as a chain on two states flips more and more rarely.

In x ← x + α(y − x) the state y = ±1 is the noise itself. In tabular TD on the same chain, the noise
at the fixed point has mean zero whatever the past.
"""

import itertools
import math

import numpy as np
from reproduction import (
    BOUND_STYLE,
    FORECAST_STYLE,
    add_legend_entry,
    create_panels,
    fit_final_slope,
    place_legend,
    plot_curve,
    plot_points,
    run_experiment,
)

import sa_rl
from sa_rl import sa
from sa_rl.agents import NStepTD
from sa_rl.experiment import estimate_mean, fit_slope
from sa_rl.tracking.figures import COLORS

FLIP_PROBABILITIES = (0.1, 0.01, 0.001)
STEPSIZE = sa_rl.Polynomial(2, 10, 1)
TD_STEPSIZE = sa_rl.Polynomial(8, 10, 1)


def generate_noise_models():
    """Yield the label, values and chain of noise models with mean 0 and variance 1."""
    yield "independent", [-1.0, 1.0], None
    for flip in FLIP_PROBABILITIES:
        yield f"flips with probability {flip}", [-1.0, 1.0], sa.MarkovChain(build_flip_matrix(flip))
    # The sign of one half of the noise alternates, and that of the other half is a coin.
    alternating = sa.MarkovChain(np.kron(build_flip_matrix(1.0), build_flip_matrix(0.5)))
    yield "period 2", np.array([-2.0, 0.0, 0.0, 2.0]) / math.sqrt(2), alternating


def build_flip_matrix(probability):
    return np.array([[1 - probability, probability], [probability, 1 - probability]])


def build_coin_reward_mdp(flip):
    state, next_state, reward = np.transpose(list(itertools.product((0, 1), (0, 1), (-1, 1))))
    probability = build_flip_matrix(flip)[state, next_state] / 2
    return sa_rl.FiniteMDP.from_outcomes(state, 0 * state, probability, next_state, reward)


def collect_data(steps=10**6, n_runs=128):
    data = {"averaging": {}, "TD": {}}
    for label, values, noise in generate_noise_models():
        problem = sa.linear([[-1.0]], -np.reshape(values, (-1, 1)), noise, start=[1.0])
        runs = sa.run(problem, steps, stepsize=STEPSIZE, n_runs=n_runs)
        logged, errors = runs.error_curves()
        data["averaging"][label] = {
            "steps": logged[1:],
            "errors": errors[:, 1:],
            "final": runs.errors(),
            "bound": runs.bounds()["lyapunov"].value,
            "forecast": runs.forecast(),
            "tau": runs.operator.drifts[0].poisson_constant,
        }
    for flip in FLIP_PROBABILITIES:
        agent = NStepTD(
            build_coin_reward_mdp(flip), gamma=0.5, stepsize=TD_STEPSIZE, n_runs=n_runs, seed=0
        )
        data["TD"][f"flips with probability {flip}"] = {
            "final": agent.learn(steps).errors(),
            "bound": agent.bounds()["lyapunov"].value,
            "forecast": agent.forecast(),
            "tau": agent.task.chain.poisson_constant,
        }
    return data


def stack_by_mixing_time(data, method, column):
    return np.transpose([data[method][label][column] for label in data["TD"]])


def summarize_results(data):
    summary = {}
    for label, run in data["averaging"].items():
        summary[f"slope, {label}"] = fit_final_slope(run["steps"], run["errors"])
    for method, runs in data.items():
        taus, finals = (stack_by_mixing_time(data, method, column) for column in ("tau", "final"))
        summary[f"slope against τ, {method}"] = fit_slope(taus, finals, rms=True)
        for label, run in runs.items():
            error = estimate_mean(run["final"], rms=True)
            summary[f"error, {method}, {label}"] = error
            summary[f"bound / error, {method}, {label}"] = run["bound"] / error.value
    return summary


def draw_figure(data):
    figure, (curves, mixing) = create_panels(
        "averaging y = ±1", "the last error, as mixing slows", xscale="log", yscale="log"
    )
    for label, run in data["averaging"].items():
        plot_curve(curves, run["steps"], run["errors"], label)
    curves.set(xlabel="steps", ylabel="root mean square error")
    place_legend(curves, loc="lower left")
    for method, label, color in ("averaging", "averaging", "k"), ("TD", "tabular TD", COLORS[5]):
        taus = stack_by_mixing_time(data, method, "tau")
        plot_points(mixing, taus, stack_by_mixing_time(data, method, "final"), label, color=color)
        mixing.plot(
            taus, stack_by_mixing_time(data, method, "forecast"), color=color, **FORECAST_STYLE
        )
        mixing.plot(taus, stack_by_mixing_time(data, method, "bound"), color=color, **BOUND_STYLE)
    add_legend_entry(mixing, "forecast", **FORECAST_STYLE)
    add_legend_entry(mixing, "mean-square bound", **BOUND_STYLE)
    mixing.set(xlabel="Poisson constant τ (steps)", ylabel="root mean square error")
    place_legend(mixing, loc="upper left")
    return figure


if __name__ == "__main__":
    run_experiment("markov-noise", collect_data, summarize_results, draw_figure)
