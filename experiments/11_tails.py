"""Tails under additive and under multiplicative noise, and the band that holds at all times.

The recursion is x ← x + α(−x + y + g·y'x), for independent signs y and y'. The growth g is 0 for
additive noise.
"""

import dataclasses
import itertools

import numpy as np
from reproduction import build_geometric_steps, create_panels, place_legend, run_experiment
from scipy.special import erfc

from sa_rl import Polynomial, sa
from sa_rl.tracking.figures import COLORS

GROWTHS = {"additive": 0.0, "multiplicative": 2.5}
STEPSIZE, DELTA = Polynomial(2, 30, 1), 0.05
SMALL_STEPSIZE = Polynomial(2, 1000, 1)
"""An initial stepsize small enough that the multiplicative band does not grow."""
EARLY_STEP = 30
"""The step at which the tails are compared."""
TAIL_THRESHOLD = 4
"""In root mean squares. A normal distribution exceeds it with probability 6e-5."""


def build_problem(growth):
    signs = np.array(list(itertools.product((-1.0, 1.0), repeat=2)))
    recursion = sa.linear((growth * signs[:, 0] - 1).reshape(-1, 1, 1), signs[:, 1:], start=[0.0])
    return dataclasses.replace(recursion, noise_bound=sa.BoundedNoise(1.0, growth))


def collect_data(n_steps=3000, n_paths=1000, n_draws=100_000):
    data, every_step = {}, range(1, n_steps + 1)
    for label, growth in GROWTHS.items():
        arguments = {"problem": build_problem(growth), "stepsize": STEPSIZE}
        runs = sa.run(**arguments, steps=n_steps, n_runs=n_paths, log_at=every_step)
        steps, errors = runs.error_curves()
        draws = sa.run(
            **arguments, steps=n_steps, n_runs=n_draws, log_at=[EARLY_STEP]
        ).error_curves()[1]
        small_stepsize_runs = sa.run(build_problem(growth), 0, stepsize=SMALL_STEPSIZE)
        data[label] = {
            "small stepsize band": small_stepsize_runs.bounds(n_steps, DELTA, all_times=True)[
                "tail"
            ].value,
            "steps": steps[1:],
            "errors": errors[:, 1:],
            "band": runs.bounds(steps[1:], DELTA, all_times=True)["tail"].value,
            "scaled": dict(
                zip((EARLY_STEP, n_steps), normalize_errors(draws[:, 1:]).T, strict=True)
            ),
        }
    return data


def normalize_errors(errors):
    return errors / np.sqrt(np.mean(errors**2, axis=0))


def summarize_results(data):
    summary = {}
    for label, noise in data.items():
        max_ratios = (noise["errors"] / noise["band"]).max(axis=1)
        summary[f"fraction of runs that leave the band, {label}"] = np.mean(max_ratios > 1)
        summary[f"nearest approach to the band, {label}"] = max_ratios.max()
        quantile = np.quantile(noise["errors"][:, -1], 1 - DELTA)
        summary[f"band / 95% quantile at the end, {label}"] = noise["band"][-1] / quantile
        summary[f"band at the end, {label}"] = noise["band"][-1]
        summary[f"band at the end under {SMALL_STEPSIZE}, {label}"] = noise["small stepsize band"]
        for step, errors in noise["scaled"].items():
            summary[f"kurtosis at step {step}, {label}"] = np.mean(errors**4)
            summary[f"draws beyond {TAIL_THRESHOLD} at step {step}, {label}"] = np.sum(
                errors > TAIL_THRESHOLD
            )
    return summary


def draw_figure(data):
    titles = (f"{label} noise" for label in data)
    figure, (*panels, tails) = create_panels(*titles, "tails at one step", yscale="log")
    y_max = 3 * max(noise["band"].max() for noise in data.values())
    for axes, (label, noise), color in zip(panels, data.items(), COLORS, strict=False):
        indices = build_geometric_steps(1, noise["steps"][-1], per_decade=30) - 1
        steps, errors = noise["steps"][indices], noise["errors"][:, indices]
        axes.plot(steps, noise["band"][indices], color="black", label="band for all times (95%)")
        axes.plot(steps, errors.max(axis=0), color=color, label=f"largest of {len(errors):,} runs")
        quantile = np.quantile(errors, 1 - DELTA, axis=0)
        axes.plot(steps, quantile, color=color, ls="--", label="95% quantile")
        axes.plot(steps, errors[0], color="0.6", ls="-", lw=0.6, label="one run", zorder=1.5)
        axes.set(xscale="log", xlabel="steps k", ylabel="error $|x_k|$", ylim=(1e-3, y_max))
        axes.minorticks_off()
        for (step, draws), line_style in zip(noise["scaled"].items(), ("-", "--"), strict=True):
            tail_probabilities = np.arange(len(draws), 0, -1) / len(draws)
            tails.plot(
                np.sort(draws),
                tail_probabilities,
                color=color,
                ls=line_style,
                label=f"{label}, k = {step:,}",
            )
    place_legend(panels[0], loc="upper left")
    size = np.linspace(0, 5, 100)
    tails.plot(size, erfc(size / np.sqrt(2)), "k:", label="normal distribution")
    tails.set(xlabel="t, in root mean squares", ylabel="P(error > t)", ylim=(2e-5, 1.5))
    place_legend(tails, loc="upper right")
    return figure


if __name__ == "__main__":
    run_experiment("tails", collect_data, summarize_results, draw_figure)
