"""Invalid settings, stopping criteria and environment outputs raise descriptive errors."""

import gymnasium as gym
import numpy as np
import pytest
from toy_envs import OneState, Simulator

import sa_rl
from sa_rl import agents
from sa_rl.agents import NStepTD, QLearning, Retrace, TDLambda

GARNET = sa_rl.envs.garnet(10, 4, 3, seed=1)
FIRST_ACTION = np.zeros(10, int)


@pytest.mark.parametrize(
    ("agent_class", "settings", "message"),
    [
        (QLearning, {"gamma": 1.5}, r"gamma must lie in \[0, 1\]"),
        (QLearning, {"gamma": float("nan")}, "gamma must lie"),
        (QLearning, {"gamma": 1}, "no episode terminates"),
        (QLearning, {"gama": 0.9}, "Did you mean 'gamma'"),
        (QLearning, {"stepsize": -0.1}, "must be positive"),
        (QLearning, {"n_runs": 0}, "n_runs must be an integer"),
        (QLearning, {"n_runs": 10**9}, "exceed the limit"),
        (QLearning, {"sampling": "batch"}, "sampling must be one of"),
        (QLearning, {"policy": FIRST_ACTION}, "pass behavior="),
        (QLearning, {"initial": np.zeros(3)}, r"shape \(10, 4\)"),
        (QLearning, {"initial": np.nan}, "NaN"),
        (QLearning, {"reward_range": (0, 0.1)}, "the model's rewards span"),
        (QLearning, {"clip": 3}, "need features"),
        (QLearning, {"features": np.ones((7, 2))}, "a row for each of the 10 states"),
        (QLearning, {"features": np.full((10, 2), np.nan)}, "NaN"),
        (QLearning, {"features": sa_rl.TileCoding}, r"instance, as TileCoding\(...\)"),
        (QLearning, {"sampling": "iid", "behavior": sa_rl.Softmax()}, "along a trajectory"),
        (NStepTD, {"policy": np.ones((10, 3)) / 3}, r"must be \(10, 4\)"),
        (NStepTD, {"policy": FIRST_ACTION, "behavior": FIRST_ACTION + 1}, "on-policy"),
        (NStepTD, {"n": 2.5}, "n must be an integer"),
        (TDLambda, {"lam": 2}, "lam must lie"),
        (TDLambda, {"sampling": "iid"}, 'Use "trajectory"'),
        (Retrace, {"policy": FIRST_ACTION, "behavior": FIRST_ACTION + 1}, "behavior never does"),
        (agents.QTrace, {"c_bar": 2, "rho_bar": 1}, "at least c_bar"),
        (agents.QTrace, {"behavior": sa_rl.EpsilonGreedy(0.1)}, "Pass a fixed behavior"),
        (agents.NaturalActorCritic, {"critic": "QLearning"}, "must evaluate a policy"),
    ],
)
def test_invalid_setting_raises_at_construction(agent_class, settings, message):
    with pytest.raises((ValueError, TypeError), match=message):
        agent_class(GARNET, **settings)


def test_missing_features_or_factory_raises_value_error():
    with pytest.raises(ValueError, match="features="):
        QLearning("MountainCar-v0")
    with pytest.raises(ValueError, match="function that makes a new one"):
        QLearning(Simulator(GARNET), n_runs=2).learn(1)


@pytest.mark.parametrize(
    ("criteria", "message"),
    [
        ({}, "requires total_timesteps"),
        ({"total_timesteps": -1}, "at least 0"),
        ({"episodes": 1}, "never end"),
    ],
)
def test_unattainable_stopping_criterion_raises_value_error(criteria, message):
    with pytest.raises(ValueError, match=message):
        QLearning(GARNET).learn(**criteria)


def test_analyses_without_a_model_name_their_requirement():
    agent = QLearning(Simulator(GARNET), seed=0).learn(100)
    with pytest.raises(sa_rl.NotApplicable, match="no model"):
        agent.errors()
    with pytest.raises(sa_rl.NotApplicable, match="reward_range"):
        agent.certify()
    assert all(not bound.applies and bound.value == np.inf for bound in agent.bounds().values())


def test_divergent_run_raises_with_its_step():
    # Q ← Q + 30(1 − Q/2) leaves an error of 14^k, which first passes 1e100 in update 89.
    agent = QLearning(OneState(), gamma=0.5, stepsize=30)
    with pytest.raises(sa_rl.DivergenceError, match=r"Run 0 diverged at step 89.*smaller stepsize"):
        agent.learn(10_000)
    assert np.isfinite(agent.values).all()
    assert agent.history["step"][-1] == 89


@pytest.mark.parametrize("behavior", [None, sa_rl.EpsilonGreedy(0.5)])
def test_invalid_reward_or_observation_raises_value_error(behavior):
    not_a_number = gym.wrappers.TransformReward(OneState(), lambda _: np.nan)
    with pytest.raises(ValueError, match="Rewards must be finite"):
        QLearning(not_a_number, behavior=behavior).learn(10)

    class Outside(OneState):
        def step(self, action):
            return 7, 0.0, False, False, {}

    with pytest.raises(ValueError, match="7 is not an element"):
        QLearning(Outside(), behavior=behavior).learn(10)


@pytest.mark.parametrize("behavior", [None, sa_rl.EpsilonGreedy(0.5)])
def test_array_reward_is_accepted_and_four_element_step_raises(behavior):
    boxed = gym.wrappers.TransformReward(OneState(), lambda reward: np.array([reward]))
    assert QLearning(boxed, gamma=0, behavior=behavior).learn(10).values.item() == 1

    class Old(OneState):
        def step(self, action):
            return 0, 0.0, False, {}

    with pytest.raises(TypeError, match="older Gym"):
        QLearning(Old(), behavior=behavior).learn(10)


PUMP = sa_rl.FiniteMDP.from_outcomes(
    *([0, 1, 1], [0, 0, 1], 1.0, [1, 2, 0], [5, 1, -8]),
    state_labels=["good", "worn", "scrapped"],
    action_labels=["run", "repair"],
)
REPAIR = sa_rl.Transitions(["worn"], ["repair"], [-8], ["good"], [False])


@pytest.mark.parametrize(
    ("action_under_test", "message"),
    [
        (lambda: sa_rl.evaluate(PUMP, [1, 1, 0], 0.9), "gives action repair in state good"),
        (lambda: sa_rl.check_mdp(PUMP, [0, 2, 0], steps=1), "action 2 in state worn"),
        (lambda: sa_rl.estimate_mdp(PUMP, 1, behavior=np.eye(3, 2) / 2), "state good sum to 0.5"),
        (lambda: NStepTD(PUMP, policy=[1, 1, 0]), "gives action repair in state good"),
        (lambda: Retrace(PUMP, behavior=[0, 0, 0]), "takes action repair in state worn"),
        (lambda: QLearning(PUMP, behavior=[0, 0, 0]).learn_from(REPAIR), "takes action repair,"),
    ],
)
def test_policy_errors_use_the_model_labels(action_under_test, message):
    with pytest.raises(ValueError, match=message):
        action_under_test()
