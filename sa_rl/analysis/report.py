"""An agent's report: its settings, its measured errors, and which bounds apply and why."""

from collections.abc import Mapping, Sequence
from dataclasses import fields
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np

from sa_rl.analysis.a_priori import APrioriMetrics
from sa_rl.analysis.dataset_report import describe_dataset
from sa_rl.analysis.errors import Analysis
from sa_rl.analysis.skipping import skip_if_unavailable
from sa_rl.bounds.bound import Bound
from sa_rl.tracking import tags
from sa_rl.tracking.history import Row
from sa_rl.tracking.report import Report, format_upper_bound
from sa_rl.training.resolution import ResolvedConfig
from sa_rl.training.run_state import RunState, SampleOrigin

if TYPE_CHECKING:
    from sa_rl.bounds.certificate import Certificate

BOUNDS_SECTION = "Bounds, forecast and certificate"
_MAX_REPEATED_REASON_LENGTH = 60
_ORIGIN_DESCRIPTIONS = {
    SampleOrigin.MODEL: "drawn from the model",
    SampleOrigin.LIVE: "from stepping the environment",
    SampleOrigin.DATASET: "from recorded transitions",
}


class Measurements(NamedTuple):
    """The metrics, certificate and notes that the monitor recorded at the current step.

    Attributes:
        row: The metrics, by tag.
        certificate: The certificate from which the certificate metrics were taken.
        skip_reasons: Why each missing metric is unavailable.
        notes: Events during training, such as a divergence.
    """

    row: Row
    certificate: Certificate | None
    skip_reasons: Mapping[str, str]
    notes: Sequence[str]


def build_report(
    analysis: Analysis, measurements: Measurements, a_priori: APrioriMetrics | None
) -> Report:
    """Build the report. If `a_priori` is None, it says that the bounds were not computed."""
    resolved, run_state = analysis.resolved, analysis.run_state
    bounds = _describe_a_priori(analysis, a_priori)
    bounds["certificate"] = _describe_certificate(analysis, measurements)
    skipped = {name: f"Skipped. {reason}" for name, reason in measurements.skip_reasons.items()}
    skipped.pop("certificate", None)
    sections = {
        "Notes": {f"note {number}": note for number, note in enumerate(measurements.notes, 1)},
        f"{resolved.config.name} on {resolved.environment.name}": _describe_run(analysis),
        "Dataset": describe_dataset(resolved, run_state.dataset),
        f"Measured at step {run_state.step_count:,}": _describe_row(analysis, measurements.row),
        BOUNDS_SECTION: _deduplicate_reasons(bounds),
        "Operator": {} if a_priori is None else _describe_operator(analysis, a_priori),
        "Not measured": _deduplicate_reasons(skipped),
    }
    return Report.from_sections(sections)


def describe_settings(resolved: ResolvedConfig, run_state: RunState) -> dict[str, Any]:
    """Return the hyperparameters by name, as numbers and short strings."""
    config, algorithm, task = resolved.config, resolved.algorithm, resolved.tasks[0]
    federation, stepsize = config.federation, run_state.stepsize
    algorithm_settings = {
        field.name: getattr(algorithm, field.name)
        for field in fields(algorithm)
        if task.linear or not field.metadata.get("linear")
    }
    default_behavior = "policy" if algorithm.on_policy else "uniform"
    has_behavior = config.behavior is not None or federation.behaviors is not None
    settings = {
        "algorithm": type(algorithm).__name__.removesuffix("Algorithm"),
        "environment": resolved.environment.name,
        "gamma": config.gamma,
        "horizon": config.horizon,
        **algorithm_settings,
        "stepsize": f"adaptive, currently {stepsize}"
        if resolved.has_adaptive_stepsize
        else stepsize,
        "behavior": task.exploration or ("given" if has_behavior else default_behavior),
        "sampling": config.sampling,
        "restart_limit": resolved.restart_limit,
        "features": resolved.representation.weight_count if task.linear else None,
        "polyak": config.polyak or None,
        "n_runs": config.n_runs,
        "seed": config.seed if config.seed < 2**53 else str(config.seed),
    }
    if algorithm.is_model_based:
        del settings["stepsize"]
    if federation.sync_every is not None:
        settings |= {
            key: getattr(federation, key) for key in ("n_agents", "sync_every", "averaging")
        }
    return {
        key: value if isinstance(value, bool | int | float) else str(value)
        for key, value in settings.items()
        if value is not None
    }


