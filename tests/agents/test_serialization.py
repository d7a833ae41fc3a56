"""Saving and loading agents."""

import json
import zipfile
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import pytest
from toy_envs import Simulator, WideBox, build_negative_reward_mdp, draw_random_policy

import sa_rl
from sa_rl import agents
from sa_rl.agents import Agent, NStepTD, QLearning, Retrace
from sa_rl.agents.algorithms.q_learning import QLearningAlgorithm

GARNET = sa_rl.envs.garnet(10, 4, 3, seed=1)
COMMON = {"gamma": 0.9, "n_runs": 2, "seed": 0}
FORMAT_1_FILES = Path(__file__).parents[1] / "released" / "0.1.0"
BUILDERS = {
    "id": lambda: QLearning("FrozenLake-v1", behavior=sa_rl.EpsilonGreedy(0.5), **COMMON),
    "window": lambda: Retrace(GARNET, policy=draw_random_policy(GARNET), **COMMON),
    "trace": lambda: agents.TDLambda(GARNET, **COMMON),
    "sweep": lambda: QLearning(GARNET, sampling="synchronous", **COMMON),
    "function": lambda: agents.NStepTD(GARNET, features=lambda s: np.eye(5)[s // 2], **COMMON),
    "actor": lambda: agents.NaturalActorCritic(GARNET, **COMMON),
    "robust": lambda: agents.RobustQLearning(
        GARNET, uncertainty=sa_rl.Contamination(0.1), **COMMON
    ),
    "federation": lambda: sa_rl.Federated(
        QLearning(GARNET, **COMMON), behaviors=[draw_random_policy(GARNET, seed) for seed in (0, 1)]
    ),
}


@pytest.mark.parametrize("case", BUILDERS)
def test_resumed_run_is_bitwise_equal_to_an_uninterrupted_run(case, tmp_path):
    uninterrupted, stopped = BUILDERS[case]().learn(5000), BUILDERS[case]().learn(1237)
    stopped.save(tmp_path / "agent.npz")
    loaded = Agent.load(tmp_path / "agent.npz")
    assert (type(loaded), loaded.settings()) == (type(stopped), stopped.settings())
    assert np.array_equal(loaded.history["step"], stopped.history["step"])
    assert np.array_equal(loaded.learn(5000 - 1237).all_values, uninterrupted.all_values)
    assert loaded.certify().error == uninterrupted.certify().error


def test_format_1_file_loads_and_resumes():
    """The file holds QLearning(GARNET, **COMMON) after 1,000 steps."""
    loaded = QLearning.load(FORMAT_1_FILES / "agent-format-1.npz")
    fresh = QLearning(loaded.model, **COMMON).learn(2000)
    np.testing.assert_allclose(loaded.learn(1000).all_values, fresh.all_values, rtol=1e-12)


def test_format_1_random_features_are_preserved(tmp_path):
    """The file holds 100 steps of this agent, whose features ignored the wide axis."""
    settings = {"gamma": 0.0, "stepsize": 0.1, "seed": 0}
    legacy_agent = NStepTD(WideBox(), features=sa_rl.RandomFeatures(16, widest=1e300), **settings)
    loaded = NStepTD.load(FORMAT_1_FILES / "agent-format-1-wide-box.npz", env=WideBox())
    loaded.save(tmp_path / "again.npz")
    again = NStepTD.load(tmp_path / "again.npz", env=WideBox())
    np.testing.assert_allclose(
        again.learn(100).weights, legacy_agent.learn(200).weights, atol=1e-12
    )

    features = sa_rl.RandomFeatures(16)
    weights = NStepTD(WideBox(), features=features, **settings).learn(2000).weights
    encode = features.build_encoder(WideBox.observation_space).encode
    np.testing.assert_allclose([encode([x])[1] @ weights for x in (-1, 1)], [-1, 1], atol=1e-6)


def test_large_model_resumes_with_or_without_a_presample_buffer(tmp_path):
    def build_agent():
        return QLearning(sa_rl.envs.garnet(300, 4, 4, seed=1), gamma=0.5, seed=0)

    agent, path = build_agent().learn(1000), tmp_path / "large.npz"
    agent.save(path)
    assert np.array_equal(QLearning.load(path).learn(1000).values, build_agent().learn(2000).values)

    arrays = dict(np.load(path))
    del arrays["state/progress.reserve"]  # Format 1 has none.
    np.savez(path, **arrays)
    older = QLearning.load(path)
    assert np.array_equal(older.values, agent.values)
    assert older.certify().error == agent.certify().error
    assert older.learn(3_000_000).errors()[0] < 0.05


def test_loaded_live_agent_keeps_its_masks_and_counts(tmp_path):
    env = Simulator(build_negative_reward_mdp())
    agent = QLearning(env, gamma=0.9, reward_range=(-1, 0), seed=0).learn(500)
    agent.save(tmp_path / "live")
    with pytest.raises(ValueError, match="Pass that as env="):
        QLearning.load(tmp_path / "live")
    loaded = QLearning.load(tmp_path / "live", env=env)
    assert np.array_equal(loaded.values, agent.values)
    assert loaded.certify().error == agent.certify().error
    assert loaded.learn(10).num_timesteps == 510


def test_custom_algorithm_must_be_supplied_to_load(tmp_path):
    @dataclass(frozen=True)
    class CustomAlgorithm(QLearningAlgorithm):
        pass

    agent = Agent(GARNET, CustomAlgorithm(), **COMMON).learn(100)
    agent.save(tmp_path / "mine.npz")
    with pytest.raises(ValueError, match="as algorithm="):
        Agent.load(tmp_path / "mine.npz")
    assert np.array_equal(
        Agent.load(tmp_path / "mine.npz", algorithm=CustomAlgorithm()).values, agent.values
    )


def test_invalid_file_or_environment_raises_value_error(tmp_path):
    path = tmp_path / "agent.npz"
    QLearning(GARNET).learn(10).save(path)
    with pytest.raises(ValueError, match="holds a QLearning, not a Retrace"):
        Retrace.load(path)
    with pytest.raises(ValueError, match="other transitions or rewards"):
        QLearning.load(path, env=sa_rl.envs.garnet(10, 4, 3, seed=2))
    with zipfile.ZipFile(path) as archive:
        assert json.loads(np.load(archive.open("sa_rl_header.npy")).tobytes())["version"] == 3
    path.write_bytes(path.read_bytes()[:-100])
    with pytest.raises(ValueError, match="truncated"):
        QLearning.load(path)
    np.savez(path, values=np.zeros(3))
    with pytest.raises(ValueError, match="not a saved agent"):
        QLearning.load(path)
