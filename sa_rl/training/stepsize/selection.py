"""Select the effective horizon H whose stepsize `PerVisit(2H, 2H, 1)` suits an error profile.

A small H leaves bias, and a large one amplifies noise. The selection minimizes the largest ratio,
over a range of training lengths, of the predicted error to that of the best H for each length.
"""

import math
from functools import cache

import numpy as np

from sa_rl._util.types import Floats
from sa_rl.training.stepsize.profile import NOISE_FRACTIONS, SWEEP_COUNTS, ErrorProfile

_HORIZONS = np.unique(np.round(2 ** (np.arange(4, 81) / 4))) / 2
_TIMES = np.geomspace(0.1, 1e7, 160)
_NEGLIGIBLE_ERROR = 5e-4  # As a fraction of the range of the values.
_NOISE_QUANTILE = 2.0  # The sup norm of the entries' noise, in standard deviations.
_MIN_STEP_COUNT, _MAX_STEP_COUNT = 1e4, 1e7
_TIE_RATIO = 1.05
_ACCEPTED_RATIO = 3.0
_MAX_TIED_HORIZON = 512


def select_horizon(profile: ErrorProfile, preferred: float | None = None) -> float:
    """Return the best horizon for `profile`, or `preferred` if its predicted error is adequate."""
    horizons = _HORIZONS if preferred is None else np.append(_HORIZONS, preferred)
    visit_counts = np.geomspace(1.0, max(_MAX_STEP_COUNT / profile.entry_count, 3000.0), 48)
    is_considered = visit_counts >= max(_MIN_STEP_COUNT / profile.entry_count, 5.0)
    floor = _NEGLIGIBLE_ERROR * profile.value_range
    errors = _predict_errors(profile, 2 * horizons[:, None], visit_counts)[..., is_considered]
    errors = np.maximum(errors, floor)
    ratios = (errors / errors.min(axis=1, keepdims=True)).max(axis=2)
    if preferred is not None and ratios[1, -1] <= _ACCEPTED_RATIO and profile.noise > 0:
        return preferred
    # The maximization bias often cancels the initial error instead of adding to it, so it is
    # a reason to shorten the horizon but not to lengthen it.
    is_allowed = horizons <= _find_best_horizon(horizons, ratios[0])
    return _find_best_horizon(horizons[is_allowed], ratios.max(axis=0)[is_allowed])


def _find_best_horizon(horizons: Floats, ratios: Floats) -> float:
    """Return the longest of the `horizons` that tie for the minimum error ratio."""
    ties = horizons[ratios <= _TIE_RATIO * ratios.min()]
    return float(ties.max(where=ties <= _MAX_TIED_HORIZON, initial=ties.min()))


def _predict_errors(profile: ErrorProfile, a: Floats, visit_counts: Floats) -> Floats:
    """Predict the sup-norm error under `PerVisit(a, a, 1)` after each of `visit_counts`.

    Returns:
        Shape (2, len(a), len(visit_counts)): without and with the maximization bias.
    """
    # The mean dynamics x' = Tx − x have applied a Poisson(t) number of sweeps at time t = Σα.
    bias_by_time = _build_poisson_weights() @ profile.bias
    times = a * np.log1p(visit_counts / a)
    bias = np.exp(np.interp(times, _TIMES, np.log(np.maximum(bias_by_time, 1e-300))))
    noise_fractions = np.minimum(a / np.sqrt((2 * a - 1) * (visit_counts + a)), 1.0)
    noise = _NOISE_QUANTILE * profile.noise * noise_fractions
    overestimates = _NOISE_QUANTILE * _accumulate_overestimates(profile, times, noise_fractions)
    return np.hypot([bias, bias + overestimates], noise)


def _accumulate_overestimates(
    profile: ErrorProfile, times: Floats, noise_fractions: Floats
) -> Floats:
    """Integrate the maximization bias, which bootstrapping retains for `persistence` sweeps."""
    steady_biases = np.interp(noise_fractions, NOISE_FRACTIONS, profile.maximization_bias, left=0.0)
    steady_biases *= profile.persistence
    retained = np.exp(-np.diff(times, prepend=0.0) / max(profile.persistence, 1.0))
    overestimates = (1 - retained) * steady_biases
    for index in range(1, times.shape[1]):
        overestimates[:, index] += retained[:, index] * overestimates[:, index - 1]
    return overestimates


@cache
def _build_poisson_weights() -> Floats:
    """Return the Poisson probability near each sweep count, for each mean in `_TIMES`."""
    shape = (SWEEP_COUNTS[:-1] + SWEEP_COUNTS[1:]) // 2 + 1
    # The Wilson–Hilferty approximation of the distribution function, which needs no SciPy.
    scores = 3 * np.sqrt(shape) * (np.cbrt(_TIMES[:, None] / shape) - 1 + 1 / (9 * shape))
    cumulative = np.frompyfunc(math.erfc, 1, 1)(scores / math.sqrt(2)).astype(np.float64) / 2
    return np.diff(cumulative, prepend=0.0, append=1.0)
