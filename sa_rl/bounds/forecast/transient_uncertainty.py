"""The uncertainty of the forecast's transient, which is the remainder of the initial error.

The particles receive the noise of the fixed point. Far from the fixed point, the random order of
the visits adds noise that is proportional to the error, which changes the decay rate of the
transient. The relative change is about α under an affine mean update, and about √α under a maximum,
which converts variance into bias.
"""

import math

import numpy as np

from sa_rl._util.types import Floats

# The multiple of α or √α. It is fitted to simulations: see docs/theory/forecast.md.
_RATE_COEFFICIENT = 0.6
_POWERS = np.array([0.5, 1.0])


class TransientUncertainty:
    """Tracks the uncertainty of the noiseless particle, whose initial error is `error`.

    Attributes:
        current: The amount that may be added to the error now, as a pair: under a nonlinear mean
            update, and under an affine one.
        time_average: The mean of `current` over the time so far.
    """

    def __init__(self, error: float) -> None:
        self._min_error, self._time, self._log_uncertainty = error, 0.0, np.zeros(2)
        self.current: Floats = np.zeros(2)
        self.time_average: Floats = np.zeros(2)

    def record_error(self, time: float, error: float, stepsizes: Floats) -> None:
        """Update the uncertainty from the particle's `error` and the `stepsizes` at `time`."""
        if 0 < error < self._min_error:
            rate_uncertainty = _RATE_COEFFICIENT * np.minimum(stepsizes, 1.0).mean() ** _POWERS
            self._log_uncertainty += rate_uncertainty * math.log(self._min_error / error)
            self._min_error = error
        self.current = error * np.expm1(self._log_uncertainty)
        if time > self._time:
            self.time_average += (self.current - self.time_average) * (1 - self._time / time)
            self._time = time

    def extrapolate_time(self, factor: float) -> None:
        """Multiply the time by `factor`, assuming that the transient has vanished."""
        self._time *= factor
        self._min_error = 0.0
        self.time_average /= factor
