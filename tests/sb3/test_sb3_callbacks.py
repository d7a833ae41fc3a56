"""Stable-Baselines3's callbacks and `evaluate_policy`, applied to sa_rl agents."""

import gymnasium as gym
import numpy as np
import pytest
from event_files import Events
from stable_baselines3.common import callbacks as sb3
from stable_baselines3.common.env_util import make_vec_env
from stable_baselines3.common.evaluation import evaluate_policy
from stable_baselines3.common.monitor import Monitor

from sa_rl.agents import QLearning

pytestmark = pytest.mark.filterwarnings("error::UserWarning")


def create_lake():
    return gym.make("FrozenLake-v1", is_slippery=False)


def create_agent(**settings):
    return QLearning(create_lake(), gamma=0.9, seed=0, **settings)


class StepRecorder(sb3.BaseCallback):
    def __init__(self, stop_at=None):
        super().__init__()
        self.calls, self.stop_at = [], stop_at

    def _on_step(self):
        self.calls.append((self.n_calls, self.num_timesteps, self.model.num_timesteps))
        return self.num_timesteps != self.stop_at


def test_evaluate_policy_accepts_a_vector_environment():
    agent = QLearning("CliffWalking-v1", gamma=0.99, seed=0).learn(3_000_000)
    envs = make_vec_env("CliffWalking-v1", n_envs=3, env_kwargs={"max_episode_steps": 50})
    assert evaluate_policy(agent, envs, n_eval_episodes=3) == (-13, 0)


def test_eval_callback_counts_environment_steps_without_a_call_for_each(tmp_path, monkeypatch):
    calls, original = [], sb3.BaseCallback.on_step
    monkeypatch.setattr(sb3.BaseCallback, "on_step", lambda c: calls.append(1) or original(c))
    callback = sb3.EvalCallback(
        Monitor(create_lake()), eval_freq=300_000, log_path=tmp_path, best_model_save_path=tmp_path
    )
    agent = create_agent(n_runs=2, tensorboard_log=tmp_path / "runs")
    agent.learn(500_000, callback).learn(500_000, callback)
    steps = [300_000, 600_000, 900_000]
    assert np.load(tmp_path / "evaluations.npz")["timesteps"].tolist() == steps
    assert (len(calls), callback.n_calls) == (3, 1_000_000)
    assert Events(agent.monitor.directory).scalars("eval/mean_reward") == [(k, 1) for k in steps]
    assert QLearning.load(tmp_path / "best_model", env=create_lake()).num_timesteps == 300_000


def test_checkpoint_resumes_bitwise_like_a_run_without_callbacks(tmp_path):
    trigger = StepRecorder()
    callbacks = [sb3.CheckpointCallback(4000, tmp_path), sb3.EveryNTimesteps(3000, trigger)]
    create_agent().learn(10_000, sb3.CallbackList(callbacks))
    names = ["rl_model_4000_steps.zip", "rl_model_8000_steps.zip"]
    assert sorted(path.name for path in tmp_path.iterdir()) == names
    assert trigger.calls == [(1, 3000, 3000), (2, 6000, 6000), (3, 9000, 9000)]
    resumed = QLearning.load(tmp_path / names[0], env=create_lake()).learn(6000)
    np.testing.assert_array_equal(resumed.values, create_agent().learn(10_000).values)


def test_reward_threshold_stops_training():
    stop = sb3.StopTrainingOnRewardThreshold(1.0)
    callback = sb3.EvalCallback(Monitor(create_lake()), stop, eval_freq=200_000, verbose=0)
    assert create_agent().learn(10**9, callback).num_timesteps == 200_000


def test_custom_callback_runs_at_every_step_and_can_stop_training(tmp_path):
    callback = StepRecorder(stop_at=25)
    assert (
        create_agent().learn(100, [callback, sb3.CheckpointCallback(20, tmp_path)]).num_timesteps
        == 25
    )
    assert callback.calls == [(k, k, k) for k in range(1, 26)]
    assert [path.name for path in tmp_path.iterdir()] == ["rl_model_20_steps.zip"]


def test_subclass_that_overrides_on_step_runs_at_every_step(tmp_path):
    class CountingCheckpoint(sb3.CheckpointCallback):
        call_count = 0

        def _on_step(self):
            self.call_count += 1
            self.logger.record("custom/calls", self.call_count)
            return super()._on_step()

    callback = CountingCheckpoint(1000, tmp_path)
    assert (
        create_agent().learn(30, callback).history["custom/calls"][-1] == callback.call_count == 30
    )


def test_log_every_n_timesteps_adds_rows():
    steps = create_agent().learn(1000, sb3.LogEveryNTimesteps(333)).history["step"]
    assert {333, 666, 999} <= set(steps.tolist())


def test_reading_transitions_from_locals_raises_key_error():
    class RewardReader(sb3.BaseCallback):
        def _on_step(self):
            return self.locals["rewards"]

    with pytest.raises(KeyError, match="wrap the environment"):
        create_agent().learn(10, RewardReader())


def test_stop_training_on_max_episodes_raises_value_error():
    with pytest.raises(ValueError, match="episodes="):
        create_agent().learn(10, sb3.StopTrainingOnMaxEpisodes(3))
