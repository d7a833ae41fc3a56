"""Problems in ℓp norms, weighted sup norms and seminorms."""

import numpy as np
import pytest
from scipy.optimize import minimize

from sa_rl import sa
from sa_rl.sa.lyapunov import select_geometries
from sa_rl.sa.operator import Drift
from sa_rl.sa.stepsizes import Polynomial

SHIFT, CENTERING = np.roll(np.eye(3), 1, axis=1), np.eye(3) - 1 / 3
WEIGHTS, OFFSET = np.array([0.1, 1.0, 5.0]), np.array([1.0, -2.0, 4.0])
NOISE_VALUES = np.array([[0.1, -0.1, 0.0], [-0.1, 0.1, 0.0]])
# Each matrix contracts by 0.5. The weighted one expands in the sup norm, and the stochastic one
# contracts in no norm.
CASES = {
    "l1": (sa.LpNorm(1), 0.5 * SHIFT),
    "l4": (sa.LpNorm(4), 0.5 * SHIFT),
    "weighted": (sa.WeightedSupNorm(WEIGHTS), 0.5 * WEIGHTS[:, None] * SHIFT / WEIGHTS),
    "span": ("span", 0.5 * SHIFT + 0.5 / 3),
    "singular": (CENTERING, 0.5 * SHIFT + 0.5 / 3),
}


def apply_affine_map(x, y, params):
    matrix, offset = params
    a, b, c = x[0], x[1], x[2]
    for i in range(3):
        x[i] = matrix[i, 0] * a + matrix[i, 1] * b + matrix[i, 2] * c + offset[i] + y[i]
    return x


def build_problem(norm, matrix, rate=0.5):
    params, noise = (matrix, OFFSET), sa.Independent(NOISE_VALUES)
    return sa.Problem(
        apply_affine_map, noise, np.zeros(3), params=params, norm=norm, rate=rate, lipschitz=1.5
    )


@pytest.mark.parametrize("case", CASES)
def test_bounds_are_informative_and_cover_the_error(case):
    norm, matrix = CASES[case]
    stepsize = Polynomial(8, 8000, 1)
    runs = sa.run(build_problem(norm, matrix), 50_000, stepsize=stepsize, n_runs=8)
    expected_root = np.linalg.lstsq(np.eye(3) - matrix, OFFSET, rcond=1e-9)[0]
    assert runs.operator.root == pytest.approx(expected_root)
    history, (_, errors) = runs.history, runs.error_curves()
    assert np.all(history["error/fixed_point"] <= history["bound/lyapunov"] * (1 + 1e-9))
    assert np.all(errors <= history["bound/best"] * (1 + 1e-9))
    assert history["informative/lyapunov"][-1] and history["informative/best"][-1]
    assert 0.5 < history["forecast/error"][-1] / history["error/fixed_point"][-1] < 2
    assert runs.residuals().max() < 0.05


@pytest.mark.parametrize("case", ["l4", "weighted", "span"])
def test_overstated_rate_disables_the_bounds(case):
    bound = sa.run(build_problem(*CASES[case], rate=0.7), 0).bounds(10)["lyapunov"]
    assert not bound.applies and "rate=0.7" in bound.reason


def test_lp_envelope_constants_hold_for_a_numerical_envelope():
    p, dimension, generator = 1.5, 3, np.random.default_rng(0)
    norm, ratio = sa.LpNorm(p), dimension ** (2 / p - 1)
    geometry = select_geometries(Drift(norm, 0.5, 1.5, 1.5, 1.0, 0.0), dimension)[5]
    theta = (geometry.upper - 1) / (ratio - geometry.upper)

    def evaluate_envelope(x):
        result = minimize(lambda z: norm(z) ** 2 / 2 + (x - z) @ (x - z) / (2 * theta), x / 2)
        return (1 + theta) * result.fun, (1 + theta) * (x - result.x) / theta

    for a, b in generator.normal(size=(10, 2, dimension)):
        (value, gradient), (_, other_gradient) = evaluate_envelope(a), evaluate_envelope(b)
        assert 2 * value <= norm(a) ** 2 <= 2 * value * geometry.upper * (1 + 1e-6)
        assert np.linalg.norm(gradient - other_gradient, 3) <= geometry.smoothness * norm(a - b)
        assert gradient @ (0.5 * b * norm(a) / norm(b) - a) <= -2 * geometry.rate * value


@pytest.mark.parametrize(
    ("build", "message"),
    [
        (lambda: sa.LpNorm(0.5), "p must"),
        (lambda: sa.LpNorm(np.inf), 'norm="sup"'),
        (lambda: sa.WeightedSupNorm([1, 0]), "positive"),
        (lambda: build_problem(sa.WeightedSupNorm([1, 2]), SHIFT), "3 weights"),
        (lambda: build_problem(np.zeros((3, 3)), SHIFT), "nonzero"),
        (lambda: build_problem(np.diag([1.0, -1.0, 0.0]), SHIFT), "semidefinite"),
    ],
)
def test_invalid_norm_raises_value_error(build, message):
    with pytest.raises(ValueError, match=message):
        build()
