"""The instance bound on agents: coverage, tightness, conditions and the periodic projection."""

import runpy
from pathlib import Path

import gymnasium as gym
import numpy as np
import pytest

import sa_rl
from sa_rl.agents import Federated, NStepTD, QLearning, Retrace, RobustQLearning, TDLambda
from sa_rl.bounds.registry import BOUNDS
from sa_rl.training.adjustments import find_next_grid_step

COVERAGE = runpy.run_path(str(Path(__file__).parents[2] / "experiments" / "instance_coverage.py"))
GARNET = sa_rl.envs.garnet(10, 4, 3, seed=1)
FEATURES = np.random.default_rng(0).normal(size=(10, 3))
POLICY = np.random.default_rng(0).dirichlet(np.ones(4), 10)
FIRST_PROJECTION = int(find_next_grid_step(2**12))


@pytest.mark.parametrize("name", COVERAGE["build_models"]())
def test_q_learning_errors_exceed_the_bound_less_often_than_delta(name):
    agent = QLearning(COVERAGE["build_models"]()[name], gamma=0.5, n_runs=5, seed=0)
    errors = agent.learn(10**7).errors()
    bound = agent.bounds(10**7, delta=0.5)["instance"].value
    assert np.mean(errors > bound) <= 0.5
    assert bound < 20 * np.median(errors)


@pytest.mark.parametrize(
    ("agent", "max_ratio"),
    [
        (QLearning(GARNET, gamma=0.9), 4),
        (NStepTD(GARNET, gamma=0.9, n=4), 10),
        (TDLambda(GARNET, gamma=0.9), 10),
        (Retrace(GARNET, gamma=0.9, policy=POLICY), 10),
        (RobustQLearning(GARNET, gamma=0.9, uncertainty=sa_rl.Contamination(0.1)), 10),
        (NStepTD(GARNET, gamma=0.9, features=FEATURES), 30),
        (Federated(QLearning(GARNET, gamma=0.9), 4), 30),
    ],
    ids=lambda value: getattr(value, "name", None),
)
def test_bound_at_default_settings_is_a_small_multiple_of_the_forecast(agent, max_ratio):
    bound = agent.bounds(10**9)["instance"]
    assert bound.informative
    assert 1.5 < bound.value / agent.forecast(10**9) < max_ratio


def test_bound_at_a_step_is_independent_of_the_other_requested_steps():
    agent, steps = TDLambda(GARNET, gamma=0.9), [10**11, 0, 10**8]
    together = agent.bounds(steps)["instance"].value
    assert together.tolist() == [agent.bounds(step)["instance"].value for step in steps]


def test_band_for_all_steps_is_wider_than_the_bound_for_one():
    agent = TDLambda(GARNET, gamma=0.9)
    band, bound = (agent.bounds(10**10, all_times=flag)["instance"].value for flag in (True, False))
    assert 1.5 * bound < band < 5 * bound


def test_bound_covers_an_initial_error_after_the_response_is_truncated():
    # Each episode has one step and the reward 0, so the error is exactly initial * (1 - alpha)^k.
    model = sa_rl.FiniteMDP.from_arrays(np.ones((1, 4, 1)), np.zeros((1, 4)), "sas")
    stepsize, steps = 1e-14, np.array([6e15, 7.6e15, 8e15, 1e16])
    bound = NStepTD(model, gamma=0.5, stepsize=stepsize, initial=1e40).bounds(steps)["instance"]
    assert bound.applies and (bound.value >= 1e40 * np.exp(-stepsize * steps)).all()


@pytest.mark.filterwarnings("ignore:.*stepped live")
def test_bounds_do_not_apply_to_several_live_environments_before_learning():
    def create_env():
        return gym.wrappers.RecordEpisodeStatistics(gym.make("FrozenLake-v1"))

    for bound in QLearning(create_env, gamma=0.5, n_envs=2).bounds(10**10).values():
        assert not bound.applies and "n_envs=2" in bound.reason


