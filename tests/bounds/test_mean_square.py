import re
from dataclasses import replace

import numpy as np
import pytest
from drift_problems import (
    StubOperator,
    build_scalar_chain_drift,
    build_scalar_drift,
    compute_exact_second_moments,
)
from hypothesis import given, settings
from hypothesis import strategies as st
from scipy.linalg import solve_continuous_lyapunov

from sa_rl.bounds.blocks import build_blocks
from sa_rl.bounds.mean_square import compute_mean_square_bound, lyapunov_suggestion
from sa_rl.bounds.mean_square.forms import UpdateMoments, compute_first_form, compute_variance_form
from sa_rl.bounds.mean_square.recursion import solve_mean_square_recursion
from sa_rl.bounds.search import find_min_steps, search_stepsize
from sa_rl.bounds.survey import survey_constants
from sa_rl.bounds.worst_case import compute_worst_case_distances
from sa_rl.sa.lyapunov import Geometry, MoreauEnvelope
from sa_rl.sa.norms import QuadraticNorm, SupNorm
from sa_rl.sa.operator import Drift, NotApplicable, Operator, Rounds, Variance
from sa_rl.sa.stepsizes import PerVisit, Polynomial, convert_to_stepsize

ONE = np.ones(1)


def solve_recursion(
    function, drift, stepsize, steps, resolution, max_distance=np.inf, moments=None
):
    blocks = build_blocks(convert_to_stepsize(stepsize), np.array(steps, dtype=float), resolution)
    edges, worst_case = compute_worst_case_distances(drift, blocks, 1.0, max_distance)
    constants = drift.lipschitz, drift.noise_at_fixed_point, drift.poisson_constant
    if moments:
        form = compute_variance_form([function], blocks, moments)
    else:
        form = compute_first_form([function], blocks, *constants)
    with np.errstate(over="ignore"):
        return np.minimum(
            solve_mean_square_recursion([function], blocks, form, edges), worst_case**2
        )


def build_quadratic_geometry(rate):
    return Geometry(1.0, 1.0, 1.0, rate)


@pytest.mark.parametrize(
    ("function", "constants", "stepsize", "max_distance", "expected"),
    [
        (
            build_quadratic_geometry(1),
            (1, 1, 0),
            0.1,
            np.inf,
            {1: 0.84, 10: 0.233287, 100: 0.111111},
        ),
        (
            build_quadratic_geometry(0.5),
            (1.5, 1, 2),
            Polynomial(4, 200),
            np.inf,
            {1: 1.1025, 100: 1.70970, 10000: 0.0155883},
        ),
        (
            build_quadratic_geometry(0.5),
            (1.5, 1, 2),
            Polynomial(4, 10),
            3.0,
            {1: 4, 100: 9, 1000: 0.650340},
        ),
        (MoreauEnvelope(0.2, 4).geometry(4, 0.5), (1.5, 1, 1), 5e-4, np.inf, {10000: 0.188235}),
    ],
)
def test_recursion_matches_reference_values(function, constants, stepsize, max_distance, expected):
    drift = build_scalar_drift(function.rate, *constants)
    result = solve_recursion(function, drift, stepsize, list(expected), 0, max_distance)
    assert result == pytest.approx(list(expected.values()), rel=5e-6)
    block_result = solve_recursion(function, drift, stepsize, list(expected), 1 / 64, max_distance)
    assert np.all(block_result >= result * (1 - 1e-12))
    assert np.all(block_result <= result * 1.1)


def test_variance_form_matches_its_formulas():
    lipschitz, sigma, t, nu = 1.5, 0.7, 5.0, 0.4
    function, schedule = MoreauEnvelope(0.2, 4).geometry(4, 0.5), Polynomial(3, 500, 0.8)
    _, upper, k, phi, _ = function
    alpha, decrease = schedule(0), schedule(0) - schedule(1)
    h = k / 2 + alpha * t
    p = alpha**2 * (h * lipschitz**2 + (k + 1) * t * lipschitz) + decrease * t
    q = (
        alpha**2 * (2 * h * lipschitz * sigma + (k + 1) * t * sigma + k * nu * lipschitz)
        + decrease * nu
    )
    expected = [
        1.8 * phi - 2 * upper * p / alpha,
        alpha**2 * (h * sigma**2 + k * nu * sigma) + q**2 * upper / (0.4 * phi * alpha),
        4 * alpha * t * upper,
        alpha * nu**2 / (4 * t),
    ]
    blocks = build_blocks(schedule, np.zeros(1))
    form = compute_variance_form([function], blocks, UpdateMoments(lipschitz, sigma, sigma, t, nu))
    assert np.ravel(form) == pytest.approx(expected)


