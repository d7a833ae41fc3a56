import csv
import dataclasses
import json
import threading
import time

import gymnasium as gym
import numpy as np
import pytest
from experiment_fixtures import assert_results_equal
from tensorboard.backend.event_processing.plugin_event_accumulator import EventAccumulator

import sa_rl
from sa_rl.agents import NStepTD, QLearning, Retrace
from sa_rl.experiment import Comparison, Sweep
from sa_rl.experiment.design import validate_experiment
from sa_rl.experiment.figures import build_curves_figure
from sa_rl.experiment.trials import build_trials
from sa_rl.tracking.history import read_csv

MDP = sa_rl.envs.garnet(10, 4, 3, seed=1)
OPTIONS = {"environments": {"garnet": MDP}, "gamma": 0.5, "n_runs": 4, "log_at": [100, 1000]}
SPECIAL_CHARACTER_NAME = "=1+1 ../[red]$\\x$"


@pytest.fixture(scope="module")
def saved_comparison(tmp_path_factory):
    algorithms = {
        "Q": {"agent": QLearning, "grid": {"stepsize": [0.1, "PerVisit(4, 4)"]}},
        SPECIAL_CHARACTER_NAME: "QLearning",
        "wild": {"agent": QLearning, "stepsize": 5.0},
    }
    with pytest.warns(UserWarning, match="wild diverged"):
        return sa_rl.compare(algorithms, 10_000, tmp_path_factory.mktemp("runs"), **OPTIONS)


def test_agents_train_in_place_with_same_results_as_learn():
    agents = {f"n={n}": NStepTD(MDP, gamma=0.5, n=n, n_runs=3, seed=2) for n in (1, 4)}
    comparison = sa_rl.compare(agents, total_timesteps=2000)
    for label, agent in agents.items():
        reference = agent.variant().learn(2000)
        np.testing.assert_array_equal(agent.all_values, reference.all_values)
        errors = np.abs(reference.all_values - sa_rl.evaluate(MDP, reference.policy, 0.5).v).max(
            axis=1
        )
        assert comparison[label].runs()[:, -1] == pytest.approx(errors)
        assert comparison[label].final().value == pytest.approx(np.sqrt(np.mean(errors**2)))
        assert label in str(comparison)


def test_fitted_rate_of_q_learning_is_minus_one_half():
    options = OPTIONS | {"n_runs": 64, "log_at": np.geomspace(1e4, 1e5, 6).round()}
    rate = sa_rl.compare([QLearning], 100_000, **options)["QLearning"].rate()
    assert -0.5 in rate
    assert rate.margin < 0.1


def test_grids_form_cartesian_product_with_dotted_keys():
    garnets = {"env": "sa_rl/Garnet-v0", "grid": {"seed": [1, 2]}}
    garnets["options"] = {"n_states": 4, "n_actions": 2, "branching": 2}
    entry = {"agent": "QLearning", "stepsize": {"type": "PerVisit", "h": 8}}
    data = {"environments": {"g": garnets}, "total_timesteps": 100, "grid": {"gamma": [0.5, 0.6]}}
    data["algorithms"] = {"Q": entry | {"grid": {"stepsize": {"a": [2, 4]}}}}
    trials = build_trials(validate_experiment(data), ".")
    assert len(trials) == 8
    assert trials[-1].label == "g seed=2/Q gamma=0.6 stepsize.a=4"
    first, last = trials[0].build_learner(), trials[-1].build_learner()
    assert (last.gamma, last.stepsize) == (0.6, sa_rl.PerVisit(4, 8))
    assert not np.array_equal(first.model.reward, last.model.reward)


def test_state_and_action_values_of_a_policy_are_compared_as_state_values():
    agents = {"V": NStepTD(MDP, gamma=0.5, seed=0), "Q": Retrace(MDP, gamma=0.5, seed=0)}
    comparison = sa_rl.compare(agents, 1000, log_at=[100])
    true_values = sa_rl.evaluate(MDP, np.full((10, 4), 0.25), 0.5).v
    assert comparison["Q"].metric == "error/state_values"
    expected = np.abs(agents["Q"].values.mean(axis=1) - true_values).max()
    assert comparison["Q"].final().value == pytest.approx(expected)
    assert "values differ" not in str(comparison)


def test_table_notes_different_targets():
    comparison = sa_rl.compare([QLearning], 1000, **OPTIONS, grid={"gamma": [0.3, 0.5]})
    assert "true values differ" in " ".join(str(comparison).split())


