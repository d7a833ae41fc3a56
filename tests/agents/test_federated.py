"""Federated agents, in one process and on workers."""

import os
import signal
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from toy_envs import Simulator, draw_random_policy

import sa_rl
from sa_rl import Federated
from sa_rl.agents import NStepTD, QLearning, Retrace, TDLambda

GARNET = sa_rl.envs.garnet(10, 4, 3, seed=1)
COMMON = {"gamma": 0.9, "seed": 0}


def build_disjoint_behaviors():
    return [np.tile(half, (10, 1)) for half in ([0.5, 0.5, 0, 0], [0, 0, 0.5, 0.5])]


def test_federation_of_one_equals_the_single_agent():
    federation = Federated(QLearning(GARNET, n_runs=3, **COMMON), 1, sync_every=7).learn(10_000)
    assert np.array_equal(
        federation.all_values, QLearning(GARNET, n_runs=3, **COMMON).learn(10_000).all_values
    )


def test_mean_square_error_is_inversely_proportional_to_n_agents():
    agent, sizes = QLearning(GARNET, stepsize=0.02, n_runs=48, **COMMON), [1, 2, 4, 8, 16, 32, 64]
    agent = agent.variant(initial=agent.operator.fixed_point)
    errors = [np.mean(Federated(agent, n, 50).learn(40_000).errors() ** 2) for n in sizes]
    assert np.polyfit(np.log(sizes), np.log(errors), 1)[0] == pytest.approx(-1, abs=0.15)


@pytest.mark.parametrize("averaging", ["equal", "importance"])
def test_agents_with_disjoint_actions_learn_all_pairs(averaging):
    federation = Federated(
        QLearning(GARNET, **COMMON), behaviors=build_disjoint_behaviors(), averaging=averaging
    ).learn(2e6)
    error = np.abs(federation.values - sa_rl.solve(GARNET, 0.9).q).max()
    assert error < 0.03
    assert federation.errors()[0] == pytest.approx(error)
    assert federation.history["federation/rounds"][-1] == 20_000
    assert federation.history["federation/spread"][-1] > 0


def test_importance_averaging_weights_agents_by_visit_count():
    # Each of two agents takes its own action 3 times, from Q = 0 at α = 1/2 and with γ = 0.
    bandit = sa_rl.FiniteMDP.from_outcomes([0] * 4, range(4), [1] * 4, [0] * 4, [1] * 4)
    agent = QLearning(bandit, gamma=0, stepsize=0.5)
    federation = Federated(agent, 2, 3, [[0], [1]], "importance").learn(3)
    np.testing.assert_allclose(federation.values[0, :2], 7 / 8 * 8 / (8 + 1))


@pytest.mark.parametrize(
    ("agent", "behaviors"),
    [
        (TDLambda(GARNET, **COMMON), None),
        (NStepTD(GARNET, features=sa_rl.StateAggregation(5), **COMMON), None),
        (Retrace(GARNET, **COMMON), [draw_random_policy(GARNET, seed) for seed in range(4)]),
    ],
    ids=["trace", "linear", "off-policy"],
)
def test_federated_prediction_agents_converge(agent, behaviors):
    assert Federated(agent, 4, behaviors=behaviors).learn(1e6).errors()[0] < 0.02


def test_live_agents_keep_their_own_environments_on_workers():
    def build_federation(executor):
        agent = QLearning(Simulator(GARNET), **COMMON)
        envs = [Simulator(GARNET) for _ in range(2)]
        return Federated(
            agent, behaviors=build_disjoint_behaviors(), envs=envs, executor=executor
        ).learn(1050)

    with ThreadPoolExecutor(2) as pool:
        assert np.array_equal(build_federation(pool).values, build_federation(None).values)


def test_dask_results_are_bitwise_reproducible_after_worker_loss():
    from distributed import Client, LocalCluster

    def build_federation(executor):
        agent = QLearning(GARNET, n_runs=2, **COMMON)
        return Federated(
            agent, sync_every=500, behaviors=build_disjoint_behaviors(), executor=executor
        )

    expected = build_federation(None).learn(6000).all_values
    loopback = {"host": "127.0.0.1", "protocol": "tcp", "dashboard_address": "127.0.0.1:0"}
    with (
        LocalCluster(n_workers=2, processes=True, **loopback) as cluster,
        Client(cluster) as client,
    ):
        remote, worker_pids = (
            build_federation(client.get_executor(pure=False)),
            [min(client.run(os.getpid).values())],
        )

        def kill_worker(agent):
            if agent.num_timesteps >= 2000 and worker_pids:
                os.kill(worker_pids.pop(), signal.SIGKILL)

        remote.learn(6000, callback=kill_worker, log_at=[2250])
    assert not worker_pids
    assert np.array_equal(remote.all_values, expected)


@pytest.mark.parametrize(
    ("build", "message"),
    [
        (lambda: Federated(QLearning(GARNET)), "requires n_agents"),
        (
            lambda: Federated(QLearning(GARNET), 3, behaviors=build_disjoint_behaviors()),
            "behaviors has 2 items",
        ),
        (lambda: Federated(QLearning(GARNET).learn(1), 2), "already learned"),
        (lambda: Federated(sa_rl.agents.DoubleQLearning(GARNET), 2), "cannot be federated"),
        (lambda: Federated(NStepTD(GARNET), behaviors=build_disjoint_behaviors()), "on-policy"),
    ],
)
def test_invalid_federation_raises_value_error(build, message):
    with pytest.raises(ValueError, match=message):
        build()
