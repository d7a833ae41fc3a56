"""The forecast against linear recursions with known second moments, and against training."""

import warnings

import numpy as np
import pytest

from sa_rl.agents import QLearning
from sa_rl.bounds.forecast import Forecast, get_forecast_caveat
from sa_rl.bounds.forecast import estimator as forecasting
from sa_rl.envs import garnet
from sa_rl.sa.operator import NotApplicable, Operator
from sa_rl.sa.stepsizes import PerVisit, Polynomial, convert_to_stepsize


class LinearOperator(Operator):
    """G(x, Y) = Ax + noise."""

    def __init__(self, matrix, covariance, visits=None):
        self.matrix, self.noise_covariance = np.array(matrix, float), np.array(covariance, float)
        self._visits = visits

    dimension = property(lambda self: len(self.matrix))
    root = property(lambda self: np.zeros(self.dimension))
    frequencies = property(lambda self: self._visits)

    def mean(self, x):
        return x @ self.matrix.T


def compute_forecast(operator, stepsize, steps, start, norm=None, averaged=False):
    return Forecast(operator, stepsize, start, norm, averaged)(steps)


def compute_exact_errors(operator, stepsize, start, steps):
    """Return the root mean square entry of the iterate and of the average after each step."""
    d, noise = operator.dimension, operator.noise_covariance
    noise = np.diag(noise) if noise.ndim == 1 else noise
    moment, errors = np.outer(np.tile(start, 2), np.tile(start, 2)), []
    for k in range(steps):
        alpha, weight, eye = stepsize(k), 1 / (k + 1), np.eye(d)
        step = eye + alpha * operator.matrix
        transition = np.block([[step, 0 * eye], [weight * step, (1 - weight) * eye]])
        moment = transition @ moment @ transition.T + alpha**2 * np.kron(
            np.outer([1, weight], [1, weight]), noise
        )
        errors.append(np.sqrt(moment.diagonal().reshape(2, d).mean(axis=1)))
    return np.array(errors).T


STIFF = LinearOperator([[-1, 0.9], [0.9, -1]], [1.0, 0.2])
ROTATING = LinearOperator([[-0.2, 1], [-1, -0.2]], [[1, -1], [-1, 1]])


@pytest.mark.parametrize("operator", [STIFF, ROTATING], ids=["stiff", "rotating"])
@pytest.mark.parametrize(
    "stepsize",
    [
        Polynomial(20, 1000),
        Polynomial(2, 100),
        Polynomial(0.5, 200, 0.6),
        convert_to_stepsize(0.02),
    ],
    ids=str,
)
def test_forecast_matches_the_exact_moments(operator, stepsize):
    start, steps = np.array([3.0, 1.0]), np.array([10, 300, 3000, 20_000])
    exact = compute_exact_errors(operator, stepsize, start, steps[-1])
    for averaged in (False, True):
        estimate = compute_forecast(operator, stepsize, steps, start, "rms", averaged)
        np.testing.assert_allclose(estimate, exact[int(averaged), steps - 1], rtol=0.2)


def test_start_within_rounding_of_the_root_does_not_raise():
    estimate = compute_forecast(
        LinearOperator([[-0.5]], [4.0]), convert_to_stepsize(1e-3), 1e6, np.array([1e-17])
    )
    assert estimate == pytest.approx(4e-3**0.5, rel=0.15)


def test_long_horizons_match_the_central_limit_variances():
    operator, start = LinearOperator([[-0.5]], [4.0]), np.ones(1)
    # The limit variances are a²σ²/((2aλ − 1)k), ασ²/(2λ), and σ²/(λ²k) for the average.
    cases = [
        (Polynomial(4, 10), False, 64 / 3 / 1e14),
        (Polynomial(1, 10, 0.5), False, 4 / 1e7),
        (convert_to_stepsize(1e-3), False, 4e-3),
        (Polynomial(1, 10, 0.5), True, 16 / 1e14),
    ]
    for stepsize, averaged, variance in cases:
        estimate = compute_forecast(operator, stepsize, 1e14, start, averaged=averaged)
        assert estimate == pytest.approx(np.sqrt(variance), rel=0.12)


