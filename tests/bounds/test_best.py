"""The best bound, its use in logs and plans, and the band over all steps."""

import math

import numpy as np
import pytest

import sa_rl
from sa_rl.agents import NStepTD, QLearning
from sa_rl.bounds.best import select_best_bound
from sa_rl.bounds.bound import Bound, compute_decade_delta
from sa_rl.tracking.figures import error_figure

MODEL = sa_rl.envs.garnet(5, 4, 3, seed=4)


def test_root_mean_square_bound_competes_after_markov_conversion():
    bounds = {
        "rms": Bound(
            np.array([3.0, 1.0, 0.1]), "rms", "sup", None, True, np.ones(3, bool), "", 4.0
        ),
        "tail": Bound(np.array([9.0, 1.5, 0.5]), "tail", "sup", 0.25, True, np.arange(3) > 0, ""),
        "other": Bound.from_failure("other", "No.", np.zeros(3), "sup", 0.25),
    }
    best = select_best_bound(bounds, 0.25)
    assert best.value.tolist() == [6.0, 1.5, 0.2]
    assert list(best.source) == ["rms", "tail", "rms"]
    assert list(best.informative) == [False, True, True]


def test_best_bound_gives_the_reason_when_no_bound_applies():
    best = QLearning(MODEL, gamma=0.9, polyak=True).compute_best_bound(100)
    assert not best.applies and best.value == math.inf and best.source == ""
    assert "average" in best.reason


def test_history_keeps_uninformative_bounds_and_the_figure_omits_them():
    agent = QLearning(MODEL, gamma=0.8, seed=0).learn(10**5, log_at=[1, 10**4])
    history = agent.history
    assert history["bound/best"] == pytest.approx(agent.compute_best_bound(history["step"]).value)
    assert np.all(history["error/fixed_point"] <= history["bound/best"])
    assert np.all(history["bound/best"] <= history["bound/visit"])
    assert history["informative/best"][[0, -1]].tolist() == [0, 1]
    lines = {line.get_label(): line for line in error_figure(history).axes[0].lines}
    expected_steps = history["step"][history["informative/best"] == 1]
    assert list(lines["best bound (95%)"].get_xdata()) == list(expected_steps)
    assert "best bound" in agent.report()


def test_guaranteed_budget_is_reached_by_the_best_bound():
    agent = NStepTD(MODEL, gamma=0.5, policy=np.full((5, 4), 0.25), features=np.eye(5)[:, :2] + 1)
    budget = sa_rl.plan(agent, 0.05).guaranteed
    assert agent.variant(stepsize=budget.stepsize).compute_best_bound(budget.steps).value <= 0.05


def test_decade_probabilities_sum_to_delta():
    assert sum(compute_decade_delta(0.1, 10.0**n) for n in range(1, 100)) == pytest.approx(0.099)


def test_visit_band_covers_whole_curves():
    agent = QLearning(MODEL, gamma=0.8, n_runs=32, seed=0)
    steps = np.geomspace(10, 10**5, 30).astype(int)
    band = agent.bounds(steps, 0.5, all_times=True)["visit"]
    pointwise = agent.bounds(steps, 0.5)["visit"]
    assert band.informative[-1] and pointwise.value[-1] < band.value[-1] < 2 * pointwise.value[-1]
    for step, value in zip(steps, band.value, strict=True):
        assert agent.learn(step - agent.num_timesteps, log_at=[]).errors().max() <= value


def test_plan_keeps_the_default_stepsize_of_an_agent_that_projects():
    agent = sa_rl.agents.TDLambda(MODEL, gamma=0.8, policy=np.full((5, 4), 0.25), lam=0.5)
    budget = sa_rl.plan(agent, 0.01).guaranteed
    assert budget.kind == "instance" and budget.stepsize == agent.stepsize
    best = agent.variant(stepsize=budget.stepsize).compute_best_bound(
        [budget.steps / 1.3, budget.steps]
    )
    assert best.value[1] <= 0.01 < best.value[0]
