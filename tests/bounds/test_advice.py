"""Checks of `informative`, and of the advice in reasons and plans, against the bounds."""

import re

import numpy as np
import pytest

import sa_rl
from sa_rl.agents import NStepTD, QLearning, RVIQLearning
from sa_rl.sa import stepsizes

ADVICE = re.compile(r"With stepsize=(\w+)\((.*?)\) it would fall to (\S+) after (\S+) steps")
GARNET = sa_rl.envs.garnet(5, 2, 2, seed=0)
AGENT_FACTORIES = {
    "sparse-reward": lambda: QLearning("FrozenLake-v1"),
    "iid": lambda: NStepTD(GARNET, gamma=0.5, sampling="iid", stepsize=0.01),
    "synchronous": lambda: QLearning(GARNET, gamma=0.5, sampling="synchronous"),
    "warm-start": lambda: QLearning(
        GARNET, gamma=0.5, sampling="iid", stepsize=1e-4, initial=sa_rl.solve(GARNET, 0.5).q + 0.01
    ),
}


@pytest.fixture(scope="module", params=AGENT_FACTORIES)
def agent(request):
    return AGENT_FACTORIES[request.param]()


def test_informative_bound_is_below_the_initial_error(agent):
    initial_error = agent.errors()[0]
    for bound in agent.bounds([0, 1, 10**2, 10**4, 10**6, 10**8]).values():
        assert (bound.value[bound.informative] < initial_error).all()


def test_advised_stepsize_reaches_the_advised_error(agent):
    matches = {kind: ADVICE.search(bound.reason) for kind, bound in agent.bounds(1).items()}
    assert matches["visit"]
    for kind, match in matches.items():
        if match:
            rule_name, arguments, target, step_count = match.groups()
            stepsize = getattr(stepsizes, rule_name)(*map(float, arguments.split(",")))
            bound = agent.variant(stepsize=stepsize).bounds(float(step_count))[kind]
            assert bound.informative and bound.value <= float(target) < agent.errors()[0]


def test_planned_budgets_reach_epsilon():
    agent = QLearning(GARNET, gamma=0.5, sampling="synchronous")
    budgets = sa_rl.plan(agent, 0.1).bounds
    for kind in budgets.keys() - {"instance"}:  # The instance bound requires a trajectory.
        budget = budgets[kind]
        assert agent.variant(stepsize=budget.stepsize).bounds(budget.steps)[kind].value <= 0.1


def test_start_at_the_fixed_point_is_not_informative_and_gets_no_stepsize():
    agent = QLearning(GARNET, gamma=0.5, initial=sa_rl.solve(GARNET, 0.5).q)
    bound = agent.bounds(10**8)["visit"]
    assert bound.applies and not bound.informative
    assert "No stepsize makes it informative" in bound.reason


def test_reason_says_when_the_recommended_certificate_is_unavailable():
    behavior = sa_rl.EpsilonGreedy(0.5)
    assert (
        "no certificate" in RVIQLearning(GARNET, behavior=behavior).get_bound_unavailable_reason()
    )
    discounted = QLearning(GARNET, gamma=0.5, behavior=behavior)
    assert "no certificate" not in discounted.get_bound_unavailable_reason()
    assert np.isfinite(discounted.certify().error)
