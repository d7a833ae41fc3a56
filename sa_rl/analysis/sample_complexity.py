"""`plan`: the sample count and the stepsize that a target error requires, before training."""

import dataclasses
import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np

from sa_rl._util.json_values import convert_to_json_value
from sa_rl._util.types import Floats
from sa_rl._util.validation import validate_delta, validate_range
from sa_rl.analysis.protocol import AnalyzableAgent
from sa_rl.bounds.best import compute_markov_factor
from sa_rl.bounds.forecast import Forecast, suggest_forecast_stepsize
from sa_rl.bounds.registry import BOUNDS, BoundSpec
from sa_rl.bounds.search import Suggestion, find_min_steps
from sa_rl.sa.operator import NotApplicable
from sa_rl.sa.stepsizes import Stepsize
from sa_rl.tracking.report import Report

_CANDIDATE_VALUES = {"n": (1, 2, 4, 8, 16), "lam": (0.0, 0.3, 0.6, 0.8, 0.9, 0.97)}


@dataclass(frozen=True)
class SampleBudget:
    """The number of steps after which the forecast or one bound reaches the target error.

    Attributes:
        kind: "forecast", or the name of a bound.
        steps: The step count. It is infinite if the bound does not apply or misses the target.
        stepsize: The best stepsize that the search found, or None if `steps` is infinite.
        reason: The meaning of `steps`, or the reason why it is infinite.
    """

    kind: str
    steps: float
    stepsize: Stepsize | None
    reason: str

    def __str__(self) -> str:
        if self.stepsize is None:
            return f"none. {self.reason}"
        return f"{self.steps:.3g} steps with stepsize={self.stepsize}. {self.reason}"


@dataclass(frozen=True)
class SettingForecast:
    """The forecast for one value of `n` or `lam`, with every other setting unchanged.

    Attributes:
        name: "n" or "lam".
        value: The value of that parameter.
        forecast: The forecast budget. Its target error is measured from the fixed point.
        bias: The distance from the fixed point to the true values, or None if it is unknown.
    """

    name: str
    value: float
    forecast: SampleBudget
    bias: float | None


@dataclass(frozen=True, repr=False)
class Plan:
    """The steps and stepsizes that reduce an agent's `errors()` to `epsilon`.

    Attributes:
        agent: The agent's name.
        epsilon: The target error.
        delta: The failure probability of the high-probability bounds.
        forecast: The budget according to the forecast, which is an estimate and not a guarantee.
        guaranteed: The fewest steps with which the best bound reaches `epsilon`. It holds with
            probability 1 − `delta`.
        bounds: The budget according to each bound, by name.
        settings: The forecast for each candidate value of `n` or `lam`, if the algorithm has one.
        best: The member of `settings` with the fewest steps, or None.
    """

    agent: str
    epsilon: float
    delta: float
    forecast: SampleBudget
    guaranteed: SampleBudget
    bounds: dict[str, SampleBudget]
    settings: list[SettingForecast]
    best: SettingForecast | None

    def to_dict(self) -> dict[str, Any]:
        """Return the fields as JSON values. An infinite step count becomes None."""
        nested_fields = {
            "forecast": _serialize_budget(self.forecast),
            "guaranteed": _serialize_budget(self.guaranteed),
            "bounds": {name: _serialize_budget(budget) for name, budget in self.bounds.items()},
            "settings": [_serialize_setting(setting) for setting in self.settings],
            "best": self.best and _serialize_setting(self.best),
        }
        return convert_to_json_value(vars(self) | nested_fields)

    def build_report(self) -> Report:
        """Return the plan as a report, which renders as text or as Markdown."""
        has_guarantee = self.guaranteed.stepsize is not None
        rows = {
            "Forecast": str(self.forecast),
            "Guaranteed": str(self.guaranteed) if has_guarantee else "none.",
        }
        for budget in self.bounds.values():
            if not (has_guarantee and budget == self.guaranteed):
                rows[f"By the {budget.kind} bound"] = str(budget)
        report = Report.from_sections({f"{self.agent}, to an error of {self.epsilon:g}": rows})
        if self.best is not None:
            report.add_section(
                f"Best by forecast: {self.best.name}={self.best.value:g}",
                {f"{item.name}={item.value:g}": _format_setting(item) for item in self.settings},
            )
        return report

    def __repr__(self) -> str:
        return self.build_report().render_text()


