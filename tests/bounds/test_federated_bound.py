import itertools
from functools import reduce

import numpy as np
import pytest
from drift_problems import (
    StubOperator,
    build_scalar_chain_drift,
    build_scalar_drift,
    compute_exact_second_moments,
)

from sa_rl.bounds.mean_square import compute_mean_square_bound, lyapunov_suggestion
from sa_rl.sa.norms import SupNorm
from sa_rl.sa.operator import Drift, Federation, Variance
from sa_rl.sa.stepsizes import Polynomial, convert_to_stepsize

ONE = np.ones(1)
INDEPENDENT, CORRELATED, PERIODIC = (
    np.full((2, 2), 0.5),
    np.array([[0.8, 0.2], [0.2, 0.8]]),
    np.eye(2)[::-1],
)


def compute_exact_error(transition, slopes, offsets, sync_every, stepsize, steps):
    """Return the error of the mean of agents that add α(slopes[j, y]x + offsets[j, y])."""
    n = len(slopes)
    states, agents = np.array(list(itertools.product(range(2), repeat=n))), np.arange(n)
    matrices = slopes[agents, states][:, :, None] * np.eye(n)
    average, identity = np.eye(n + 1), np.eye(n + 1)
    average[:n, :n] = 1 / n
    moments = compute_exact_second_moments(
        reduce(np.kron, [transition] * n),
        matrices,
        offsets[agents, states],
        stepsize,
        steps,
        np.ones(n),
        lambda k: (identity if k % sync_every else average)[:n, :n],
    )
    return np.sqrt(moments.mean(axis=(1, 2)))


def compute_bound_values(
    drift, n_agents, sync_every, stepsize, steps, dimension=1, disagreement=0.0, **attributes
):
    federation = Federation(n_agents, sync_every, disagreement)
    operator = StubOperator(drift, dimension=dimension, federation=federation, **attributes)
    return compute_mean_square_bound(operator, stepsize, steps, None, np.ones(dimension)).value


@pytest.mark.parametrize(
    ("transition", "factor"), [(INDEPENDENT, 4), (CORRELATED, 3.5), (PERIODIC, np.inf)]
)
@pytest.mark.parametrize("stepsize", [2e-3, Polynomial(2, 1000)])
@pytest.mark.parametrize("sync_every", [1, 5])
def test_bound_exceeds_the_exact_error_of_identical_agents(
    transition, factor, stepsize, sync_every
):
    slope, schedule = np.array([-0.8, -1.2]), convert_to_stepsize(stepsize)
    drift, offset = build_scalar_chain_drift(transition, slope, np.array([1.0, -1.0]))
    agents = np.tile(slope, (3, 1)), np.tile(offset, (3, 1))
    exact = compute_exact_error(transition, *agents, sync_every, schedule, 4000)
    result = compute_bound_values(drift, 3, sync_every, schedule, np.arange(4001))
    assert np.all(result >= exact * (1 - 1e-12))
    assert result[-1] <= factor * exact[-1]


def test_bound_covers_the_bias_of_infrequent_averaging():
    # There is no noise: one agent contracts toward 1/2, and the other has a constant negative
    # update.
    slopes, offsets = np.array([[-2.0] * 2, [0.0] * 2]), np.array([[1.0] * 2, [-1.0] * 2])
    drift = build_scalar_drift(1.0, 2.0, 1.0, variance=Variance(1.0, 0.0, 0.0))
    exact = compute_exact_error(
        INDEPENDENT, slopes, offsets, 200, convert_to_stepsize(1e-4), 50_000
    )
    result = compute_bound_values(drift, 2, 200, 1e-4, np.arange(len(exact)), disagreement=1.0)
    assert np.all(result >= exact * (1 - 1e-12))
    # The asymptotic bias is about αK/2, so a valid bound must depend on the averaging period.
    short_period_bound, long_period_bound = (
        compute_bound_values(drift, 2, period, 1e-4, 1e9, disagreement=1.0) for period in (1, 200)
    )
    assert short_period_bound < 0.9 * 1e-4 * 200 / 2 < long_period_bound


def test_mean_square_scales_as_one_over_n_and_increases_with_the_period():
    drift, alpha = build_scalar_drift(1.0, 1.0, 1.0), 1e-7
    squares = np.array([compute_bound_values(drift, n, 10, alpha, 1e12) ** 2 for n in (1, 4, 64)])
    assert squares * [1, 4, 64] == pytest.approx(alpha / 1.8, rel=0.05)
    for disagreement, growth in ((0.0, 4), (1.0, 16)):
        long_period_squares = [
            compute_bound_values(drift, 10**12, k, 1e-9, 1e14, disagreement=disagreement) ** 2
            for k in (1000, 4000)
        ]
        assert long_period_squares[1] / long_period_squares[0] == pytest.approx(growth, rel=0.05)
    assert (
        compute_bound_values(drift, 4, 10, alpha, 1e12, update_lag=1000) > 1.5 * squares[1] ** 0.5
    )


def test_sup_norm_bound_scales_as_one_over_n_above_the_envelope_exponent():
    drift = Drift(SupNorm(), 0.1, 1.9, 1.9, 1.0, 0.0)
    squares = [
        compute_bound_values(drift, n, 10, 1e-12, 1e16, dimension=30) ** 2 for n in (16, 256)
    ]
    assert squares[0] / squares[1] == pytest.approx(16, rel=0.05)


def test_reason_names_the_averaging_period_and_suggestion_reaches_the_target():
    operator = StubOperator(build_scalar_drift(1.0, 1.0, 1.0), federation=Federation(8, 1000))
    result = compute_mean_square_bound(operator, 0.01, 10**6, None, ONE)
    assert not result.informative
    assert "an average every 1000 updates" in result.reason
    schedule, steps = lyapunov_suggestion(operator, 0.01, ONE)
    assert compute_mean_square_bound(operator, schedule, steps, None, ONE).value <= 0.01
