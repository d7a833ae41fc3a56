"""An agent does not depend on objects that its caller may change, or on samples used before."""

import numpy as np
import pytest
from scipy import sparse
from toy_envs import draw_random_policy

import sa_rl
from sa_rl.agents import NStepTD, QLearning, Retrace

GARNET = sa_rl.envs.garnet(10, 4, 3, seed=1)


@pytest.mark.parametrize("convert", [np.array, np.ndarray.tolist, sparse.csr_array])
def test_editing_arrays_after_construction_changes_nothing(convert, tmp_path):
    features, initial, policy = convert(np.eye(10)), np.ones(10), draw_random_policy(GARNET)
    agent = NStepTD(GARNET, features=features, initial=initial, policy=policy, seed=0)
    initial[:], policy[:] = 7.0, 0.25
    if sparse.issparse(features):
        features.data[:] = 3.0
    else:
        features[0][0] = 3.0
    agent.save(tmp_path / "agent")
    for other in agent, agent.variant(), NStepTD.load(tmp_path / "agent"):
        assert other.values.tolist() == other.start.tolist() == [1.0] * 10
        np.testing.assert_allclose(other.policy, draw_random_policy(GARNET))


def test_editing_federated_behaviors_after_construction_changes_nothing():
    behaviors = [draw_random_policy(GARNET, seed) for seed in (0, 1)]
    federation = sa_rl.Federated(Retrace(GARNET), behaviors=behaviors)
    behaviors[1][:] = 0.25
    np.testing.assert_allclose(federation.variant().task.behavior, draw_random_policy(GARNET, 0))
    np.testing.assert_allclose(
        federation.variant().resolved.tasks[1].behavior, draw_random_policy(GARNET, 1)
    )


def test_variant_with_new_initial_values_gets_a_derived_seed():
    agent = QLearning(GARNET, seed=3)
    warm_start = agent.variant(initial=agent.values)
    assert warm_start.seed == agent.variant(initial=1.0).seed
    assert len({agent.seed, warm_start.seed, warm_start.variant(initial=1.0).seed}) == 3
    assert agent.variant(stepsize=0.1).seed == 3
    assert agent.variant(initial=1.0, seed=5).seed == 5


def test_too_many_federated_agents_raise_value_error():
    with pytest.raises(ValueError, match="n_agents must be at most 100,000, got 10,000,000"):
        sa_rl.Federated(QLearning(GARNET), n_agents=10**7)
