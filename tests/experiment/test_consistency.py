"""Every configuration runs the same code on the same environment, and releases its instances."""

import pickle
from concurrent.futures import Executor, Future

import gymnasium as gym
import pytest
from experiment_fixtures import CORRIDOR, write_file

import sa_rl
from sa_rl._util import source_hash
from sa_rl.experiment import Sweep, provenance

STUDY = """
total_timesteps = 10
gamma = 0.5
environments = ["corridor.py:make_env"]
[algorithms.QLearning]
"""
FACTORY = """

def make_env():
    import os
    return Corridor(prize=float(os.environ["CORRIDOR_PRIZE"]))
"""


class PicklingExecutor(Executor):
    """Runs a task on copies of its arguments, as another process does."""

    def submit(self, function, *arguments):
        future = Future()
        try:
            future.set_result(function(*pickle.loads(pickle.dumps(arguments))))
        except Exception as error:
            future.set_exception(error)
        return future


class GoalEnv(gym.Env):
    """One-step episodes whose reward is set by the options of `reset`."""

    observation_space, action_space = gym.spaces.Discrete(1), gym.spaces.Discrete(2)

    def __init__(self):
        self.step_count, self.is_closed = 0, False

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.reward = options["reward"]
        return 0, {}

    def step(self, action):
        self.step_count += 1
        return 0, self.reward, True, False, {}

    def close(self):
        self.is_closed = True


@pytest.fixture
def study_path(tmp_path, monkeypatch):
    monkeypatch.setenv("CORRIDOR_PRIZE", "1")
    write_file(tmp_path, "corridor.py", CORRIDOR + FACTORY)
    return write_file(tmp_path, "study.toml", STUDY)


def test_worker_with_another_model_fails_the_configuration(study_path, monkeypatch):
    sweep = Sweep.from_file(study_path)
    assert not sweep.run(executor=PicklingExecutor()).failures
    monkeypatch.setenv("CORRIDOR_PRIZE", "2")
    (result,) = sweep.run(executor=PicklingExecutor()).failures
    assert "differs from the client's" in result.message


def test_resume_fingerprint_depends_on_the_model(study_path, monkeypatch):
    def compute_fingerprint(prize):
        monkeypatch.setenv("CORRIDOR_PRIZE", prize)
        sweep = Sweep.from_file(study_path)
        return provenance.build_record(sweep.experiment, sweep.trials)["fingerprint"]

    assert compute_fingerprint("1") == compute_fingerprint("1") != compute_fingerprint("2")


def test_worker_with_other_source_code_fails_the_configuration(study_path, monkeypatch):
    sweep = Sweep.from_file(study_path)
    monkeypatch.setattr(
        source_hash, "BUILD_ID", source_hash.BUILD_ID.replace("source ", "source 0")
    )
    (result,) = sweep.run(executor=PicklingExecutor()).failures
    assert "Install the same source code" in result.message


def test_source_digest_depends_on_code_but_not_on_location_or_line_endings(tmp_path):
    digests = []
    for index, content in enumerate([b"x = 1\n", b"x = 1\r\n", b"x = 2\n"]):
        write_file(tmp_path, f"{index}/package/module.py", "").write_bytes(content)
        digests.append(source_hash.hash_source(tmp_path / str(index)))
    assert digests[0] == digests[1] != digests[2]


@pytest.mark.parametrize("is_shared_setting", [False, True])
def test_reset_options_reach_agents_and_baselines_and_instances_are_closed(is_shared_setting):
    instances = []

    def make_env():
        instances.append(GoalEnv())
        return instances[-1]

    options = {"reset_options": {"reward": 7.0}}
    entry, shared = ({}, options) if is_shared_setting else (options, {})
    environments = {"goal": {"env": make_env, **entry}}
    comparison = sa_rl.compare(
        ["QLearning", "A2C"], 10, environments=environments, n_runs=2, **shared
    )
    assert [result.final().value for result in comparison.values()] == [7, 7]
    assert [env.is_closed for env in instances if env.step_count] == [True] * 4
