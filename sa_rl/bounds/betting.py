"""A confidence bound on a mean, by betting. It holds at all sample sizes simultaneously.

For nonnegative samples X with mean at most m, the wealth Π(1 − λ + λX/m) is a supermartingale for
each bet λ in [0, 1], and so is its average over several bets. By Ville's inequality it reaches 1/δ
with probability at most δ. The bound is the m at which it equals 1/δ. docs/theory/offline.md has
the proof.
"""

import math

import numpy as np
from numpy.typing import ArrayLike
from scipy.optimize import brentq

from sa_rl._util.validation import validate_delta

# The best bet is about √(2 log(1/δ)/n) times the mean over the standard deviation.
_BETS = 0.95 * 0.5 ** np.arange(14)
_LOG_TOLERANCE = 1e-9
_MIN_LOG_RATIO = -200.0


def compute_betting_lower_bound(samples: ArrayLike, minimum: float, delta: float) -> float:
    """Return a lower bound on the mean of `samples` that fails with probability at most `delta`.

    The samples need no upper limit. For an upper bound, negate the samples, their maximum and the
    result.

    Args:
        samples: Finite numbers. Each has the same conditional mean given the earlier ones, or a
            smaller one. Their count may depend on their values.
        minimum: A number that no sample can be below, fixed before the data. It may be −inf.
        delta: The failure probability, over all sample counts together.

    Returns:
        The bound, which is at least `minimum`.

    Raises:
        ValueError: If a sample is not finite or is below `minimum`, or `delta` is not in (0, 1).
    """
    threshold = math.log(len(_BETS) / validate_delta(delta))
    values, counts = np.unique(np.asarray(samples, dtype=np.float64), return_counts=True)
    if not (is_valid := np.isfinite(values) & (values >= minimum)).all():
        raise ValueError(
            f"Each sample must be finite and at least minimum={minimum}, "
            f"got {values[~is_valid][0]}."
        )
    if minimum == -math.inf or not (values > minimum).any():
        return minimum
    weights = counts.astype(np.float64)
    mean = (values - minimum) @ (weights / weights.sum())
    scaled_values = (values - minimum) / mean

    def compute_log_excess(log_ratio: float) -> float:
        """Return log(wealth · δ) at the candidate mean `minimum + mean * exp(log_ratio)`."""
        gains = scaled_values * math.exp(-log_ratio) - 1
        log_wealths = [np.log1p(bet * gains) @ weights for bet in _BETS]
        return float(np.logaddexp.reduce(log_wealths)) - threshold

    # At the sample mean the wealth is at most 1, and it increases as the candidate decreases.
    high, low = 0.0, -4 / math.sqrt(weights.sum())
    while compute_log_excess(low) < 0:
        if low <= _MIN_LOG_RATIO:
            return minimum
        high, low = low, max(4 * low, _MIN_LOG_RATIO)
    root = brentq(compute_log_excess, low, high, xtol=_LOG_TOLERANCE)
    return float(minimum + mean * math.exp(root - 2 * _LOG_TOLERANCE))
