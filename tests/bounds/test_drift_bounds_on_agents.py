import numpy as np

import sa_rl
from sa_rl.agents import NStepTD, QLearning
from sa_rl.bounds.mean_square import lyapunov_suggestion
from sa_rl.bounds.tail import suggest_tail_stepsize
from sa_rl.envs import garnet


def compute_rms_error(agent, **keywords):
    return np.sqrt(np.mean(agent.errors(**keywords) ** 2))


def test_synchronous_q_learning_error_is_below_both_bounds():
    agent = QLearning(garnet(2, 2, 2, seed=1), gamma=0.3, sampling="synchronous", n_runs=1000)
    stepsize, steps = suggest_tail_stepsize(agent.operator, 0.1, 0.3, agent.start)
    agent = agent.variant(stepsize=stepsize).learn(int(steps))
    bounds = agent.bounds(steps, delta=0.3)
    assert bounds["tail"].informative
    assert np.mean(agent.errors() > bounds["tail"].value) <= 0.3
    assert compute_rms_error(agent) <= bounds["lyapunov"].value <= 20 * compute_rms_error(agent)


def test_n_step_td_bound_reaches_a_tenth_of_the_value_range_in_a_million_steps():
    policy = np.full((10, 3), 1 / 3)
    agent = NStepTD(garnet(10, 3, 3, seed=0), n=4, policy=policy, gamma=0.9, n_runs=8)
    target_error = np.ptp(agent.operator.value_range) / 10
    stepsize, steps = lyapunov_suggestion(agent.operator, target_error, agent.start)
    assert steps <= 1e6
    agent = agent.variant(stepsize=stepsize).learn(int(steps))
    assert compute_rms_error(agent) <= agent.bounds(steps)["lyapunov"].value <= target_error


def test_target_network_error_is_below_the_bound():
    settings = {"features": np.eye(4), "restart": True, "target_every": 50_000, "n_runs": 8}
    stepsize = sa_rl.Polynomial(20, 2000)
    agent = QLearning(garnet(2, 2, 2, seed=1), gamma=0.5, stepsize=stepsize, **settings)
    for _ in range(4):
        bound = agent.learn(75_000).bounds()["lyapunov"]
        assert compute_rms_error(agent, to="true") <= bound.value
        assert compute_rms_error(agent, to="fixed_point") <= bound.value
    assert bound.informative
