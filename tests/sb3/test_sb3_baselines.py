"""Exact metrics of Stable-Baselines3 models, their use as policies, and baselines."""

import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import gymnasium as gym
import numpy as np
import pytest
import torch
from event_files import Events
from stable_baselines3 import DQN, PPO
from stable_baselines3.common.env_util import make_vec_env
from stable_baselines3.common.logger import Logger

import sa_rl
from sa_rl.agents import NStepTD, Retrace
from sa_rl.envs import MDPEnv, garnet
from sa_rl.sb3 import ExactMetricsCallback, baseline_runs, exact_metrics, train_baseline

MDP = garnet(10, 4, 3, seed=1)
SMALL_NETWORK = {"policy_kwargs": {"net_arch": [8]}}


def predict_actions(model, n_states):
    return np.array([model.predict(s, deterministic=True)[0] for s in range(n_states)])


@pytest.fixture(scope="module")
def ppo_model():
    model = PPO(
        "MlpPolicy", MDPEnv(MDP), gamma=0.8, n_steps=64, n_epochs=2, seed=0, **SMALL_NETWORK
    )
    model.set_logger(Logger(None, []))
    return model.learn(256)


def test_callback_logs_exact_dqn_metrics(tmp_path):
    env = gym.make("FrozenLake-v1")
    model = DQN("MlpPolicy", env, gamma=0.9, seed=0, tensorboard_log=tmp_path, **SMALL_NETWORK)
    callback = ExactMetricsCallback(log_at=[0, 200])
    history = model.learn(400, callback) and callback.history
    solution, is_reachable = (
        sa_rl.solve(env, 0.9),
        np.isin(env.unwrapped.desc.ravel(), [b"S", b"F"]),
    )
    q = model.q_net(torch.arange(16)).detach().numpy()
    assert history["step"].tolist() == [0, 200, 400]
    assert history["error/true"][-1] == pytest.approx(np.abs(q - solution.q)[is_reachable].max())
    value = sa_rl.evaluate(env, predict_actions(model, 16), 0.9).start_value
    assert history["policy/return"][-1] == pytest.approx(value)
    steps, values = zip(*Events(tmp_path / "DQN_1").scalars("log10/error/true"), strict=True)
    assert steps == (0, 200, 400)
    assert values == pytest.approx(np.log10(history["error/true"]), abs=1e-6)


def test_network_with_optimal_values_has_zero_error():
    model = DQN("MlpPolicy", MDPEnv(MDP), gamma=0.8, policy_kwargs={"net_arch": []})
    solution, (layer,) = sa_rl.solve(MDP, 0.8), model.q_net.q_net
    layer.weight.data, layer.bias.data = torch.tensor(solution.q.T).float(), torch.zeros(4)
    optimal_return = solution.start_value
    assert exact_metrics(model, MDP) == pytest.approx(
        {"error/true": 0, "policy/return": optimal_return, "policy/optimal_return": optimal_return},
        abs=1e-6,
    )


def test_callback_counts_steps_of_all_training_environments():
    envs = make_vec_env(lambda: MDPEnv(MDP), n_envs=4)
    model = PPO("MlpPolicy", envs, n_steps=16, n_epochs=1, seed=0, **SMALL_NETWORK)
    model.set_logger(Logger(None, []))
    callback = ExactMetricsCallback(MDP, log_at=[9, 10, 64])
    model.learn(128, callback)
    assert callback.history["step"].tolist() == [12, 64, 128]
    assert "error/true" not in callback.history


def test_exact_metrics_on_an_unusable_environment_raises_value_error(ppo_model):
    with pytest.raises(ValueError, match="environment that it trains on"):
        exact_metrics(ppo_model, "FrozenLake-v1")
    with pytest.raises(ValueError, match="need a model"):
        exact_metrics(ppo_model, "Blackjack-v1")


