"""`check_algorithm` accepts a correct algorithm, and names each constant that is incorrect."""

import runpy
from dataclasses import dataclass, replace
from pathlib import Path

import numba
import numpy as np
import pytest
from chain_problems import build_problem, run_value_iteration

import sa_rl
from sa_rl import CheckError, check_algorithm
from sa_rl.agents import Agent, Algorithm, NStepTD, QLearning, Rule
from sa_rl.engine import add, expected, value
from sa_rl.operators import build_control_operator


def scale_constant(constants, name, factor):
    return replace(constants, **{name: getattr(constants, name) * factor})


@pytest.mark.parametrize("agent_class", [QLearning, NStepTD])
@pytest.mark.parametrize(
    ("name", "factor"),
    [("rate", 1.05), ("lipschitz", 0.6), ("noise_at_fixed_point", 0.7), ("error_scale", 0.9)],
)
def test_incorrect_drift_constant_raises_check_error(agent_class, name, factor):
    agent = agent_class(build_problem("continuing"), gamma=0.8)
    agent.operator.drifts = (scale_constant(agent.operator.drifts[-1], name, factor),)
    with pytest.raises(CheckError, match=f"- {name}:"):
        check_algorithm(agent)


@pytest.mark.parametrize(
    ("name", "factor"), [("target_gap", 1.5), ("noise_size", 0.9), ("noise_variance", 0.8)]
)
def test_incorrect_visit_constant_raises_check_error(name, factor):
    agent = QLearning(build_problem("continuing"), gamma=0.8)
    agent.operator.visits = scale_constant(agent.operator.visits, name, factor)
    with pytest.raises(CheckError, match=f"- {name}:"):
        check_algorithm(agent)


def test_underestimated_poisson_constant_raises_check_error():
    probabilities = [0.98, 0.02, 0.02, 0.98]
    model = sa_rl.FiniteMDP.from_outcomes(
        [0, 0, 1, 1], 0, probabilities, [0, 1, 0, 1], 1.0, start=0
    )
    agent = QLearning(model, gamma=0.5)
    check_algorithm(agent)
    agent.operator.drifts = (scale_constant(agent.operator.drifts[0], "poisson_constant", 0.01),)
    with pytest.raises(CheckError, match="- poisson_constant:"):
        check_algorithm(agent)


def test_incorrect_covariance_raises_check_error():
    agent = QLearning(build_problem("continuing"), gamma=0.8)
    agent.operator.noise_covariance = 3 * agent.operator.noise_covariance
    with pytest.raises(CheckError, match="- noise_covariance:"):
        check_algorithm(agent)


def test_incorrect_mean_raises_check_error():
    agent = QLearning(build_problem("continuing"), gamma=0.8)
    agent.analysis.operator = build_control_operator(agent.task.chain, 0.75)
    with pytest.raises(CheckError, match="- mean:"):
        check_algorithm(agent)


@sa_rl.kernel
def update_out_of_range(params, estimate, memory, step):
    add(estimate, step.pair + 1000, step.reward)


@sa_rl.kernel
def update_with_pair_as_state(policy, estimate, memory, step):
    add(estimate, step.pair, expected(estimate, policy, step.pair))


@numba.njit
def update_with_allocation(policy, estimate, memory, step):
    row = np.empty(2)
    for action in range(2):
        row[action] = value(estimate, 2 * step.next_state + action)
    add(estimate, step.pair, step.reward + 0.8 * row.max() - value(estimate, step.pair))


@dataclass(frozen=True)
class KernelAlgorithm(Algorithm):
    update: object
    control = True

    def rule(self, task, estimate):
        return Rule(self.update, task.behavior)

    def operator(self, task):
        return build_control_operator(task.chain, task.gamma)


@pytest.mark.parametrize("update", [update_out_of_range, update_with_pair_as_state])
def test_invalid_index_is_detected_before_compilation(update):
    with pytest.raises(CheckError, match=r"IndexError.*uncompiled"):
        check_algorithm(KernelAlgorithm(update))


def test_njit_update_may_allocate_arrays():
    model, settings = build_problem("continuing"), {"gamma": 0.8, "stepsize": 0.1, "seed": 0}
    agent = Agent(model, algorithm=KernelAlgorithm(update_with_allocation), **settings).learn(1000)
    np.testing.assert_allclose(agent.values, QLearning(model, **settings).learn(1000).values)


def test_algorithm_class_instead_of_instance_raises_type_error():
    with pytest.raises(TypeError, match="instance of an Algorithm"):
        check_algorithm(KernelAlgorithm)


def test_large_problem_raises_value_error():
    with pytest.raises(ValueError, match="smaller problem"):
        check_algorithm(QLearning(sa_rl.envs.garnet(100, 4, 3, seed=0)))


def test_example_algorithm_passes_checks_and_satisfies_its_bound():
    example = runpy.run_path(str(Path(__file__).parents[2] / "agents" / "mellowmax.py"))
    assert not check_algorithm(example["Mellowmax"](beta=2)).skipped
    model = build_problem("time_limited")
    agent = example["MellowmaxQLearning"](model, beta=2, gamma=0.8, seed=0).learn(1_000_000)
    fixed_point = run_value_iteration(model, 0.8, lambda q: np.log(np.exp(2 * q).mean(axis=1)) / 2)
    np.testing.assert_allclose(agent.operator.fixed_point, fixed_point)
    bound = agent.bounds(1_000_000)["visit"]
    assert bound.informative
    assert agent.errors()[0] < bound.value
