"""A small version of each experiment in the gallery, and its claim."""

import importlib
import re
import sys
import tomllib
from pathlib import Path

import numpy as np
import pytest
from matplotlib.figure import Figure

import sa_rl
from sa_rl.tracking import tags

ROOT = Path(__file__).parents[2]
EXPERIMENTS = ROOT / "experiments"


@pytest.fixture(autouse=True)
def enter_experiments_directory(monkeypatch):
    monkeypatch.syspath_prepend(EXPERIMENTS)
    monkeypatch.chdir(EXPERIMENTS)


def run_script(name, **size):
    """Return a script's data and summary, and check that each panel has curves and a label."""
    script = importlib.import_module(name)
    data = script.collect_data(**size)
    assert all(axes.lines and axes.get_xlabel() for axes in script.draw_figure(data).axes)
    return data, script.summarize_results(data)


def run_file(name, **size):
    settings = tomllib.loads((EXPERIMENTS / name).read_text(encoding="utf-8")) | size
    comparison = sa_rl.compare(**settings.pop("defaults", {}), **settings)
    assert not comparison.failures
    return comparison


def is_near(slope, predicted):
    """Return whether `slope` is within twice its 95% margin, which must be below 0.1."""
    return slope.margin < 0.1 and abs(slope.value - predicted) < max(2 * slope.margin, 0.01)


def test_each_stepsize_regime_has_its_rate_and_averaging_restores_the_best():
    _, summary = run_script("01_stepsizes", steps=10**5, n_runs=64)
    assert is_near(summary["slope of the final error against α"], 0.5)
    rates = {"a = 0.2": -0.1, "a = 0.5": -0.25, "a = 4": -0.5, "z = 0.5": -0.25, "z = 0.7": -0.35}
    for label, rate in rates.items():
        assert is_near(summary[f"slope, {label}"], rate), label
    assert summary["slope, z = 0.7, Polyak average"].low < -0.5
    assert summary["slope, z = 0.7, Polyak average"].high < summary["slope, z = 0.7"].low


def test_moreau_envelope_has_negative_drift_where_euclidean_norm_increases():
    _, summary = run_script("02_moreau_envelope", n_sweeps=4000, n_runs=8)
    assert summary["largest drift, envelope"] <= summary["proven drift"] < 0
    assert summary["largest level, envelope"] < 1
    assert summary["largest drift, Euclidean"] > 0 and summary["largest level, Euclidean"] > 2


def test_slow_mixing_scales_error_and_periodicity_does_not():
    _, summary = run_script("03_markov_noise", steps=10**5, n_runs=96)
    for label in (
        "independent",
        "flips with probability 0.1",
        "flips with probability 0.01",
        "period 2",
    ):
        assert is_near(summary[f"slope, {label}"], -0.5), label
    assert is_near(summary["slope against τ, averaging"], 0.5)
    assert is_near(summary["slope against τ, TD"], 0.0)
    assert summary["error, averaging, period 2"].high < summary["error, averaging, independent"].low


def test_q_learning_error_is_below_bounds_and_matches_forecast():
    data, summary = run_script("04_q_learning", total_timesteps=10**6, n_runs=32)
    errors, predictions = (
        data["errors"],
        {k: v[: len(data["steps"])] for k, v in data["predictions"].items()},
    )
    error = np.sqrt(np.mean(errors**2, axis=0))
    assert is_near(summary["slope"], -0.5)
    np.testing.assert_allclose(predictions["forecast"], error, rtol=0.3)
    assert (errors[0] <= data["certificate"]).all() and summary["certificate / error"] < 10
    assert (error <= predictions["lyapunov"]).all()
    for kind in "visit", "tail":
        assert (errors <= predictions[kind]).all()
    assert all(summary[f"{kind} at 1e+12"] < 1e-3 for kind in ("lyapunov", "tail", "visit"))


def test_intermediate_bootstrapping_minimizes_error_and_forecast():
    data, _ = run_script("05_bootstrapping", n_runs=100, stepsizes=[0.03])
    for errors, forecast in data.values():
        error = np.sqrt(np.mean(errors**2, axis=0))
        assert 2 * error.min() < min(error[0], error[-1])
        assert forecast.argmin() == error.argmin()
        np.testing.assert_allclose(forecast, error, rtol=0.2)


def test_off_policy_methods_trade_speed_variance_and_bias():
    results = run_file("06_off_policy.toml", total_timesteps=2 * 10**6, n_runs=8, log_at=[20_000])
    sampling = results["Importance sampling"]
    for label in "Retrace", "Tree-Backup", "Qπ(0.5)":
        assert sampling.band()[0][0] < results[label].band()[0][0] / 2
        assert results[label].final().high < sampling.final().low
    biases = []
    for truncated in results.select(algorithm="Q-trace").values():
        biases.append(truncated.last(tags.BIAS))
        assert truncated.final().value == pytest.approx(biases[-1], rel=0.05)
        assert truncated.final(tags.ERROR).high < sampling.final().low
    assert biases[0] > biases[1] > sampling.final().high


