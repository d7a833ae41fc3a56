"""Agents learn the dynamics of `step`, and predict in the environment's own spaces."""

from pathlib import Path

import gymnasium as gym
import numpy as np
import pytest
from gymnasium import spaces

from sa_rl import solve
from sa_rl.agents import QLearning
from sa_rl.envs.adapters.environment import open_environment

EXAMPLES = Path(__file__).parents[2] / "envs"


class IndexBandit(gym.Env):
    """Observes a random one of `elements`. The action equal to its index − 1 has the reward 1."""

    def __init__(self, space, elements):
        self.observation_space, self.action_space = space, spaces.Discrete(3, start=-1)
        self.elements = elements

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.index = self.np_random.integers(3)
        return self.elements[self.index], {}

    def step(self, action):
        assert self.action_space.contains(action)
        return self.elements[0], float(action == self.index - 1), True, False, {}


@pytest.mark.parametrize(
    ("space", "elements"),
    [
        (spaces.Discrete(3, start=-1), [1, -1, 0]),
        (spaces.Tuple([spaces.Discrete(2), spaces.Discrete(2, start=4)]), [(0, 5), (1, 4), (1, 5)]),
        (spaces.MultiDiscrete([2, 3]), np.array([[0, 2], [1, 0], [1, 2]])),
        (
            spaces.Dict(x=spaces.MultiBinary(2)),
            [{"x": x} for x in np.int8([[0, 1], [1, 0], [1, 1]])],
        ),
    ],
)
def test_predict_returns_elements_of_the_action_space(space, elements):
    agent = QLearning(IndexBandit(space, elements), gamma=0.9, seed=0).learn(300)
    assert [agent.predict(element)[0] for element in elements] == [-1, 0, 1]


def test_agent_learns_the_reward_of_a_wrapper():
    lake = gym.make("FrozenLake-v1", desc=["SG"], is_slippery=False)
    with pytest.warns(UserWarning, match="TransformReward"):
        agent = QLearning(gym.wrappers.TransformReward(lake, lambda r: 7 * r), gamma=0.5, seed=0)
    assert agent.learn(3000).values[0] == pytest.approx([3.5, 3.5, 7, 3.5], abs=0.01)


def test_inventory_masks_apply_to_model_and_live_sampling():
    example, settings = f"{EXAMPLES}/inventory.py:Inventory", {"capacity": 3, "max_order": 2}
    environment = open_environment(example, **settings)
    optimal_q = solve(environment.model, 0.5).q
    simulator = environment.create_instances(1)[0]
    del simulator.P
    uniform = environment.model.legal / environment.model.legal.sum(axis=1, keepdims=True)
    for env, source in (environment, "model"), (simulator, "live"):
        agent = QLearning(env, gamma=0.5, behavior=uniform, seed=0).learn(30_000)
        is_reachable = environment.model.reachable
        assert agent.source == source
        assert agent.values[is_reachable] == pytest.approx(optimal_q[is_reachable], abs=1)
