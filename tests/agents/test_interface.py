"""Copying, configuring and calling an agent."""

import copy
import pickle

import gymnasium as gym
import numpy as np
import pytest
from toy_envs import Simulator

import sa_rl
from sa_rl import FiniteMDP
from sa_rl.agents import QLearning, RobustQLearning

GARNET = sa_rl.envs.garnet(10, 4, 3, seed=1)


def build_ring():
    """Build a model in which every action moves from s to s + 1 with reward s."""
    states, actions = np.divmod(np.arange(20), 4)
    return FiniteMDP.from_outcomes(states, actions, np.ones(20), (states + 1) % 5, states, start=0)


@pytest.mark.parametrize(
    "clone", [copy.copy, copy.deepcopy, lambda a: pickle.loads(pickle.dumps(a))]
)
def test_copy_resumes_independently_and_bitwise(clone):
    agent = QLearning(gym.make("FrozenLake-v1"), gamma=0.9, n_runs=2, seed=0).learn(777)
    copied_agent = clone(agent).learn(5000)
    assert agent.num_timesteps == 777
    assert np.array_equal(copied_agent.all_values, agent.learn(5000).all_values)
    assert copied_agent.certify().error == agent.certify().error


def test_copy_of_a_live_agent_has_its_own_environment():
    agent = QLearning(Simulator(GARNET), gamma=0.9, seed=0).learn(100)
    copied_agent = copy.deepcopy(agent)
    assert np.array_equal(copied_agent.values, agent.values)
    assert copied_agent.environment.source is not agent.environment.source


def test_reentrant_learn_raises_runtime_error():
    agent = QLearning(GARNET, seed=0)
    with pytest.raises(RuntimeError, match="already learning"):
        agent.learn(1000, lambda same: same.learn(5))
    assert agent.learn(10).num_timesteps == 110


@pytest.mark.parametrize("setting", ["gamma", "stepsize", "behavior", "target_every"])
def test_assigning_a_setting_raises_attribute_error(setting):
    with pytest.raises(AttributeError, match=rf"variant\({setting}="):
        setattr(QLearning(GARNET), setting, 0.5)


def test_numpy_scalars_are_accepted_as_settings():
    agent = QLearning(GARNET, gamma=np.array(0.5), polyak=np.False_, n_runs=np.array(2.0))
    assert (agent.gamma, agent.n_runs, agent.learn(np.array(10)).num_timesteps) == (0.5, 2, 10)


def test_dataset_discontinuity_finishes_no_episode():
    # An episode that pays 1 + 2, a fragment, one that pays 8 and is truncated, and a fragment.
    states, following = np.array([[0, 1, 5, 0, 7], [1, 2, 6, 3, 8]])[:, :, None]
    endings = np.eye(5, dtype=bool)[[1, 3]]
    dataset = sa_rl.Transitions(states, [0] * 5, [1, 2, 4, 8, 16], following, *endings)
    agent = QLearning(sa_rl.envs.SpacesOnly(10, 4)).learn_from(dataset, epochs=2, log_at=[1, 4, 6])
    assert (agent.episodes[0], agent.episode_return_sum[0]) == (4, 22)


def test_robust_agent_logs_and_stops_on_the_robust_certificate():
    uncertainty = sa_rl.Contamination(0.3)
    agent = RobustQLearning(GARNET, uncertainty=uncertainty, gamma=0.9, seed=0).learn(1000)
    assert "certificate/error" in agent.monitor.get_latest_row()
    certificate = agent.learn(10**6, until_certified=1.5).certify()
    exact = sa_rl.solve(GARNET, 0.9, uncertainty=uncertainty).q
    assert certificate.target == "the robust Q*" and certificate.error <= 1.5
    assert ((certificate.lower <= exact) & (exact <= certificate.upper)).all()


def test_environment_name_survives_saving(tmp_path):
    GARNET.save(tmp_path / "pump.npz")
    QLearning(gym.make("FrozenLake-v1")).save(tmp_path / "agent")
    models = (
        GARNET,
        build_ring(),
        sa_rl.load_mdp(tmp_path / "pump.npz"),
        sa_rl.envs.MDPEnv(build_ring()),
    )
    titles = [QLearning(model).environment.name for model in models]
    assert titles == ["Garnet 10x4x3 seed 1", "MDP 5x4", "pump", "MDP 5x4"]
    assert QLearning.load(tmp_path / "agent").environment.name == "FrozenLake-v1"


@pytest.mark.parametrize("live", [False, True])
def test_variant_applies_new_masks_and_accepts_masked_initial_values(live):
    agent = QLearning(Simulator(GARNET) if live else GARNET, seed=0)
    masked = agent.variant(action_mask=lambda state: [1, 0, 0, 1]).learn(1000)
    assert np.isneginf(masked.values[:, 1:3]).all()
    assert np.array_equal(masked.variant(initial=masked.values).values[:, 0], masked.values[:, 0])
    assert np.isfinite(masked.variant(action_mask=None).learn(100).values).all()
    with pytest.raises(TypeError, match="Did you mean 'stepsize'"):
        agent.variant(stepsiz=0.1)


def test_large_table_is_certified_only_on_request(monkeypatch):
    monkeypatch.setattr("sa_rl.monitoring.metrics._MAX_CERTIFIED_PAIR_COUNT", 39)
    agent = QLearning(GARNET, gamma=0.5, seed=0).learn(10_000)
    assert "certificate/error" not in agent.history and agent.certify().informative


def test_setting_name_from_another_library_suggests_the_keyword():
    with pytest.raises(TypeError, match="Use stepsize="):
        QLearning(GARNET, learning_rate=0.1)


def test_predict_on_the_result_of_reset_raises_type_error():
    with pytest.raises(TypeError, match="observation alone"):
        QLearning(GARNET).predict(Simulator(GARNET).reset())


def test_predict_with_an_empty_mask_raises_value_error():
    with pytest.raises(ValueError, match="at least one"):
        QLearning(GARNET).predict(0, action_masks=[0, 0, 0, 0])


@pytest.mark.parametrize(("certified_runs", "message"), [(0, "is 0"), (1, "got run=1")])
def test_counts_kept_for_the_adaptive_stepsize_do_not_allow_a_certificate(certified_runs, message):
    settings = {"n_runs": 2, "certified_runs": certified_runs, "reward_range": (0, 1)}
    agent = QLearning(lambda: Simulator(GARNET), **settings)
    with pytest.raises(ValueError, match=message):
        agent.certify(run=1)