def plan(agent: AnalyzableAgent, epsilon: float, delta: float = 0.05) -> Plan:
    """Compute the steps that an untrained copy of `agent` needs to reach the error `epsilon`.

    The forecast and each bound use the best stepsize that a short search finds.

    Args:
        agent: An agent with a model and a fixed behavior policy. It is not modified.
        epsilon: The target for `agent.errors()`.
        delta: The failure probability of the high-probability bounds.

    Returns:
        The step count and the stepsize according to the forecast and to each bound.

    Raises:
        NotApplicable: If the agent has no model, or its behavior policy is not fixed.
        TypeError: If `agent` is not an agent.
        ValueError: If `epsilon` is not positive, or `delta` is outside (0, 1).
    """
    if not isinstance(agent, AnalyzableAgent):
        raise TypeError(f"plan takes an agent, such as QLearning(env, gamma=0.9), got {agent!r}.")
    epsilon = validate_range("epsilon", epsilon, 0, math.inf, exclusive=True)
    delta = validate_delta(delta)
    untrained_agent = _build_variant(agent)
    if reason := untrained_agent.analysis.get_forecast_unavailable_reason():
        raise NotApplicable(reason)
    forecast, bounds = (
        _compute_forecast_budget(untrained_agent, epsilon),
        _compute_bound_budgets(untrained_agent, epsilon, delta),
    )
    guaranteed = _select_guaranteed_budget(untrained_agent, bounds, epsilon, delta)
    settings = list(_generate_setting_forecasts(untrained_agent, epsilon, forecast))
    feasible_settings = [setting for setting in settings if setting.forecast.stepsize is not None]
    best = min(feasible_settings, key=lambda setting: setting.forecast.steps, default=None)
    return Plan(agent.name, epsilon, delta, forecast, guaranteed, bounds, settings, best)


def _build_variant(agent: AnalyzableAgent, **changes: Any) -> AnalyzableAgent:
    return agent.variant(stepsize=None, n_runs=1, certified_runs=0, tensorboard_log=None, **changes)


def _search_budget(
    kind: str, search: Callable[[], Suggestion | None], description: str
) -> SampleBudget:
    try:
        suggestion = search()
    except NotApplicable as error:
        return SampleBudget(kind, math.inf, None, str(error))
    if suggestion is None:
        return SampleBudget(
            kind, math.inf, None, "No candidate stepsize reaches epsilon in 1e18 steps."
        )
    return SampleBudget(kind, suggestion.steps, suggestion.stepsize, description)


def _compute_forecast_budget(agent: AnalyzableAgent, epsilon: float) -> SampleBudget:
    averaged = agent.config.polyak
    budget = _search_budget(
        "forecast",
        lambda: suggest_forecast_stepsize(
            agent.operator, epsilon, agent.start, agent.stepsize, averaged
        ),
        "An estimate for the root mean square error, not a guarantee.",
    )
    if budget.stepsize is None:
        return budget
    forecast = Forecast(agent.operator, budget.stepsize, agent.start, averaged=averaged)
    caveat = forecast.get_caveat(budget.steps)
    return dataclasses.replace(budget, reason=f"{budget.reason} {caveat}") if caveat else budget


def _compute_bound_budgets(
    agent: AnalyzableAgent, epsilon: float, delta: float
) -> dict[str, SampleBudget]:
    # The registry's later bounds are usually tighter. Listing them first makes them win ties.
    specs = list(reversed(BOUNDS.values()))
    if reason := agent.get_bound_unavailable_reason():
        return {spec.name: SampleBudget(spec.name, math.inf, None, reason) for spec in specs}

    def compute_budget(spec: BoundSpec) -> SampleBudget:
        sense = _format_confidence(delta) if spec.is_high_probability else "in root mean square"
        return _search_budget(
            spec.name,
            lambda: _suggest_stepsize(agent, spec, epsilon, delta),
            _describe_guarantee(agent, spec.name, sense),
        )

    return {spec.name: compute_budget(spec) for spec in specs}


