"""An estimate of the error at any horizon, from the mean update and the noise covariance.

One Gaussian step of a particle ensemble represents many updates. The result is not a guarantee.
docs/theory/forecast.md describes the method and its limitations.
"""

import math
from contextlib import suppress

import numpy as np
from numpy.typing import ArrayLike

from sa_rl._util.types import Floats
from sa_rl.bounds.bound import validate_steps
from sa_rl.bounds.forecast.ensemble import ParticleEnsemble
from sa_rl.bounds.forecast.rounds import forecast_round_errors
from sa_rl.bounds.search import Suggestion, search_stepsize
from sa_rl.sa.norms import compute_error_norm
from sa_rl.sa.operator import NotApplicable, Operator
from sa_rl.sa.stepsizes import Polynomial, Stepsize

MIN_RELIABLE_VISITS = 1000
"""The visit count of the rarest entry above which the noise is approximately Gaussian."""

_MAX_RELIABLE_STEPSIZE = 0.05
# The maximum uncertainty of the transient, as a fraction of the forecast.
_MAX_RELATIVE_UNCERTAINTY = 1.0
# A start is far if its error exceeds that of the zero vector by this factor.
_FAR_START_RATIO = 2.0
# The maximum number of coordinate updates, which takes a few seconds.
_MAX_WORK = 5e8
# A perturbation is negligible after its logarithm has decreased by this amount.
_MIN_LOG_DECAY = 4.0
_RECORD_TIME_RATIO = 1.02  # The ratio of times between recorded points.


