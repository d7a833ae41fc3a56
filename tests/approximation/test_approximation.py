import fractions

import numpy as np
import pytest
from drift_problems import compute_exact_second_moments
from scipy import stats

import sa_rl
from sa_rl import sa
from sa_rl.sa.operator import NotApplicable
from sa_rl.tracking.history import read_csv

TRANSITIONS = np.array([[0.9, 0.1], [0.2, 0.8]])
MATRICES = np.array([[[-1.0, 0.5], [0.0, -0.5]], [[-0.6, 0.0], [0.3, -1.5]]])
OFFSETS = np.array([[1.0, -1.0], [-2.0, 0.5]])
SCALE = np.array([0.5])


def scale_vector(x):
    return SCALE * x


def halve_and_add_noise(x, y):
    return scale_vector(x) + y


def build_markov_linear_problem():
    return sa.linear(MATRICES, OFFSETS, sa.MarkovChain(TRANSITIONS))


def build_regression_data():
    rng = np.random.default_rng(0)
    inputs = rng.normal(size=(200, 3))
    return inputs, inputs @ [1.0, -2.0, 0.5] + rng.normal(size=200)


def test_linear_runs_have_the_exact_second_moments():
    problem, rule = build_markov_linear_problem(), sa_rl.Polynomial(2, 20)
    runs = sa.run(problem, 300, stepsize=rule, n_runs=4000)
    at_root = MATRICES @ problem.root - OFFSETS
    exact = compute_exact_second_moments(TRANSITIONS, MATRICES, at_root, rule, 300, -problem.root)[
        -1
    ]
    errors = runs.iterates - problem.root
    assert errors.T @ errors / 4000 == pytest.approx(exact, rel=0.08)


@pytest.mark.parametrize(
    ("problem", "kinds"),
    [
        (build_markov_linear_problem, ["lyapunov"]),
        (lambda: sa.least_squares(*build_regression_data()), ["lyapunov", "tail"]),
        (sa.dissipative, ["lyapunov", "tail"]),
    ],
    ids=["linear", "sgd", "dissipative"],
)
def test_builtin_problem_errors_are_below_bounds_and_match_forecast(problem, kinds):
    runs = sa.run(problem(), 100_000, n_runs=100)
    history, bounds = runs.history, runs.bounds()
    error = history["error/fixed_point"]
    assert runs.compiled
    assert [kind for kind, bound in bounds.items() if bound.applies] == kinds
    assert np.all(error <= history["bound/lyapunov"] * (1 + 1e-12))
    assert bounds["lyapunov"].informative
    assert bounds["lyapunov"].value <= 6 * error[-1]
    assert np.mean(runs.errors() > bounds["tail"].value) <= 0.05
    assert runs.forecast() == pytest.approx(error[-1], rel=0.25)


def test_error_curves_match_final_errors_of_shorter_runs():
    steps, errors = sa.run(build_markov_linear_problem(), 100, n_runs=3, log_at=[10]).error_curves()
    assert steps.tolist() == [0, 10, 100]
    for step, column in zip(steps, errors.T, strict=True):
        assert np.array_equal(
            column, sa.run(build_markov_linear_problem(), step, n_runs=3).errors()
        )


def test_least_squares_finds_the_regression():
    runs = sa.run(sa.least_squares(*build_regression_data()), 200_000)
    assert runs.iterates[0] == pytest.approx(np.linalg.lstsq(*build_regression_data())[0], abs=0.02)


def test_polyak_averaging_restores_rate_for_small_numerator():
    problem = sa.linear([[-1.0]], [[1.0], [-1.0]], start=[5.0])
    slow = sa.run(problem, 100_000, stepsize=sa_rl.Polynomial(0.2, 1), n_runs=200)
    averaged = sa.run(problem, 100_000, polyak=True, n_runs=200)
    # No estimate beats the sample mean, whose error is 1/√k.
    assert averaged.history["error/fixed_point"][-1] == pytest.approx(100_000**-0.5, rel=0.2)
    assert slow.errors().min() > 50 * 100_000**-0.5
    assert "last iterate" in averaged.bounds()["lyapunov"].reason


@pytest.mark.parametrize(
    ("noise", "distribution"),
    [(sa.Gaussian(1, 2), stats.norm(0, 2)), (sa.Uniform(1, 2), stats.uniform(-2, 4))],
)
def test_continuous_noise_matches_its_distribution(noise, distribution):
    draws = sa.run(
        sa.Problem(halve_and_add_noise, noise, 0.0), 1, stepsize=1.0, n_runs=20_000
    ).iterates[:, 0]
    assert stats.kstest(draws, distribution.cdf).pvalue > 0.01


def test_python_function_produces_root_bounds_and_logs(tmp_path):
    noise = sa.Independent([[0.0], [3.0]], [2 / 3, 1 / 3])
    problem = sa.Problem(
        halve_and_add_noise, noise, 0.0, rate=0.5, lipschitz=0.5, norm="sup", name="../a b"
    )
    runs = sa.run(problem, 10_000, n_runs=200, tensorboard_log=tmp_path)
    assert runs.compiled
    assert runs.operator.root == pytest.approx([2.0])
    logged = read_csv(runs.directory / "metrics.csv")
    assert runs.directory.parent == tmp_path
    error = logged["error/fixed_point"][-1]
    assert error <= logged["bound/lyapunov"][-1] <= 1.3 * error
    assert logged["forecast/error"][-1] == pytest.approx(error, rel=0.25)
    assert "O(1/k)" in runs.report()