@settings(derandomize=True, deadline=None, max_examples=150)
@given(
    first=st.floats(-4, 0),
    h=st.floats(0.5, 3000),
    z=st.sampled_from([0, 0.3, 0.7, 1]),
    rate=st.floats(0.05, 1),
    tau=st.sampled_from([0, 0.5, 4]),
    noise=st.floats(0, 5),
    max_distance=st.sampled_from([1.0, 4.0, np.inf]),
    second_moments=st.booleans(),
)
def test_block_recursion_is_at_least_the_stepwise_recursion(
    first, h, z, rate, tau, noise, max_distance, second_moments
):
    schedule, drift = Polynomial(10**first * h**z, h, z), build_scalar_drift(rate, 1.2, noise, tau)
    moments = UpdateMoments(1.2, noise, noise, tau, tau * noise) if second_moments else None
    function, steps = Geometry(1.1, 1.3, 2.0, rate), np.arange(0, 6000, 7)
    exact = solve_recursion(function, drift, schedule, steps, 0, max_distance, moments)
    for resolution in (1 / 64, 1 / 4):
        result = solve_recursion(
            function, drift, schedule, steps, resolution, max_distance, moments
        )
        assert np.all(result >= np.minimum(exact, 1e290) * (1 - 1e-9) - 1e-15)


@pytest.mark.parametrize(
    ("transition", "factor"),
    [
        ([[0.5, 0.5], [0.5, 0.5]], 2.0),
        ([[0.9, 0.1], [0.1, 0.9]], 1.5),
        ([[0.98, 0.02], [0.06, 0.94]], 3.0),
        ([[0.0, 1.0], [1.0, 0.0]], np.inf),
    ],
    ids=["independent", "correlated", "asymmetric", "periodic"],
)
@pytest.mark.parametrize("stepsize", [1e-3, Polynomial(2, 1000), Polynomial(0.05, 300, 0.6)])
def test_bound_is_valid_and_tight_in_one_dimension(transition, factor, stepsize):
    transition, slope, schedule = (
        np.array(transition),
        np.array([-0.9, -1.1]),
        convert_to_stepsize(stepsize),
    )
    drift, offset = build_scalar_chain_drift(transition, slope, np.array([1.0, -1.0]))
    moments = compute_exact_second_moments(
        transition, slope[:, None, None], offset[:, None], schedule, 6000, ONE
    )
    exact = np.sqrt(moments[:, 0, 0])
    for stated_drift in (replace(drift, variance=None), drift):
        bound = compute_mean_square_bound(
            StubOperator(stated_drift), schedule, np.arange(6001), 0.05, ONE
        ).value
        assert np.all(bound >= exact * (1 - 1e-12))
    assert bound[-1] <= factor * exact[-1]


def test_bound_is_valid_and_tight_in_two_dimensions():
    mean, perturbation = np.array([[-1.0, 0.6], [-0.2, -0.8]]), np.array([[0.1, 0.0], [0.2, -0.1]])
    matrices, offsets = (
        np.array([mean + perturbation, mean - perturbation]),
        np.array([[1, 0.5], [-1, -0.5]]),
    )
    p = solve_continuous_lyapunov(mean.T, -np.eye(2))
    root, norm = np.linalg.cholesky(p).T, QuadraticNorm(p)
    lipschitz = max(np.linalg.norm(root @ a @ np.linalg.inv(root), 2) for a in matrices)
    rate, noise = 0.5 / np.linalg.eigvalsh(p)[-1], norm(offsets).max()
    operator = StubOperator(Drift(norm, rate, lipschitz, lipschitz, noise, 0.0), dimension=2)
    schedule, start = Polynomial(3, 300), np.array([1.0, -2.0])
    uniform_transitions = np.full((2, 2), 0.5)
    # The first sample is y = 0 in one run and, with the labels swapped, y = 1 in the other.
    moments = sum(
        compute_exact_second_moments(
            uniform_transitions, matrices[order], offsets[order], schedule, 5000, start
        )
        / 2
        for order in ([0, 1], [1, 0])
    )
    exact = np.sqrt(np.einsum("kij,ij->k", moments, p))
    bound = compute_mean_square_bound(operator, schedule, np.arange(5001), None, start).value
    assert np.all(bound >= exact * (1 - 1e-12))
    assert bound[-1] <= 1.7 * exact[-1]