def test_per_visit_stepsize_uses_the_frequency_of_each_entry():
    visits = np.array([0.9, 0.001])
    operator = LinearOperator(-np.diag(visits), visits, visits)
    variances = 9 / 5 / (visits * 1e10)
    estimate = compute_forecast(operator, PerVisit(3, 3), 1e10, np.ones(2), "rms")
    assert estimate == pytest.approx(np.sqrt(variances.mean()), rel=0.1)
    assert "about 100 visits" in get_forecast_caveat(operator, 1e5)
    assert get_forecast_caveat(operator, 1e6, PerVisit(3, 3)) is None
    assert "still 0.17" in get_forecast_caveat(operator, 1e6, PerVisit(200, 200))


def test_value_is_independent_of_other_queried_steps():
    arguments, steps = (STIFF, Polynomial(20, 50), np.ones(2)), [0, 1e9, 17, 1e4]
    resumed = Forecast(*arguments)
    joint_values = Forecast(*arguments)(steps)
    assert [resumed(k) for k in sorted(steps)] == joint_values[np.argsort(steps)].tolist()
    assert joint_values[0] == 1


def test_noiseless_forecast_equals_the_mean_dynamics():
    operator = LinearOperator([[-0.5]], [[0.0]])
    estimate = compute_forecast(operator, convert_to_stepsize(0.01), [400, 1e12], np.ones(1))
    assert estimate[0] == pytest.approx(0.995**400, rel=0.06) and estimate[1] < 1e-13


def build_q_learning(**settings):
    # The default stepsize depends on `initial`, so these tests fix the stepsize.
    settings = {"stepsize": PerVisit(10, 10, 1), **settings}
    return QLearning(garnet(6, 2, 3, seed=1), gamma=0.8, n_runs=32, seed=0, **settings)


@pytest.mark.parametrize("initial", [1e3, 1e6, -1e6])
def test_forecast_from_a_far_start_is_accurate_or_warns(initial):
    agent, ratios = build_q_learning(initial=initial), {True: [], False: []}
    for steps in 30_000, 100_000, 1_000_000, 3_000_000:
        measured = np.sqrt(np.mean(agent.learn(steps - agent.num_timesteps).errors() ** 2))
        with warnings.catch_warnings(record=True) as caught:
            warnings.simplefilter("always")
            ratio = agent.forecast() / measured
            assert ("several times too low" in " ".join(agent.report().split())) == bool(caught)
        assert [warning.filename for warning in caught] in ([], [__file__])
        ratios[bool(caught)].append(max(ratio, 1 / ratio))
    assert max(ratios[False], default=1) < 1.3
    assert max(ratios[True]) > (2.5 if abs(initial) == 1e6 else 1.3)


@pytest.mark.filterwarnings("error")
def test_near_start_decayed_start_and_small_stepsize_do_not_warn():
    build_q_learning().forecast(np.geomspace(1, 1e9))
    assert build_q_learning(initial=1e6).forecast(1e12) == pytest.approx(
        build_q_learning().forecast(1e12), 0.1
    )
    agent = build_q_learning(initial=1e6, stepsize=0.002).learn(100_000)
    assert agent.forecast() == pytest.approx(np.sqrt(np.mean(agent.errors() ** 2)), rel=0.15)
    assert agent.forecast() > 1e4


def test_polyak_average_warns_of_a_far_start_at_long_horizons():
    with pytest.warns(UserWarning, match="At step 10,000,000,000 the forecast may be"):
        build_q_learning(initial=1e6, polyak=True).forecast([0, 1e4, 1e10])


def test_unstable_mean_dynamics_raise_not_applicable():
    with pytest.raises(NotApplicable, match="do not pull"):
        compute_forecast(LinearOperator([[0.1]], [1.0]), convert_to_stepsize(0.1), 100, np.ones(1))


def test_overshooting_stepsize_raises_not_applicable():
    with pytest.raises(NotApplicable, match="too large"):
        compute_forecast(LinearOperator([[-1.0]], [1.0]), convert_to_stepsize(2.5), 100, np.ones(1))


def test_exceeding_the_work_budget_raises_not_applicable(monkeypatch):
    monkeypatch.setattr(forecasting, "_MAX_WORK", 1e7)
    with pytest.raises(NotApplicable, match="stops at"):
        compute_forecast(
            LinearOperator(np.diag([-1, -1e-6]), [1.0, 1.0]),
            convert_to_stepsize(0.1),
            1e12,
            np.ones(2),
        )