def test_table_notes_estimated_model():
    estimated_model = dataclasses.replace(MDP, estimated=True)
    table = str(sa_rl.compare({"Q": QLearning(estimated_model, gamma=0.5)}, 10))
    assert "estimated from samples" in " ".join(table.split())


def test_returns_match_exact_evaluation_of_each_run():
    agent = QLearning(MDP, gamma=0.5, n_runs=5, seed=0)
    result = sa_rl.compare({"Q": agent}, 20, metric="policy/return")["Q"]
    exact = [sa_rl.evaluate(MDP, policy, 0.5).start_value for policy in agent.all_policies]
    assert result.runs()[:, -1] == pytest.approx(exact)
    assert result.last("policy/return") == pytest.approx(np.mean(exact))


def test_federated_agents_share_samples_unless_steps_per_agent():
    entry = {"agent": QLearning, "stepsize": 0.02, "federation": {"sync_every": 10}}
    options = OPTIONS | {"grid": {"federation.n_agents": [2, 8, 32]}, "n_runs": 32}
    options["measures"] = {"own_steps": lambda agent: [agent.num_timesteps] * agent.n_runs}
    shared = sa_rl.compare({"Q": entry}, 6400, **options)
    assert [result.final("own_steps").value for result in shared.values()] == [3200, 800, 200]
    assert {result.steps[-1] for result in shared.values()} == {6400}
    per_agent = sa_rl.compare({"Q": entry}, 80_000, **options, steps_per_agent=True)
    assert per_agent.slope("n_agents").value == pytest.approx(-0.5, abs=0.1)


def test_agents_sharing_live_environment_run_sequentially():
    def build_agents():
        env = gym.make("Blackjack-v1", sab=False)
        common = {"gamma": 0.9, "reward_range": (-1, 1)}
        return {str(seed): QLearning(env, seed=seed, **common) for seed in range(2)}

    concurrent, sequential = (
        sa_rl.compare(build_agents(), 1500, log_at=[500], jobs=n) for n in (2, 1)
    )
    assert concurrent["0"].metric == "certificate/error"
    assert_results_equal(concurrent, sequential)


def test_divergence_is_reported_and_preserves_curves(saved_comparison):
    assert [result.label for result in saved_comparison.failures] == ["wild"]
    assert "diverged at step" in str(saved_comparison)
    assert saved_comparison["wild"].steps[0] == 100
    assert saved_comparison["Q stepsize=0.1"].steps[-1] == 10_000


def test_output_files_contain_equal_values(saved_comparison):
    result, run_directory = (
        saved_comparison["Q stepsize=0.1"],
        saved_comparison.folder / "Q_stepsize=0.1",
    )
    with open(saved_comparison.folder / "results.csv", newline="") as file:
        expected = {"stepsize": "0.1", "metric": "error/true", "samples": "10000"}.items()
        rows = [row for row in csv.DictReader(file) if expected <= row.items()]
    assert [float(row["value"]) for row in rows] == result.runs()[:, -1].tolist()
    assert read_csv(run_directory / "metrics.csv")["error/true"][-1] == pytest.approx(
        result.final().value
    )
    events = EventAccumulator(str(run_directory)).Reload()
    assert [event.step for event in events.Tensors("error/true")] == [100, 1000, 10_000]
    assert events.PluginTagToContent("hparams")
    assert (saved_comparison.folder / "figures/garnet.pdf").read_bytes().startswith(b"%PDF")
    assert (saved_comparison.folder / "figures/garnet.png").read_bytes().startswith(b"\x89PNG")
    loaded = Comparison.load(saved_comparison.folder)
    assert str(loaded) == str(saved_comparison)
    assert_results_equal(loaded.select(algorithm="Q"), saved_comparison.select(algorithm="Q"))


def test_figures_name_the_norm_of_the_error(saved_comparison):
    def get_figure_labels(results, metric=None):
        (axes,) = build_curves_figure(results, metric).axes
        return axes.get_ylabel(), [text.get_text() for text in axes.get_legend().get_texts()]

    result = saved_comparison["Q stepsize=0.1"]
    assert get_figure_labels([result])[0] == "error to the true values (sup norm)"
    in_span = dataclasses.replace(result, label="R", algorithm="R", error_norm="span")
    assert get_figure_labels([in_span], "error/fixed_point")[0] == "error to the fixed point (span)"
    axis, legend = get_figure_labels([result, in_span])
    assert axis == "error to the true values"
    assert legend[0].endswith("(sup norm)") and legend[1].endswith("(span)")
    assert (
        result.error_norm
        == Comparison.load(saved_comparison.folder)[result.label].error_norm
        == "sup"
    )
    unstated = dataclasses.replace(result, error_norm=None)
    assert (unstated.norm(), unstated.norm("policy/return")) == ("sup", None)
    assert dataclasses.replace(unstated, settings={}).norm() == "span"


