"""`sa-rl analyze`: an agent's constants, bounds and forecast, computed without training."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np

from sa_rl._util.validation import validate_integer
from sa_rl.agents.agent import Agent
from sa_rl.analysis.skipping import skip_if_unavailable
from sa_rl.cli.arguments import parse_keywords
from sa_rl.envs.adapters.environment import Environment
from sa_rl.experiment.building import build_learner
from sa_rl.experiment.design import apply_grid_point
from sa_rl.experiment.inputs import InputFiles
from sa_rl.sb3 import BASELINES
from sa_rl.tracking.report import Report, format_upper_bound

_OMITTED_SETTINGS = ("environment", "n_runs", "seed")


def build_untrained_agent(
    environment: Environment, agent_name: str, arguments: Sequence[str] | None, gamma: float | None
) -> Any:
    if agent_name in BASELINES:
        raise ValueError(f"{agent_name} has no operator to analyze. Compare it with sa-rl run.")
    settings = apply_grid_point(
        {} if gamma is None else {"gamma": gamma}, parse_keywords(arguments)
    )
    return build_learner(agent_name, settings, {"seed": 0}, environment, InputFiles(Path.cwd()))


def analyze_agent(agent: Agent, steps: Sequence[float], delta: float) -> dict[str, Any]:
    counts = sorted({validate_integer("--steps", count) for count in steps})
    model, bounds = agent.environment.require_model(), agent.bounds(counts, delta)
    constants: dict[str, float] = {}
    unavailable: dict[str, str] = {}
    forecast = None
    with skip_if_unavailable("constants", unavailable):
        constants = agent.operator.constants()
    with skip_if_unavailable("forecast", unavailable):
        forecasts = [agent.analysis.compute_forecast_with_caveat([count]) for count in counts]
        forecast = {
            "value": [float(x[0]) for x, _ in forecasts],
            "caveat": [caveat for _, caveat in forecasts],
        }
    return {
        "environment": agent.environment.name,
        "agent": agent.name,
        "estimated": model.estimated,
        "n_states": model.n_states,
        "n_actions": model.n_actions,
        "states_acted_in": int(model.reachable.sum()),
        "gamma": agent.gamma,
        "settings": {k: v for k, v in agent.settings().items() if k not in _OMITTED_SETTINGS},
        "constants": constants,
        "steps": counts,
        "forecast": forecast,
        "bounds": bounds,
        "best_bound": agent.analysis.select_best_bound(bounds, delta),
        "unavailable": unavailable,
    }


def build_report(output: dict[str, Any]) -> Report:
    size = "{n_states:,} states ({states_acted_in:,} acted in), {n_actions:,} actions"
    problem = {
        "model": size.format(**output),
        "settings": ", ".join(f"{key}={value}" for key, value in output["settings"].items()),
    }
    operator = {name: f"{value:.4g}" for name, value in output["constants"].items()}
    bound_rows = {
        kind: f"{'Applies' if bound.applies else 'Does not apply'}. {bound.reason}"
        for kind, bound in output["bounds"].items()
    }
    sections = {
        f"{output['agent']} on {output['environment']}": problem,
        "Operator": operator,
        "Bounds": bound_rows,
        "Not available": output["unavailable"],
    }
    report = Report.from_sections(sections)
    _add_error_table(report, output)
    return report


def _add_error_table(report: Report, output: dict[str, Any]) -> None:
    columns, notes = {"steps": [f"{count:,}" for count in output["steps"]]}, []
    if forecast := output["forecast"]:
        cells = zip(forecast["value"], forecast["caveat"], strict=True)
        columns["forecast"] = [f"{value:.3g}{'?' if caveat else ''}" for value, caveat in cells]
        notes.append("The forecast estimates the root mean square error. It is not a guarantee.")
        if any(forecast["caveat"]):
            notes.append("? Unreliable: the least visited entry has too few visits at that step.")
    bounds = [
        bound for bound in (output["best_bound"], *output["bounds"].values()) if bound.applies
    ]
    for bound in bounds:
        meaning = "root mean square" if bound.delta is None else f"{100 - 100 * bound.delta:g}%"
        cells = zip(bound.value, bound.informative, strict=True)
        columns[f"{bound.kind} bound ({meaning})"] = [
            format_upper_bound(value) + ("" if informative else "*") for value, informative in cells
        ]
    if not all(np.all(bound.informative) for bound in bounds):
        notes.append("* Not informative: it is no smaller than the initial or worst-case error.")
    if len(columns) > 1:
        rows = zip(*columns.values(), strict=True)
        report.add_table("Distance to the fixed point", list(columns), rows, ">" * len(columns))
        report.add_paragraph("\n".join(notes))
