"""`learn_from`: convergence, unlogged actions, the certificate's counts, and names."""

import pickle
from pathlib import Path

import gymnasium as gym
import numpy as np
import pytest

import sa_rl
from sa_rl import Transitions, agents
from sa_rl.agents import QLearning
from sa_rl.envs import SpacesOnly

STATE_COUNT, ACTION_COUNT, GAMMA = 6, 4, 0.99
SPACES = SpacesOnly(STATE_COUNT, ACTION_COUNT)
UNIFORM = np.full((STATE_COUNT, ACTION_COUNT), 1 / ACTION_COUNT)
POLICY = np.random.default_rng(1).dirichlet(np.ones(ACTION_COUNT), STATE_COUNT)


def build_dataset(row_count=400, termination_probability=0.02, seed=0):
    """Return a trajectory with negative rewards, in which state s never takes action s % 4."""
    random = np.random.default_rng(seed)
    states = random.integers(STATE_COUNT, size=row_count + 1)
    actions = (states[:-1] + random.integers(1, ACTION_COUNT, size=row_count)) % ACTION_COUNT
    rewards = -random.random(row_count) - actions / 4
    terminated = random.random(row_count) < termination_probability
    return Transitions(states[:-1], actions, rewards, states[1:], terminated)


def select_rows(dataset, rows):
    names = "states", "actions", "rewards", "next_states", "terminated"
    return Transitions(*(getattr(dataset, name)[rows] for name in names))


def count_pairs(dataset):
    counts = np.zeros((STATE_COUNT, ACTION_COUNT))
    np.add.at(counts, (dataset.states, dataset.actions), 1)
    return counts


def iterate_values(dataset, gamma, backup):
    """Return Q by value iteration on the rows. `backup(q, is_logged)` gives the state values."""
    counts, q = count_pairs(dataset), np.zeros((STATE_COUNT, ACTION_COUNT))
    pairs = dataset.states * ACTION_COUNT + dataset.actions
    for _ in range(3000):
        future = backup(q, counts > 0)[dataset.next_states] * ~dataset.terminated
        totals = np.bincount(pairs, dataset.rewards + gamma * future, q.size)
        q = totals.reshape(q.shape) / np.maximum(counts, 1)
    return q


def maximize_logged_values(q, is_logged):
    return q.max(axis=1, where=is_logged, initial=-np.inf)


def build_policy_backup(policy):
    return lambda q, is_logged: np.average(q, axis=1, weights=policy * is_logged)


DATASET = build_dataset()
IS_LOGGED = count_pairs(DATASET) > 0


@pytest.mark.parametrize(
    ("agent_type", "settings"),
    [
        (QLearning, {"gamma": GAMMA}),
        (QLearning, {"gamma": 1.0}),
        (QLearning, {"gamma": GAMMA, "stepsize": 0.5, "initial": 50.0, "n_runs": 2}),
        (QLearning, {"gamma": GAMMA, "features": np.eye(24) + 0.1, "polyak": True}),
        (agents.DoubleQLearning, {"gamma": GAMMA}),
        (agents.NaturalActorCritic, {"gamma": GAMMA, "behavior": UNIFORM}),
    ],
)
def test_control_converges_to_the_optimum_over_logged_actions(agent_type, settings, tmp_path):
    expected = iterate_values(DATASET, settings["gamma"], maximize_logged_values)
    expected_actions = np.where(IS_LOGGED, expected, -np.inf).argmax(axis=1)
    agent = agent_type(SPACES, seed=0, **settings).learn_from(DATASET)
    agent.save(tmp_path / "agent")
    for each in agent, agent_type.load(tmp_path / "agent", SPACES):
        np.testing.assert_allclose(each.all_values[-1][IS_LOGGED], expected[IS_LOGGED], rtol=1e-6)
        assert each.predict(np.arange(STATE_COUNT))[0].tolist() == expected_actions.tolist()


def test_explicit_epochs_maximize_over_logged_actions():
    expected = np.zeros((STATE_COUNT, ACTION_COUNT))
    for row in [*range(len(DATASET))] * 2:
        pair = DATASET.states[row], DATASET.actions[row]
        future = (
            maximize_logged_values(expected, IS_LOGGED)[DATASET.next_states[row]]
            * ~DATASET.terminated[row]
        )
        expected[pair] += 0.5 * (DATASET.rewards[row] + GAMMA * future - expected[pair])
    agent = QLearning(SPACES, gamma=GAMMA, stepsize=0.5).learn_from(DATASET, epochs=2)
    np.testing.assert_allclose(agent.values, expected)
    assert agent.num_timesteps == 2 * len(DATASET)
    for each in agent, pickle.loads(pickle.dumps(agent)):
        assert IS_LOGGED[np.arange(STATE_COUNT), each.policy].all()