def test_settings_are_resolved_and_have_versions(saved_comparison):
    record = json.loads((saved_comparison.folder / "settings.json").read_text())
    assert record["versions"]["numpy"] == np.__version__
    resolved = record["configurations"][2]["resolved"]
    assert resolved["stepsize"] == str(QLearning(MDP, gamma=0.5).stepsize)
    assert resolved["seed"] == 0


def test_special_characters_in_names_are_escaped(saved_comparison):
    assert SPECIAL_CHARACTER_NAME in str(saved_comparison)
    assert f",'{SPECIAL_CHARACTER_NAME}," in (saved_comparison.folder / "results.csv").read_text()
    assert len(list(saved_comparison.folder.glob("*/result.npz"))) == 4


def test_resume_reruns_only_failed_configurations(tmp_path, monkeypatch):
    learn, trained = QLearning.learn, []

    def fail_first_call(agent, *arguments, **keywords):
        trained.append(agent.stepsize.a)
        if trained == [0.1]:
            raise RuntimeError("the simulator's licence ran out")
        return learn(agent, *arguments, **keywords)

    def run_comparison(**changes):
        options = OPTIONS | {"grid": {"stepsize": [0.1, 0.2]}, "jobs": 1} | changes
        return sa_rl.compare([QLearning], 1000, tmp_path, **options)

    monkeypatch.setattr(QLearning, "learn", fail_first_call)
    with pytest.warns(UserWarning, match="licence"):
        first = run_comparison()
    assert [result.status for result in first.values()] == ["failed", "finished"]
    assert "fail_first_call" in next(first.folder.glob("*/error.txt")).read_text()

    other = run_comparison(seed=1, grid={})
    assert other.folder != first.folder
    resumed = run_comparison()
    assert resumed.folder == first.folder
    assert trained[3:] == [0.1]
    assert not list(first.folder.glob("*/error.txt"))

    before = {file: file.read_bytes() for file in first.folder.rglob("*") if file.is_file()}
    repeated = run_comparison()
    assert repeated.folder not in (first.folder, other.folder)
    assert before == {file: file.read_bytes() for file in before}
    assert_results_equal(resumed, repeated)


def test_locked_directory_is_not_resumed(tmp_path):
    data = {"algorithms": ["QLearning"], "total_timesteps": 10, "environments": MDP, "gamma": 0.5}
    experiment = validate_experiment(data)
    sweep, inner = Sweep(experiment, build_trials(experiment, tmp_path), {}), []
    outer = sweep.run(tmp_path, on_message=lambda message: inner.append(sweep.run(tmp_path)))
    assert inner[0].folder != outer.folder


def test_interruption_stops_the_threads(monkeypatch):
    agent, before = QLearning(MDP, gamma=0.5), threading.active_count()

    def raise_interrupt(*arguments):
        while agent.num_timesteps < 10:
            time.sleep(0.01)
        raise KeyboardInterrupt

    monkeypatch.setattr("sa_rl.experiment.execution.wait", raise_interrupt)
    with pytest.raises(KeyboardInterrupt):
        sa_rl.compare({"endless": agent}, 10**15)
    assert threading.active_count() == before


def test_agent_class_without_environments_raises_type_error():
    with pytest.raises(TypeError, match="pass environments="):
        sa_rl.compare({"Q": QLearning}, 10)


@pytest.mark.parametrize(
    ("build_algorithms", "options", "message"),
    [
        (lambda agent: {"Q": agent}, {"environments": MDP}, "already has an environment"),
        (lambda agent: {"a": agent, "b": agent}, {}, "given twice"),
        (lambda agent: {"Q": agent}, {"measures": {"odd": lambda _: 0.0}}, "one number for each"),
        (lambda agent: {"Q": agent.learn(1)}, {}, "already trained"),
    ],
)
def test_invalid_comparison_raises_value_error(build_algorithms, options, message):
    with pytest.raises(ValueError, match=message):
        sa_rl.compare(build_algorithms(QLearning(MDP, gamma=0.5)), 10, **options)


def test_runs_sharing_one_live_instance_raise_value_error():
    with pytest.raises(ValueError, match="only one"):
        sa_rl.compare([QLearning], 10, environments=gym.make("Blackjack-v1"), n_runs=2)
