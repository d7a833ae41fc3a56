"""Python and machine code give the same bits, and only small jobs run in Python."""

import numba
import numpy as np
import pytest

import sa_rl
from sa_rl import agents
from sa_rl._jit import tiers
from sa_rl._jit.vectors import compute_dot_product
from sa_rl.engine.loop import interpreter, simulation

GARNET = sa_rl.envs.garnet(12, 4, 3, seed=0)
POLICY = np.random.default_rng(0).dirichlet(np.ones(4), 12)
CASES = [
    (agents.QLearning, "FrozenLake-v1", {"initial": 0.3}),
    (agents.QLearning, GARNET, {"sampling": "synchronous"}),
    (agents.DoubleQLearning, GARNET, {}),
    (agents.SARSA, GARNET, {}),
    (agents.ExpectedSARSA, GARNET, {"policy": POLICY}),
    (agents.NStepTD, GARNET, {"policy": POLICY}),
    (agents.NStepTD, GARNET, {"policy": POLICY, "n": 3}),
    (agents.TDLambda, GARNET, {"policy": POLICY}),
    (agents.Retrace, GARNET, {"policy": POLICY}),
    (agents.VTrace, GARNET, {"policy": POLICY}),
]


@pytest.fixture
def interpreted_steps(monkeypatch):
    """Allow the Python loop, and return a list that receives the step count of each call."""
    step_counts = []

    def record_steps(*arguments):
        step_counts.append(arguments[3])
        interpreter.interpret_steps(*arguments)

    monkeypatch.setattr(interpreter, "MAX_PYTHON_STEPS", 5000)
    monkeypatch.setattr(simulation, "interpret_steps", record_steps)
    return step_counts


def select_tier(monkeypatch, use_python):
    monkeypatch.setattr(tiers.PythonBudget, "try_spend", lambda *_: use_python)


@pytest.mark.parametrize(("agent_class", "env", "settings"), CASES)
def test_training_is_bitwise_independent_of_the_tier(
    agent_class, env, settings, interpreted_steps, monkeypatch
):
    states = []
    for first_tier in True, False:
        select_tier(monkeypatch, first_tier)
        agent = agent_class(env, gamma=0.9, n_runs=2, seed=1, **settings).learn(700)
        select_tier(monkeypatch, False)
        arrays = agent.learn(50).run_state.learners.get_state_arrays()
        states.append({path: array.tolist() for path, array in arrays.items()})
    assert sum(interpreted_steps) == 700
    assert states[0] == states[1]


def test_long_job_and_job_with_features_never_run_in_python(interpreted_steps, monkeypatch):
    select_tier(monkeypatch, True)
    agents.DoubleQLearning(GARNET, gamma=0.9, n_runs=2).learn(2501)
    agents.NStepTD(GARNET, policy=POLICY, gamma=0.9, features=np.eye(12)).learn(10)
    assert interpreted_steps == []


@pytest.mark.parametrize("gamma", [0.5, 0.999])
@pytest.mark.parametrize("env", [GARNET, "FrozenLake8x8-v1", "CliffWalking-v1"])
def test_solution_is_bitwise_independent_of_the_tier(env, gamma, monkeypatch):
    solutions = []
    for use_python in True, False:
        select_tier(monkeypatch, use_python)
        solutions.append(sa_rl.solve(env, gamma).q.tobytes())
    assert solutions[0] == solutions[1]


def test_dot_product_is_bitwise_independent_of_the_tier():
    compiled = tiers.compile_cached(lambda left, right: compute_dot_product(left, right))
    for length in range(70):
        left, right = np.random.default_rng(length).normal(size=(2, length))
        assert compute_dot_product(left, right) == compiled(left, right)


def test_function_compiles_beyond_its_budget_and_is_then_loaded(tmp_path, monkeypatch):
    monkeypatch.setattr(numba.config, "CACHE_DIR", str(tmp_path))
    decorate_function = tiers.compile_when_hot(lambda x: 0.4 * tiers.MAX_PYTHON_ITERATIONS)
    first, second = (decorate_function(lambda x: np.float64(x) / 0.0) for _ in range(2))
    for is_compiled in False, False, True:
        assert repr(first(1.0)) == "inf"
        assert bool(first.dispatcher.overloads) == is_compiled
    assert second(1.0) == np.inf
    assert second.dispatcher.stats.cache_hits
