"""`behavior=Optimistic()` and `CertaintyEquivalence`."""

import pickle

import gymnasium as gym
import numpy as np
import pytest

import sa_rl
from sa_rl import Optimistic
from sa_rl.agents import (
    SARSA,
    CertaintyEquivalence,
    Federated,
    QLearning,
    Retrace,
    RVIQLearning,
)
from sa_rl.bounds.transition_counts import TransitionCounts
from sa_rl.training.exploration.model import ExplorationModel


class CombinationLock(gym.Env):
    """One action of each state advances, and the others return to state 0 with a small reward."""

    def __init__(self, length=15, has_masks=False):
        self.observation_space = gym.spaces.Discrete(length)
        self.action_space = gym.spaces.Discrete(4)
        self.combination, self.has_masks = np.arange(length) * 7 % 4, has_masks

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.state = 0
        return 0, self.build_info()

    def step(self, action):
        assert not (self.has_masks and action == self.get_illegal_action())
        is_correct, is_last = action == self.combination[self.state], self.state == 14
        self.state = self.state + 1 if is_correct and not is_last else 0
        reward = 10.0 * is_last if is_correct else 0.01
        return self.state, reward, False, False, self.build_info()

    def get_illegal_action(self):
        return (self.combination[self.state] + 1) % 4

    def build_info(self):
        mask = (np.arange(4) != self.get_illegal_action()).astype(np.int8)
        return {"action_mask": mask} if self.has_masks else {}


def solve_counts(counts, gamma, sweep_count):
    """Return the optimal action values of `counts` by dense value iteration, NaN if untried."""
    rows, (n_states, n_actions) = counts.to_arrays(), (counts.n_states, counts.n_actions)
    transitions = np.zeros((n_states * n_actions, n_states))
    np.add.at(
        transitions, (rows["pairs"], rows["next_states"]), rows["counts"] * ~rows["terminated"]
    )
    totals = np.bincount(rows["pairs"], rows["counts"], len(transitions))
    rewards = np.bincount(rows["pairs"], rows["reward_sum"], len(transitions))
    totals[totals == 0], values = np.nan, np.zeros(n_states)
    for _ in range(sweep_count):
        q = ((rewards + gamma * transitions @ values) / totals).reshape(n_states, n_actions)
        values = np.nan_to_num(np.fmax.reduce(q, axis=1))
    return q


@pytest.mark.parametrize(
    ("agent_class", "has_masks"), [(QLearning, False), (CertaintyEquivalence, True)]
)
def test_default_behavior_finds_a_reward_that_uniform_actions_miss(agent_class, has_masks):
    agent = agent_class(lambda: CombinationLock(has_masks=has_masks), gamma=0.9, n_runs=2, seed=0)
    agent.learn(30_000, log_at=[])  # Uniform actions would need about 4^15 or 3^15 steps.
    assert (agent.all_policies == CombinationLock().combination).all()


def test_live_run_depends_neither_on_other_runs_nor_on_pauses():
    settings = {"env": lambda: CombinationLock(has_masks=True), "gamma": 0.9, "seed": 1}
    single = CertaintyEquivalence(**settings).learn(700).learn(1_300)
    several = CertaintyEquivalence(**settings, n_runs=3).learn(2_000)
    tables = [agent.run_state.behavior_planner.tables[0] for agent in (single, several)]
    np.testing.assert_array_equal(*tables)


def test_default_is_optimistic_only_for_a_single_table_without_a_model():
    assert QLearning(CombinationLock).task.exploration == Optimistic()
    assert RVIQLearning(CombinationLock).task.exploration == Optimistic()
    assert QLearning("FrozenLake-v1").task.exploration is None
    assert QLearning(CombinationLock, features=np.eye(15)).task.exploration is None
    assert Federated(QLearning(CombinationLock), 2).task.exploration is None


def test_episodes_restart_only_without_a_time_limit():
    agent = QLearning(CombinationLock, gamma=0.9, seed=0).learn(1_000)
    assert agent.settings()["restart_limit"] == 200
    assert agent.episodes[0] == 5
    limited_env = gym.wrappers.TimeLimit(CombinationLock(), 500)
    assert "restart_limit" not in QLearning(limited_env, gamma=0.9).settings()