def test_deadly_triad_diverges_without_ablation_or_truncation():
    data, summary = run_script("07_deadly_triad", total_timesteps=300_000, n_runs=16)
    assert {label for label, run in data.items() if run["sizes"].max() > 60} == {
        "plain",
        "target network alone",
    }
    assert "steps to pass 1e+07, target network alone" in summary
    assert summary["last weight, target and truncation"].value == pytest.approx(12.295918, abs=0.3)


def test_robust_policy_has_higher_return_only_after_model_shift():
    sets = {"nominal": None, "KL": sa_rl.KullbackLeibler(0.1)}
    _, summary = run_script("08_robustness", total_timesteps=10**7, n_runs=4, sets=sets)
    assert summary["return at slip 0.02, KL"].high < summary["return at slip 0.02, nominal"].low
    assert summary["return at slip 0.3, KL"].low > 1.2 * summary["return at slip 0.3, nominal"].high


def test_federation_divides_the_variance_by_n_unless_averaging_is_rare():
    labels = "Q-learning", "Mellowmax"
    _, summary = run_script("09_federation", agent_counts=(2, 32), periods=(1, 1000), labels=labels)
    for label in labels:
        assert is_near(summary[f"slope against N, {label}"], -0.5), label
    frequent_error, infrequent_error = (
        summary[f"error at K = {period}, Q-learning"] for period in (1, 1000)
    )
    assert infrequent_error.low > 3 * frequent_error.high


def test_average_reward_errors_decrease_in_span_seminorm():
    results = run_file("10_average_reward.toml", total_timesteps=10**6, n_runs=32)
    sweeps = results["Q-learning in sweeps"]
    assert is_near(sweeps.rate(since=10**4), -0.5)
    assert sweeps.bound[0] == "lyapunov"
    assert sweeps.final().high < sweeps.last("bound/lyapunov") < 10 * sweeps.final().value
    for label in "RVI Q-learning on a trajectory", "TD(0.5) on a trajectory":
        assert is_near(results[label].rate(since=10**4), -0.75 / 2), label


def test_multiplicative_noise_has_heavier_tails_and_both_bands_hold():
    _, summary = run_script("11_tails", n_steps=300, n_paths=400, n_draws=30_000)
    for label in "additive", "multiplicative":
        assert summary[f"fraction of runs that leave the band, {label}"] <= 0.05
    assert summary["band / 95% quantile at the end, additive"] < 6
    assert summary["kurtosis at step 30, additive"] < 3.1
    assert summary["kurtosis at step 30, multiplicative"] > 3.6
    tail_label = "draws beyond 4 at step 30, "
    assert summary[tail_label + "multiplicative"] > 5 * max(summary[tail_label + "additive"], 1)


def test_tabular_agents_solve_taxi_and_outperform_dqn():
    pytest.importorskip("stable_baselines3")
    baselines = {"DQN": importlib.import_module("12_taxi").BASELINES["DQN"] | {"n_runs": 1}}
    _, summary = run_script(
        "12_taxi", total_timesteps=40_000, n_runs=1, baselines=baselines, point_count=1
    )
    assert summary["optimal return"] == pytest.approx(6.327464)
    for label in "Q-learning", "Expected SARSA", "Q-learning, calling step":
        assert summary[f"maximum samples to solve, {label}"] <= 40_000, label
        assert summary[f"minimum final return, {label}"] > summary["minimum final return, DQN"]


def test_script_does_not_overwrite_earlier_output(tmp_path, monkeypatch):
    run_experiment = importlib.import_module("reproduction").run_experiment
    monkeypatch.chdir(tmp_path)
    for arguments in [], [], ["chosen"]:
        monkeypatch.setattr(sys, "argv", ["script", *arguments])
        run_experiment("name", lambda: {"error": 0.5}, dict, lambda _: Figure())
    for directory in "runs/name_1", "runs/name_2", "chosen":
        written = {path.name for path in (tmp_path / directory).iterdir()}
        assert written == {"name.png", "name.pdf", "name.txt"}
        assert (tmp_path / directory / "name.txt").read_text() == "error: 0.5\n"


def test_gallery_lists_every_experiment_with_a_figure():
    page = (ROOT / "docs" / "gallery.md").read_text(encoding="utf-8")
    files = sorted(f"experiments/{path.name}" for path in EXPERIMENTS.glob("[0-9][0-9]_*"))
    assert re.findall(r"experiments/\d\d_\w+\.\w+", page) == files
    figures = re.findall(r"!\[.*\]\((.+)\)", page)
    assert len(figures) == len(files) == 12
    assert all((ROOT / "docs" / figure).is_file() for figure in figures)
