import dataclasses

import numpy as np
import pytest
from drift_problems import StubOperator, build_scalar_drift

import sa_rl
from sa_rl.agents import QLearning
from sa_rl.bounds.registry import BOUNDS, BoundInputs, BoundsUnavailable, compute_bounds
from sa_rl.sa.stepsizes import PerVisit, Polynomial

INPUTS = BoundInputs(StubOperator(build_scalar_drift(1.0, 1.0, 1.0)), Polynomial(2, 20), np.ones(1))


def build_agent():
    return QLearning(sa_rl.envs.garnet(5, 2, 2, seed=0), gamma=0.5, sampling="synchronous")


def test_unavailable_bounds_report_the_reason_norm_and_delta():
    bounds = compute_bounds(BoundsUnavailable("No model.", "span"), [1, 2], 0.1)
    assert list(bounds) == list(BOUNDS)
    for name, bound in bounds.items():
        assert (bound.kind, bound.reason, bound.norm) == (name, "No model.", "span")
        assert not bound.applies and np.isinf(bound.value).all()
        assert bound.delta == (0.1 if BOUNDS[name].is_high_probability else None)


def test_bounds_that_require_an_mdp_are_omitted_without_one():
    assert list(compute_bounds(INPUTS, 100, 0.05, has_mdp=False)) == ["lyapunov", "tail"]


def test_all_times_changes_only_the_bounds_that_support_it():
    fixed_time = compute_bounds(INPUTS, 1000, 0.05, has_mdp=False)
    for name, bound in compute_bounds(INPUTS, 1000, 0.05, has_mdp=False, all_times=True).items():
        assert (bound.value != fixed_time[name].value) == BOUNDS[name].supports_all_times


@pytest.mark.parametrize("name", ["lyapunov", "tail", "visit"])
def test_synchronous_bound_is_independent_of_the_stepsize_class(name):
    agent, spec = build_agent(), BOUNDS[name]
    global_bound, per_visit_bound = (
        spec.compute_bound(BoundInputs(agent.operator, stepsize, agent.start, True), 10**8, 0.05)
        for stepsize in (Polynomial(20, 2000), PerVisit(20, 2000))
    )
    assert global_bound.applies and global_bound.value == per_visit_bound.value


def test_new_entry_appears_in_agent_bounds_and_plan(monkeypatch):
    monkeypatch.setitem(BOUNDS, "copy", dataclasses.replace(BOUNDS["visit"], name="copy"))
    agent = build_agent()
    bounds, budgets = agent.bounds(10**6), sa_rl.plan(agent, 0.1).bounds
    assert bounds["copy"].value == bounds["visit"].value
    assert budgets["copy"].steps == budgets["visit"].steps
