import math

import numpy as np
import pytest
from scipy import stats

from sa_rl.experiment.statistics import Estimate, estimate_mean, fit_slope

STEPS = np.geomspace(1e3, 1e5, 12)


def test_mean_interval_matches_scipy():
    samples = np.random.default_rng(0).normal(size=7)
    expected = stats.ttest_1samp(samples, 0).confidence_interval(0.9)
    estimate = estimate_mean(samples, 0.9)
    assert (estimate.low, estimate.high) == pytest.approx(tuple(expected))


def test_slope_matches_log_log_regression():
    samples = np.random.default_rng(0).lognormal(size=(5, 12)) * STEPS**-0.3
    expected = stats.linregress(np.log(STEPS), np.log(samples.mean(axis=0))).slope
    assert fit_slope(STEPS, samples).value == pytest.approx(expected)


def test_slope_intervals_cover_although_the_points_of_a_run_are_correlated():
    # The error of a running mean of Gaussians falls with slope −1/2 exactly.
    rng = np.random.default_rng(1)
    increments = rng.normal(size=(1000, 32, 12)) * np.sqrt(np.diff(STEPS, prepend=0))
    errors = np.abs(increments.cumsum(axis=-1)) / STEPS
    coverage = np.mean([-0.5 in fit_slope(STEPS, runs) for runs in errors])
    assert 0.925 < coverage < 0.975


def test_single_run_has_nan_margin():
    slope = fit_slope(STEPS, STEPS**-0.5)
    assert slope.value == pytest.approx(-0.5)
    assert math.isnan(slope.margin)
    assert str(estimate_mean([2.5])) == "2.5"


def test_estimate_accepts_format_specification():
    assert f"{Estimate(-0.5012, 0.0345):.2f}" == "-0.50 ± 0.03"


@pytest.mark.parametrize(
    ("x", "samples", "cause"),
    [
        ([1, 2, 3], [[1, 2]], "one column for each x"),
        ([2, 2], [[1, 2]], "two different"),
        ([0, 1], [[1, 2]], "positive"),
        ([1, 2], [[1, np.nan]], "positive"),
    ],
)
def test_invalid_slope_input_raises_value_error(x, samples, cause):
    with pytest.raises(ValueError, match=cause):
        fit_slope(x, samples)
