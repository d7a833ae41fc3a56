"""Every instance has the model's table, and instances that sa_rl creates are closed."""

import itertools
import os
import uuid
from concurrent.futures import ProcessPoolExecutor, ThreadPoolExecutor
from functools import partial

import gymnasium as gym
import pytest
from gymnasium.envs.toy_text.frozen_lake import generate_random_map

import sa_rl
from sa_rl.agents import Federated, QLearning
from sa_rl.envs.adapters.environment import open_environment

pytestmark = pytest.mark.filterwarnings("ignore:.*is stepped live")


class LifetimeRecorder(gym.Wrapper):
    """Keeps a file in `directory` while it is open, so that other processes can see it."""

    def __init__(self, directory):
        super().__init__(gym.make("FrozenLake-v1"))
        self.path = directory / uuid.uuid4().hex
        self.path.touch()

    def close(self):
        self.path.unlink()  # A second call raises.


def count_open_instances(directory):
    return len(os.listdir(directory))


def create_random_lake_factory():
    seeds = itertools.count()
    return lambda: gym.wrappers.RecordEpisodeStatistics(
        gym.make("FrozenLake-v1", desc=generate_random_map(4, seed=next(seeds)))
    )


def test_factory_with_random_table_raises_value_error():
    agent = QLearning(create_random_lake_factory(), gamma=0.9, seed=0)
    with pytest.raises(ValueError, match="differs from the model of the first instance: in state"):
        agent.learn(10)
    with pytest.raises(ValueError, match="differs from the model"):
        open_environment(agent.environment, action_mask=False)
    assert "different models" in sa_rl.check_mdp(create_random_lake_factory(), steps=10).problems[0]


@pytest.mark.parametrize(
    ("create_env", "message"),
    [
        (lambda: gym.make("FrozenLake-v1", is_slippery=False), "has the outcomes"),
        (lambda: gym.make("FrozenLake-v1", max_episode_steps=5), "time_limit is 5, expected 100"),
        (
            lambda: gym.wrappers.TransformReward(gym.make("FrozenLake-v1"), lambda r: r - 1),
            "reward -1",
        ),
        (lambda: gym.make("FrozenLake8x8-v1"), "other spaces"),
    ],
)
def test_federated_env_with_another_model_raises_value_error(create_env, message):
    agent = Federated(
        QLearning("FrozenLake-v1", gamma=0.9), envs=["FrozenLake-v1", create_env()], sync_every=10
    )
    with pytest.raises(ValueError, match=message):
        agent.learn(10)


def test_close_releases_every_created_instance(tmp_path):
    agent = QLearning(partial(LifetimeRecorder, tmp_path), gamma=0.9, n_runs=2, seed=0)
    assert count_open_instances(tmp_path) == 0
    agent.learn(10)
    assert count_open_instances(tmp_path) == 2
    agent.close()
    agent.close()
    assert count_open_instances(tmp_path) == 0


def test_garbage_collected_agent_closes_its_instances(tmp_path):
    QLearning(partial(LifetimeRecorder, tmp_path), gamma=0.9, seed=0).learn(10)
    assert count_open_instances(tmp_path) == 0


def test_user_instance_stays_open(tmp_path):
    env = LifetimeRecorder(tmp_path)
    for spec in env, lambda: env:
        QLearning(spec, gamma=0.9, seed=0).learn(10).close()
        sa_rl.check_mdp(spec, steps=10)
    assert count_open_instances(tmp_path) == 1


@pytest.mark.filterwarnings("ignore:.*never tried")
def test_check_and_estimate_close_their_instances(tmp_path):
    sa_rl.check_mdp(partial(LifetimeRecorder, tmp_path), steps=10)
    sa_rl.estimate_mdp(partial(LifetimeRecorder, tmp_path), 10)
    assert count_open_instances(tmp_path) == 0


def test_rejected_federation_closes_created_instances(tmp_path):
    envs = [partial(LifetimeRecorder, tmp_path), "FrozenLake8x8-v1"]
    with pytest.raises(ValueError, match="other spaces"):
        Federated(QLearning("FrozenLake-v1", gamma=0.9), envs=envs, sync_every=10).learn(10)
    assert count_open_instances(tmp_path) == 0


def create_dask_client():
    distributed = pytest.importorskip("distributed")
    return distributed.Client(
        n_workers=2,
        processes=False,
        protocol="tcp://",
        host="127.0.0.1",
        dashboard_address="127.0.0.1:0",
        worker_dashboard_address="127.0.0.1:0",
    )


@pytest.mark.filterwarnings("ignore:A federated agent moved")
@pytest.mark.parametrize(
    "create_executor",
    [partial(ThreadPoolExecutor, 2), partial(ProcessPoolExecutor, 2), create_dask_client],
    ids=["threads", "processes", "dask"],
)
def test_close_releases_instances_on_workers(tmp_path, create_executor):
    agent = QLearning(partial(LifetimeRecorder, tmp_path), gamma=0.9, seed=0)
    with create_executor() as executor:
        federated = Federated(agent, n_agents=2, sync_every=10, executor=executor).learn(30)
        assert count_open_instances(tmp_path) >= 2
        federated.close()
        assert count_open_instances(tmp_path) == 0