@pytest.mark.parametrize(("horizon", "gamma"), [(None, 0.9), (30, 1.0)])
def test_values_are_those_of_the_empirical_model(horizon, gamma):
    agent = CertaintyEquivalence("FrozenLake-v1", gamma=gamma, horizon=horizon, n_runs=2, seed=0)
    agent.learn(20_000)
    for run, values in enumerate(agent.all_values):
        expected = solve_counts(agent.run_state.counts.get_counts(run), gamma, horizon or 400)
        is_tried = ~np.isnan(expected)
        assert is_tried.sum() == 44
        first_values = values if horizon is None else values[0]
        np.testing.assert_allclose(first_values[is_tried], expected[is_tried], atol=1e-9)
    assert 0 < agent.errors()[0] < 0.3
    assert agent.errors()[0] <= agent.certify().error


def test_saved_agent_resumes_bitwise(tmp_path):
    agent = CertaintyEquivalence("FrozenLake-v1", n_runs=2, seed=0, threads=1).learn(1_234)
    agent.save(tmp_path / "agent")
    copies = CertaintyEquivalence.load(tmp_path / "agent"), pickle.loads(pickle.dumps(agent))
    expected = agent.variant(threads=2).learn(5_000).all_values
    for each in agent, *copies:
        np.testing.assert_array_equal(each.learn(5_000 - 1_234).all_values, expected)


def test_saved_weights_that_allow_no_action_are_rejected(tmp_path):
    agent = CertaintyEquivalence("FrozenLake-v1")
    agent.run_state.behavior_planner.tables[...] = 0
    agent.save(tmp_path / "agent")
    with pytest.raises(ValueError, match="behavior_weights"):
        CertaintyEquivalence.load(tmp_path / "agent")


def test_learn_from_solves_the_dataset():
    dataset = sa_rl.Transitions([0, 1], [0, 3], [1.0, 2.0], [1, 0], [False, False])
    agent = CertaintyEquivalence(CombinationLock, gamma=0.5).learn_from(dataset)
    np.testing.assert_allclose(agent.values[[0, 1], [0, 3]], [8 / 3, 10 / 3])
    assert agent.policy[:2].tolist() == [0, 3]


def test_soft_values_satisfy_their_equation():
    counts = TransitionCounts(10**6, 2)
    counts.add([10, 10, 11, 18], [5, 9, 77, 5], np.zeros(4), np.zeros(4, bool), [2, 1, 3, 1])
    model = ExplorationModel.from_counts(counts, np.ones((10**6, 2), bool), 10**5)
    rewards = np.array([[1.0, 0.0], [3.0, 2.0]])
    (first, second, unknown, _), q = model.iterate_values(rewards, 0.5, -1.0, is_soft=True)
    next_values = [[(2 * first + second + unknown) / 4, unknown], [(first + unknown) / 2, unknown]]
    assert model.states.tolist() == [5, 9]
    assert unknown == max(first, second)
    np.testing.assert_allclose(q, rewards + 0.5 * np.array(next_values))
    np.testing.assert_allclose([first, second], np.logaddexp(*q.T))


@pytest.mark.parametrize(
    ("create", "message"),
    [
        (lambda: Optimistic(0), "bonus"),
        (lambda: SARSA("FrozenLake-v1", behavior=Optimistic()), "off-policy agent"),
        (lambda: Retrace("FrozenLake-v1", behavior=Optimistic()), "optimal values"),
        (lambda: QLearning("FrozenLake-v1", behavior=Optimistic(), sampling="iid"), "trajectory"),
        (lambda: QLearning("CartPole-v1", features=lambda x: x, behavior=Optimistic()), "counts"),
        (lambda: CertaintyEquivalence("FrozenLake-v1", stepsize=0.1), "no iterates"),
    ],
)
def test_unsupported_setting_raises_value_error(create, message):
    with pytest.raises(ValueError, match=message):
        create()
