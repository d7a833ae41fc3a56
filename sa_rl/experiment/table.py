"""The summary report of a comparison, with one table for each environment."""

import math
from collections.abc import Callable, Sequence

from sa_rl.bounds.registry import BOUNDS
from sa_rl.experiment.metrics import METRIC_TITLES, STATE_ERROR
from sa_rl.experiment.result import Result
from sa_rl.experiment.statistics import Estimate
from sa_rl.tracking import tags
from sa_rl.tracking.report import Report, format_upper_bound

_EMPTY_CELL = "–"
_CONFIDENCE = f"{1 - tags.DELTA:.0%}"


def group_by_environment(results: Sequence[Result]) -> dict[str, list[Result]]:
    groups: dict[str, list[Result]] = {}
    for result in results:
        groups.setdefault(result.environment, []).append(result)
    return groups


def get_short_label(result: Result) -> str:
    return result.label.removeprefix(f"{result.environment}/")


def build_summary_report(results: Sequence[Result]) -> Report:
    """Build the tables of `results`, followed by explanatory notes and failure messages."""
    report = Report()
    for environment, group in group_by_environment(results).items():
        _add_results_table(report, environment, group)
    report.add_paragraph(_format_notes(results), "dim")
    for result in results:
        if result.message:
            outcome = f"has no {result.metric}" if result.status == "finished" else result.status
            report.add_paragraph(f"{result.label} {outcome}: {result.message}", "red")
    return report


def _format_heading(environment: str, group: Sequence[Result]) -> str:
    parts = [METRIC_TITLES.get(group[0].metric, group[0].metric)]
    if sample_counts := [int(result.steps[-1]) for result in group if result.status == "finished"]:
        parts[0] += f" after {max(sample_counts):,} samples"
    if len(run_counts := {result.settings["n_runs"] for result in group}) == 1:
        parts.append(f"{min(run_counts)} run{'s' * (min(run_counts) > 1)}")
    if (optimal_return := group[0].last(tags.OPTIMAL_RETURN)) is not None and group[
        0
    ].metric == tags.RETURN:
        parts.append(f"optimum {optimal_return:.4g}")
    return f"{environment}: {', '.join(parts)}"


def _add_results_table(report: Report, environment: str, group: Sequence[Result]) -> None:
    is_error = tags.is_error_scale(group[0].metric)
    cells: dict[str, Callable[[Result], str | None]] = {
        "error" if is_error else "mean": _format_final_value,
        "rate": _format_rate if is_error else lambda result: None,
        "bound": _format_bound,
        "certified": _format_certificate,
        "time": _format_seconds,
    }
    columns = {title: [cell(result) for result in group] for title, cell in cells.items()}
    columns = {title: column for title, column in columns.items() if any(column)}
    rows = [
        [get_short_label(result), *(cell or _EMPTY_CELL for cell in row)]
        for result, *row in zip(group, *columns.values(), strict=True)
    ]
    error_rows = [index for index, result in enumerate(group) if result.status != "finished"]
    heading = _format_heading(environment, group)
    report.add_table(heading, ["algorithm", *columns], rows, error_rows=error_rows)


def _format_final_value(result: Result) -> str:
    if result.status != "finished":
        return result.status
    if result.metric not in result.curves or math.isnan(result.final().value):
        return "not measured"
    return _format_estimate(result.final())


def _format_estimate(estimate: Estimate) -> str:
    """Format `estimate` with enough decimals to show two significant digits of its margin."""
    magnitude = abs(estimate.value)
    if not (1e-4 < magnitude < 1e6 and magnitude * 1e-5 < estimate.margin < math.inf):
        return str(estimate)
    return f"{estimate:.{max(0, 1 - math.floor(math.log10(estimate.margin)))}f}"


def _format_rate(result: Result) -> str | None:
    try:
        return f"{result.rate():z.2f}" if result.status == "finished" else None
    except KeyError, ValueError:  # An error of exactly 0, or a single step, has no slope.
        return None


def _is_biased(result: Result) -> bool:
    return bool(result.last(tags.BIAS))


def _format_bound(result: Result) -> str | None:
    if result.bound is None or not tags.is_error_scale(result.metric):
        return None
    kind, value = result.bound
    marker = "*" if _is_biased(result) and result.metric != tags.ERROR else ""
    return f"{format_upper_bound(value)} {kind}{marker}"


def _format_certificate(result: Result) -> str | None:
    is_displayed = result.status == "finished" and result.metric.startswith("error/")
    certified_error = result.last(tags.CERTIFICATE)
    return (
        format_upper_bound(certified_error)
        if is_displayed and certified_error is not None
        else None
    )


def _format_seconds(result: Result) -> str | None:
    seconds = result.last(tags.SECONDS)
    return None if seconds is None else f"{seconds:.1f}s"


def _format_notes(results: Sequence[Result]) -> str:
    metrics = {result.metric for result in results}
    bounds = {cell for cell in map(_format_bound, results) if cell}
    notes = []
    if any(result.settings["n_runs"] > 1 for result in results):
        notes.append("± gives 95% confidence intervals over runs.")
    if any(map(tags.is_error_scale, metrics)):
        notes.append(
            "Errors are root mean squares over runs, and the rate is their log-log slope from a "
            "tenth of the samples on."
        )
    if bounds:
        notes.append(
            "The best proven bound is shown where it is informative. It holds for one run with "
            f"probability {_CONFIDENCE}."
        )
    notes += [
        f"The {name} bound on the root mean square is converted by Markov's inequality."
        for name, spec in BOUNDS.items()
        if not spec.is_high_probability and any(name in cell for cell in bounds)
    ]
    if any(bound.endswith("*") for bound in bounds):
        notes.append("* It bounds the distance to the method's fixed point, which is biased.")
    if any(map(_format_certificate, results)):
        notes.append(
            f"The certified error ({_CONFIDENCE}) is proven from the first run's samples alone. "
            "Without a model it covers only the states that the run acted in."
        )
    if tags.EPISODE_RETURN in metrics:
        notes.append("Training episodes follow the behavior, exploration included.")
    for environment, group in group_by_environment(results).items():
        if any(result.settings.get("estimated") for result in group):
            notes.append(
                f"{environment} is estimated from samples: these results "
                "are not guarantees for the real environment."
            )
        is_error_to_target = group[0].metric in (tags.TRUE_ERROR, STATE_ERROR)
        if is_error_to_target and len({result.target for result in group}) > 1:
            notes.append(f"On {environment} the true values differ: each error has its own target.")
    return " ".join(notes)
