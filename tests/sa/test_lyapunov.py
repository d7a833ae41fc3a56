import numpy as np
import pytest
from scipy.optimize import minimize

from sa_rl.sa.lyapunov import MoreauEnvelope, QuadraticFunction, select_envelopes
from sa_rl.sa.norms import ShiftedSupNorm, SupNorm

ENVELOPES = [
    MoreauEnvelope(theta, p, shifted)
    for theta, p in [(0.2, 4), (3.0, 2), (0.05, 30)]
    for shifted in (False, True)
]


def test_envelope_constants_match_reference_values():
    geometry = MoreauEnvelope(0.2, 4).geometry(4, 0.5)
    assert geometry[:4] == pytest.approx((1.1, 1.2, 30, 0.477767), rel=1e-6)


@pytest.mark.parametrize("envelope", ENVELOPES[:4])
def test_value_solves_the_defining_problem(envelope):
    x = np.array([1.0, -0.3, 2.0, 1.7])

    def compute_objective(v):
        level, shift, z = v[0], v[1] * envelope.shifted, v[2:]
        return level**2 / 2 + np.linalg.norm(x - shift - z, envelope.p) ** 2 / (2 * envelope.theta)

    constraints = {"type": "ineq", "fun": lambda v: np.append(v[0] - v[2:], v[0] + v[2:])}
    solution = minimize(compute_objective, np.zeros(6), constraints=constraints, tol=1e-13)
    assert envelope.value(x) == pytest.approx(solution.fun, rel=1e-6)


@pytest.mark.parametrize("function", [*ENVELOPES, QuadraticFunction(np.eye(4) + 0.3)])
def test_gradient_matches_finite_differences(function):
    x, step = np.array([1.0, -0.3, 2.0, 1.97]), 1e-6 * np.eye(4)
    values = function.value(np.stack([x + step, x - step]))
    gradients = function.gradient(np.stack([x, 0 * x]))
    assert gradients[0] == pytest.approx((values[0] - values[1]) / 2e-6, abs=1e-6)
    assert not gradients[1].any()


@pytest.mark.parametrize("envelope", ENVELOPES)
def test_constants_hold_on_random_points(envelope):
    rng, gap = np.random.default_rng(0), 0.6
    norm = ShiftedSupNorm() if envelope.shifted else SupNorm()
    lower, upper, smoothness, rate, _ = envelope.geometry(5, gap)
    a, v = rng.normal(size=(2, 100, 5))
    b = a + rng.normal(size=a.shape) * rng.choice([0.01, 1.0], (100, 1))
    value, (slope, other_slope) = envelope.value(a), envelope.gradient(np.stack([a, b]))
    assert np.all(lower * value <= norm(a) ** 2 / 2 * (1 + 1e-9))
    assert np.all(norm(a) ** 2 / 2 <= upper * value * (1 + 1e-9))
    assert np.all(np.abs(((slope - other_slope) * v).sum(-1)) <= smoothness * norm(a - b) * norm(v))
    # The worst-case contraction moves e as far along the gradient as its factor allows.
    image = (1 - gap) * norm(a)[:, None] * np.sign(slope)
    assert np.all((slope * (image - a)).sum(-1) <= -2 * rate * value + 1e-9)


def test_envelope_constants_are_tight():
    envelope, flat = MoreauEnvelope(0.5, 4), np.ones(4)
    lower, upper, smoothness, *_ = envelope.geometry(4, 0.5)
    assert envelope.value(flat) == pytest.approx(0.5 / lower)
    assert envelope.value(np.eye(4)[0]) == pytest.approx(0.5 / upper)
    smooth, signs = MoreauEnvelope(1e3, 4), np.array([1.0, -1, 1, -1])
    curvature = (smooth.gradient(flat + 1e-5 * signs) - smooth.gradient(flat)) @ signs / 1e-5
    assert 0.99 < curvature / smooth.geometry(4, 0.5).smoothness <= 1.0001
    assert smoothness == pytest.approx(12)


@pytest.mark.parametrize("gap", [1.0, 0.3, 1e-9, 1e-15])
@pytest.mark.parametrize("dimension", [2, 3, 30, 10**6])
def test_every_chosen_envelope_keeps_a_positive_rate(dimension, gap):
    rates = [e.geometry(dimension, gap).rate for e in select_envelopes(dimension, gap, 16)]
    assert 0.2 * gap < min(rates) <= max(rates) <= gap


@pytest.mark.parametrize(("theta", "p"), [(0, 2), (1, 1.5), (np.nan, 2), (1, np.inf)])
def test_invalid_theta_or_p_raises_value_error(theta, p):
    with pytest.raises(ValueError, match="theta > 0 and p ≥ 2"):
        MoreauEnvelope(theta, p)