def build_sup_norm_operator(gap=0.1, **attributes):
    drift = Drift(SupNorm(), gap, 1.9, 1.9, 1.0, 3.0, variance=Variance(0.5, 4.0, 0.0))
    return StubOperator(drift, dimension=30, box=(-10.0, 10.0), **attributes)


@pytest.mark.parametrize("gap", [0.5, 1e-2])
def test_selected_envelope_is_near_the_grid_optimum(gap):
    operator, start = build_sup_norm_operator(gap), np.ones(30)
    schedule, steps = lyapunov_suggestion(operator, 0.1, start)
    result = compute_mean_square_bound(operator, schedule, steps, None, start).value
    moments = UpdateMoments(1.9, 0.5, 0.5, 4.0, 0.0)
    grid = [
        MoreauEnvelope(theta, p).geometry(30, gap)
        for theta in np.geomspace(1e-3, 1e3, 25)
        for p in np.geomspace(2, 2000, 12)
    ]
    best = min(
        solve_recursion(function, operator.drifts[0], schedule, [steps], 1 / 64, 10.0, moments)[0]
        for function in grid
        if function.rate > 0
    )
    assert 0.8 * best**0.5 <= result <= 1.03 * best**0.5


def test_rate_is_one_over_k_up_to_1e18_steps_with_a_small_gap():
    operator = StubOperator(build_scalar_drift(1e-5, 1.0, 1.0))
    bound = compute_mean_square_bound(operator, Polynomial(2e5, 1e11), [1e16, 1e18], None, ONE)
    # For α = a/k the limit of k·E e² is a²σ²/(2φa − 1).
    assert bound.value**2 * [1e16, 1e18] / (4e10 / 3) == pytest.approx([1.3, 1.3], abs=0.3)


def test_value_is_independent_of_other_queried_steps():
    operator, schedule, steps = (
        build_sup_norm_operator(),
        Polynomial(40, 1e7),
        np.array([[0, 1e9], [12345, 1e7]]),
    )
    joint_bound = compute_mean_square_bound(operator, schedule, steps, None, np.ones(30))
    separate_values = [
        compute_mean_square_bound(operator, schedule, k, None, np.ones(30)).value
        for k in steps.ravel()
    ]
    assert joint_bound.value.shape == joint_bound.informative.shape == (2, 2)
    assert joint_bound.value.ravel().tolist() == separate_values
    assert compute_mean_square_bound(operator, schedule, [], None, np.ones(30)).value.shape == (0,)


def test_bound_applies_samples_per_update_error_scale_and_root_error():
    drift = build_scalar_drift(1.0, 1.0, 1.0)
    base = compute_mean_square_bound(StubOperator(drift), 0.01, 100, None, ONE).value
    sweep_operator = StubOperator(replace(drift, error_scale=3.0), samples_per_update=7)
    assert compute_mean_square_bound(
        sweep_operator, 0.01, [700, 706], None, ONE
    ).value == pytest.approx(3 * base)
    inexact = compute_mean_square_bound(
        StubOperator(drift, root_error=0.25), 0.01, 100, None, 0.75 * ONE
    )
    assert inexact.value == pytest.approx(base + 0.25)


def test_lagged_bound_covers_the_maximum_error_within_the_lag():
    rng, lag = np.random.default_rng(0), 8
    x, recent = np.zeros(20_000), []
    for _ in range(100):
        x = x + 0.1 * (rng.choice([-1.0, 1.0], len(x)) - x)
        recent = [*recent[-lag:], x**2]
    worst = np.sqrt(np.max(recent, axis=0).mean())
    drift = build_scalar_drift(1.0, 1.0, 1.0)
    bound_without_lag, bound_with_lag = (
        compute_mean_square_bound(StubOperator(drift, update_lag=n), 0.1, 100, None, 0 * ONE).value
        for n in (0, lag)
    )
    assert bound_without_lag < worst < bound_with_lag


def test_the_box_caps_the_bound_only_while_the_stepsize_is_at_most_one():
    capped = compute_mean_square_bound(build_sup_norm_operator(), 1.0, 1000, None, np.ones(30))
    assert (capped.value, capped.applies, capped.informative) == (10.0, True, False)
    assert "the stepsize is then 1" in capped.reason
    assert (
        compute_mean_square_bound(build_sup_norm_operator(), 1.5, 10**6, None, np.ones(30)).value
        == np.inf
    )


