"""The content of `agent.history` and of the report."""

import subprocess
import sys
from pathlib import Path

import gymnasium as gym
import numpy as np
import pytest
from event_files import Events

import sa_rl
from sa_rl.agents import OffPolicyTD, QLearning, QTrace
from sa_rl.analysis.report import BOUNDS_SECTION
from sa_rl.envs import garnet
from sa_rl.tracking.history import read_csv

MDP = garnet(6, 2, 3, seed=1)


def build_agent(env=MDP, **settings):
    return QLearning(env, **{"gamma": 0.8, "seed": 0, **settings})


def get_last_value(history, tag):
    return history[tag][-1]


@pytest.fixture(scope="module")
def logged(tmp_path_factory):
    return build_agent(n_runs=20, tensorboard_log=tmp_path_factory.mktemp("runs")).learn(300_000)


def test_last_row_matches_the_agent_methods(logged):
    history, exact = logged.history, sa_rl.solve(MDP, 0.8)
    errors = np.sort(np.abs(logged.all_values - exact.q).max(axis=(1, 2)))
    expected = {
        "step": 300_000,
        "error/fixed_point": np.sqrt(np.mean(errors**2)),
        "error/true": np.sqrt(np.mean(errors**2)),
        "error/fixed_point_low": errors[2],
        "error/fixed_point_high": errors[-3],
        "error/bias": 0,
        "bound/visit": logged.bounds()["visit"].value,
        "forecast/error": logged.forecast(),
        "certificate/error": logged.certify().error,
        "operator/contraction_gap": logged.operator.contraction_gap,
        "policy/return": sa_rl.evaluate(MDP, logged.policy, 0.8).start_value,
        "policy/optimal_return": exact.start_value,
    }
    assert {tag: get_last_value(history, tag) for tag in expected} == pytest.approx(expected)
    assert "bound/lyapunov" not in history


def test_events_and_csv_hold_the_history(logged):
    history, events = logged.history, Events(logged.monitor.directory)
    np.testing.assert_equal(read_csv(logged.monitor.directory / "metrics.csv"), history)
    for tag in history.keys() - {"step"}:
        known = np.isfinite(history[tag])
        steps, values = zip(*events.scalars(tag), strict=True)
        assert list(steps) == history["step"][known].tolist()
        np.testing.assert_allclose(values, history[tag][known], rtol=1e-6)
    assert events.tags("images") == {"figure/error", "figure/values"}
    assert "_hparams_/session_start_info" in events.tags("hparams")


def test_every_logged_tag_is_documented(logged):
    page = (Path(__file__).parents[2] / "docs" / "tensorboard.md").read_text(encoding="utf-8")
    names = {tag.removesuffix("_low").removesuffix("_high") for tag in logged.history}
    assert [name for name in sorted(names) if f"`{name}`" not in page] == []


def test_report_states_which_bounds_apply(logged):
    rows, bounds = logged.build_report().sections[BOUNDS_SECTION], logged.bounds()
    assert rows["visit bound"].startswith("Applies")
    assert rows["lyapunov bound"] == f"Does not apply. {bounds['lyapunov'].reason}"
    assert rows["forecast"].startswith("An estimate, not a guarantee")
    shown = float(rows["certificate"].removeprefix("Applies: ").split(",")[0])
    assert logged.certify().error <= shown <= logged.certify().error * 1.001
    assert "visit bound" in logged.report()
    assert "An estimate, not a guarantee" in Events(logged.monitor.directory).card()


def test_report_before_training_gives_constants_and_logs_nothing(tmp_path):
    agent = build_agent(tensorboard_log=tmp_path)
    assert "contraction_gap" in agent.report()
    assert agent.history["step"].size == 0
    assert list(tmp_path.iterdir()) == []


def test_deferred_errors_equal_immediately_measured_errors(logged):
    lazy, eager = build_agent(n_runs=20).learn(300_000).history, logged.history
    shared = np.isin(eager["step"], lazy["step"])
    assert shared.sum() == len(lazy["step"]) > 8
    for tag in ("error/fixed_point", "error/true_high", "bound/visit", "forecast/error"):
        np.testing.assert_allclose(lazy[tag], eager[tag][shared], rtol=1e-12)