def _describe_run(analysis: Analysis) -> dict[str, str]:
    resolved, run_state = analysis.resolved, analysis.run_state
    settings, run_count = describe_settings(resolved, run_state), resolved.config.n_runs
    del settings["environment"]
    rows = {
        "settings": ", ".join(f"{key}={value}" for key, value in settings.items()),
        "samples": f"{run_count:,} run{'s' * (run_count > 1)} of {run_state.step_count:,} steps, "
        f"{_ORIGIN_DESCRIPTIONS[run_state.origin]}",
    }
    if resolved.restart_limit is not None:
        rows["restarts"] = (
            f"Episodes are truncated after {resolved.restart_limit:,} steps (restart_limit), so "
            "that the behavior returns to states that it would otherwise leave permanently."
        )
    if (model := resolved.environment.model) is not None:
        rows["norm of the errors"] = analysis.norm
        rows["model"] = f"{model.n_states:,} states, {model.n_actions:,} actions"
        if model.estimated:
            rows["model"] += (
                ". It is estimated from samples: every number here refers to the estimate, and "
                "is no guarantee for the real environment."
            )
    return rows


def _describe_row(analysis: Analysis, row: Row) -> dict[str, str]:
    def format_summary(tag: str, statistic: str = "root mean square") -> str:
        if tag + tags.LOW not in row:
            return f"{row[tag]:.4g}"
        low, high = row[tag + tags.LOW], row[tag + tags.HIGH]
        return f"{row[tag]:.4g} ({statistic} over runs; most lie in {low:.3g} to {high:.3g})"

    rows = {}
    if tags.ERROR in row:
        rows["error to the fixed point"] = format_summary(tags.ERROR)
    if tags.TRUE_ERROR in row and row[tags.TRUE_ERROR] != row.get(tags.ERROR):
        rows["error to the true values"] = format_summary(tags.TRUE_ERROR)
    if tags.VALUE_CHANGE in row:
        rows["latest change"] = f"{row[tags.VALUE_CHANGE]:.4g}, which does not measure the error"
    if tags.RETURN in row:
        label = "policy's return" if analysis.resolved.algorithm.discounted else "policy's gain"
        rows[label] = format_summary(tags.RETURN, "mean") + ", by exact evaluation"
        rows[label] += " on the nominal model" * analysis.is_robust
        if tags.OPTIMAL_RETURN in row:
            rows[label] += f"; the optimum is {row[tags.OPTIMAL_RETURN]:.4g}"
    if tags.EPISODE_RETURN in row:
        rows["episode return"] = f"{row[tags.EPISODE_RETURN]:.4g} in training, undiscounted"
    return rows


def _describe_a_priori(analysis: Analysis, metrics: APrioriMetrics | None) -> dict[str, str]:
    if metrics is None:
        return {"bounds": "Not computed before the run stopped. agent.report() computes them."}
    step, stop_reason = metrics.steps[-1], analysis.get_stop_reason()
    rows = {
        f"{name} bound": _describe_bound(bound, step, stop_reason)
        for name, bound in metrics.bounds.items()
    }
    if not rows:
        rows["bounds"] = f"Not available. {metrics.skip_reasons['bounds']}"
    if metrics.forecast is None:
        rows["forecast"] = f"Not available. {metrics.skip_reasons['forecast']}"
    elif step == 0:
        rows["forecast"] = "Available: agent.forecast(steps) is an estimate, not a guarantee."
    else:
        rows["forecast"] = (
            f"An estimate, not a guarantee: the root mean square error at step {step:,} should be "
            f"about {metrics.forecast[-1]:.3g}. {metrics.caveat or ''}"
        ).strip()
    return rows


