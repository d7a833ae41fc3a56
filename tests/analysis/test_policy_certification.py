"""`certify_policy`, `until_suboptimality` and `value_range` on agents."""

import gymnasium as gym
import numpy as np
import pytest

import sa_rl
from sa_rl.agents import CertaintyEquivalence, QLearning
from sa_rl.envs import SpacesOnly


class TwoStarts(gym.Env):
    """Episodes of one step. Action 0 pays 1 in state 0, and action 1 pays 0.5 in state 1."""

    observation_space, action_space = gym.spaces.Discrete(2), gym.spaces.Discrete(4)

    def __init__(self):
        self.state, self.step_counts = 0, [0, 0]

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.state = int(self.np_random.random() < 0.2)
        return self.state, {}

    def step(self, action):
        self.step_counts[self.state] += 1
        return self.state, (action == self.state) / (1 + self.state), True, False, {}


def create_live_agent(env=TwoStarts):
    return CertaintyEquivalence(env, gamma=0.9, value_range=(0, 1), seed=0)


def test_learning_stops_at_the_certified_suboptimality():
    agent = create_live_agent().learn(until_suboptimality=0.02)
    certificate = agent.certify_policy()
    assert certificate.suboptimality_bound <= 0.02 and agent.num_timesteps < 20_000
    assert certificate.policy.tolist() == [0, 1]
    assert certificate.value_lower_bound < 0.9 < certificate.optimal_value_upper_bound
    assert certificate.start_count == agent.num_timesteps
    assert agent.run_state.validity.has_data_dependent_stop
    poor = agent.certify_policy(policy=[2, 1], start=0)
    assert poor.policy.tolist() == [2, 1] and poor.start_count is None
    assert poor.suboptimality_bound == pytest.approx(1, abs=0.01)


def test_start_counts_are_exact_after_splitting_and_saving(tmp_path):
    env = TwoStarts()
    agent = create_live_agent(env).learn(1).learn(136).learn(363)
    assert agent.run_state.counts.start_counts[0].tolist() == env.step_counts
    assert repr(agent.certify_policy()) == repr(create_live_agent().learn(500).certify_policy())
    agent.save(tmp_path / "agent.npz")
    loaded = CertaintyEquivalence.load(tmp_path / "agent.npz", TwoStarts)
    assert loaded.config.value_range == (0, 1)
    assert repr(loaded.certify_policy()) == repr(agent.certify_policy())


def test_missed_suboptimality_warns():
    with pytest.warns(UserWarning, match="suboptimality of .* above until_suboptimality=0.001"):
        create_live_agent().learn(200, until_suboptimality=0.001)


def test_observed_return_outside_value_range_raises():
    agent = create_live_agent().learn(200)
    for certify in agent.certify, agent.certify_policy:
        with pytest.raises(sa_rl.NotApplicable, match="state 0 with a return of at least 1,"):
            certify(value_range=(0, 0.9))


def test_model_return_outside_value_range_raises_before_learning():
    agent = QLearning("FrozenLake-v1", value_range=(0, 0.9))
    with pytest.raises(sa_rl.NotApplicable, match="model's transitions"):
        agent.learn(until_suboptimality=0.1)
    assert agent.num_timesteps == 0


@pytest.mark.parametrize(
    ("settings", "threshold", "message"),
    [
        ({"gamma": 0.9}, 0.1, "requires reward_range"),
        ({"gamma": 1, "reward_range": (0, 1)}, 0.1, "value_range= or horizon="),
        ({"gamma": 1, "value_range": (0, 1)}, 0.1, "requires total_timesteps"),
        ({"value_range": (0, 1)}, 0, "until_suboptimality"),
        ({"value_range": (1, 0)}, 0.1, "value_range must be two finite numbers"),
        ({"gamma": 0.5, "value_range": (5, 6), "reward_range": (0, 1)}, 0.1, "No return lies"),
    ],
)
def test_invalid_settings_raise(settings, threshold, message):
    with pytest.raises(ValueError, match=message):
        CertaintyEquivalence(TwoStarts, **settings).learn(until_suboptimality=threshold)


def test_unreachable_start_raises():
    with pytest.raises(ValueError, match="start includes state 5"):
        QLearning("FrozenLake-v1").certify_policy(start=5)


def test_dataset_supplies_the_start_states():
    states, actions = np.zeros(4000, int), np.arange(4000) % 4
    dataset = sa_rl.Transitions(states, actions, 1.0 * (actions == 3), states, np.ones(4000, bool))
    agent = CertaintyEquivalence(SpacesOnly(2, 4), gamma=0.9, value_range=(0, 1))
    certificate = agent.learn_from(dataset).certify_policy()
    assert certificate.policy[0] == 3 and 0.97 < certificate.value_lower_bound < 1
    assert certificate.start_count == 4000 and "dataset" in certificate.target
