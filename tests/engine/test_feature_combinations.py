"""Combinations of sampling modes, federation, episode limits and checkpoints on a model."""

import numpy as np
import pytest

import sa_rl
from sa_rl.agents import TDC, DoubleQLearning, QLearning, TDLambda

GARNET = sa_rl.envs.garnet(10, 4, 3, seed=1)
OPTIONS = {"gamma": 0.9, "seed": 0}


@pytest.mark.parametrize(
    ("agent_class", "sampling", "steps_per_iterate"),
    [(TDLambda, "trajectory", 1), (QLearning, "synchronous", GARNET.n_pairs)],
)
def test_federated_polyak_average_equals_the_mean_iterate(agent_class, sampling, steps_per_iterate):
    def create_federation(polyak):
        agent = agent_class(GARNET, sampling=sampling, stepsize=0.1, polyak=polyak, **OPTIONS)
        return sa_rl.Federated(agent, 3, 7)

    reference = create_federation(polyak=False)
    iterates = [reference.learn(steps_per_iterate).weights for _ in range(100)]
    n_steps = 100 * steps_per_iterate + steps_per_iterate // 2  # The last sweep is incomplete.
    average = create_federation(polyak=True).learn(n_steps).weights
    assert average == pytest.approx(np.mean(iterates, 0))


def test_double_q_learning_converges_with_synchronous_sampling():
    model = sa_rl.envs.garnet(6, 2, 3, seed=0)
    agent = DoubleQLearning(model, sampling="synchronous", **OPTIONS).learn(2_000_000)
    assert agent.errors()[0] < 0.03


def test_tdc_auxiliary_weights_converge_with_synchronous_sampling():
    model, stepsize = sa_rl.envs.garnet(6, 2, 3, seed=0), sa_rl.Polynomial(1, 2, 0.75)
    agent = TDC(model, sampling="synchronous", stepsize=stepsize, gamma=0.5, seed=0).learn(600_000)
    assert np.abs(agent.run_state.learners.state.memory.read).max() < 0.03


def test_no_run_exceeds_total_timesteps_when_step_counts_differ():
    agent = QLearning("FrozenLake-v1", n_runs=8, **OPTIONS).learn(episodes=100)
    previous_steps = agent.run_state.learners.steps.copy()
    agent.learn(60, episodes=5)
    assert (agent.run_state.learners.steps - previous_steps).max() == 60


def test_checkpoint_saved_during_learn_from_loads_with_an_empty_trace(tmp_path):
    states, path = np.arange(200) % 6, tmp_path / "agent"
    dataset = sa_rl.Transitions(states, 0 * states, np.ones(200), (states + 1) % 6, 0 * states)
    TDLambda(GARNET, **OPTIONS).learn_from(
        dataset, lambda agent: agent.save(path) or False, log_at=[50]
    )
    assert not TDLambda.load(path).run_state.learners.state.estimate.trace.height.any()
