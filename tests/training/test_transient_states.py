"""Episodes restart where states would be left permanently, and errors cover reachable states."""

from dataclasses import replace

import numpy as np
import pytest

import sa_rl
from sa_rl import FiniteMDP
from sa_rl.agents import Agent, AverageTDLambda, Federated, NStepTD, QLearning, RVIQLearning
from sa_rl.envs import MDPEnv
from sa_rl.sa.operator import NotApplicable

GOOD = (5 - 0.09 * 3) / (1 - 0.81 - 0.081)
PUMP_Q = np.array([GOOD, 8 - 9, 0.9 * GOOD - 3, -10])
"""At gamma = 0.9: (good, run), (worn, run), (worn, repair) and (broken, run)."""
NEVER_REPAIR, ALWAYS_REPAIR = np.array([0, 0, 0]), np.array([0, 1, 0])


def build_model(rows):
    """Return the model with `rows` of (state, action, probability, next state, reward)."""
    return FiniteMDP.from_outcomes(*zip(*rows, strict=True), n_actions=2, start=0)


def build_pump(broken_reward=-1.0):
    rows = [(0, 0, 0.9, 0, 5), (0, 0, 0.1, 1, 5), (1, 0, 1, 2, 8), (1, 1, 1, 0, -3)]
    return build_model([*rows, (2, 0, 1, 2, broken_reward)])


def compute_pump_error(agent):
    return np.abs(agent.values[agent.model.legal] - PUMP_Q).max()


@pytest.mark.parametrize(
    "options",
    [{}, {"behavior": sa_rl.EpsilonGreedy(0.2)}, {"sampling": "iid"}],
    ids=["uniform", "adaptive", "iid"],
)
def test_transient_states_are_learned(options):
    model = build_pump()
    agent = QLearning(model, gamma=0.9, seed=0, **options).learn(1_000_000, log_at=[])
    assert compute_pump_error(agent) < 0.5
    assert agent.errors(to="true")[0] == pytest.approx(compute_pump_error(agent))
    assert agent.model.time_limit is None


def test_planned_steps_reach_the_target_error():
    agent = QLearning(build_pump(), gamma=0.9, seed=0)
    budget = sa_rl.plan(agent, 1.0).guaranteed
    agent = agent.variant(stepsize=budget.stepsize).learn(int(budget.steps), log_at=[])
    assert compute_pump_error(agent) <= 1.0


def test_restart_counts_as_a_truncated_episode():
    agent = QLearning(build_pump(), gamma=0.9, seed=0).learn(episodes=50, log_at=[])
    assert agent.num_timesteps == 50 * agent.settings()["restart_limit"]


def test_saved_agent_resumes_with_its_restart_limit(tmp_path):
    agent = QLearning(build_pump(), gamma=0.9, seed=0).learn(1001, log_at=[])
    agent.save(tmp_path / "agent.npz")
    loaded = Agent.load(tmp_path / "agent.npz", env=build_pump())
    assert loaded.settings() == agent.settings()
    np.testing.assert_array_equal(*(each.learn(999, log_at=[]).values for each in (agent, loaded)))
    assert "restart_limit" not in loaded.variant(behavior=ALWAYS_REPAIR).settings()


def test_agent_saved_without_restarts_reports_its_real_error(request):
    directory = request.path.parents[1] / "released" / "0.3.0" / "agents"
    agent = Agent.load(directory / "transient-states.npz").learn(10_000, log_at=[])
    exact, legal = sa_rl.solve(agent.model, agent.gamma).q, agent.model.legal
    assert agent.errors()[0] == pytest.approx(np.abs(agent.values[legal] - exact[legal]).max())
    assert not any(bound.applies for bound in agent.bounds().values())
    assert "leaves it permanently" in agent.bounds()["visit"].reason


