"""Callbacks, and the logged bounds after a data-dependent stop."""

import numpy as np
import pytest
from event_files import Events

from sa_rl.agents import QLearning
from sa_rl.analysis.report import BOUNDS_SECTION
from sa_rl.envs import garnet
from sa_rl.monitoring import tensorboard_logger
from sa_rl.tracking.history import read_csv

MDP = garnet(6, 2, 3, seed=1)


def build_agent(env=MDP, **settings):
    return QLearning(env, **{"gamma": 0.8, "seed": 0, **settings})


def get_last_value(history, tag):
    return history[tag][-1]


def find_bounded_steps(history):
    return history["step"][~np.isnan(history["bound/visit"])].tolist()


@pytest.mark.parametrize(
    "criterion",
    [
        {"episodes": 30},
        {"until_certified": 1.5},
        {"total_timesteps": 1000, "callback": lambda agent: agent.num_timesteps < 500},
    ],
    ids=["episodes", "certificate", "callback"],
)
def test_no_bound_is_logged_after_a_data_dependent_stop(tmp_path, monkeypatch, criterion):
    monkeypatch.setattr(tensorboard_logger, "_SECONDS_BETWEEN_WRITES", 0)
    monkeypatch.setattr(
        tensorboard_logger._APrioriThread, "is_alive", lambda thread: False
    )  # Always join.
    agent = build_agent("FrozenLake-v1", tensorboard_log=tmp_path).learn(**criterion)
    *before, stop = agent.history["step"].tolist()
    assert find_bounded_steps(agent.history) == before != []
    first_report = Events(agent.monitor.directory).card()
    history, events = agent.learn(stop).history, Events(agent.monitor.directory)
    assert (
        find_bounded_steps(history) == [step for step, _ in events.scalars("bound/visit")] == before
    )
    assert find_bounded_steps(read_csv(agent.monitor.directory / "metrics.csv")) == before
    assert np.isfinite(
        [get_last_value(history, "forecast/error"), get_last_value(history, "certificate/error")]
    ).all()
    error = f"Does not apply. {agent.bounds()['visit'].reason}"
    assert agent.build_report().sections[BOUNDS_SECTION]["visit bound"] == error
    assert "fixed in advance" in events.card()
    assert f"error at step {stop:,} should" in first_report


def test_bounds_end_at_the_first_finished_run_after_loading(tmp_path):
    agent = build_agent("FrozenLake-v1", n_runs=20).learn(100)
    agent.learn(episodes=30, log_at=range(0, 1000, 10))
    first, steps = agent.run_state.learners.steps.min(), agent.history["step"]
    assert (steps > first).sum() > 3
    assert find_bounded_steps(agent.history) == steps[steps <= first].tolist()
    agent.save(tmp_path / "q.npz")
    loaded = QLearning.load(tmp_path / "q.npz")
    np.testing.assert_equal(loaded.history, agent.history)
    assert find_bounded_steps(loaded.learn(1000).history) == find_bounded_steps(agent.history)


def test_saved_history_without_a_stop_column_has_no_bounds():
    agent = build_agent("FrozenLake-v1").learn(episodes=100)
    assert find_bounded_steps(agent.history)
    columns = agent.monitor.measured
    agent.monitor.restore_history(
        {tag: columns[tag] for tag in columns.keys() & agent.history.keys()}
    )
    assert find_bounded_steps(agent.history) == []


def test_callback_runs_at_logged_steps_and_may_log_and_stop():
    def stop_at_step_400(agent):
        agent.monitor.add({"mine/half": agent.num_timesteps / 2})
        return np.bool_(agent.num_timesteps < 400)

    calls = []
    agent = build_agent().learn(10**6, [stop_at_step_400, calls.append], log_at=[100, 400, 900])
    assert (agent.num_timesteps, len(calls)) == (400, 2)
    assert agent.history["mine/half"].tolist() == [50, 200]


def test_invalid_callback_raises_type_error():
    with pytest.raises(TypeError, match="function of the agent"):
        build_agent().learn(10, callback=3)