def test_prediction_renormalizes_the_policy_over_logged_actions():
    expected = iterate_values(DATASET, GAMMA, build_policy_backup(POLICY))
    settings = {"gamma": GAMMA, "policy": POLICY, "behavior": UNIFORM, "initial": 100.0}
    agent = agents.Retrace(SPACES, **settings).learn_from(DATASET)
    np.testing.assert_allclose(agent.values[IS_LOGGED], expected[IS_LOGGED], rtol=1e-6)
    state_values = build_policy_backup(POLICY)(expected, IS_LOGGED)
    np.testing.assert_allclose((POLICY * agent.values).sum(axis=1), state_values, rtol=1e-6)


def test_report_gives_the_probability_of_an_unlogged_pair():
    dataset = Transitions([0, 1], [0, 0], [0.0, 1.0], [1, 1], [False, True])
    agent = agents.Retrace(SPACES, gamma=0.5, behavior=UNIFORM).learn_from(dataset)
    assert f"{0.75 + 0.25 * 0.5 * 0.75:.4g}: the discounted probability" in agent.report()


@pytest.mark.parametrize("lam", [0.0, 0.8])
def test_linear_td_converges_to_the_least_squares_solution(lam):
    features = np.random.default_rng(2).normal(size=(STATE_COUNT, 3))
    matrix, vector, trace = np.zeros((3, 3)), np.zeros(3), np.zeros(3)
    for row, is_terminal in enumerate(DATASET.terminated):
        current, following = features[[DATASET.states[row], DATASET.next_states[row]]]
        trace = trace + current
        matrix += np.outer(trace, current - GAMMA * following * (not is_terminal))
        vector += trace * DATASET.rewards[row]
        trace *= GAMMA * lam * (not is_terminal)
    agent = agents.TDLambda(SPACES, gamma=GAMMA, lam=lam, features=features, stepsize=0.01)
    expected = np.linalg.solve(matrix, vector)
    np.testing.assert_allclose(agent.learn_from(DATASET).weights, expected, rtol=1e-6)


def test_box_observations_converge_over_logged_actions():
    dataset = Transitions(
        DATASET.states[:, None] * 1.0,
        DATASET.actions % 3,
        DATASET.rewards,
        DATASET.next_states[:, None] * 1.0,
        DATASET.terminated,
    )
    spaces = SpacesOnly(gym.spaces.Box(0, STATE_COUNT, (1,)), ACTION_COUNT)
    agent = QLearning(spaces, gamma=0.9, features=lambda x: np.eye(STATE_COUNT)[int(x[0])])
    agent.learn_from(dataset)
    indexed = Transitions(
        DATASET.states, dataset.actions, DATASET.rewards, DATASET.next_states, DATASET.terminated
    )
    is_logged, observations = count_pairs(indexed) > 0, np.arange(6.0)[:, None]
    expected = iterate_values(indexed, 0.9, lambda q, _: q[:, :3].max(axis=1))
    np.testing.assert_allclose(agent.value_of(observations)[is_logged], expected[is_logged], 1e-6)
    assert (agent.predict(observations)[0] < 3).all()


def test_robust_values_converge():
    def contaminate_values(q, is_logged):
        values = maximize_logged_values(q, is_logged)
        return 0.9 * values + 0.1 * values.min()

    dataset = build_dataset(termination_probability=0.0)
    agent = agents.RobustQLearning(SPACES, gamma=GAMMA, uncertainty=sa_rl.Contamination(0.1))
    expected = iterate_values(dataset, GAMMA, contaminate_values)
    np.testing.assert_allclose(
        agent.learn_from(dataset).values[IS_LOGGED], expected[IS_LOGGED], 1e-6
    )


def test_average_reward_gain_converges():
    dataset = build_dataset(termination_probability=0.0)
    expected_gain = (
        maximize_logged_values(
            iterate_values(dataset, 1.0, maximize_logged_values), IS_LOGGED
        ).mean()
        / 3000
    )
    agent = agents.RVIQLearning(SPACES).learn_from(dataset)
    assert agent.gain == pytest.approx(expected_gain, rel=2e-3)


def test_long_undiscounted_chain_converges():
    states = np.arange(3000)
    dataset = Transitions(states, 0 * states, (states == 2999) * 1.0, terminated=states == 2999)
    agent = QLearning(SpacesOnly(3000, ACTION_COUNT), gamma=1).learn_from(dataset)
    np.testing.assert_allclose(agent.values[:, 0], 1.0)


