"""The states that a certificate covers, and what it reports about them."""

import gymnasium as gym
import numpy as np
import pytest

import sa_rl
from sa_rl import FiniteMDP, NotApplicable, Transitions
from sa_rl.agents import NStepTD, QLearning
from sa_rl.envs import SpacesOnly


def get_unwrapped_report(agent):
    """Return the agent's report without line breaks."""
    return " ".join(agent.report().split())


def build_rare_start_mdp():
    """Build one-step episodes with Q*(s, a) = [s == a], where state 1 starts with p = 1e-7."""
    return FiniteMDP.from_function(
        lambda state, action: [(1.0, state, float(state == action), True)],
        start={0: 1 - 1e-7, 1: 1e-7},
        actions=2,
    )


def build_disconnected_mdp():
    """Build self-loops with rewards 0.5 and 1. State 1 is unreachable from the start."""
    transitions = np.stack([np.eye(2), np.eye(2)], axis=1)
    return FiniteMDP.from_arrays(transitions, [[0.5, 0.5], [1, 1]], layout="sas", start=[1.0, 0.0])


def build_chain_mdp(**options):
    """Build a 4-state chain, in which action 0 terminates and action 1 advances."""
    return FiniteMDP.from_function(
        lambda state, action: [(1.0, min(state + action, 3), state / 3, action == 0)],
        start=0,
        actions=2,
        **options,
    )


def build_dataset(state, row_count=2000):
    """Build terminating transitions that alternate both actions in `state`, with reward 0.5."""
    states = np.full(row_count, state)
    rewards, terminated = np.full(row_count, 0.5), np.ones(row_count, bool)
    return Transitions(states, np.arange(row_count) % 2, rewards, states, terminated)


def test_error_and_policy_loss_cover_an_unseen_reachable_state():
    agent = QLearning(build_rare_start_mdp(), gamma=0.5, seed=0).learn(20_000)
    certificate = agent.certify()
    assert certificate.seen.tolist() == [True, False]
    assert certificate.covered.all() and certificate.covers_reachable
    assert certificate.error >= np.abs(agent.values - np.eye(2)).max() == 1
    assert agent.policy[1] == 0 and certificate.policy_loss >= 1
    for text in repr(certificate), get_unwrapped_report(agent):
        assert "all 2 reachable states (1 of them acted in)" in text


def test_until_certified_does_not_stop_before_every_reachable_state_is_sampled():
    agent = QLearning(build_rare_start_mdp(), gamma=0.5, seed=0)
    with pytest.warns(UserWarning, match="certified error"):
        agent.learn(20_000, until_certified=0.1)
    assert agent.num_timesteps == 20_000


@pytest.mark.parametrize(
    ("mdp_options", "agent_options", "message"),
    [
        ({"time_limit": 3}, {}, "truncated after 3 steps, before they sample action 0 in state 3"),
        ({}, {"behavior": [0, 0, 0, 0]}, "the behavior never samples action 1 in state 0"),
    ],
)
def test_unattainable_until_certified_raises(mdp_options, agent_options, message):
    agent = QLearning(build_chain_mdp(**mdp_options), gamma=0.5, seed=0, **agent_options)
    with pytest.raises(NotApplicable, match=message):
        agent.learn(until_certified=0.1)


def test_prediction_covers_the_states_that_the_policy_reaches():
    agent = NStepTD(build_chain_mdp(), gamma=0.5, policy=[1, 0, 0, 0], seed=0)
    certificate = agent.learn(until_certified=0.05).certify()
    assert certificate.covered.tolist() == [True, True, False, False]
    assert "all 2 reachable states under the policy and the behavior" in repr(certificate)
    expected = np.array([1 / 6, 1 / 3, 2 / 3, 1])
    assert np.abs(agent.values - expected)[:2].max() <= certificate.error <= 0.05
    assert ((certificate.lower <= expected) & (expected <= certificate.upper)).all()


