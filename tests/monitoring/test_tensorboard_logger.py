"""What is written to TensorBoard, also when training or an analysis fails."""

import threading

import gymnasium as gym
import numpy as np
import pytest
from event_files import Events

import sa_rl
from sa_rl.agents import QLearning
from sa_rl.analysis.report import BOUNDS_SECTION
from sa_rl.envs import MDPEnv, garnet
from sa_rl.monitoring import tensorboard_logger

MDP = garnet(6, 2, 3, seed=1)


def build_agent(env=MDP, **settings):
    return QLearning(env, **{"gamma": 0.8, "seed": 0, **settings})


def get_last_value(history, tag):
    return history[tag][-1]


def create_live_lake():
    """Create FrozenLake behind a wrapper that hides its model."""
    return gym.wrappers.TransformReward(gym.make("FrozenLake-v1"), lambda reward: reward)


def test_second_call_continues_the_run_and_second_agent_starts_another(tmp_path):
    agent = build_agent(tensorboard_log=tmp_path).learn(1100).learn(1100)
    build_agent(tensorboard_log=tmp_path).learn(10)
    assert sorted(path.name for path in tmp_path.iterdir()) == ["QLearning_1", "QLearning_2"]
    for tag in ("error/fixed_point", "bound/visit"):
        steps = [step for step, _ in Events(tmp_path / "QLearning_1").scalars(tag)]
        assert steps == agent.history["step"].tolist()
        assert {1100, 2200} <= set(steps)


def test_curves_and_bounds_are_written_during_training(tmp_path, monkeypatch):
    monkeypatch.setattr(tensorboard_logger, "_SECONDS_BETWEEN_WRITES", 0)
    seen = {}

    def read_events(agent):
        for thread in threading.enumerate():
            if thread.name == "sa_rl a-priori metrics":
                thread.join()
        if agent.num_timesteps == 500:
            events = Events(agent.monitor.directory)
            seen.update({tag: events.scalars(tag)[-1][0] for tag in ("error/true", "bound/visit")})

    agent = build_agent(tensorboard_log=tmp_path).learn(1000, read_events)
    # The callback could still have stopped the run at 500, where no bound would then hold.
    assert seen == {"error/true": 500, "bound/visit": 400}
    assert len(Events(agent.monitor.directory).scalars("bound/visit")) == len(agent.history["step"])


@pytest.mark.filterwarnings("ignore:.*TransformReward")
@pytest.mark.parametrize("reward_range", [None, (0, 1)])
def test_log_without_a_model_explains_missing_metrics(tmp_path, reward_range):
    agent = build_agent(
        create_live_lake(), reward_range=reward_range, tensorboard_log=tmp_path
    ).learn(3000)
    events = Events(agent.monitor.directory)
    assert {"rollout/ep_rew_mean", "error/value_change"} <= events.tags("scalars")
    assert ("certificate/error" in events.tags("scalars")) == (reward_range is not None)
    assert not any(tag.startswith(("bound/", "policy/", "forecast/")) for tag in agent.history)
    assert "no model" in events.card()
    before = agent.values
    change = np.abs(agent.learn(100).values - before).max()
    assert get_last_value(agent.history, "error/value_change") == change > 0
    assert ("reward_range" in agent.build_report().sections[BOUNDS_SECTION]["certificate"]) == (
        reward_range is None
    )


@pytest.mark.parametrize("error", [sa_rl.NotApplicable("Too large."), MemoryError("Too large.")])
def test_unavailable_analysis_is_skipped_with_its_reason(tmp_path, error):
    def raise_error(*arguments):
        raise error

    agent = build_agent(tensorboard_log=tmp_path)
    agent.analysis.compute_forecast_with_caveat = agent.analysis.compute_certificate = raise_error
    history = agent.learn(1000).history
    assert "bound/visit" in history
    assert not history.keys() & {"forecast/error", "certificate/error"}
    assert Events(agent.monitor.directory).card().count("Too large.") == 2


def test_analysis_exception_propagates_and_keeps_measurements(tmp_path):
    agent = build_agent(tensorboard_log=tmp_path)
    agent.analysis.compute_forecast_with_caveat = None
    with pytest.raises(TypeError):
        agent.learn(1000)
    assert Events(agent.monitor.directory).scalars("error/true")[-1][0] == 1000


@pytest.mark.filterwarnings("error::RuntimeWarning")
def test_divergence_is_reported_and_no_nan_is_logged(tmp_path):
    agent = build_agent(stepsize=5.0, tensorboard_log=tmp_path)
    with pytest.raises(sa_rl.DivergenceError) as raised:
        agent.learn(10**6)
    events = Events(agent.monitor.directory)
    assert agent.monitor.store.notes == [str(raised.value)]
    assert "diverge" in events.card()
    assert events.scalars("log10/error/fixed_point")[-1][1] > 30
    assert all(np.isfinite(v) for tag in events.tags("scalars") for _, v in events.scalars(tag))
    assert "nan" not in (agent.monitor.directory / "metrics.csv").read_text()


def test_interruption_is_reported_and_the_run_can_continue(tmp_path):
    def raise_interrupt(agent):
        if agent.num_timesteps == 2000:
            raise KeyboardInterrupt

    agent = build_agent(tensorboard_log=tmp_path)
    with pytest.raises(KeyboardInterrupt):
        agent.learn(10**9, raise_interrupt)
    events = Events(agent.monitor.directory)
    assert "Interrupted at step 2,000" in events.card()
    assert events.scalars("error/fixed_point")[-1][0] == 2000
    agent.learn(1000)
    assert len(Events(agent.monitor.directory).scalars("bound/visit")) == len(agent.history["step"])


def test_nonterminating_policy_logs_an_infinite_return(tmp_path):
    agent = build_agent("CliffWalking-v1", gamma=1.0, tensorboard_log=tmp_path).learn(20)
    assert get_last_value(agent.history, "policy/return") == -np.inf
    assert get_last_value(agent.history, "policy/optimal_return") == pytest.approx(-13)


def test_unwritable_directory_raises_before_training(tmp_path):
    (tmp_path / "file").touch()
    agent = build_agent(MDPEnv(MDP), tensorboard_log=tmp_path / "file")
    with pytest.raises(OSError, match="file"):
        agent.learn(1000)
    assert agent.num_timesteps == 0