def test_learning_without_a_log_runs_no_analysis_and_no_slow_import():
    script = (
        "import sys; from sa_rl.agents import QLearning; from sa_rl.envs import garnet\n"
        "agent = QLearning(garnet(6, 2, 3, seed=1), gamma=0.8).learn(10_000, lambda agent: None)\n"
        "print('operator' in vars(agent.analysis))\n"
        "agent.history, agent.build_report()\n"
        "assert 'rich' not in sys.modules\n"
        "agent.report()\n"
        "print([m for m in ('torch', 'tensorboard', 'matplotlib') if m in sys.modules])"
    )
    process = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True)
    assert process.stdout.split("\n")[:2] == ["False", "[]"], process.stderr


def test_many_short_calls_leave_a_short_history():
    agent = build_agent()
    for _ in range(2000):
        agent.learn(7)
    assert len(agent.history["step"]) < 70
    assert get_last_value(agent.history, "step") == 14_000


def test_large_table_is_not_copied_or_solved_for_a_short_run():
    agent = build_agent(garnet(20_000, 2, 3, seed=0)).learn(5000)
    assert agent.monitor.measured["step"].size == 0
    assert "operator" not in vars(agent.analysis)


def test_log_at_selects_steps_across_calls():
    agent, steps = build_agent(), [0, 3, 50, 700, 5000]
    agent.learn(100, log_at=steps).learn(900, log_at=steps)
    assert agent.history["step"].tolist() == [0, 3, 50, 100, 700, 1000]
    start = np.abs(sa_rl.solve(MDP, 0.8).q).max()
    assert agent.history["error/fixed_point"][0] == pytest.approx(start)


def test_detailed_history_has_every_column_at_every_step():
    agent = build_agent(n_runs=3)
    agent.monitor.detailed, agent.monitor.policy_runs = True, 3
    history = agent.learn(60, log_at=[20, 40]).history
    returns = [sa_rl.evaluate(MDP, policy, 0.8).start_value for policy in agent.all_policies]
    assert get_last_value(history, "policy/return") == pytest.approx(np.mean(returns))
    assert all(np.isfinite(column).all() for column in history.values())
    assert "certificate/error" in history


def test_history_survives_saving(tmp_path):
    agent = build_agent().learn(1000)
    agent.save(tmp_path / "q.npz")
    resumed = QLearning.load(tmp_path / "q.npz", env=MDP).learn(4000).history
    np.testing.assert_array_equal(resumed["error/true"], agent.learn(4000).history["error/true"])


def test_biased_fixed_point_is_logged_separately_from_the_error():
    policy = np.tile([0.9, 0.1], (6, 1))
    agent = QTrace(MDP, n=2, c_bar=1.0, rho_bar=1.0, policy=policy, gamma=0.8, seed=0)
    history, truth = agent.learn(100_000).history, sa_rl.evaluate(MDP, policy, 0.8).q
    bias = np.abs(agent.operator.fixed_point - truth).max()
    assert get_last_value(history, "error/bias") == pytest.approx(bias)
    assert get_last_value(history, "error/true") == pytest.approx(
        np.abs(agent.values - truth).max()
    )
    assert get_last_value(history, "error/fixed_point") < bias / 5
    assert agent.build_report().sections["Operator"]["fixed point"].startswith("Biased")


def test_report_warns_of_unstable_features_before_training():
    # Action i leads to state i. Only the step from feature 1 to feature 2 is weighed much.
    moves = np.tile(np.eye(2), (2, 1, 1))
    mdp = sa_rl.FiniteMDP.from_arrays(moves, np.ones((2, 2)), layout="sas")
    agent = OffPolicyTD(
        mdp, gamma=0.99, policy=[1, 1], behavior=[[0.9, 0.1]] * 2, features=[[1.0], [2.0]]
    )
    assert agent.build_report().sections["Operator"]["stability"].startswith("Unstable")


@pytest.mark.filterwarnings("ignore:.*stepped live")
def test_rollout_returns_match_the_environment_rewards():
    env = gym.wrappers.RecordEpisodeStatistics(gym.make("CliffWalking-v1", max_episode_steps=20))
    agent = build_agent(env).learn(400, log_at=[200])
    returns, history = np.array(env.return_queue), agent.monitor.measured
    assert history["rollout/episodes"].tolist() == [10, 20]
    assert history["rollout/ep_rew_mean"] == pytest.approx(
        [returns[:10].mean(), returns[10:].mean()]
    )
