"""`sa-rl solve`: the optimal values and policy, with the model's state and action labels."""

from itertools import chain, groupby
from pathlib import Path
from typing import Any

import numpy as np

from sa_rl._util.validation import get_default_gamma
from sa_rl.cli.arguments import describe_environment
from sa_rl.envs.adapters.environment import Environment
from sa_rl.mdp.average import solve_average
from sa_rl.mdp.labeled_results import build_state_columns
from sa_rl.mdp.planning import solve
from sa_rl.tracking.report import Report

_MAX_LISTED_STATES = 50


def compute_solution(
    environment: Environment,
    gamma: float | None,
    average: bool,
    uncertainty: str | None,
    horizon: int | None,
) -> dict[str, Any]:
    model, uncertainty_set = environment.require_model(), None
    if average and gamma is not None:
        raise ValueError(
            "The average reward has no discount. Give --average or --gamma, not both. "
            f"Got --gamma {gamma}."
        )
    if average and horizon is not None:
        raise ValueError(
            "The average reward has no horizon. Give --average or --horizon, not both. "
            f"Got --horizon {horizon}."
        )
    if uncertainty is not None:
        uncertainty_set = _parse_uncertainty_set(environment, uncertainty)
    if average:
        average_solution = solve_average(model, uncertainty=uncertainty_set)
        objective, v, q, policy = (
            {"gain": average_solution.gain},
            average_solution.bias,
            average_solution.q,
            average_solution.policy,
        )
    else:
        gamma = get_default_gamma(horizon) if gamma is None else gamma
        solution = solve(model, gamma, horizon=horizon, uncertainty=uncertainty_set)
        objective, v, q, policy = (
            {"start_value": solution.start_value},
            solution.v,
            solution.q,
            solution.policy,
        )
    labels = np.fromiter([*model.action_labels, None], object)
    action_indices = np.where(model.legal.any(axis=1), policy.argmax(axis=-1), -1)
    return {
        **describe_environment(environment),
        "gamma": gamma,
        "horizon": horizon,
        "uncertainty": uncertainty,
        **objective,
        "states": model.state_labels,
        "actions": model.action_labels,
        "acted_in": model.reachable,
        "v": v,
        "q": q,
        "policy": labels[action_indices].tolist(),
    }


def write_policy(output: dict[str, Any], path: Path) -> None:
    """Write the policy in `output` to the CSV file `path`.

    It lists the action and the value of each state that has a legal action, in each period.
    """
    from sa_rl.offline.policy_table import write_policy_csv

    values, policy = output["v"], output["policy"]
    actions = np.fromiter(chain.from_iterable(policy) if values.ndim == 2 else policy, object)
    columns = build_state_columns(values.shape, output["states"])
    columns |= {"action": actions, "value": values.ravel()}
    can_act = np.array([action is not None for action in actions])
    write_policy_csv(path, {name: column[can_act] for name, column in columns.items()})


def _parse_uncertainty_set(environment: Environment, text: str) -> Any:
    from sa_rl.experiment.inputs import InputFiles
    from sa_rl.experiment.settings_parser import SettingsParser

    parser = SettingsParser(environment, InputFiles(Path.cwd()), None)
    uncertainty_set = parser.parse_settings({"uncertainty": text})["uncertainty"]
    if isinstance(uncertainty_set, str):
        raise ValueError(
            f"--uncertainty must be a set and radius such as 'TotalVariation(0.1)', got {text!r}. "
            "The sets are Contamination, TotalVariation, KullbackLeibler, ChiSquare, Wasserstein."
        )
    return uncertainty_set


def build_report(output: dict[str, Any], list_all_states: bool) -> Report:
    states, average = output["states"], "gain" in output
    parts = [f"{len(states):,} states", f"{len(output['actions']):,} actions"]
    parts.append("average reward" if average else f"gamma = {output['gamma']}")
    values, policy = output["v"], [output["policy"]]
    headings = ["state", "bias" if average else "value", "best action"]
    if output["horizon"] is not None:
        parts.append(f"horizon = {output['horizon']}")
        values, policy = values[0], output["policy"]
        headings[1:] = "value in period 0", "best action (periods)"
    if output["uncertainty"]:
        parts.append(f"worst case over {output['uncertainty']}")
    if average:
        objective = f"Optimal reward per step: {_format_number(output['gain'])}"
    else:
        objective = f"Optimal value at the start: {_format_number(output['start_value'])}"
    report = Report()
    report.add_paragraph(f"{output['environment']}: {', '.join(parts)}\n{objective}")

    listed_count = len(states) if list_all_states else min(len(states), _MAX_LISTED_STATES)
    rows = []
    for state in range(listed_count):
        actions, value = [row[state] for row in policy], _format_number(values[state])
        action_text = _format_actions(actions) + (
            "" if output["acted_in"][state] else " (never acted in)"
        )
        rows.append(
            (str(states[state]), value, "(terminal)" if actions[0] is None else action_text)
        )
    report.add_table("", headings, rows, "<><")
    if omitted_count := len(states) - listed_count:
        report.add_paragraph(f"... and {omitted_count:,} more, which --all and --json list")
    return report


def _format_actions(actions: list[Any]) -> str:
    """Return one state's `actions` by period as ranges, or the action if it never changes."""
    groups = [list(group) for _, group in groupby(range(len(actions)), actions.__getitem__)]
    if len(groups) == 1:
        return str(actions[0])
    ranges = (f"{each[0]}-{each[-1]}" if len(each) > 1 else each[0] for each in groups)
    return ", ".join(
        f"{actions[each[0]]} ({text})" for each, text in zip(groups, ranges, strict=True)
    )


def _format_number(value: float) -> str:
    return f"{value + 0.0:.6f}" if value == 0 or 1e-3 <= abs(value) < 1e12 else f"{value:.5e}"
