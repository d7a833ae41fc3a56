"""What a live environment returns is copied and validated on every path that steps it."""

import pickle
from concurrent.futures import ThreadPoolExecutor

import gymnasium as gym
import numpy as np
import pytest
from gymnasium.spaces import Box, Dict, Discrete, MultiBinary, MultiDiscrete, OneOf, Tuple

import sa_rl
from sa_rl import EpsilonGreedy
from sa_rl.agents import Federated, QLearning
from sa_rl.mdp.spaces import NotFinite, index_space


class Corridor(gym.Env):
    """Action 1 moves right and pays 1; action 0 stays and pays 0. State 2 is terminal."""

    def __init__(self, observation_space=None, encode=int, reuses_buffers=False):
        self.observation_space, self.action_space = observation_space or Discrete(3), Discrete(2)
        self.encode, self.reuses_buffers = encode, reuses_buffers
        self.buffers = np.array(0), np.zeros(1), np.zeros(1, bool), np.array(False)

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.state = 0
        return self.build_result(0, 0.0, False, False)[0], {}

    def step(self, action):
        self.state += action
        return *self.build_result(self.state, float(action), self.state == 2, False), {}

    def build_result(self, *values):
        if not self.reuses_buffers:
            return self.encode(values[0]), *values[1:]
        for buffer, value in zip(self.buffers, values, strict=True):
            buffer[...] = value
        return self.buffers


class CorridorWithTable(Corridor):
    P = {s: {a: [(1.0, s + a, float(a), s + a == 2)] for a in (0, 1)} for s in (0, 1)}  # noqa: RUF012


class MaskedBandit(gym.Env):
    """The reward is the action's index. The one mask object is rewritten at each reset."""

    def __init__(self, action_space, mask, views):
        self.observation_space, self.action_space = Discrete(2), action_space
        self.mask, self.views, self.actions = mask, views, index_space(action_space)
        self.info = {"action_mask": mask}

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.state = int(self.np_random.integers(2))
        self.views[self.state][:], self.views[1 - self.state][:] = [1, 0], [1, 1]
        return self.state, self.info

    def step(self, action):
        index = self.actions.index(action)
        assert divmod(index, 2)[self.state] == 0, f"illegal action {action}"
        return self.state, float(index), True, False, self.info


CORRIDOR_VALUES = [[0.75, 1.5], [0.5, 1.0]]
INTEGER_BOX = Box(0, 2, (), np.int64)


def encode_one_hot(observation):
    return np.arange(3) == observation


def learn_values(env, **options):
    agent = QLearning(env, gamma=0.5, stepsize=0.5, seed=0, **options).learn(2000)
    return [agent.value_of(np.array(state)) for state in (0, 1)]


def learn_with_features(env):
    env.observation_space = INTEGER_BOX
    return learn_values(env, features=encode_one_hot, stable=False)


def learn_remotely(env):
    envs = [env, Corridor(encode=env.encode, reuses_buffers=env.reuses_buffers)]
    agent = QLearning(env, gamma=0.5, stepsize=0.5, seed=0)
    with ThreadPoolExecutor(1) as executor:
        federated = Federated(agent, n_agents=2, sync_every=200, envs=envs, executor=executor)
        return federated.learn(2000).values[:2]


def solve_with_spot_check(env):
    env = CorridorWithTable(encode=env.encode, reuses_buffers=env.reuses_buffers)
    return sa_rl.solve(env, 0.5).q[:2]


LIVE_PATHS = {
    "uniform behavior": learn_values,
    "state-dependent behavior": lambda env: learn_values(
        env, behavior=[[0.5, 0.5], [0.4, 0.6], [0.5, 0.5]]
    ),
    "adaptive behavior": lambda env: learn_values(env, behavior=EpsilonGreedy(0.8)),
    "features": learn_with_features,
    "remote": learn_remotely,
    "estimate_mdp": lambda env: sa_rl.solve(sa_rl.estimate_mdp(env, 200), 0.5).q[:2],
    "spot check": solve_with_spot_check,
}


@pytest.mark.parametrize("path", LIVE_PATHS)
def test_reused_buffers_give_the_true_values(path):
    values = LIVE_PATHS[path](Corridor(reuses_buffers=True))
    np.testing.assert_allclose(values, CORRIDOR_VALUES, atol=1e-6)


@pytest.mark.parametrize("path", LIVE_PATHS)
@pytest.mark.parametrize(
    ("final_observation", "message"),
    [(2.7, r"2\.7 is not an element"), (None, "None.*step that terminates an episode needs one")],
)
def test_invalid_final_observation_raises_value_error(path, final_observation, message):
    env = Corridor(encode=lambda state: final_observation if state == 2 else state)
    with pytest.raises(ValueError, match=message):
        LIVE_PATHS[path](env)


def test_integral_float_observation_is_accepted():
    env = Corridor(Discrete(3, start=5), encode=lambda state: state + 5.0)
    agent = QLearning(env, gamma=0.5, stepsize=0.5, seed=0).learn(2000)
    np.testing.assert_allclose(agent.values[:2], CORRIDOR_VALUES, atol=1e-6)


