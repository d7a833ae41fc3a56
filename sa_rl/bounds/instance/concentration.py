"""The concentration inequalities of the instance bound."""

import numpy as np

from sa_rl._util.types import Floats


def bound_path_sum(mean: Floats, oscillation: Floats, variation: Floats, iota: float) -> Floats:
    """Bound a sum of nonnegative functionals of the trajectory (Lemma 1).

    Args:
        mean: The sum of their stationary means.
        oscillation: The maximum oscillation of their Poisson solutions.
        variation: The initial value plus the total increase of those solutions.
        iota: The bound fails with probability at most exp(−iota).
    """
    return (np.sqrt(mean + variation) + np.sqrt(oscillation * iota)) ** 2


def bound_martingale(variance: Floats, max_increment: Floats, iota: float) -> Floats:
    """Bound a martingale from above by Freedman's inequality.

    Args:
        variance: A bound on its predictable quadratic variation.
        max_increment: A bound on its increments.
        iota: The bound fails with probability at most exp(−iota).
    """
    jump = max_increment * iota / 3
    return jump + np.sqrt(jump**2 + 2 * variance * iota)


def bound_martingale_maximum(
    offsets: Floats, variance: Floats, max_increment: Floats, failure_probability: float
) -> float:
    """Bound the maximum over i of offsets[i] + |M_i|, for martingales M_i.

    The result is the smallest level, to 20 bits, at which the two-sided failure probabilities of
    Freedman's inequality sum to at most `failure_probability`.
    """
    iota = np.log(2 * len(offsets)) - np.log(failure_probability)
    low = float(offsets.max())
    high = float((offsets + bound_martingale(variance, max_increment, iota)).max())
    for _ in range(20):
        level = (low + high) / 2
        distances = level - offsets
        scales = np.maximum(2 * variance + 2 * max_increment * distances / 3, np.finfo(float).tiny)
        with np.errstate(over="ignore"):
            probability = 2 * np.exp(-(distances**2) / scales).sum()
        low, high = (low, level) if probability <= failure_probability else (level, high)
    return high