@pytest.mark.parametrize("is_live", [False, True], ids=["model", "live"])
def test_federation_restarts_when_one_behavior_is_absorbed(is_live):
    model = build_pump()
    agent = Federated(
        QLearning(model, gamma=0.9, seed=0),
        behaviors=[NEVER_REPAIR, ALWAYS_REPAIR],
        envs=[MDPEnv(model), MDPEnv(model)] if is_live else None,
        sync_every=10,
    ).learn(30_000, log_at=[])
    assert compute_pump_error(agent) < 2
    assert agent.errors()[0] == pytest.approx(compute_pump_error(agent))


def test_recurrent_and_time_limited_models_get_no_restart_limit():
    agents = [
        NStepTD(build_pump(), policy=ALWAYS_REPAIR),
        QLearning(replace(build_pump(), time_limit=50)),
        QLearning(build_pump(), sampling="synchronous"),
    ]
    assert not any("restart_limit" in agent.settings() for agent in agents)


def test_restart_limit_spans_a_long_corridor():
    states = np.arange(100_000)
    successors = np.minimum(states + 1, states[-1])
    model = FiniteMDP.from_outcomes(states, 0, 1.0, successors, 1.0, start=0)
    assert len(states) <= NStepTD(model).settings()["restart_limit"] <= 4 * len(states)


def test_restart_limit_allows_diffusion_to_the_absorbing_state():
    size = 400
    rows = [(s, 0, 0.5, max(s + move, 0), 0) for s in range(size) for move in (-1, 1)]
    model = build_model([*rows, (size, 0, 1, size, 1)])
    assert size**2 / 8 <= NStepTD(model).settings()["restart_limit"] <= 8 * size**2


@pytest.mark.parametrize("features", [None, np.eye(6)], ids=["table", "one-hot"])
def test_errors_include_states_that_only_an_untried_action_reaches(features):
    rows = [(0, 0, 1, 0, 1), (0, 1, 1, 1, 0), (1, 0, 1, 2, 0), (2, 0, 1, 2, 7)]
    agent = QLearning(build_model(rows), gamma=0.5, behavior=np.zeros(3, int), features=features)
    for target in "fixed_point", "true":
        assert agent.errors(to=target)[0] == pytest.approx(14)
    assert not any(bound.applies for bound in agent.bounds(1000).values())
    with pytest.raises(NotApplicable, match="never takes that action"):
        _ = agent.operator.drifts


def test_linear_errors_include_extrapolation_beyond_the_time_limit():
    line = replace(build_model([(0, 0, 1, 1, 1), (1, 0, 1, 1, 0)]), time_limit=1)
    agent = NStepTD(line, gamma=0.05, features=np.array([[1.0], [10.0]]))
    assert agent.errors()[0] == pytest.approx(10 / (1 - 0.05 * 10))


def test_restarts_keep_on_policy_linear_td_stable():
    model, features = build_model([(0, 0, 1, 1, 1), (1, 0, 1, 1, 1)]), np.array([[1.0], [10.0]])
    assert not NStepTD(replace(model, time_limit=4), features=features).operator.stability.stable
    assert NStepTD(model, features=features).operator.stability.stable


@pytest.mark.parametrize("agent_class", [RVIQLearning, AverageTDLambda])
def test_restarts_do_not_bias_the_gain(agent_class):
    agent = agent_class(build_pump(broken_reward=6.0), seed=0).learn(1_000_000, log_at=[])
    assert "restart_limit" in agent.settings()
    assert agent.gain == pytest.approx(6, abs=0.1)
    assert agent.errors()[0] < 2


def test_linear_average_reward_agent_keeps_the_stationary_distribution():
    agent = AverageTDLambda(build_pump(), features=np.eye(3))
    assert "restart_limit" not in agent.settings()
    # Under the uniform policy, the relative values are 127, 67 and 0.
    assert agent.errors()[0] == agent.errors(to="true")[0] == pytest.approx(127)
    assert not any(bound.applies for bound in agent.bounds(1000).values())


def test_state_dependent_optimal_gain_raises_value_error():
    with pytest.raises(ValueError, match="multichain"):
        RVIQLearning(build_pump())