@pytest.mark.parametrize("agent_type", [QLearning, NStepTD])
def test_unreachable_state_has_the_interval_of_the_reward_range(agent_type):
    certificate = agent_type(build_disconnected_mdp(), gamma=0.9, seed=0).learn(50_000).certify()
    np.testing.assert_allclose(certificate.lower[1], 0.5 / (1 - 0.9))
    np.testing.assert_allclose(certificate.upper[1], 1 / (1 - 0.9))
    assert certificate.covered.tolist() == [True, False] and certificate.error < 0.1


def test_dataset_on_a_model_covers_reachable_states_that_it_omits():
    mdp = FiniteMDP.from_function(
        lambda state, action: [(1.0, state, 0.5 + state, True)], start=[0, 1], actions=2
    )
    certificate = QLearning(mdp, gamma=0.5).learn_from(build_dataset(0)).certify()
    assert certificate.seen.tolist() == [True, False] and certificate.covered.all()
    assert certificate.error >= 1.5


def test_policy_loss_is_that_of_the_policy_restricted_to_logged_actions():
    mdp = FiniteMDP.from_function(lambda state, action: [(1.0, 0, action - 1.0, True)], 0, 2)
    zeros = np.zeros(2000, int)
    dataset = Transitions(zeros, zeros, zeros - 1.0, zeros, zeros == 0)
    agent = QLearning(mdp, gamma=0.0).learn_from(dataset, epochs=1)
    assert agent.policy[0] == 0
    assert agent.certify().policy_loss == pytest.approx(1)


def test_certificate_without_a_model_reports_its_state_count():
    agent = QLearning(SpacesOnly(5, 2), gamma=0.5, reward_range=(0, 1))
    certificate = agent.learn_from(build_dataset(3)).certify()
    assert np.flatnonzero(certificate.covered).tolist() == [3]
    assert not certificate.covers_reachable
    assert "only 1 of 5 states" in repr(certificate)
    assert "only 1 of 5 states" in get_unwrapped_report(agent)
    assert agent.history["certificate/covered_states"][-1] == 1


def test_certify_rejects_a_reward_range_that_the_model_contradicts():
    agent = QLearning(build_chain_mdp(), gamma=0.5, seed=0)
    with pytest.raises(ValueError, match=r"the model's rewards span \(0.0, 1.0\)"):
        agent.certify(reward_range=(0, 0.5))
    assert agent.certify(reward_range=(-1, 2)).upper.max() == 4


def test_target_names_the_table_that_the_samples_came_from():
    agent = QLearning("FrozenLake-v1", gamma=0.9, seed=0).learn(1000)
    for text in agent.certify().target, repr(agent.certify()), get_unwrapped_report(agent):
        assert "Q* of the environment's table P" in text
    model = sa_rl.FiniteMDP.from_env("FrozenLake-v1")
    assert QLearning(model, gamma=0.9, seed=0).learn(1000).certify().target == "Q*"


@pytest.mark.parametrize(
    ("env_id", "options", "option_name"),
    [
        ("Blackjack-v1", {}, "sab"),
        ("Blackjack-v1", {"sab": False, "natural": True}, "natural"),
        ("Taxi-v4", {"fickle_passenger": True}, "fickle_passenger"),
    ],
)
@pytest.mark.filterwarnings("ignore:.*stepped live")
def test_hidden_state_has_no_certificate(env_id, options, option_name):
    agent = QLearning(gym.make(env_id, **options), gamma=0.9, reward_range=(-10, 20), seed=0)
    agent.learn(200)
    with pytest.raises(NotApplicable, match=option_name):
        agent.certify()
    with pytest.raises(NotApplicable, match=option_name):
        agent.learn(200, until_certified=1.0)
    assert "certificate/error" not in agent.history and option_name in agent.report()


def test_blackjack_without_a_natural_hand_rule_has_a_certificate():
    env = gym.make("Blackjack-v1", sab=False, natural=False)
    agent = QLearning(env, gamma=0.9, reward_range=(-1, 1), seed=0).learn(200)
    assert agent.certify().target == "Q*"
