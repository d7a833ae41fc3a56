"""Results depend only on the seed, not on threads, chunking or interruptions."""

import signal
import threading

import numpy as np
import pytest
from toy_envs import Simulator

import sa_rl
from sa_rl.agents import NStepTD, QLearning, TDLambda
from sa_rl.engine.loop import simulation
from sa_rl.engine.loop import threads as threads_module
from sa_rl.engine.sources import trajectories

GARNET = sa_rl.envs.garnet(10, 4, 3, seed=1)
LARGE = sa_rl.envs.garnet(300, 4, 4, seed=1)
CASES = {
    "presample buffer": (QLearning, LARGE, {}, 200_000),
    "model": (QLearning, GARNET, {}, 200_000),
    "window": (NStepTD, GARNET, {"n": 4}, 200_000),
    "trace": (TDLambda, GARNET, {}, 200_000),
    "greedy": (QLearning, "FrozenLake-v1", {"behavior": sa_rl.EpsilonGreedy(0.5)}, 200_000),
    "sweeps": (QLearning, GARNET, {"sampling": "synchronous"}, 200_000),
    "live": (QLearning, lambda: Simulator(GARNET), {}, 5_000),
    "live greedy": (
        QLearning,
        lambda: Simulator(GARNET),
        {"behavior": sa_rl.EpsilonGreedy(0.5)},
        5_000,
    ),
}


@pytest.mark.parametrize("case", CASES)
def test_results_depend_only_on_the_seed(case, tmp_path):
    agent_class, env, settings, steps = CASES[case]

    def build_agent(**changes):
        return agent_class(env, **{"gamma": 0.9, "n_runs": 4, "seed": 3} | settings | changes)

    values = build_agent(threads=1).learn(steps).all_values
    split = build_agent(threads=2)
    for part in 1, 0, 6, 1234, steps - 1241:
        assert np.isfinite(split.learn(part).weights).all()
    assert np.array_equal(split.all_values, values)
    assert np.array_equal(build_agent(n_runs=2).learn(steps).all_values, values[:2])
    assert not np.array_equal(values[0], values[1])
    assert not np.array_equal(build_agent(seed=4).learn(steps).all_values, values)
    if case in ("trace", "live"):
        assert np.array_equal(build_agent(tensorboard_log=tmp_path).learn(steps).all_values, values)


@pytest.mark.parametrize("behavior", [None, sa_rl.EpsilonGreedy(0.5)])
@pytest.mark.parametrize(
    ("env", "features"), [(LARGE, None), ("Taxi-v4", sa_rl.RandomFeatures(4, seed=0))]
)
def test_prefetching_does_not_change_results(monkeypatch, behavior, env, features):
    def train_agent():
        return QLearning(env, behavior=behavior, features=features, n_runs=20, seed=0).learn(5_000)

    baseline = train_agent()
    monkeypatch.setattr(trajectories, "_MAX_CACHED_OUTCOMES", 0)
    prefetched = train_agent()
    assert np.array_equal(prefetched.all_values, baseline.all_values)
    assert np.array_equal(
        prefetched.run_state.counts.outcome_counts, baseline.run_state.counts.outcome_counts
    )


@pytest.mark.parametrize("behavior", [None, sa_rl.EpsilonGreedy(0.5)])
def test_interleaving_does_not_change_results(behavior):
    sequential, interleaved = (
        QLearning("FrozenLake-v1", behavior=behavior, n_runs=n, certified_runs=3, seed=0)
        for n in (63, 64)
    )
    for agent in sequential, interleaved:
        agent.learn(20_000).learn(episodes=3).learn(777)
    assert np.array_equal(interleaved.all_values[:63], sequential.all_values)
    assert np.array_equal(
        interleaved.run_state.counts.outcome_counts, sequential.run_state.counts.outcome_counts
    )


def test_switching_to_interleaving_does_not_change_results(monkeypatch):
    def build_agent():
        return QLearning("FrozenLake-v1", n_runs=4, seed=0, threads=1)

    sequential = build_agent().learn(20_000)
    monkeypatch.setattr(simulation, "_MIN_SECONDS_TO_INTERLEAVE", 1e-9)
    switching = build_agent().learn(20_000)
    assert switching._runner.simulation._loops.keys() == {1, 2}
    assert np.array_equal(switching.all_values, sequential.all_values)


def test_slow_steps_use_threads_even_in_short_calls(monkeypatch):
    agent, pools = QLearning(GARNET, n_runs=2, seed=0, threads=2).learn(100), []
    real = threads_module.ThreadPoolExecutor
    monkeypatch.setattr(threads_module, "ThreadPoolExecutor", lambda n: pools.append(n) or real(n))
    for seconds_so_far, expected in (1e-6, []), (0.1, [1]):
        agent._runner.simulation._elapsed_seconds = seconds_so_far
        agent.learn(100)
        assert pools == expected


def test_interrupted_agent_resumes_bitwise():
    agent = QLearning(GARNET, n_runs=4, seed=0).learn(1)
    timer = threading.Timer(0.1, signal.raise_signal, [signal.SIGINT])
    previous = signal.signal(signal.SIGINT, signal.default_int_handler)
    try:
        with pytest.raises(KeyboardInterrupt):
            agent.learn(10**13, callback=lambda _: timer.ident or timer.start())
    except BaseException:
        timer.cancel()
        raise
    finally:
        signal.signal(signal.SIGINT, previous)
    uninterrupted = QLearning(GARNET, n_runs=4, seed=0).learn(agent.num_timesteps + 10)
    assert np.array_equal(agent.learn(10).all_values, uninterrupted.all_values)


def test_steps_before_an_environment_exception_are_kept():
    class Failing(Simulator):
        steps_left = -1

        def step(self, action):
            self.steps_left -= 1
            if self.steps_left == 0:
                raise OSError("The simulator crashed.")
            return super().step(action)

    env = Failing(GARNET)
    agent = QLearning(env, seed=0)
    env.steps_left = 51
    with pytest.raises(OSError, match="crashed"):
        agent.learn(1000)
    assert agent.num_timesteps == 50
    assert agent.learn(50).num_timesteps == 100


def test_dataset_runs_use_threads_without_changing_the_result(monkeypatch):
    pool_sizes, executor_class = [], threads_module.ThreadPoolExecutor
    monkeypatch.setattr(
        threads_module, "ThreadPoolExecutor", lambda n: pool_sizes.append(n) or executor_class(n)
    )
    model = sa_rl.envs.garnet(12, 4, 3, seed=0)
    rows = np.random.default_rng(0).integers(len(model.reward), size=100_000)
    columns = *divmod(model.outcome_pair[rows], 4), model.reward[rows], model.next_state[rows]
    dataset = sa_rl.Transitions(*columns, np.zeros(len(rows), bool))
    results = []
    for thread_count in 1, 2:
        agent = sa_rl.agents.DoubleQLearning(
            model, gamma=0.9, n_runs=9, seed=0, threads=thread_count
        )
        agent.learn_from(dataset, epochs=2)
        results.append(agent.run_state.learners.state.estimate.read.tolist())
        assert set(pool_sizes) == {thread_count - 1} - {0}
    assert results[0] == results[1]
