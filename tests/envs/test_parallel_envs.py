"""Learning from worker processes and from Gymnasium's vector environments."""

import multiprocessing
import os
from functools import partial

import gymnasium as gym
import numpy as np
import pytest
from gymnasium.vector import AsyncVectorEnv, AutoresetMode, SyncVectorEnv

from sa_rl.agents import NStepTD, QLearning


class Corridors(gym.Env):
    """Two corridors of 5 steps that pay 1 and −1 for each step. Only the first one terminates."""

    observation_space, action_space = gym.spaces.Discrete(12), gym.spaces.Discrete(4)

    def __init__(self, on_step=None, on_close=None):
        self.on_step, self.on_close = on_step, on_close

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.state = 6 * int(self.np_random.integers(2))
        return self.state, {}

    def step(self, action):
        self.state += 1
        reward = self.on_step() if self.on_step else (1.0 if self.state < 6 else -1.0)
        return self.state, reward, self.state == 5, self.state == 11, {}

    def close(self):
        if self.on_close:
            self.on_close()


class MaskedCorridors(Corridors):
    def action_masks(self):
        return np.arange(4) != self.state % 4

    def step(self, action):
        assert self.action_masks()[action]
        return super().step(action)


def assert_exact_corridor_values(agent):
    """With stepsize 1, one step from another episode or environment would change a value."""
    expected = [(1 - 0.5**remaining) * 2 for remaining in range(5, -1, -1)]
    assert agent.values.tolist() == [*expected, *(-value for value in expected)]
    rows = agent.run_state.counts.get_counts(0).to_arrays()
    assert (rows["next_states"] == rows["pairs"] // 4 + 1).all()
    assert rows["counts"].sum() == agent.num_timesteps
    assert (rows["terminated"] == (rows["next_states"] == 5)).all()
    starts = agent.run_state.counts.start_counts[0]
    assert np.flatnonzero(starts).tolist() == [0, 6]
    assert starts.sum() == rows["counts"][np.isin(rows["next_states"], [1, 7])].sum()


def make_td_agent(env, **settings):
    return NStepTD(env, n=3, gamma=0.5, stepsize=1.0, seed=0, **settings)


@pytest.mark.parametrize("mode", AutoresetMode)
@pytest.mark.parametrize("vector_class", [SyncVectorEnv, partial(AsyncVectorEnv, context="fork")])
def test_vector_environment_gives_no_false_transition(vector_class, mode):
    env = vector_class([Corridors] * 3, autoreset_mode=mode)
    agent = make_td_agent(env).learn(500)
    for _ in range(20):
        assert_exact_corridor_values(agent.learn(23))
    env.reset(seed=1)  # Other code uses the environment.
    assert_exact_corridor_values(agent.learn(500))
    env.close()


def test_pending_autoreset_of_async_environment_is_not_a_transition():
    env = AsyncVectorEnv([Corridors] * 2, shared_memory=False, context="fork")
    env.reset()
    for _ in range(5):
        env.step([0, 0])
    assert_exact_corridor_values(make_td_agent(env).learn(500))
    env.close()


def test_windows_and_episode_statistics_do_not_mix_workers():
    with make_td_agent(lambda: Corridors(), n_envs=2).learn(500) as agent:
        for _ in range(20):
            assert_exact_corridor_values(agent.learn(23))
    with make_td_agent(partial(Corridors, lambda: 1.0), n_envs=2).learn(episodes=100) as agent:
        assert agent.run_state.episode_counts.tolist() == [100]
        assert agent.run_state.episode_return_sums.tolist() == [500]


@pytest.mark.parametrize("mode", [None, *AutoresetMode])
def test_masked_results_do_not_depend_on_splitting(mode):
    def learn_values(*step_counts):
        env = SyncVectorEnv([MaskedCorridors] * 2, autoreset_mode=mode) if mode else MaskedCorridors
        with QLearning(env, gamma=0.5, n_envs=2, seed=0) as agent:
            for step_count in step_counts:
                agent.learn(step_count)
            return agent.values

    values = learn_values(400)
    assert np.array_equal(values, learn_values(1, 170, 229))
    assert np.isneginf(values[[0, 1, 7], [0, 1, 3]]).all()


def test_workers_have_distinct_global_generators_and_close_their_environments(tmp_path):
    def draw_reward():
        reward = np.random.random()  # noqa: NPY002
        (tmp_path / f"reward{reward}").touch()
        return reward

    factory = partial(Corridors, draw_reward, lambda: (tmp_path / f"closed{os.getpid()}").touch())
    make_td_agent(factory, n_envs=2).learn(10).close()
    assert len(list(tmp_path.glob("reward*"))) == 2 * 64
    assert len(list(tmp_path.glob("closed*"))) == 3  # This process inspects one instance.
    assert not multiprocessing.active_children()


@pytest.mark.parametrize(
    ("on_step", "error_type", "message"),
    [
        (lambda: 1 / 0, ZeroDivisionError, r"(?s)worker process of environment 0.*in step"),
        (partial(os._exit, 3), RuntimeError, "died with exit code 3"),
    ],
)
def test_worker_failure_is_reported(on_step, error_type, message):
    agent = make_td_agent(partial(Corridors, on_step), n_envs=2)
    with pytest.raises(error_type, match=message):
        agent.learn(10)
    assert not multiprocessing.active_children()


def test_unsupported_settings_raise_value_error():
    with pytest.raises(ValueError, match="requires that many instances"):
        make_td_agent(Corridors(), n_envs=2).learn(1)
    with pytest.raises(ValueError, match="feeds one learner"):
        make_td_agent(SyncVectorEnv([Corridors]), n_runs=2).learn(1)
    with pytest.raises(ValueError, match="n_envs"):
        make_td_agent(Corridors, n_envs=0)
