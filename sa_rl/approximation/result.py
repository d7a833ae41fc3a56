"""The result of `sa_rl.sa.run`: the iterates, their errors, and the bounds and forecast."""

from contextlib import suppress
from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path

import numpy as np
from numpy.typing import ArrayLike

from sa_rl._util.types import Floats, Ints
from sa_rl._util.validation import validate_delta
from sa_rl.bounds.best import BEST, BestBound, select_best_bound
from sa_rl.bounds.bound import Bound
from sa_rl.bounds.forecast import Forecast
from sa_rl.bounds.registry import BoundInputs, BoundsUnavailable, compute_bounds
from sa_rl.bounds.survey import survey_constants
from sa_rl.sa.norms import compute_error_norm
from sa_rl.sa.operator import NotApplicable
from sa_rl.sa.problem_operator import ProblemOperator
from sa_rl.sa.stepsizes import Stepsize
from sa_rl.tracking import tags
from sa_rl.tracking.history import (
    History,
    Row,
    build_bound_columns,
    build_history,
    summarize_errors,
)
from sa_rl.tracking.report import Report, format_upper_bound

_MAX_AVERAGED_VALUE_COUNT = 1000


@dataclass(eq=False, repr=False)
class Runs:
    """Independent runs of one problem. Errors are measured in `operator.error_norm`.

    Attributes:
        operator: The problem's mean operator, with its `root` and constants.
        stepsize: The stepsize schedule.
        seed: The random seed.
        polyak: Whether `iterates` are Polyak averages.
        compiled: Whether Numba compiled F.
        iterates: Each run's last iterate, or its mean iterate if `polyak`. The shape is (n_runs,
            d).
        steps: The number of updates in each run.
        directory: The TensorBoard run directory, or None.
        history: The logged columns by tag.
    """

    operator: ProblemOperator
    stepsize: Stepsize
    seed: int
    polyak: bool
    compiled: bool
    iterates: Floats
    steps: int = 0
    directory: Path | None = None
    _rows: dict[int, Row] = field(default_factory=dict)
    _errors: dict[int, Floats] = field(default_factory=dict)

    def __repr__(self) -> str:
        return f"<{len(self.iterates)} runs of {self.operator.problem.name}, {self.steps:,} steps>"

    def errors(self, norm: str | None = None) -> Floats:
        """Return each run's distance to the root.

        Args:
            norm: The norm. The default is `operator.error_norm`.

        Returns:
            An array of shape (n_runs,).

        Raises:
            NotApplicable: If the root is unknown.
        """
        errors = self.operator.compute_readout(self.iterates - self.operator.root)
        return compute_error_norm(errors, norm or self.operator.error_norm)

    def error_curves(self) -> tuple[Ints, Floats]:
        """Return each run's error at each logged step.

        Returns:
            The logged steps, and the errors as an array of shape (n_runs, steps).

        Raises:
            NotApplicable: If the root is unknown.
        """
        errors = self._errors or {self.steps: self.errors()}  # Raises if the root is unknown.
        return np.array(list(errors)), np.column_stack(list(errors.values()))

    def residuals(self) -> Floats:
        """Return each run's residual ‖E F(x, Y) − x‖.

        Returns:
            An array of shape (n_runs,). It is an estimate under continuous noise without `mean`.
        """
        return self.operator.compute_residual(self.iterates)

    def bounds(
        self, steps: ArrayLike | None = None, delta: float = tags.DELTA, *, all_times: bool = False
    ) -> dict[str, Bound]:
        """Compute the error bounds that do not require an MDP.

        Args:
            steps: A step count or an array of them. The default is `self.steps`.
            delta: The failure probability of high-probability bounds.
            all_times: Whether high-probability bounds must hold at all steps simultaneously.

        Returns:
            The bounds by name. A bound that does not apply states the reason.

        Raises:
            ValueError: If `steps` or `delta` is out of range.
        """
        inputs: BoundInputs | BoundsUnavailable
        if self.polyak:
            reason = "The bounds are for the last iterate, not for an average. Use polyak=False."
            inputs = BoundsUnavailable(reason, self.operator.error_norm)
        else:
            inputs = BoundInputs(self.operator, self.stepsize, self.operator.problem.start)
        steps = self.steps if steps is None else steps
        return compute_bounds(inputs, steps, delta, has_mdp=False, all_times=all_times)

    def compute_best_bound(
        self, steps: ArrayLike | None = None, delta: float = tags.DELTA
    ) -> BestBound:
        """Compute the smallest proven bound on one run's error, which is logged as `bound/best`.

        Args:
            steps: A step count or an array of them. The default is `self.steps`.
            delta: The failure probability at each step.

        Returns:
            The minimum of `bounds()`, where a bound on the root mean square is divided by √delta.

        Raises:
            ValueError: If `steps` or `delta` is out of range.
        """
        return select_best_bound(self.bounds(steps, delta), validate_delta(delta))

    def _compute_logged_bounds(self, steps: ArrayLike) -> dict[str, Bound]:
        bounds = self.bounds(steps)
        return bounds | {BEST: select_best_bound(bounds, tags.DELTA)}

    def forecast(self, steps: ArrayLike | None = None) -> float | Floats:
        """Estimate the root mean square error. The estimate is not a guarantee.

        Args:
            steps: A step count or an array of them. The default is `self.steps`.

        Returns:
            The estimated error at each of `steps`.

        Raises:
            NotApplicable: If the root is unknown, or the mean of F is too slow to evaluate.
        """
        return self._forecast(self.steps if steps is None else steps)

    @cached_property
    def history(self) -> History:
        """The logged columns: the measurements, and the bounds and forecast that apply."""
        history = build_history(self._rows)
        steps = history[tags.STEP]
        history |= build_bound_columns(self._compute_logged_bounds(steps))
        with suppress(NotApplicable):
            history[tags.FORECAST] = np.asarray(self.forecast(steps))
        for name, value in self.operator.constants().items():
            history[tags.OPERATOR + name] = np.full(len(steps), value)
        return history

    def record_metrics(self, steps: int, iterates: Floats, seconds: float) -> None:
        """Store `iterates` as the state after `steps` updates, and measure their errors."""
        self.steps, self.iterates, row = steps, iterates, {tags.SECONDS: seconds}
        with suppress(NotApplicable):
            self._errors[steps] = self.errors()
            row |= summarize_errors(tags.ERROR, self._errors[steps])
        with suppress(NotApplicable):
            row |= summarize_errors(tags.RESIDUAL, self.residuals())
        self._rows[steps] = row

    def get_settings(self) -> dict[str, object]:
        return {
            "problem": self.operator.problem.name,
            "dimension": self.operator.dimension,
            "noise": type(self.operator.problem.noise).__name__,
            "stepsize": str(self.stepsize),
            "polyak": self.polyak,
            "n_runs": len(self.iterates),
            "seed": self.seed,
            "compiled": self.compiled,
        }

    def build_report(self) -> Report:
        """Return the `Report` of the settings, the constants, the errors and the bounds."""
        constants: dict[str, float | str] = dict(self.operator.constants())
        with suppress(NotApplicable):
            constants |= survey_constants(self.operator, self.stepsize, self.operator.problem.start)
        last_row = self._rows[self.steps]
        errors = {
            tag: f"{last_row[tag]:.4g}" for tag in (tags.ERROR, tags.RESIDUAL) if tag in last_row
        }
        for kind, bound in self._compute_logged_bounds(self.steps).items():
            summary = (
                f"{format_upper_bound(float(bound.value))}." if bound.applies else "Does not apply."
            )
            errors[tags.BOUND + kind] = f"{summary} {bound.reason}"
        try:
            errors[tags.FORECAST] = f"{self.forecast():.4g}. An estimate, not a guarantee."
        except NotApplicable as error:
            errors[tags.FORECAST] = f"Not available. {error}"
        sections = {
            "Settings": {name: str(setting) for name, setting in self.get_settings().items()},
            "Constants": {k: v if isinstance(v, str) else f"{v:.4g}" for k, v in constants.items()},
            f"Error ({self.operator.error_norm}) after {self.steps:,} steps": errors,
        }
        return Report.from_sections(sections)

    def report(self) -> str:
        """Format the settings, the constants, and each bound with the reason that it applies or
        not.

        Returns:
            The report as plain text.
        """
        return self.build_report().render_text()

    @cached_property
    def _forecast(self) -> Forecast:
        problem = self.operator.problem
        is_mean_fast = self.compiled and len(problem.noise.values) <= _MAX_AVERAGED_VALUE_COUNT
        if problem.mean is None and not is_mean_fast:
            raise NotApplicable(
                "forecast() requires Problem(mean=...) if F is not compiled or the noise has more "
                f"than {_MAX_AVERAGED_VALUE_COUNT:,} values, because it evaluates E F many times."
            )
        return Forecast(self.operator, self.stepsize, problem.start, averaged=self.polyak)
