"""The presample buffer must not change the distribution of a trajectory."""

import numpy as np
import pytest
from scipy import stats

import sa_rl
from sa_rl.agents import NStepTD, QLearning
from sa_rl.engine.sources import presample

GARNET = sa_rl.envs.garnet(5, 4, 3, seed=2)


@pytest.fixture(autouse=True)
def enable_presample_buffer(monkeypatch):
    monkeypatch.setattr(presample, "MAX_UNBUFFERED_OUTCOMES", 0)


@pytest.mark.parametrize("behavior", [None, sa_rl.EpsilonGreedy(1.0)])
def test_first_steps_have_the_exact_distribution_when_rows_repeat(behavior):
    n_runs, distribution = 20_001, GARNET.start
    agent = QLearning(GARNET, behavior=behavior, n_runs=n_runs, certified_runs=n_runs, seed=0)
    assert agent.run_state.learners.state.progress.presample_buffer is not None
    for _ in range(6):
        previous_counts = agent.run_state.counts.outcome_counts.sum(axis=(0, 1))
        counts = agent.learn(1).run_state.counts.outcome_counts.sum(axis=(0, 1)) - previous_counts
        probabilities = distribution[GARNET.outcome_pair // 4] / 4 * GARNET.probability
        distribution = np.bincount(GARNET.next_state, probabilities, 5)
        expected = n_runs * probabilities
        assert not counts[expected == 0].any()
        assert stats.chisquare(counts[expected > 0], expected[expected > 0]).pvalue > 1e-3


def test_q_learning_converges_with_episodes_and_empty_rows():
    P, R = np.zeros((4, 4, 4)), np.zeros((4, 4))
    P[0], P[1, 0], P[2, 0] = [0.1, 0.4, 0.3, 0.2], [0, 0, 1, 0], [0, 0, 0, 1]
    R[0], R[1, 0], R[1:3, 1:] = [0.0, 0.2, 0.4, 0.6], 1.0, -np.inf
    P[3, :, 3] = 1.0
    model = sa_rl.FiniteMDP.from_arrays(P, R, layout="sas")
    agent = QLearning(model, gamma=0.5, behavior=sa_rl.EpsilonGreedy(1.0), seed=0).learn(10**6)
    start_value = (0.6 + 0.5 * 0.4) / (1 - 0.5 * 0.1)
    np.testing.assert_allclose(agent.values.max(axis=1)[:3], [start_value, 1, 0], atol=0.01)


def test_linear_agent_has_no_presample_buffer():
    agent = NStepTD(GARNET, features=np.ones((5, 1)), n_runs=3)
    assert agent.run_state.learners.state.progress.presample_buffer is None
