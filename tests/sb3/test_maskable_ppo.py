"""sb3-contrib's MaskablePPO as a policy, and as a learner on `training_env`."""

import gymnasium as gym
import numpy as np
import pytest
from gymnasium.spaces import Discrete, MultiBinary, MultiDiscrete, Tuple

import sa_rl
from sa_rl.agents import NStepTD
from sa_rl.sb3 import training_env

MaskablePPO = pytest.importorskip("sb3_contrib").MaskablePPO


class MaskedSum(gym.Env):
    """One step. In state s, component s must be 1. The reward encodes the action."""

    def __init__(self, action_space, sizes):
        self.observation_space, self.action_space = Discrete(2), action_space
        self.sizes = sizes

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.state = int(self.np_random.integers(2))
        return self.state, {}

    def step(self, action):
        assert action[self.state] == 1, f"illegal action {action}"
        return (
            self.state,
            float(np.ravel_multi_index(np.int64(action), self.sizes)),
            True,
            False,
            {},
        )

    def action_masks(self):
        parts = [np.ones(size, np.int8) for size in self.sizes]
        parts[self.state] = np.int8(np.arange(self.sizes[self.state]) == 1)
        return tuple(parts) if isinstance(self.action_space, Tuple) else np.concatenate(parts)


def train_model(env):
    options = {"n_steps": 32, "batch_size": 32, "n_epochs": 1, "seed": 0, "device": "cpu"}
    return MaskablePPO("MlpPolicy", env, **options).learn(32)


def measure_rewards(model, env):
    rewards = {}
    env.reset(seed=0)
    while len(rewards) < 2:
        state, _ = env.reset()
        masks = env.get_wrapper_attr("action_masks")()
        action, _ = model.predict(state, action_masks=masks, deterministic=True)
        rewards[state] = env.step(action)[1]
    return [rewards[0], rewards[1]]


@pytest.mark.parametrize(
    ("action_space", "sizes", "uses_training_env"),
    [
        (MultiBinary(2), (2, 2), False),
        (MultiDiscrete([3, 4]), (3, 4), False),
        (MultiDiscrete([3, 4]), (3, 4), True),
        (Tuple([Discrete(2), Discrete(2)]), (2, 2), True),
    ],
    ids=str,
)
def test_policy_values_equal_the_rewards_of_masked_rollouts(action_space, sizes, uses_training_env):
    env = MaskedSum(action_space, sizes)
    instance = training_env(env) if uses_training_env else env
    model = train_model(instance)
    expected = measure_rewards(model, instance)

    agent = NStepTD(env, gamma=0.5, policy=model, stepsize=1.0, seed=0).learn(100)
    np.testing.assert_allclose(agent.values, expected)

    mdp = sa_rl.estimate_mdp(env, 500)
    env.P = {
        state: {
            np.unravel_index(action, sizes): [(1.0, state, float(action), True)]
            for action in np.flatnonzero(mdp.legal[state])
        }
        for state in (0, 1)
    }
    env.initial_state_distrib = [0.5, 0.5]
    np.testing.assert_allclose(sa_rl.evaluate(env, model, 0.5).v, expected)


def test_illegal_action_on_training_env_raises_value_error():
    env = training_env(MaskedSum(MultiBinary(2), (2, 2)))
    env.reset(seed=0)
    with pytest.raises(ValueError, match=r"Action 0 is illegal.*MaskablePPO"):
        env.step(0)
