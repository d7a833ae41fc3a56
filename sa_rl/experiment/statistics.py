"""Means and log-log slopes over independent runs, with confidence intervals."""

import math
from dataclasses import dataclass

import numpy as np
from numpy.typing import ArrayLike
from scipy.special import stdtrit

from sa_rl._util.types import Floats


@dataclass(frozen=True)
class Estimate:
    """A statistic over runs and its confidence interval. `x in estimate` tests the interval.

    Attributes:
        value: The point estimate.
        margin: The half-width of the interval. It is NaN for a single run.
        low: The lower endpoint of the interval.
        high: The upper endpoint of the interval.
    """

    value: float
    margin: float

    @property
    def low(self) -> float:
        return self.value - self.margin

    @property
    def high(self) -> float:
        return self.value + self.margin

    def __contains__(self, number: float) -> bool:
        return self.low <= number <= self.high

    def __format__(self, spec: str) -> str:
        if math.isnan(self.margin):
            return format(self.value, spec or ".4g")
        return f"{self.value:{spec or '.4g'}} ± {self.margin:{spec or '.2g'}}"

    def __str__(self) -> str:
        return format(self)


def compute_mean_band(
    samples: ArrayLike, confidence: float = 0.95, *, rms: bool = False
) -> tuple[Floats, Floats]:
    """Return the mean over runs (the first axis) and the half-width of its Student interval.

    Args:
        samples: An array whose first axis indexes the independent runs.
        confidence: The confidence level of the interval.
        rms: Whether to return the root mean square instead, with a delta-method interval.

    Returns:
        The mean and the half-width, which is NaN for a single run.

    Raises:
        ValueError: If `samples` is empty or `confidence` is not in (0, 1).
    """
    runs = np.asarray(samples, dtype=np.float64)
    quantile = _compute_t_quantile(len(runs), confidence)
    with np.errstate(all="ignore"):  # Diverging runs are huge, and a mean may be infinite.
        if rms:
            scale = np.maximum(np.abs(runs).max(axis=0), np.finfo(float).tiny)
            square, margin = compute_mean_band(np.square(runs / scale), confidence)
            root = np.sqrt(square)
            return scale * root, scale * margin / np.where(root > 0, 2 * root, 1)
        mean = runs.mean(axis=0)
        if len(runs) == 1:
            return mean, mean * np.nan
        return mean, quantile * (runs - runs[0]).std(axis=0, ddof=1) / math.sqrt(len(runs))


def estimate_mean(samples: ArrayLike, confidence: float = 0.95, *, rms: bool = False) -> Estimate:
    """Estimate a mean with a Student confidence interval.

    Args:
        samples: One number for each independent run.
        confidence: The confidence level of the interval.
        rms: Whether to estimate the root mean square instead of the mean.

    Returns:
        The estimate and its confidence interval.

    Raises:
        ValueError: If `samples` is empty or `confidence` is not in (0, 1).
    """
    mean, margin = compute_mean_band(samples, confidence, rms=rms)
    return Estimate(float(mean), float(margin))


def fit_slope(
    x: ArrayLike, samples: ArrayLike, confidence: float = 0.95, *, rms: bool = False
) -> Estimate:
    """Fit the least-squares slope of log(mean over runs) against log(x).

    The points of one run are correlated, so the interval comes from a jackknife over runs. It
    covers the sampling noise, but not curvature of the log-log curve.

    Args:
        x: The positive x-coordinates.
        samples: An array with one row for each run and one column for each x.
        confidence: The confidence level of the interval.
        rms: Whether to fit the root mean square instead of the mean.

    Returns:
        The slope and its confidence interval.

    Raises:
        ValueError: If the shapes differ, `x` has fewer than two distinct values, or an x or a mean
            is not positive and finite.
    """
    points = np.asarray(x, dtype=np.float64)
    runs = np.atleast_2d(np.asarray(samples, dtype=np.float64))
    if points.ndim != 1 or runs.ndim != 2 or runs.shape[1] != len(points):
        raise ValueError(
            f"samples must have one row per run and one column for each x, but x has the shape "
            f"{points.shape} and samples {runs.shape}."
        )
    if len(np.unique(points)) < 2:
        raise ValueError(f"fit_slope() requires at least two different values of x, got {points}.")
    power = 2 if rms else 1
    runs = runs**power
    mean = runs.mean(axis=0)
    if not all(((values > 0) & np.isfinite(values)).all() for values in (points, mean)):
        raise ValueError(
            f"x and the means must be positive and finite, got x={points}, means={mean}."
        )

    centered = np.log(points) - np.log(points).mean()
    weights = centered / (centered @ centered) / power
    slope, run_count = float(np.log(mean) @ weights), len(runs)
    quantile = _compute_t_quantile(run_count, confidence)
    if run_count == 1:
        return Estimate(slope, math.nan)
    leave_one_out_means = (runs.sum(axis=0) - runs) / (run_count - 1)
    if (leave_one_out_means <= 0).any():  # The mean depends entirely on one run.
        return Estimate(slope, math.inf)
    return Estimate(
        slope, quantile * math.sqrt((run_count - 1) * np.var(np.log(leave_one_out_means) @ weights))
    )


def _compute_t_quantile(n_runs: int, confidence: float) -> float:
    if not 0 < confidence < 1:
        raise ValueError(f"confidence must be in (0, 1), got {confidence}.")
    if n_runs == 0:
        raise ValueError("samples must contain at least one run, got 0.")
    return float(stdtrit(n_runs - 1, (1 + confidence) / 2))