def test_round_errors_propagate_through_the_outer_contraction():
    drift = build_scalar_drift(1.0, 1.0, 1.0)
    per_round = (
        compute_mean_square_bound(StubOperator(drift), 0.01, 500, None, 3 * ONE).value + 0.05
    )
    expected = [2.0]
    for _ in range(3):
        expected.append(0.8 * expected[-1] + per_round)
    operator = StubOperator(drift, rounds=Rounds(500, 0.2, 0.05, (3.0,)))
    bound = compute_mean_square_bound(operator, 0.01, [499, 500, 1499, 1500], None, 2 * ONE)
    assert bound.value == pytest.approx(expected)


def test_inapplicable_bound_advises_a_stepsize_that_reaches_the_target():
    operator, start = build_sup_norm_operator(), np.ones(30)
    inapplicable = compute_mean_square_bound(operator, PerVisit(20, 20), [10, 100], None, start)
    assert not inapplicable.applies
    assert np.isinf(inapplicable.value).all()
    pattern = r"own visits.*Polynomial\((.*), (.*), 1\) it would fall to (.*) after (.*) steps"
    a, h, target, steps = map(float, re.search(pattern, inapplicable.reason).groups())
    advised = compute_mean_square_bound(
        operator, Polynomial(a, h), [steps / 1.1, steps], None, start
    )
    assert advised.value[1] <= target < advised.value[0]
    assert advised.informative[1]


def test_missing_drift_makes_the_bound_inapplicable_and_the_search_raise():
    class OperatorWithoutDrift(Operator):
        dimension, root = 1, np.zeros(1)

        def mean(self, x):
            return -x

    assert (
        "states no drift"
        in compute_mean_square_bound(OperatorWithoutDrift(), 0.1, 5, None, ONE).reason
    )
    assert not compute_mean_square_bound(
        StubOperator(build_scalar_drift(1, 1, np.inf)), 0.1, 5, None, ONE
    ).applies
    with pytest.raises(NotApplicable):
        lyapunov_suggestion(OperatorWithoutDrift(), 0.1, ONE)


@pytest.mark.parametrize("steps", [-1, np.nan, [1, np.inf]])
def test_invalid_steps_raise_value_error(steps):
    with pytest.raises(ValueError, match="steps must be"):
        compute_mean_square_bound(build_sup_norm_operator(), 0.1, steps, None, np.ones(30))


def test_the_search_finds_a_known_optimum():
    assert find_min_steps(lambda k: 1e6 / (k + 1), 1.0) == pytest.approx(1e6, rel=0.02)
    assert find_min_steps(lambda k: k * 0 + 2, 1.0) == np.inf

    def compute_error(schedule, steps):
        return (
            (1 + np.log(schedule.a / 30) ** 2 + np.log(schedule(0) / 0.01) ** 2) * 1e6 / (steps + 1)
        )

    result = search_stepsize(compute_error, 1.0, [PerVisit(5, 10)], max_evaluations=60)
    assert isinstance(result.stepsize, PerVisit)
    assert result.steps == pytest.approx(1e6, rel=0.06)


def test_survey_constants_give_a_valid_and_weaker_bound():
    operator = StubOperator(Drift(SupNorm(), 0.3, 1.7, 1.7, 1.0, 0.0), dimension=8)
    phi = survey_constants(operator, 1e-5, 2 * np.ones(8))
    alpha, steps = phi["phi_0"], np.geomspace(1, 1e7, 30).round()
    contraction = (1 - phi["phi_2"] * alpha) ** steps
    classical = phi["phi_1"] * contraction + phi["phi_3"] * alpha * (1 - contraction) / phi["phi_2"]
    mean_square_bound = (
        compute_mean_square_bound(operator, alpha, steps, None, 2 * np.ones(8)).value ** 2
    )
    assert np.all(mean_square_bound <= classical * (1 + 1e-9))
    assert classical[-1] <= 5 * mean_square_bound[-1]


@pytest.mark.parametrize(
    ("stepsize", "expected_text"),
    [
        (0.01, "constant"),
        (Polynomial(3, 100), "O(1/k)"),
        (Polynomial(1, 100), "O(k^-0.5)"),
        (Polynomial(1, 1, 0.7), "polynomial"),
        (PerVisit(2, 2), "none"),
    ],
)
def test_survey_constants_report_the_stepsize_regime(stepsize, expected_text):
    result = survey_constants(StubOperator(build_scalar_drift(0.5, 2.0, 3.0)), stepsize, 2 * ONE)
    assert expected_text in result.pop("regime")
    assert result == {"phi_0": 1 / 16, "phi_1": 4.0, "phi_2": 0.5, "phi_3": 18.0}
