import gymnasium as gym
import numpy as np
import pytest

import sa_rl
from sa_rl import EpsilonGreedy, LinearSchedule, Softmax
from sa_rl.agents import CertaintyEquivalence, ExpectedSARSA, QLearning

# Action 0 has the reward 0 and is greedy throughout. The other three have the reward −1.
REWARDS = np.array([0.0, -1, -1, -1])
BANDIT = sa_rl.FiniteMDP.from_outcomes(0, np.arange(4), 1.0, 0, REWARDS, True, start=0)
DECAY = LinearSchedule(1.0, 0.2, step_count=2000)


class LiveBandit(gym.Env):
    observation_space, action_space = gym.spaces.Discrete(1), gym.spaces.Discrete(4)

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        return 0, {}

    def step(self, action):
        return 0, REWARDS[action], True, False, {}


def compute_epsilon_loss(epsilon):
    return 0.75 * epsilon


def compute_softmax_loss(temperature):
    return 3 / (3 + np.exp(1 / temperature))


@pytest.mark.parametrize(
    ("env", "behavior", "compute_loss"),
    [
        (BANDIT, EpsilonGreedy(DECAY), compute_epsilon_loss),
        (BANDIT, Softmax(DECAY), compute_softmax_loss),
        (LiveBandit, EpsilonGreedy(DECAY), compute_epsilon_loss),
    ],
)
def test_exploration_rate_follows_the_schedule(env, behavior, compute_loss):
    agent = QLearning(env, gamma=0.5, behavior=behavior, initial=[REWARDS], n_runs=10, seed=0)
    parameters = np.interp(np.arange(3000), [0, 2000], [1.0, 0.2]).reshape(3, 1000)
    totals = [0.0] + [-agent.learn(1000).episode_return_sum.mean() for _ in range(3)]
    expected = compute_loss(parameters).mean(axis=1)
    np.testing.assert_allclose(np.diff(totals) / 1000, expected, atol=0.02)  # 4 standard errors.


def test_saved_schedule_resumes_bitwise(tmp_path):
    agent = QLearning(BANDIT, gamma=0.5, behavior=EpsilonGreedy(DECAY), n_runs=2, seed=0)
    expected = agent.variant().learn(1500)
    agent.learn(700).save(tmp_path / "agent.npz")
    resumed = QLearning.load(tmp_path / "agent.npz", BANDIT).learn(800)
    assert resumed.config.behavior == EpsilonGreedy(DECAY)
    np.testing.assert_array_equal(resumed.episode_return_sum, expected.episode_return_sum)


def test_fixed_point_is_that_of_the_final_epsilon():
    mdp = sa_rl.envs.garnet(5, 4, 3)
    scheduled, constant = (
        ExpectedSARSA(mdp, gamma=0.5, behavior=EpsilonGreedy(epsilon)) for epsilon in (DECAY, 0.2)
    )
    np.testing.assert_array_equal(scheduled.errors(), constant.errors())
    assert scheduled.learn(10_000).errors()[0] < 0.1


@pytest.mark.parametrize(
    "behavior",
    [
        "EpsilonGreedy(LinearSchedule(1, 0.2, 2000))",
        "EpsilonGreedy(epsilon=LinearSchedule(1, 0.2, step_count=2e3))",
        {"type": "EpsilonGreedy", "epsilon": "LinearSchedule(1, 0.2, 2000)"},
    ],
)
def test_experiment_parses_a_schedule(behavior):
    algorithms = {"QLearning": {"behavior": behavior}}
    comparison = sa_rl.compare(algorithms, 10, environments={"bandit": BANDIT}, gamma=0.5)
    assert comparison["QLearning"].settings["behavior"] == str(EpsilonGreedy(DECAY))


def test_invalid_schedules_raise_value_error():
    with pytest.raises(ValueError, match="start of epsilon"):
        EpsilonGreedy(LinearSchedule(2, 0, 10))
    with pytest.raises(ValueError, match="end of temperature"):
        Softmax(LinearSchedule(1, 0, 10))
    with pytest.raises(ValueError, match="step_count"):
        LinearSchedule(1, 0, 0)
    with pytest.raises(ValueError, match="applies no updates"):
        CertaintyEquivalence(BANDIT, behavior=EpsilonGreedy(DECAY))