class Forecast:
    """The estimated root mean square error as a function of the step count.

    A call resumes the simulation where earlier calls stopped. The simulation depends only on the
    constructor's arguments, so the value at a step does not depend on other queries.

    Args:
        operator: The mean operator.
        stepsize: The stepsize schedule.
        start: The initial estimate, of shape (d,).
        norm: The norm of the error. The default is `operator.error_norm`.
        averaged: If True, forecast the error of the mean of all iterates so far.

    Raises:
        NotApplicable: If the mean dynamics are unstable or the dimension is too large.
    """

    def __init__(
        self,
        operator: Operator,
        stepsize: Stepsize,
        start: Floats,
        norm: str | None = None,
        averaged: bool = False,
    ) -> None:
        self._samples_per_update, norm = operator.samples_per_update, norm or operator.error_norm
        self._operator, self._stepsize, self._start = operator, stepsize, start
        self._round_length, self._round_errors = operator.restart_every, np.empty(0)
        if self._round_length:
            self._round_errors = forecast_round_errors(
                operator, self._round_length, stepsize, start, norm
            )
            return
        self._ensemble = ParticleEnsemble(operator, stepsize, start, norm, averaged)
        self._is_steady = stepsize.is_constant and not averaged
        # An average reaches its asymptotic scaling later than the iterates do, and less exactly.
        self._remaining_checks, self._extrapolation_factor = (4, 4.0) if averaged else (1, 100.0)
        self._times, self._errors = [0.0], [self._ensemble.measure_errors()[1]]
        self._uncertainties = [np.zeros(2)]
        self._previous_stepsize = self._ensemble.get_stepsize()
        self._is_equilibrating = self._is_final = False

    def __call__(self, steps: ArrayLike, stop_error: float = -1.0) -> float | Floats:
        """Return the error after `steps`. The simulation stops once it reaches `stop_error`."""
        updates = np.floor(validate_steps(steps) / self._samples_per_update)
        if self._round_length:
            rounds = np.minimum(updates // self._round_length, len(self._round_errors) - 1)
            value = np.asarray(self._round_errors[rounds.astype(int)])
        else:
            value = self._compute_errors(updates, stop_error)
        return value if value.ndim else float(value)

    def get_caveat(self, steps: float) -> str | None:
        """Return all reasons why the value at `steps` is unreliable, or None."""
        reasons = [
            get_forecast_caveat(self._operator, steps, self._stepsize),
            self.get_start_caveat(steps),
        ]
        return " ".join(filter(None, reasons)) or None

    def get_start_caveat(self, steps: ArrayLike) -> str | None:
        """Return a warning if the transient's uncertainty dominates at any of `steps`, or None."""
        # Each round restarts from 0.
        if self._round_length:
            return None
        step_counts = validate_steps(steps).ravel()
        updates = np.floor(step_counts / self._samples_per_update)
        self._compute_errors(updates, -1.0)
        recorded_uncertainties = np.array(self._uncertainties)[:, int(self._ensemble.is_affine)]
        uncertainties = np.interp(np.log1p(updates), np.log1p(self._times), recorded_uncertainties)
        if not len(unreliable_steps := step_counts[uncertainties > _MAX_RELATIVE_UNCERTAINTY]):
            return None
        return (
            f"At step {unreliable_steps.max():,.0f} the forecast may be several times too low or "
            f"too high: the initial error of {self._errors[0]:.3g} has not decayed yet, and its "
            "decay rate depends on the random order of the visits, which the forecast omits."
        )

    @property
    def starts_far(self) -> bool:
        """Whether the initial estimate is much farther from the fixed point than zero is."""
        operator, starts = self._operator, np.array([self._start, np.zeros_like(self._start)])
        errors = operator.compute_readout(starts) - operator.compute_readout(operator.root)
        initial_error, default_error = compute_error_norm(errors, operator.error_norm)
        return bool(initial_error > _FAR_START_RATIO * default_error)

    def _compute_errors(self, updates: Floats, stop_error: float) -> Floats:
        max_updates = updates.max(initial=0.0)
        if max_updates > 0 and self._ensemble.is_unstable(max_updates):
            raise NotApplicable(
                f"The stepsize is still too large after {max_updates:.3g} updates: the mean update "
                "overshoots the fixed point and increases the error. Use a smaller stepsize."
            )
        while (
            not self._is_final and self._times[-1] < max_updates and self._errors[-1] > stop_error
        ):
            self._advance_ensemble()
        errors = np.log(np.maximum(self._errors, np.finfo(np.float64).tiny))
        value = np.exp(np.interp(np.log1p(updates), np.log1p(self._times), errors))
        return np.where(updates > 0, value, self._errors[0])

    def _advance_ensemble(self) -> None:
        ensemble = self._ensemble
        if ensemble.work > _MAX_WORK:
            raise NotApplicable(
                f"The forecast stops at {self._times[-1] * self._samples_per_update:.3g} steps: "
                "the decay rates of the errors differ too much for a problem of this dimension. "
                "Per-visit stepsizes, better-scaled features or a smaller gamma reduce that "
                "difference."
            )
        end_time = ensemble.time * _RECORD_TIME_RATIO
        for _ in range(8):
            ensemble.advance_particles()
            if ensemble.time > end_time:
                break
        transient_fraction, error, uncertainty = ensemble.measure_errors()
        has_decayed = ensemble.measure_probe_decay() >= _MIN_LOG_DECAY
        self._is_equilibrating &= not has_decayed
        if not self._is_equilibrating:
            self._times.append(ensemble.time)
            self._errors.append(error)
            self._uncertainties.append(
                uncertainty / error if error > ensemble.rounding_error else np.zeros(2)
            )
        self._is_final = error <= ensemble.rounding_error
        if has_decayed and not self._is_final:
            self._extrapolate_if_stationary(transient_fraction)

    def _extrapolate_if_stationary(self, transient_fraction: float) -> None:
        """Extrapolate if `transient_fraction` is small and the error scales as √stepsize."""
        ensemble = self._ensemble
        is_tracking = math.log(self._previous_stepsize / ensemble.get_stepsize()) <= _MIN_LOG_DECAY
        if transient_fraction <= 0.1 and is_tracking:
            self._remaining_checks -= 1
            if self._remaining_checks <= 0:
                self._is_final, self._is_equilibrating = self._is_steady, True
                ensemble.extrapolate_time(self._extrapolation_factor)
        self._previous_stepsize = ensemble.get_stepsize()
        ensemble.reset_probe()


def suggest_forecast_stepsize(
    operator: Operator,
    target: float,
    start: Floats,
    default_stepsize: Stepsize,
    averaged: bool = False,
    max_evaluations: int = 10,
) -> Suggestion | None:
    """Search for the stepsize with which the forecast reaches `target` in the fewest steps.

    The search starts from `default_stepsize` and never exceeds its initial value, because the
    forecast omits the multiplicative noise of large stepsizes.

    Returns:
        The stepsize and its step count, or None if no candidate needs at most 1e18 steps.

    Raises:
        NotApplicable: If no candidate reaches `target` and the forecast failed for one of them.
    """
    forecasts: dict[Stepsize, Forecast] = {}
    errors = []

    def compute_error(stepsize: Stepsize, steps: Floats) -> Floats:
        try:
            if stepsize(0) <= 1.01 * default_stepsize(0):  # The search rounds to three digits.
                if stepsize not in forecasts:
                    forecasts.clear()
                    forecasts[stepsize] = Forecast(operator, stepsize, start, averaged=averaged)
                return np.asarray(forecasts[stepsize](steps, target))
        except NotApplicable as error:
            errors.append(error)
        return np.full(steps.shape, np.inf)

    initial_stepsizes = [default_stepsize]
    if default_stepsize.is_global and default_stepsize.z < 1 and not averaged:
        with suppress(NotApplicable):
            a = 2 / operator.contraction_gap
            initial_stepsizes.append(Polynomial(a, a / float(default_stepsize(0)), 1.0))
    suggestion = search_stepsize(compute_error, target, initial_stepsizes, max_evaluations)
    if suggestion is None and errors:
        raise errors[0]
    return suggestion


def get_forecast_caveat(
    operator: Operator, steps: float, stepsize: Stepsize | None = None
) -> str | None:
    """Return why a forecast at `steps` is unreliable from any initial estimate, or None."""
    updates, min_frequency = steps / operator.samples_per_update, operator.frequencies.min()
    if min_frequency * updates < MIN_RELIABLE_VISITS:
        return (
            f"The forecast is rough here: the rarest entry has had about "
            f"{min_frequency * updates:.3g} visits, and it takes {MIN_RELIABLE_VISITS:,}, or "
            f"{MIN_RELIABLE_VISITS * operator.samples_per_update / min_frequency:.3g} steps, to "
            "be reliable."
        )
    alpha = stepsize(updates * (1.0 if stepsize.is_global else min_frequency)) if stepsize else 0.0
    if alpha > _MAX_RELIABLE_STEPSIZE:
        return (
            f"The forecast is rough here: the rarest entry's stepsize is still {alpha:.2g}, and it "
            f"is reliable below {_MAX_RELIABLE_STEPSIZE}."
        )
    return None