@pytest.mark.parametrize("path", ["uniform behavior", "adaptive behavior", "estimate_mdp"])
@pytest.mark.parametrize("reward", [None, "1", np.nan, np.array([np.inf]), [1.0, 2.0]], ids=repr)
def test_invalid_reward_raises_value_error(path, reward):
    with pytest.raises(ValueError, match=r"The environment returned .*reward"):
        LIVE_PATHS[path](gym.wrappers.TransformReward(Corridor(), lambda _: reward))


def test_nan_observation_raises_value_error():
    env = Corridor(Box(0, 2, (1,)), encode=lambda state: np.array([np.nan if state else 0.0]))
    with pytest.raises(ValueError, match="contain NaN"):
        QLearning(env, gamma=0.5, features=sa_rl.RandomFeatures(3)).learn(100)


@pytest.mark.parametrize(
    ("action_space", "build_mask"),
    [
        (MultiBinary(2), np.ravel),
        (MultiDiscrete([2, 2]), np.asarray),
        (MultiDiscrete([2, 2]), lambda rows: np.fromiter(rows, object)),
        (Tuple([Discrete(2), Discrete(2)]), tuple),
        (Dict(a=Discrete(2), b=Discrete(2)), lambda rows: dict(zip("ab", rows, strict=True))),
        (Box(0, 1, (2,), np.int64), list),
    ],
    ids=["flat", "rows", "object array", "tuple", "dict", "list"],
)
def test_reused_component_masks_restrict_learning_estimation_and_prediction(
    action_space, build_mask
):
    rows = np.ones((2, 2), np.int8)
    env = MaskedBandit(action_space, build_mask(rows), rows)
    agent = QLearning(env, gamma=0.5, stepsize=1.0, seed=0).learn(200)
    np.testing.assert_array_equal(
        agent.values, [[0, 1, -np.inf, -np.inf], [0, -np.inf, 2, -np.inf]]
    )
    np.testing.assert_array_equal(sa_rl.estimate_mdp(env, 200).legal, np.isfinite(agent.values))
    rows[:] = [[1, 1], [1, 0]]
    assert env.actions.index(agent.predict(0, action_masks=env.mask)[0]) == 0
    actions, _ = agent.predict([0, 1], action_masks=[env.mask] * 2)
    assert env.actions.get_indices(actions).tolist() == [0, 2]


def test_rows_of_a_mask_table_are_joint_masks():
    env = Corridor()
    env = gym.wrappers.TransformAction(env, lambda action: action[0], MultiDiscrete([2, 2]))
    table = np.array([[1, 0, 0, 1]] * 3, bool)
    np.testing.assert_array_equal(
        sa_rl.estimate_mdp(env, 200, action_mask=table).legal[0], table[0]
    )


FINITE_SPACES = [
    (Box(-1, 1, (2,), np.int8), 9),
    (Box(np.array([[0, 250]]), np.array([[1, 255]]), dtype=np.uint8), 12),
    (Box(0, 1, (3,), bool), 8),
    (INTEGER_BOX, 3),
    (Dict(agent=Box(0, 1, (2,), int), target=Box(0, 1, (2,), int)), 16),
    (OneOf([Discrete(2, start=3), Dict(a=MultiBinary(2))]), 6),
    (Tuple([OneOf([Discrete(2), Box(0, 1, (1,), int)]), Discrete(2)]), 8),
]


@pytest.mark.parametrize(("space", "size"), FINITE_SPACES, ids=str)
def test_integer_box_and_one_of_are_indexed_bijectively(space, size):
    index = index_space(space)
    elements = [index.get_element(position) for position in range(size)]
    assert index.size == len(set(index.list_labels())) == size
    assert all(element in space and not index.is_batch(element) for element in elements)
    for batch in elements, index.get_elements(np.arange(size)):
        assert index.is_batch(batch)
        assert index.get_indices(batch).tolist() == list(range(size))
    space.seed(0)
    assert {index.index(space.sample()) for _ in range(300)} == set(range(size))


@pytest.mark.parametrize("space", [space for space, _ in FINITE_SPACES], ids=str)
def test_agent_learns_on_integer_box_and_one_of(space):
    encode = index_space(space).get_element
    agent = QLearning(Corridor(space, encode), gamma=0.5, stepsize=0.5, seed=0).learn(2000)
    np.testing.assert_allclose(agent.value_of([encode(0), encode(1)]), CORRIDOR_VALUES, atol=1e-6)
    assert agent.predict(encode(2))[0] in (0, 1)


@pytest.mark.parametrize("space", [Box(0, np.inf, (1,), int), Box(0, 1, (1,))], ids=str)
def test_unbounded_or_real_box_is_not_finite(space):
    with pytest.raises(NotFinite):
        index_space(space)


def encode_as_pair(state):
    return np.array([state, state])


def test_features_on_a_large_integer_box_are_not_tabulated(tmp_path):
    env = Corridor(Box(0, 4000, (2,), int), encode_as_pair)
    agent = QLearning(env, gamma=0.5, features=sa_rl.TileCoding(), seed=0).learn(200)
    assert agent.environment.observations is None
    agent.save(tmp_path / "agent.npz")
    for restored in QLearning.load(tmp_path / "agent.npz", env), pickle.loads(pickle.dumps(agent)):
        np.testing.assert_array_equal(restored.weights, agent.weights)


def test_variant_without_features_tabulates_an_integer_box():
    agent = QLearning(Corridor(INTEGER_BOX), gamma=0.5, features=encode_one_hot)
    assert agent.variant(features=None).values.shape == (3, 2)