def test_retrace_evaluates_a_trained_model(ppo_model):
    agent = Retrace(MDP, n=2, policy=ppo_model, gamma=0.8, seed=0).learn(500_000)
    expected = sa_rl.evaluate(MDP, predict_actions(ppo_model, MDP.n_states), 0.8).q
    assert np.abs(agent.values - expected).max() < 0.03


def test_trained_model_is_accepted_as_behavior(ppo_model):
    pairs = []

    class ActionRecorder(gym.Wrapper):
        def reset(self, **options):
            self.state, info = self.env.reset(**options)
            return self.state, info

        def step(self, action):
            pairs.append((self.state, action))
            self.state, *rest = self.env.step(action)
            return self.state, *rest

    with pytest.warns(UserWarning, match="ActionRecorder"):
        NStepTD(
            ActionRecorder(MDPEnv(MDP)), policy=ppo_model, behavior=ppo_model, gamma=0.8, seed=0
        ).learn(300)
    states, actions = np.transpose(pairs)
    np.testing.assert_array_equal(actions, predict_actions(ppo_model, MDP.n_states)[states])


@pytest.mark.parametrize("algorithm", ["DQN", "A2C", "PPO"])
def test_baseline_history_has_the_requested_steps(algorithm):
    options = {"gamma": 0.9, "n_runs": 2, "log_at": [100, 999], **SMALL_NETWORK}
    history = train_baseline(algorithm, "FrozenLake-v1", 203, **options)
    assert history["step"].tolist() == [100, 203]
    assert ("error/true" in history) == (algorithm == "DQN")
    assert np.all(history["policy/return_low"] <= history["policy/return"])
    assert np.all(history["policy/return_high"] <= history["policy/optimal_return"])
    assert np.all(history["rollout/episodes"] > 0)


def test_dqn_baseline_reduces_its_error():
    options = {"learning_rate": 0.02, "target_update_interval": 50, **SMALL_NETWORK}
    history = train_baseline("DQN", MDP, 2000, gamma=0.5, log_at=[0], **options)
    assert history["error/true"][-1] < history["error/true"][0] / 3


def test_seeded_baselines_are_reproducible_on_threads_and_restore_global_generators():
    def compute_errors(seed):
        runs = baseline_runs("DQN", MDP, 160, seed=seed, n_runs=2, log_at=[], **SMALL_NETWORK)
        return [run["error/true"][-1] for run in runs]

    rng_state = torch.get_rng_state()
    with ThreadPoolExecutor(3) as pool:
        errors, repeated_errors, other_seed_errors = pool.map(compute_errors, [0, 0, 1])
    assert errors == repeated_errors
    assert len({*errors, *other_seed_errors}) == 4
    assert torch.equal(torch.get_rng_state(), rng_state)


@pytest.mark.parametrize("env", ["Blackjack-v1", "CartPole-v1"])
def test_baseline_without_a_model_logs_episode_returns(env):
    history = train_baseline("A2C", env, 100, log_at=[], **SMALL_NETWORK)
    assert np.isfinite(history["rollout/ep_rew_mean"]).all()
    assert "policy/return" not in history


def test_unknown_baseline_raises_value_error():
    with pytest.raises(ValueError, match='"DQN", "A2C", "PPO"'):
        train_baseline("SAC", MDP, 10)


def test_missing_sb3_extra_affects_only_baselines(tmp_path):
    script = (
        "import sys; sys.modules['stable_baselines3'] = None\n"
        "import sa_rl, sa_rl.sb3\n"
        "mdp = sa_rl.envs.garnet(10, 4, 3, seed=1)\n"
        "sa_rl.agents.QLearning(mdp, gamma=0.8, tensorboard_log='runs').learn(100, id)\n"
        "try: sa_rl.sb3.train_baseline('DQN', mdp, 10)\n"
        "except ImportError as error: print(error)\n"
        "print('torch' in sys.modules)"
    )
    command = [sys.executable, "-c", script]
    process = subprocess.run(command, capture_output=True, text=True, cwd=tmp_path)
    assert process.stdout.endswith('pip install "sa-rl[sb3]"\nFalse\n'), process.stderr