def test_changed_global_invalidates_compiled_function(monkeypatch):
    def run_one_step():
        return sa.run(
            sa.Problem(halve_and_add_noise, sa.Gaussian(1, 0), 8.0), 1, stepsize=1.0
        ).iterates[0, 0]

    assert run_one_step() == 4
    monkeypatch.setitem(globals(), "SCALE", np.array([0.25]))
    assert run_one_step() == 2


def test_uncompilable_function_runs_in_python_with_equal_results():
    def apply_uncompilable_mapping(x, y):
        return float(fractions.Fraction(1, 2)) * x + y

    with pytest.warns(RuntimeWarning, match="could not be compiled"):
        slow = sa.run(sa.Problem(apply_uncompilable_mapping, sa.Gaussian(), 1.0), 200, n_runs=3)
    fast = sa.run(sa.Problem(halve_and_add_noise, sa.Gaussian(), 1.0), 200, n_runs=3)
    assert not slow.compiled
    assert slow.iterates == pytest.approx(fast.iterates, rel=1e-12)


def test_results_depend_only_on_seed():
    def compute_final_iterates(**settings):
        return sa.run(sa.dissipative(), 100_000, **settings).iterates

    base = compute_final_iterates(n_runs=8, threads=1)
    assert np.array_equal(base, compute_final_iterates(n_runs=8, threads=2, log_at=[7]))
    assert np.array_equal(base[:1], compute_final_iterates())
    assert not np.array_equal(base[:1], compute_final_iterates(seed=1))


def test_krasnoselskii_mann_shrinks_the_residual_of_a_rotation():
    def rotate_vector(x):
        return np.array([-x[1], x[0]])

    runs = sa.run(sa.krasnoselskii_mann(rotate_vector, [1.0, 0.0]), 20)
    # Each step multiplies x by (1 + i)/2, and the residual is √2‖x‖, over two coordinates.
    assert runs.history["error/residual"] == pytest.approx(0.5 ** (runs.history["step"] / 2))
    assert "nonexpansive" in runs.bounds()["lyapunov"].reason
    with pytest.raises(NotApplicable):
        runs.errors()


def test_sgd_accepts_python_gradient_function():
    def compute_gradient(x, y):
        return x - y

    noise = sa.Independent([[1.0, 0.0], [3.0, 4.0]])
    runs = sa.run(sa.sgd(compute_gradient, noise, [0, 0], strong_convexity=1, smoothness=1), 10_000)
    assert runs.operator.root == pytest.approx([2, 2])
    assert runs.errors()[0] <= runs.bounds()["tail"].value < 0.2


def test_divergence_is_reported_with_its_step_and_the_log_is_kept(tmp_path):
    problem = sa.linear([[1.0]], [[1.0], [2.0]])
    with pytest.raises(sa_rl.DivergenceError, match="diverged at step 33"):
        sa.run(problem, 1000, stepsize=1.0, tensorboard_log=tmp_path)
    assert read_csv(next(tmp_path.glob("*/metrics.csv")))["step"][-1] == 320
    assert "not Hurwitz" in sa.run(problem, 1).bounds()["lyapunov"].reason


@pytest.mark.parametrize(
    ("constants", "message"),
    [
        ({"rate": 0.4, "lipschitz": 0.4}, "has the slope 0.5"),
        ({"rate": 0.6, "lipschitz": 0.7}, "has the rate 0.5"),
        ({"rate": 0.5, "lipschitz": 0.5, "noise_bound": sa.BoundedNoise(0.75)}, "by 0.25"),
        ({"rate": 0.5, "lipschitz": 0.5, "root": 1.0}, "root given is not one"),
    ],
)
def test_incorrect_constants_invalidate_bound(constants, message):
    problem = sa.Problem(halve_and_add_noise, sa.Independent([[0.0], [2.0]]), 0.0, **constants)
    assert message in sa.run(problem, 10).bounds()["lyapunov"].reason


@pytest.mark.parametrize(
    ("build", "message"),
    [
        (lambda: sa.Problem(lambda x, y: x[0], sa.Gaussian(), [1, 2]), "must return 2 numbers"),
        (lambda: sa.Problem(halve_and_add_noise, [1, 2], 0.0), "noise must be"),
        (lambda: sa.Problem(halve_and_add_noise, sa.Gaussian(), [np.nan]), "finite"),
        (lambda: sa.Problem(halve_and_add_noise, sa.Gaussian(), 0.0, rate=0.5), "go together"),
        (
            lambda: sa.Problem(halve_and_add_noise, sa.Gaussian(), 0.0, norm=[[-1]]),
            "positive definite",
        ),
        (lambda: sa.MarkovChain([[0.5, 0.3], [0, 1]]), "Row 0"),
        (lambda: sa.MarkovChain(TRANSITIONS, start=2), "at most 1"),
        (lambda: sa.linear(MATRICES, OFFSETS, sa.Independent(3)), "indices 0 to 1"),
        (lambda: sa.run(sa.dissipative(), -5), "steps"),
        (lambda: sa.run(halve_and_add_noise), "must be a sa_rl.sa.Problem"),
    ],
)
def test_invalid_input_raises_descriptive_error(build, message):
    with pytest.raises((ValueError, TypeError), match=message):
        build()
