"""The addresses that the prefetcher computes, which no training result can verify."""

import numpy as np

import sa_rl
from sa_rl.engine.loop.prefetcher import find_table_addresses


def test_prefetcher_finds_each_per_state_table_exactly_once():
    agent = sa_rl.agents.DoubleQLearning(sa_rl.envs.garnet(11, 3, 2, seed=0), n_runs=5)
    state, policy = agent.run_state.learners.state, np.zeros(33)
    policy.flags.writeable = False
    tables = state.estimate.read, state.estimate.visits, state.memory.read, state.memory.visits
    rows = [table[4, 0, 7 * 3 :] for table in tables] + [policy[7 * 3 :]]  # Run 4, state 7.
    addresses = find_table_addresses((state, policy), 11) @ [1, 4, 7]
    assert sorted(addresses) == sorted(row.ctypes.data for row in rows)