def test_infinite_undiscounted_values_warn():
    with pytest.warns(UserWarning, match="cannot converge at gamma=1"):
        QLearning(SPACES, gamma=1).learn_from(Transitions([0], [0], [1.0], [0]))


def test_missing_fixed_point_warns():
    agent = agents.TDLambda(SPACES, gamma=1, features=np.ones((STATE_COUNT, 3)), stepsize=0.01)
    with pytest.warns(UserWarning, match="did not converge"):
        agent.learn_from(Transitions([0], [0], [1.0], [0]))


@pytest.mark.parametrize(("reward", "expected"), [(1.0, 1.0), (-1.0, -10.0)])
def test_unlogged_next_state_is_not_a_free_exit(reward, expected):
    dataset = Transitions([0, 0], [0, 1], [reward] * 2, [0, 1])
    agent = QLearning(SPACES, gamma=0.9, initial=100.0).learn_from(dataset)
    assert agent.values[0, 1] == pytest.approx(expected)


def test_online_learning_restores_unlogged_actions():
    model = sa_rl.FiniteMDP.from_outcomes(0, np.arange(4), 1, 0, np.arange(4.0), True)
    agent = QLearning(model, gamma=0.5, seed=0).learn_from(Transitions([0], [1], [1.0], [0], [1]))
    assert agent.policy[0] == 1
    assert agent.certify().upper[0, 3] >= 3
    assert agent.learn(1000).policy[0] == 3
    agent.learn_from(Transitions([0, 0], [1, 1], [1.0, 1.0], [0, 0], [1, 1]))
    assert (agent.policy[0], agent.certify().samples) == (3, 1002)


def test_certificate_counts_only_the_latest_dataset():
    agent = QLearning(SPACES, gamma=0.5, reward_range=(-2, 0))
    expected = agent.variant().learn_from(select_rows(DATASET, slice(100, 400))).certify()
    for rows in slice(50), slice(300), slice(100, 400):
        certificate = agent.learn_from(select_rows(DATASET, rows)).certify()
    assert certificate.samples == 300
    np.testing.assert_array_equal(certificate.upper, expected.upper)


def test_accumulated_datasets_equal_their_concatenation(tmp_path):
    agent = QLearning(SPACES, gamma=0.5, reward_range=(-2, 0))
    expected = agent.variant().learn_from(DATASET)
    agent.learn_from(select_rows(DATASET, slice(390))).save(tmp_path / "agent")
    agent = QLearning.load(tmp_path / "agent", SPACES)
    agent.learn_from(select_rows(DATASET, slice(390, 400)), accumulate=True)
    assert agent.certify().samples == 400
    np.testing.assert_allclose(agent.values, expected.values)
    np.testing.assert_allclose(agent.certify().upper, expected.certify().upper)


def test_released_dataset_counts_are_not_counted_twice():
    path = Path(__file__).parents[1] / "released/0.3.0/agents/dataset.npz"
    agent = agents.Agent.load(path, SpacesOnly(4, 3))
    assert agent.run_state.counts.get_counts(0).samples == 300
    agent.learn_from(Transitions([0], [0], [0.0], [0]), epochs=1)
    assert agent.run_state.counts.get_counts(0).samples == 1


def test_dataset_labels_need_no_model(tmp_path):
    dataset = Transitions(
        ["good", "worn", "worn"],
        ["run", "repair", "run"],
        [5.0, -2.0, 1.0],
        ["worn", "good", "scrapped"],
        [False, False, True],
    )
    spaces = SpacesOnly(len(dataset.state_labels), ACTION_COUNT)
    QLearning(spaces, gamma=0.9).learn_from(dataset).save(tmp_path / "agent")
    agent = QLearning.load(tmp_path / "agent", spaces)
    agent.learn_from(Transitions(["worn"], ["repair"], [-2.0], ["good"]), accumulate=True)
    assert list(agent.state_labels) == ["good", "worn", "scrapped"]
    assert agent.predict("worn")[0] == "repair"
    assert agent.predict(["good", "worn"])[0].tolist() == ["run", "repair"]
    assert agent.value_of("good")[0] == pytest.approx((5 - 0.9 * 2) / (1 - 0.81))
    with pytest.raises(ValueError, match="4 distinct names"):
        agent.learn_from(Transitions(["godo"], ["run"], [5.0], ["worn"]))
    with pytest.raises(ValueError, match="'run' and 'Run' differ only in case"):
        agent.learn_from(Transitions(["good"], ["Run"], [5.0], ["worn"]))
