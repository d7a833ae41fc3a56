"""Stepping an environment instance that other code may use or modify."""

import gymnasium as gym
import numpy as np
import pytest
from toy_envs import OneState, Simulator

import sa_rl
from sa_rl import FiniteMDP
from sa_rl.agents import QLearning

GARNET = sa_rl.envs.garnet(10, 4, 3, seed=1)


def build_ring():
    """Build a model in which every action moves from s to s + 1 with reward s."""
    states, actions = np.divmod(np.arange(20), 4)
    return FiniteMDP.from_outcomes(states, actions, np.ones(20), (states + 1) % 5, states, start=0)


def test_evaluating_on_the_training_instance_adds_no_false_transition():
    env = Simulator(build_ring())

    def evaluate(agent=None):
        env.reset()
        env.step(0)

    agent = QLearning(env, gamma=0.5, stepsize=1, seed=0)
    for _ in range(100):
        agent.learn(17, evaluate, log_at=[agent.num_timesteps + 8])
    np.testing.assert_allclose(agent.values, sa_rl.solve(build_ring(), 0.5).q, atol=1e-9)
    assert len(agent.run_state.counts.get_counts(0).to_arrays()["counts"]) == 20


def test_unmodified_instance_continues_its_episode():
    unsplit, split = (QLearning(gym.make("Blackjack-v1"), seed=0) for _ in range(2))
    for _ in range(100):
        split.learn(3)
    assert np.array_equal(split.values, unsplit.learn(300).values)


@pytest.mark.parametrize("reset", [lambda self: (0, {}), lambda self, seed=None: 0])
def test_legacy_gym_interface_raises_type_error(reset):
    with pytest.raises(TypeError, match="Gymnasium's interface"):
        QLearning(type("Old", (Simulator,), {"reset": reset})(GARNET))


@pytest.mark.parametrize("behavior", [None, sa_rl.EpsilonGreedy(0.5)])
def test_step_may_modify_its_action_in_place(behavior):
    class InPlaceActionEnv(OneState):
        action_space = gym.spaces.MultiDiscrete([2, 2])

        def step(self, action):
            action -= 1
            return 0, float(action @ [2, 1]), True, False, {}

    agent = QLearning(InPlaceActionEnv(), behavior=behavior, seed=0).learn(200)
    np.testing.assert_allclose(agent.values, [[-3, -2, -1, 0]])
