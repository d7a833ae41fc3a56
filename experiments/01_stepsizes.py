"""The three stepsize regimes, on x ← x + α(x/2 + y − x) with y = ±1, which contracts by φ = 1/2."""

import numpy as np
from reproduction import (
    BOUND_STYLE,
    add_legend_entry,
    create_panels,
    fit_final_slope,
    place_legend,
    plot_curve,
    run_experiment,
)

from sa_rl import Polynomial, sa
from sa_rl.experiment import estimate_mean, fit_slope

RATE = 0.5
CONSTANTS = (0.1, 0.01, 0.001)
NUMERATORS = (0.2, 0.5, 4.0)
EXPONENTS = (0.5, 0.7)
SMALL_NUMERATOR = 0.5
"""A numerator that is too small for a/(k + h)."""
OFFSET = 10


def collect_data(steps=10**6, n_runs=128):
    problem = sa.linear([[-RATE]], [[-1.0], [1.0]], start=[3.0])

    def run_stepsize(stepsize, polyak=False):
        runs = sa.run(problem, steps, stepsize=stepsize, n_runs=n_runs, polyak=polyak)
        logged, errors = runs.error_curves()
        return logged[1:], errors[:, 1:], runs.bounds(logged[1:])["lyapunov"].value

    polynomial = {
        f"z = {z}": run_stepsize(Polynomial(SMALL_NUMERATOR, OFFSET, z)) for z in EXPONENTS
    }
    averaged = run_stepsize(Polynomial(SMALL_NUMERATOR, OFFSET, EXPONENTS[-1]), polyak=True)
    return {
        "constant": {f"α = {alpha}": run_stepsize(alpha) for alpha in CONSTANTS},
        "linear": {f"a = {a:g}": run_stepsize(Polynomial(a, OFFSET, 1)) for a in NUMERATORS},
        "polynomial": polynomial | {f"z = {EXPONENTS[-1]}, Polyak average": averaged},
    }


def summarize_results(data):
    final_errors = np.transpose([errors[:, -1] for _, errors, _ in data["constant"].values()])
    summary = {"slope of the final error against α": fit_slope(CONSTANTS, final_errors, rms=True)}
    for label, (steps, errors, _) in (data["linear"] | data["polynomial"]).items():
        summary[f"slope, {label}"] = fit_final_slope(steps, errors)
    for regime in data.values():
        for label, (_, errors, bound) in regime.items():
            if np.isfinite(bound[-1]):
                error = estimate_mean(errors[:, -1], rms=True).value
                summary[f"bound / error, {label}"] = bound[-1] / error
    return summary


def draw_figure(data):
    titles = "constant α", f"α = a/(k + {OFFSET})", f"α = {SMALL_NUMERATOR}/(k + {OFFSET})$^z$"
    figure, panels = create_panels(
        *titles, xscale="log", yscale="log", xlabel="steps k", ylim=(1e-3, 5)
    )
    for axes, regime in zip(panels, data.values(), strict=True):
        for label, (steps, errors, bound) in regime.items():
            axes.plot(steps, bound, color=plot_curve(axes, steps, errors, label), **BOUND_STYLE)
        add_legend_entry(axes, "mean-square bound", **BOUND_STYLE)
        place_legend(axes, loc="lower left")
    panels[0].set_ylabel("root mean square error")
    return figure


if __name__ == "__main__":
    run_experiment("stepsizes", collect_data, summarize_results, draw_figure)
