"""The metrics that do not depend on a run's samples: its bounds, its forecast and its constants."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, field

import numpy as np

from sa_rl._util.types import Floats
from sa_rl.analysis.errors import Analysis
from sa_rl.analysis.skipping import skip_if_unavailable
from sa_rl.bounds.best import BEST
from sa_rl.bounds.bound import Bound
from sa_rl.sa.operator import NotApplicable
from sa_rl.tracking import tags
from sa_rl.tracking.history import Row, build_bound_columns
from sa_rl.training.run_state import SampleOrigin

_MIXING_DISTANCE = 0.25  # The conventional total-variation distance for the mixing time.


@dataclass
class APrioriMetrics:
    """The bounds, the forecast and the operator's constants, at increasing step counts.

    Attributes:
        steps: The step counts.
        bounds: The bounds at `steps` by name, with the best bound last.
        forecast: The forecast at `steps`.
        caveat: Why the forecast is inaccurate at the last step, if it is.
        constants: The constants that hold at every step.
        final_constants: The constants that hold at the last step only.
        regime: The classical stepsize regime of the run.
        skip_reasons: Why each missing metric is unavailable.
    """

    steps: Sequence[int]
    bounds: dict[str, Bound] = field(default_factory=dict)
    forecast: Floats | None = None
    caveat: str | None = None
    constants: dict[str, float] = field(default_factory=dict)
    final_constants: dict[str, float] = field(default_factory=dict)
    regime: str | None = None
    skip_reasons: dict[str, str] = field(default_factory=dict)

    @property
    def missing_constants(self) -> dict[str, str]:
        """The `skip_reasons` of the constants."""
        reasons = self.skip_reasons.items()
        return {name: reason for name, reason in reasons if name not in ("bounds", "forecast")}

    def to_rows(self) -> dict[int, Row]:
        """Return the finite values at each step, by tag."""
        columns = build_bound_columns(self.bounds)
        if self.forecast is not None:
            columns[tags.FORECAST] = self.forecast
        constants = {tags.OPERATOR + name: value for name, value in self.constants.items()}
        rows = {}
        for index, step in enumerate(self.steps):
            row = constants | {tag: column[index] for tag, column in columns.items()}
            if step == self.steps[-1]:
                row |= {tags.OPERATOR + name: value for name, value in self.final_constants.items()}
            rows[step] = {tag: float(value) for tag, value in row.items() if math.isfinite(value)}
        return rows


def compute_a_priori_metrics(
    analysis: Analysis, steps: Sequence[int], previous: APrioriMetrics | None = None
) -> APrioriMetrics:
    """Compute the metrics at `steps`, reusing the constants of `previous`.

    This does not read the estimates, so it can run in another thread during training.
    """
    metrics, run_state = APrioriMetrics(steps), analysis.run_state
    with skip_if_unavailable("bounds", metrics.skip_reasons):
        bounds = analysis.compute_bounds(np.array(steps, dtype=np.float64), tags.DELTA)
        metrics.bounds = bounds | {BEST: analysis.select_best_bound(bounds, tags.DELTA)}
    with skip_if_unavailable("forecast", metrics.skip_reasons):
        metrics.forecast, metrics.caveat = analysis.compute_forecast_with_caveat(steps)
    if previous is not None and previous.constants and run_state.origin != SampleOrigin.DATASET:
        metrics.constants, metrics.regime = previous.constants, previous.regime
        metrics.skip_reasons |= previous.missing_constants
    else:
        _add_constants(metrics, analysis)
    if "mixing_time" in metrics.constants and run_state.stepsize.is_global:
        with skip_if_unavailable("mixing_time_at_stepsize", metrics.skip_reasons):
            alpha = float(run_state.stepsize(steps[-1] // analysis.operator.samples_per_update))
            if alpha < 1:
                chain = analysis.resolved.tasks[0].chain
                metrics.final_constants["mixing_time_at_stepsize"] = chain.mixing_time(alpha)
    return metrics


def _add_constants(metrics: APrioriMetrics, analysis: Analysis) -> None:
    from sa_rl.bounds.survey import survey_constants

    task, run_state, reasons = analysis.resolved.tasks[0], analysis.run_state, metrics.skip_reasons
    with skip_if_unavailable("constants", reasons):
        if task.exploration is not None or run_state.origin == SampleOrigin.DATASET:
            raise NotApplicable("The constants require a fixed sampling chain; this run has none.")
        # The bias has its own tag, which needs no fixed chain.
        constants = analysis.operator.constants().items()
        metrics.constants = {name: value for name, value in constants if name != "limit_bias"}
    if "constants" in reasons:
        return
    with skip_if_unavailable("mixing_time", reasons):
        metrics.constants["mixing_time"] = task.chain.mixing_time(_MIXING_DISTANCE)
    if analysis.get_bound_unavailable_reason() is None:
        with skip_if_unavailable("phi_0 to phi_3", reasons):
            survey = survey_constants(analysis.operator, run_state.stepsize, analysis.start)
            metrics.regime = str(survey.pop("regime"))
            metrics.constants |= {name: float(value) for name, value in survey.items()}
