"""Training on environments without a model: `Box` observations, masks, federation and failures."""

from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from unittest.mock import Mock

import gymnasium as gym
import numpy as np
import pytest
from toy_envs import Simulator

import sa_rl
from sa_rl.agents import NStepTD, QLearning, QTrace, Retrace

GARNET = sa_rl.envs.garnet(6, 4, 3, seed=0)
OPTIONS = {"gamma": 0.9, "seed": 0}
LINEAR_OPTIONS = {"features": lambda observation: observation, **OPTIONS}
BEHAVIORS = [[0.9, 0.1], [0.2, 0.8]]


class ConstantBoxEnv(gym.Env):
    """A continuing task with one `Box` observation. The reward equals the action."""

    observation_space, action_space = gym.spaces.Box(0, 1, (1,)), gym.spaces.Discrete(2)

    def reset(self, *, seed=None, options=None):
        return np.ones(1, np.float32), {}

    def step(self, action):
        return np.ones(1, np.float32), float(action), False, False, {}


@pytest.mark.parametrize(("time_limit", "n"), [(1, 3), (700, 300)])
def test_window_never_reads_an_overwritten_row_of_the_ring_buffer(time_limit, n):
    def create_discrete_env():
        return Simulator(replace(GARNET, time_limit=time_limit))

    def create_one_hot_env():
        space, env = gym.spaces.Box(0, 1, (6,), np.float64), create_discrete_env()
        return gym.wrappers.TransformObservation(env, lambda state: np.eye(6)[state], space)

    options = {"n": n, "stepsize": 0.1, "n_runs": 2}
    linear_agent = NStepTD(create_one_hot_env, **options, **LINEAR_OPTIONS).learn(2000)
    tabular_agent = NStepTD(create_discrete_env, **options, **OPTIONS).learn(2000)
    assert np.array_equal(linear_agent.all_weights, tabular_agent.all_weights)


def test_remote_worker_returns_the_target_network():
    def train_federation(**options):
        agent = QLearning(ConstantBoxEnv, target_every=10, **LINEAR_OPTIONS)
        federation = sa_rl.Federated(agent, 2, sync_every=25, **options).learn(100)
        return federation.run_state.learners.get_state_arrays()

    with ThreadPoolExecutor(1) as pool:
        actual, expected = train_federation(executor=pool), train_federation()
    assert expected["memory.target.read"].any()
    assert all(np.array_equal(actual[name], expected[name]) for name in expected)


@pytest.mark.parametrize(
    ("agent_class", "message"), [(QTrace, "reads each agent's behavior"), (NStepTD, "on-policy")]
)
def test_distinct_behaviors_on_a_box_raise_value_error(agent_class, message):
    with pytest.raises(ValueError, match=message):
        sa_rl.Federated(agent_class(ConstantBoxEnv, **LINEAR_OPTIONS), behaviors=BEHAVIORS)


@pytest.mark.parametrize("agent_class", [QTrace, NStepTD])
def test_equal_behaviors_on_a_box_are_accepted(agent_class):
    agent = agent_class(ConstantBoxEnv, **LINEAR_OPTIONS)
    assert sa_rl.Federated(agent, behaviors=[BEHAVIORS[0], tuple(BEHAVIORS[0])]).n_agents == 2


def test_action_mask_is_checked_against_every_federated_behavior():
    agent = QLearning(lambda: Simulator(GARNET), action_mask=lambda state: [1, 0, 0, 0], **OPTIONS)
    behaviors = [np.ones(6, int), np.zeros(6, int)]
    with pytest.raises(ValueError, match="forbids"):
        sa_rl.Federated(agent, behaviors=behaviors).learn(10)


def test_predict_applies_a_mask_function_on_a_box():
    agent = QLearning(ConstantBoxEnv, action_mask=lambda observation: [0, 1], **LINEAR_OPTIONS)
    assert agent.predict(np.ones(1))[0] == 1
    assert agent.value_of(np.ones(1)).tolist() == [-np.inf, 0]


@pytest.mark.parametrize("behavior", [None, sa_rl.EpsilonGreedy(0.1)])
def test_non_terminal_state_without_legal_actions_raises_value_error(behavior):
    legal = np.ones((6, 4), bool)
    legal[GARNET.next_state[0]] = False
    agent = QLearning(Simulator(GARNET), action_mask=legal, behavior=behavior, **OPTIONS)
    with pytest.raises(ValueError, match="allows no action"):
        agent.learn(1000)
    start = int(legal.any(axis=1).argmax())
    with pytest.raises(ValueError, match="allows no action"):
        agent.learn_from(sa_rl.Transitions([start], [0], [0], [GARNET.next_state[0]], [False]))


def test_exception_during_an_episode_invalidates_bounds():
    env = gym.wrappers.RecordEpisodeStatistics(gym.make("FrozenLake-v1"))
    with pytest.warns(UserWarning, match="stepped live"):
        agent = NStepTD(env, **OPTIONS).learn(10)
    assert agent.get_bound_unavailable_reason() is None
    # The wrapper's `step` appends to this queue when an episode ends, within 100 steps.
    env.return_queue = Mock(**{"append.side_effect": ZeroDivisionError})
    with pytest.raises(ZeroDivisionError):
        agent.learn(100)
    assert "exception" in agent.get_bound_unavailable_reason()


def test_last_tile_index_is_in_range_for_a_large_tile_count():
    encoder = sa_rl.TileCoding(1, 2**25).build_encoder(ConstantBoxEnv.observation_space)
    assert encoder.encode([1.0])[0].tolist() == [encoder.size - 1]


def test_q_trace_gives_equal_values_for_a_mask_table_and_a_mask_function():
    legal = np.array([[1, 1, 1, 1], [0, 1, 0, 1], [1, 0, 0, 0]] * 2, bool)
    table_agent, function_agent = (
        QTrace(Simulator(GARNET), action_mask=masks, stepsize=0.1, **OPTIONS).learn(2000)
        for masks in (legal, lambda state: legal[state])
    )
    assert function_agent.values[legal] == pytest.approx(table_agent.values[legal])


def test_q_trace_on_a_box_equals_retrace_when_no_ratio_is_truncated():
    q_trace, retrace = (
        agent_class(ConstantBoxEnv, policy=[1, 0], stepsize=0.1, **LINEAR_OPTIONS).learn(200)
        for agent_class in (QTrace, Retrace)
    )
    assert q_trace.weights == pytest.approx(retrace.weights)
