"""Plans, forecasts and bounds, compared with the measured errors of trained agents."""

import json
import runpy
from pathlib import Path

import numpy as np
import pytest

import sa_rl
from sa_rl.agents import NStepTD, QLearning, TDLambda

MDP = sa_rl.envs.garnet(10, 4, 3, seed=1)
FEATURES = np.column_stack([np.ones(40), np.random.default_rng(0).normal(size=(40, 2))])


def measure_rms_error(agent, steps):
    return np.sqrt(np.mean(agent.learn(int(steps), log_at=[]).errors() ** 2))


@pytest.fixture(scope="module")
def agent():
    return QLearning(MDP, gamma=0.8, n_runs=48, seed=0)


@pytest.fixture(scope="module")
def plan(agent):
    return sa_rl.plan(agent, epsilon=0.02)


def test_planned_stepsize_reaches_the_target_error(agent, plan):
    assert agent.num_timesteps == 0 and plan.best is None
    planned_agent = agent.variant(stepsize=plan.forecast.stepsize)
    assert measure_rms_error(planned_agent, plan.forecast.steps) == pytest.approx(0.02, rel=0.25)
    assert planned_agent.forecast() <= 0.02 <= agent.forecast(plan.forecast.steps)


def test_bounds_reach_the_target_at_the_planned_step_count(agent, plan):
    assert plan.guaranteed.kind == "instance"
    assert plan.bounds["tail"].steps == np.inf and "independent" in plan.bounds["tail"].reason
    for budget in (plan.guaranteed, plan.bounds["lyapunov"]):
        bound = agent.variant(stepsize=budget.stepsize).bounds([budget.steps / 1.3, budget.steps])
        assert bound[budget.kind].value[1] <= 0.02 < bound[budget.kind].value[0]


def test_plan_converts_to_json_and_text(plan):
    fields = json.loads(json.dumps(plan.to_dict(), allow_nan=False))
    assert fields["guaranteed"]["stepsize"]["rule"] == "PerVisit"
    assert fields["bounds"]["tail"]["steps"] is None
    assert f"Guaranteed {plan.guaranteed.steps:.3g} steps" in " ".join(str(plan).split())


def test_best_n_by_forecast_has_a_lower_measured_error():
    """On a cycle with one reward, a larger n propagates the reward in fewer steps."""
    states = np.arange(12)
    cycle = np.roll(np.eye(12), 1, axis=1)[:, None, :].repeat(4, axis=1)
    agent = NStepTD(
        sa_rl.FiniteMDP.from_arrays(cycle, np.outer(states == 0, np.ones(4)), layout="sas"),
        gamma=0.95,
        n_runs=4,
        seed=0,
    )
    plan = sa_rl.plan(agent, epsilon=0.01)
    assert [setting.value for setting in plan.settings] == [1, 2, 4, 8, 16]
    assert plan.best.value > 1 and f"Best by forecast: n={plan.best.value}" in str(plan)
    errors = [
        measure_rms_error(
            agent.variant(n=s.value, stepsize=s.forecast.stepsize), plan.best.forecast.steps
        )
        for s in (plan.best, plan.settings[0])
    ]
    assert errors[0] < errors[1] / 2


def test_adaptive_behavior_raises_not_applicable():
    with pytest.raises(sa_rl.NotApplicable, match="fixed behavior"):
        sa_rl.plan(QLearning(MDP, behavior=sa_rl.EpsilonGreedy(0.1)), 0.1)


def test_invalid_epsilon_raises_value_error():
    with pytest.raises(ValueError, match="epsilon"):
        sa_rl.plan(QLearning(MDP), 0)


def test_model_instead_of_agent_raises_type_error():
    with pytest.raises(TypeError, match="takes an agent"):
        sa_rl.plan(MDP, 0.1)


@pytest.mark.parametrize(
    ("agent_class", "options"),
    [
        (TDLambda, {}),
        (NStepTD, {"n": 3, "sampling": "iid"}),
        (NStepTD, {"polyak": True}),
        (QLearning, {"stepsize": 0.01}),
        (QLearning, {"features": FEATURES, "restart": True, "target_every": 10_000}),
    ],
    ids=["trace", "independent windows", "average", "constant", "rounds"],
)
def test_forecast_is_within_25_percent_of_the_measured_error(agent_class, options):
    agent = agent_class(MDP, gamma=0.8, n_runs=60, seed=0, **options)
    assert agent.forecast(300_000) == pytest.approx(measure_rms_error(agent, 300_000), rel=0.25)


def test_inapplicable_visit_bound_suggests_a_valid_stepsize():
    agent = QLearning(MDP, gamma=0.9, stepsize=sa_rl.Polynomial(20, 20))
    for bound in (agent.bounds(10**6), agent.variant(stepsize=1.5).bounds(10**6)):
        assert not bound["visit"].applies and "PerVisit(20, 20, 1)" in bound["visit"].reason
    assert agent.variant(sampling="synchronous").bounds(10**6)["visit"].informative


def test_visit_bound_at_one_step_is_independent_of_other_requested_steps():
    agent, steps = QLearning(MDP, gamma=0.9), [0, 50, 10**4, 3 * 10**5, 10**7, 10**18]
    bound = agent.bounds(steps)["visit"]
    assert bound.value.tolist() == [agent.bounds(k)["visit"].value for k in steps]
    assert bound.value[0] == agent.errors()[0] and bound.value[-1] < 1e-6
    assert bound.informative[[0, 1, 4]].tolist() == [False, False, True]


def test_bound_ratios_script_meets_its_targets(capsys):
    script = runpy.run_path(str(Path(__file__).parents[2] / "experiments" / "bound_ratios.py"))
    script["main"](["--runs", "16", "--steps", "1e6", "--only", "| Q-learning | 10×3"])
    cells = capsys.readouterr().out.splitlines()[-1].split("|")
    forecast, certificate, best = map(float, cells[4:7])
    assert 0.75 < forecast < 1.25 and 1 < certificate < 8 and 1 < best < 150