def _describe_bound(bound: Bound, step: int, stop_reason: str | None) -> str:
    if not bound.applies:
        return f"Does not apply. {bound.reason}"
    if stop_reason:
        return f"Does not apply. {stop_reason}"
    if step == 0:
        return f"Applies. {bound.reason}"
    status = _format_status(np.ravel(bound.value)[-1], np.ravel(bound.informative)[-1])
    return f"{status} at step {step:,}, in the {bound.norm} norm. {bound.reason}"


def _format_status(value: float, is_informative: bool) -> str:
    status = "Applies" if is_informative else "Applies, but is not yet informative"
    return f"{status}: {format_upper_bound(value)}"


def _describe_certificate(analysis: Analysis, measurements: Measurements) -> str:
    row, certificate = measurements.row, measurements.certificate
    if tags.CERTIFICATE not in row or certificate is None:
        reasons = dict(measurements.skip_reasons)
        with skip_if_unavailable("certificate", reasons):
            analysis.require_own_certificate()
        if "certificate" in reasons:
            return f"Does not apply. {reasons['certificate']}"
        return "Applies, but is not computed for this step: agent.certify() computes it."
    text = (
        f"{_format_status(certificate.error, certificate.informative)}, from the first "
        f"run's samples alone. With probability {1 - certificate.delta:g}, its distance to "
        f"{certificate.target} is at most this, over {certificate.describe_coverage()}."
    )
    if certificate.policy_loss is not None:
        text += f" The greedy policy loses at most {format_upper_bound(certificate.policy_loss)}."
    if tags.OPTIMAL_STATES in row:
        proven_count, covered_count = row[tags.OPTIMAL_STATES], certificate.covered.sum()
        text += f" An action is proven optimal in {proven_count:,.0f} of those {covered_count:,}."
    return text


def _describe_operator(analysis: Analysis, metrics: APrioriMetrics) -> dict[str, str]:
    if analysis.resolved.environment.model is None:
        return {"constants": "They require a model."}
    rows: dict[str, str] = {}
    with skip_if_unavailable("stability", rows):
        if analysis.resolved.tasks[0].linear and hasattr(analysis.operator, "stability"):
            rows["stability"] = str(analysis.operator.stability)
    with skip_if_unavailable("fixed point", rows):
        bias, tolerance = analysis.compute_fixed_point_bias(), analysis.operator.root_error
        target = "robust values" if analysis.is_robust else "true values"
        if tolerance > 0:
            rows["fixed point"] = f"Within {format_upper_bound(bias + tolerance)} of the {target}."
        elif bias:
            rows["fixed point"] = f"Biased: {bias:.4g} from the {target}."
        else:
            rows["fixed point"] = f"The {target}."
    constants = metrics.constants | metrics.final_constants
    rows |= {name: f"{value + 0.0:.4g}" for name, value in constants.items()}
    if metrics.regime is not None:
        rows["stepsize regime"] = metrics.regime
    rows |= {name: f"Not available. {text}" for name, text in metrics.missing_constants.items()}
    return _deduplicate_reasons(rows)


def _deduplicate_reasons(rows: dict[str, str]) -> dict[str, str]:
    """Replace a long reason that an earlier row already gives by a reference to that row."""
    first_labels: dict[str, str] = {}
    result = {}
    for label, text in rows.items():
        status, _, reason = text.partition(". ")
        is_long = len(reason) > _MAX_REPEATED_REASON_LENGTH
        first_label = first_labels.setdefault(reason, label) if is_long else label
        result[label] = text if first_label == label else f"{status}. See {first_label}."
    return result
