from dataclasses import replace

import numpy as np
import pytest
from drift_problems import StubOperator, build_scalar_drift
from scipy.stats import norm

from sa_rl.bounds.blocks import build_blocks
from sa_rl.bounds.tail import suggest_tail_stepsize, tail_bound
from sa_rl.bounds.tail.recursion import solve_tail_recursion
from sa_rl.sa.lyapunov import Geometry
from sa_rl.sa.norms import SupNorm
from sa_rl.sa.operator import BoundedNoise, Drift, Federation, SubGaussianNoise
from sa_rl.sa.stepsizes import PerVisit, Polynomial, convert_to_stepsize

ONE = np.ones(1)
BOUNDED = build_scalar_drift(1.0, 1.0, 1.0, noise=BoundedNoise(1.0))
GAUSSIAN = build_scalar_drift(1.0, 1.0, np.inf, noise=SubGaussianNoise(1.0, 1.0))
IMPLIED = build_scalar_drift(1.0, 2.0, 1.0)
MULTIPLICATIVE = build_scalar_drift(1.0, 2.0, 1.0, noise=BoundedNoise(1.0, 1.0))


def solve_recursion(noise, schedule, steps, tilt, resolution):
    blocks = build_blocks(schedule, np.array(steps, dtype=float), resolution)
    edge_distances = np.append(1.0, np.full(len(blocks.first_index), np.inf))
    return solve_tail_recursion(
        Geometry(1.0, 1.0, 1.0, 1.0), 1.0, noise, blocks, edge_distances, tilt, 0.05
    )


@pytest.mark.parametrize(
    ("noise", "tilt", "expected"),
    [(BOUNDED.noise, 0.5, (0.239395, 0.490095)), (GAUSSIAN.noise, 0.25, (0.439639, 0.692978))],
)
def test_recursion_matches_reference_values(noise, tilt, expected):
    result = solve_recursion(noise, Polynomial(2, 20), [100], tilt, 0)
    assert (result.fixed_time[0], result.global_band[0]) == pytest.approx(expected, rel=5e-6)


@pytest.mark.parametrize("noise", [BOUNDED.noise, GAUSSIAN.noise])
@pytest.mark.parametrize(
    "schedule",
    [convert_to_stepsize(0.01), Polynomial(2, 20), Polynomial(0.3, 2), Polynomial(2, 1, 0.6)],
)
def test_block_recursion_is_a_tight_bound_on_the_stepwise_recursion(noise, schedule):
    steps = np.arange(0, 20_000, 13)
    exact, result = (
        solve_recursion(noise, schedule, steps, 0.25, r).fixed_time for r in (0, 1 / 32)
    )
    assert np.all(result >= exact * (1 - 1e-9))
    assert np.all(result <= exact * 1.2)


@pytest.mark.parametrize(
    "stepsize", [0.01, Polynomial(2, 20), Polynomial(3, 1), Polynomial(0.3, 2)]
)
@pytest.mark.parametrize("delta", [0.3, 1e-9])
def test_bound_is_valid_and_tight_for_the_exact_gaussian_quantile(stepsize, delta):
    schedule, mean, variance = convert_to_stepsize(stepsize), 1.0, 0.0
    for alpha in schedule(np.arange(3000)):
        mean, variance = (1 - alpha) * mean, (1 - alpha) ** 2 * variance + alpha**2
    bound = tail_bound(StubOperator(GAUSSIAN), schedule, 3000, delta, ONE).value
    error = norm(mean, variance**0.5)
    assert error.sf(bound) + error.cdf(-bound) <= delta
    assert bound <= 4 * (abs(mean) + variance**0.5 * norm.isf(delta / 2))