def test_bound_is_infinite_while_the_stepsizes_are_large():
    bound = TDLambda(GARNET, gamma=0.9).bounds(1000)["instance"]
    assert bound.applies and np.isinf(bound.value) and not bound.informative
    assert "stepsizes are too large" in bound.reason


@pytest.mark.parametrize(
    ("agent", "phrase"),
    [
        (QLearning(GARNET, stepsize=0.1), "smaller stepsize"),
        (QLearning(GARNET, sampling="iid"), 'sampling="trajectory"'),
        (QLearning(sa_rl.envs.garnet(130, 4, 3)), "520 entries"),
        (TDLambda(GARNET, stepsize=sa_rl.PerVisit(3, 30, 1)), "known bound"),
        (NStepTD(GARNET, features=FEATURES, stepsize=sa_rl.PerVisit(1, 99, 1)), "all weights"),
        (Federated(QLearning(GARNET), 2, averaging="importance"), 'averaging="equal"'),
        (Federated(QLearning(GARNET), behaviors=[POLICY, POLICY[::-1]]), "one behavior"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_failed_condition_is_named(agent, phrase):
    bound = agent.bounds(10**6)["instance"]
    assert not bound.applies and phrase in bound.reason


def test_planned_steps_reach_the_target_under_the_planned_stepsize():
    agent = QLearning(GARNET, gamma=0.9)
    budget = BOUNDS["instance"].suggest_stepsize(agent.operator, 0.001, 0.05, agent.start)
    assert agent.variant(stepsize=budget.stepsize).bounds(budget.steps)["instance"].value <= 0.001


def project_large_weights(agent):
    """Return the values after an adjustment of weights of 1e6, at the first projection step."""
    learners = agent.run_state.learners
    learners.steps[:] = FIRST_PROJECTION
    learners.get_learner(0, 0).estimate.read[:] = 1e6
    for adjustment in agent.run_state.adjustments:
        adjustment.adjust_run(0)
    return agent.values


@pytest.mark.parametrize("features", [None, FEATURES], ids=["table", "features"])
def test_projection_moves_outlying_values_to_the_boundary(features):
    agent = TDLambda(GARNET, gamma=0.9, features=features)
    margin = agent.run_state.projector.projection.compute_margin(project_large_weights(agent))
    assert margin == pytest.approx(0.0, abs=1e-6)


def test_projection_runs_during_learning_and_leaves_ordinary_runs_unchanged():
    agent = TDLambda(GARNET, gamma=0.9, n_runs=8, seed=0)
    unprojected, disturbed = agent.variant(), agent.variant().learn(FIRST_PROJECTION - 1)
    unprojected.run_state.adjustments.clear()
    assert np.array_equal(agent.learn(10**5).all_values, unprojected.learn(10**5).all_values)
    disturbed.run_state.learners.get_learner(0, 0).estimate.read[:] = 1e6
    assert disturbed.learn(1).errors().max() < 10


def test_projection_does_not_hide_an_unstable_method():
    # The target policy takes a rare action whose feature is twice that of the common one.
    model = sa_rl.FiniteMDP.from_arrays(np.ones((1, 2, 1)), np.ones((1, 2)), "sas")
    settings = {"policy": [[0.0, 1.0]], "behavior": [[0.99, 0.01]], "features": [[1.0], [2.0]]}
    agent = Retrace(model, gamma=0.9, n=1, **settings)
    assert not agent.operator.stability.stable
    assert project_large_weights(agent).min() == 1e6
    assert not agent.bounds(10**9)["instance"].applies


def test_only_the_default_stepsize_projects_also_after_loading(tmp_path):
    agent = TDLambda(GARNET, gamma=0.9)
    agent.save(tmp_path / "agent.npz")
    assert project_large_weights(TDLambda.load(tmp_path / "agent.npz", GARNET)).max() < 12
    assert project_large_weights(agent.variant(stepsize=sa_rl.PerVisit(3, 30, 1))).min() == 1e6


def test_agents_saved_by_earlier_releases_do_not_project():
    path = Path(__file__).parents[1] / "released" / "0.3.0" / "agents" / "trace.npz"
    assert not sa_rl.agents.Agent.load(path).resolved.config.projects