def _suggest_stepsize(
    agent: AnalyzableAgent, spec: BoundSpec, epsilon: float, delta: float
) -> Suggestion | None:
    """Search for a stepsize, or keep the default one if the bound requires its projection."""
    try:
        return spec.suggest_stepsize(agent.operator, epsilon, delta, agent.start)
    except NotApplicable:
        if not spec.supports_projection:
            raise

    def compute_error(steps: Floats) -> Floats:
        bound = agent.analysis.compute_bounds(steps, delta)[spec.name]
        if not bound.applies:
            raise NotApplicable(bound.reason)
        return np.asarray(bound.value)

    compute_error(np.zeros(1))  # This checks the conditions without evaluating any large count.
    steps = find_min_steps(compute_error, epsilon)
    return Suggestion(agent.stepsize, steps) if steps < math.inf else None


def _select_guaranteed_budget(
    agent: AnalyzableAgent, budgets: dict[str, SampleBudget], epsilon: float, delta: float
) -> SampleBudget:
    """Return the smallest budget that holds with probability 1 − `delta`."""
    probable = [budget for name, budget in budgets.items() if BOUNDS[name].is_high_probability]
    best = min(probable, key=lambda budget: budget.steps)
    target = epsilon / compute_markov_factor(delta)
    for name, budget in budgets.items():
        if budget.steps < best.steps:  # It bounds the root mean square, and needs a lower target.
            search = partial(
                BOUNDS[name].suggest_stepsize, agent.operator, target, delta, agent.start
            )
            description = _describe_guarantee(agent, name, _format_confidence(delta))
            converted = _search_budget(name, search, f"{description} It uses Markov's inequality.")
            best = min(best, converted, key=lambda budget: budget.steps)
    return best


def _format_confidence(delta: float) -> str:
    return f"with probability {1 - delta:.12g}"


def _describe_guarantee(agent: AnalyzableAgent, name: str, sense: str) -> str:
    model = "the estimated model" if agent.model and agent.model.estimated else "the model"
    return f"The {name} bound proves it on {model}, {sense}."


def _generate_setting_forecasts(
    agent: AnalyzableAgent, epsilon: float, current_budget: SampleBudget
) -> Iterator[SettingForecast]:
    fields = {field.name for field in dataclasses.fields(agent.algorithm)}
    for name in (name for name in _CANDIDATE_VALUES if name in fields):
        current_value = getattr(agent.algorithm, name)
        for value in sorted({*_CANDIDATE_VALUES[name], current_value}):
            try:
                candidate = (
                    agent if value == current_value else _build_candidate(agent, name, value)
                )
            except NotApplicable as error:
                yield SettingForecast(
                    name, value, SampleBudget("forecast", math.inf, None, str(error)), None
                )
                continue
            budget = (
                current_budget
                if candidate is agent
                else _compute_forecast_budget(candidate, epsilon)
            )
            yield SettingForecast(name, value, budget, _get_bias(candidate))


def _build_candidate(agent: AnalyzableAgent, name: str, value: float) -> AnalyzableAgent:
    """Build the variant with `name=value`. Raise `NotApplicable` if the value is invalid."""
    changes: dict[str, Any] = {name: value}
    try:
        dataclasses.replace(agent.algorithm, **changes)
    except ValueError as error:  # An algorithm's constructor only validates its settings.
        raise NotApplicable(str(error)) from error
    return _build_variant(agent, **changes)


def _get_bias(agent: AnalyzableAgent) -> float | None:
    try:
        return agent.operator.limit_bias
    except NotApplicable:
        return None


def _format_setting(setting: SettingForecast) -> str:
    budget = setting.forecast
    if budget.stepsize is None:
        return str(budget)
    bias = f", to a fixed point with bias {setting.bias:.3g}" if (setting.bias or 0) > 1e-8 else ""
    return f"{budget.steps:.3g} steps with stepsize={budget.stepsize}{bias}"


def _serialize_budget(budget: SampleBudget) -> dict[str, Any]:
    stepsize = budget.stepsize
    tagged_stepsize = stepsize and {"rule": type(stepsize).__name__, **vars(stepsize)}
    return vars(budget) | {"stepsize": tagged_stepsize}


def _serialize_setting(setting: SettingForecast) -> dict[str, Any]:
    return vars(setting) | {"forecast": _serialize_budget(setting.forecast)}
