"""Federations of contamination-robust agents."""

from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

import sa_rl
from sa_rl import Federated
from sa_rl.agents import RobustPolicyMirrorDescent, RobustQLearning

GARNET = sa_rl.envs.garnet(10, 4, 3, seed=1)
COMMON = {"gamma": 0.9, "seed": 0, "uncertainty": sa_rl.Contamination(0.2)}


def build_federation(**options):
    behaviors = [np.tile(half, (10, 1)) for half in ([0.5, 0.5, 0, 0], [0, 0, 0.5, 0.5])]
    return Federated(RobustQLearning(GARNET, **COMMON), None, 20, behaviors, **options)


def test_agents_with_disjoint_actions_learn_the_robust_values():
    federation = build_federation().learn(10**6)
    expected = sa_rl.solve(GARNET, 0.9, uncertainty=COMMON["uncertainty"]).q
    error = np.abs(federation.values - expected).max()
    assert error < 0.05 < np.abs(sa_rl.solve(GARNET, 0.9).q - expected).max()
    assert federation.errors()[0] == pytest.approx(error)
    assert 0.2 < federation.forecast() / error < 5


def test_adversary_reads_the_averaged_values():
    state = build_federation().learn(5 * 20 + 1).run_state.learners.state
    expected = state.estimate.write.reshape(2, -1)[:, :40].reshape(2, 10, 4).max(axis=2)
    assert np.array_equal(state.memory.values.nodes[0, :, :10], expected)


def test_executor_and_saved_agent_are_bitwise_equal_to_one_run(tmp_path):
    expected = build_federation().learn(200).values
    with ThreadPoolExecutor(2) as pool:
        assert np.array_equal(build_federation(executor=pool).learn(200).values, expected)
    for step_count in (60, 73):
        build_federation().learn(step_count).save(tmp_path / "agent.npz")
        loaded = Federated.load(tmp_path / "agent.npz", GARNET)
        assert np.array_equal(loaded.learn(200 - step_count).values, expected)


def test_multilevel_and_mirror_descent_agents_raise_value_error():
    multilevel = COMMON | {"uncertainty": sa_rl.TotalVariation(0.1), "sampling": "iid"}
    for agent in RobustQLearning(GARNET, **multilevel), RobustPolicyMirrorDescent(GARNET, **COMMON):
        with pytest.raises(ValueError, match="cannot be federated"):
            Federated(agent, 2)
