"""The betting bound, against exact binomial probabilities and closed forms."""

import math

import numpy as np
import pytest
from scipy.stats import binom

from sa_rl.bounds.betting import compute_betting_lower_bound


@pytest.mark.parametrize("delta", [0.05, 0.5])
def test_exact_failure_probability_is_below_delta(delta):
    counts = np.arange(61)
    bounds = np.array([compute_betting_lower_bound(counts[:-1] < k, 0, delta) for k in counts])
    assert (np.diff(bounds) > 0).all()
    for mean in np.linspace(0.01, 0.99, 50):
        assert binom.pmf(counts, 60, mean)[bounds > mean].sum() <= delta


def test_margin_is_a_few_standard_errors_despite_a_distant_minimum():
    samples = np.random.default_rng(0).normal(size=20_000)
    margin = samples.mean() - compute_betting_lower_bound(samples, -20, 0.025)
    assert 1.96 < margin * math.sqrt(len(samples)) < 3.6


def test_uninformative_samples_give_the_minimum():
    assert compute_betting_lower_bound([], 2, 0.05) == 2
    assert compute_betting_lower_bound([2, 2], 2, 0.05) == 2
    assert compute_betting_lower_bound([1, 2], -math.inf, 0.05) == -math.inf


@pytest.mark.parametrize("sample", [-1, math.nan, math.inf])
def test_invalid_sample_raises_value_error(sample):
    with pytest.raises(ValueError, match="at least minimum=0"):
        compute_betting_lower_bound([1, sample], 0, 0.05)
