"""An agent is freed as soon as it is dropped, without the cycle collector."""

import gc
import weakref
from contextlib import contextmanager

import pytest

import sa_rl
from sa_rl.agents import QLearning, TDLambda

MDP = sa_rl.envs.garnet(10, 4, 3, seed=1)
AGENTS = {
    "plain": lambda directory: TDLambda(MDP, gamma=0.9),
    "logged": lambda directory: QLearning(MDP, gamma=0.9, tensorboard_log=directory),
    "federated": lambda directory: sa_rl.Federated(QLearning(MDP, gamma=0.9), 2, sync_every=10),
    "live": lambda directory: sa_rl.agents.SARSA("MountainCar-v0", features=sa_rl.TileCoding()),
}


@contextmanager
def disable_garbage_collector():
    gc.collect()
    gc.disable()
    try:
        yield
    finally:
        gc.enable()


@pytest.mark.parametrize("build_agent", AGENTS.values(), ids=AGENTS)
def test_dropped_agent_is_freed_without_garbage_collection(build_agent, tmp_path):
    def train_and_drop_agent():
        agent = build_agent(tmp_path).learn(2000, callback=lambda agent: None)
        agent.report()
        return weakref.ref(agent.run_state.learners)

    train_and_drop_agent()  # Compilation creates reference cycles.
    with disable_garbage_collector():
        assert train_and_drop_agent()() is None


@pytest.mark.parametrize("is_instance", [False, True])
def test_parameter_sweep_holds_one_agent_at_a_time(is_instance):
    live_learners, live_counts = weakref.WeakSet(), []

    def count_live_agents(agent):
        live_learners.add(agent.run_state.learners)
        live_counts.append(len(live_learners))
        return [0.0]

    def run_sweep():
        entries = [QLearning(MDP)] if is_instance else ["QLearning"]
        sa_rl.compare(
            entries,
            100,
            environments=None if is_instance else [MDP],
            grid={"stepsize": [0.1, 0.2, 0.3]},
            measures={"alive": count_live_agents},
            gamma=0.9,
            n_runs=1,
            jobs=1,
        )

    run_sweep()
    live_counts.clear()
    with disable_garbage_collector():
        run_sweep()
    assert set(live_counts) == {1}