@pytest.mark.parametrize(
    ("drift", "noise", "factor"),
    [
        (BOUNDED, lambda rng, x: rng.choice([-1.0, 1.0], x.shape), 3.3),
        (GAUSSIAN, lambda rng, x: rng.normal(size=x.shape), 4.0),
        (MULTIPLICATIVE, lambda rng, x: rng.choice([-1.0, 1.0], x.shape) * (1 + np.abs(x)), 5.5),
        (IMPLIED, lambda rng, x: rng.choice([-1.0, 1.0], x.shape) * (1 + x), 8.0),
    ],
    ids=["bounded", "gaussian", "multiplicative", "implied"],
)
@pytest.mark.parametrize("stepsize", [0.005, Polynomial(2, 200)])
def test_bound_is_tight_and_fails_with_probability_at_most_delta(drift, noise, factor, stepsize):
    rng, schedule, delta, steps = (
        np.random.default_rng(0),
        convert_to_stepsize(stepsize),
        0.3,
        np.arange(3001),
    )
    errors = np.ones((3001, 1000))
    for k, alpha in enumerate(schedule(steps[:-1])):
        errors[k + 1] = errors[k] + alpha * (noise(rng, errors[k]) - errors[k])
    errors = np.abs(errors)
    fixed_time_bound = tail_bound(StubOperator(drift), schedule, steps, delta, ONE).value
    band = tail_bound(StubOperator(drift), schedule, steps, delta, ONE, all_times=True).value
    assert (errors > fixed_time_bound[:, None]).mean(axis=1).max() <= delta
    assert (errors > band[:, None]).any(axis=0).mean() <= delta
    assert fixed_time_bound[-1] <= factor * np.quantile(errors[-1], 1 - delta)
    assert band[-1] <= factor * np.quantile(errors[1500:].max(axis=0), 1 - delta)
    # With an exact noise bound, some runs exceed half of the bound.
    if drift.noise:
        assert (errors > fixed_time_bound[:, None] / 2)[1500:].any(axis=0).mean() > 0.05


def test_band_grows_as_sqrt_log_k_under_a_constant_stepsize():
    band = tail_bound(StubOperator(BOUNDED), 0.001, [1e6, 1e18], 0.05, ONE, all_times=True).value
    # This is the maximum of αk nearly independent Gaussians with variance α/2.
    typical = np.sqrt(0.001 * np.log([1e3, 1e15]))
    assert np.all((typical < band) & (band < 2.5 * typical))


def test_multiplicative_noise_is_implied_by_the_lipschitz_constants():
    operator = StubOperator(Drift(SupNorm(), 0.1, 1.9, 1.9, 1.0, 0.0), dimension=30, box=(-10, 10))
    schedule, steps = suggest_tail_stepsize(operator, 0.1, 0.05, np.ones(30))
    bound = tail_bound(operator, schedule, [steps, 100 * steps], 0.05, np.ones(30))
    assert bound.informative.all()
    assert bound.value[0] <= 0.1
    assert bound.value[1] == pytest.approx(0.01, rel=0.4)


def test_noise_that_vanishes_at_the_root_gives_a_geometric_rate():
    operator = StubOperator(build_scalar_drift(1.0, 1.5, 0.0, noise=BoundedNoise(0.0, 1.5)))
    assert 0 <= tail_bound(operator, 0.001, 10**6, 0.05, ONE).value < 1e-6


@pytest.mark.parametrize(
    ("operator", "stepsize", "expected_text"),
    [
        (StubOperator(replace(BOUNDED, poisson_constant=2.0)), 0.1, 'sampling="iid"'),
        (StubOperator(replace(GAUSSIAN, noise=None)), 0.1, "sub-Gaussian"),
        (StubOperator(BOUNDED, federation=Federation(2, 5)), 0.1, "agents that average"),
        (StubOperator(BOUNDED), PerVisit(2, 2), "With stepsize=Polynomial("),
    ],
)
def test_inapplicable_bound_names_the_failed_precondition(operator, stepsize, expected_text):
    bound = tail_bound(operator, stepsize, 100, 0.05, ONE)
    assert (bound.applies, bound.value, bound.delta) == (False, np.inf, 0.05)
    assert expected_text in bound.reason


@pytest.mark.parametrize("delta", [0, 1, np.nan])
def test_invalid_delta_raises_value_error(delta):
    with pytest.raises(ValueError, match="delta"):
        tail_bound(StubOperator(BOUNDED), 0.1, 100, delta, ONE)
