"""Small problems on which a run differs most from the analyzed recursion."""

import numpy as np
import pytest

import sa_rl
from sa_rl.agents import AverageTDLambda, NStepTD, QLearning, RobustTD
from sa_rl.envs import garnet
from sa_rl.training.validity import DATA_DEPENDENT_STOP_REASON


def build_mdp(*rows, **keywords):
    return sa_rl.FiniteMDP.from_outcomes(*zip(*rows, strict=True), **keywords)


def compute_rms_error(agent):
    return np.sqrt(np.mean(agent.errors() ** 2))


COIN = build_mdp((0, 0, 0.5, 0, 1.0, False), (0, 0, 0.5, 0, -1.0, True))
RARE_TERMINATION = build_mdp((0, 0, 0.999, 0, 1.0, False), (0, 0, 0.001, 0, 1.0, True))
TRANSIENT_START = build_mdp(
    (0, 0, 1.0, 1, 1000.0, False),
    *((state, 0, 0.5, next_state, 0.0, False) for state in (1, 2) for next_state in (1, 2)),
    start=0,
)


@pytest.mark.parametrize(
    "build_agent",
    [
        lambda **options: NStepTD(COIN, n=2, **options),
        lambda **options: sa_rl.Federated(NStepTD(COIN, n=2, **options), n_agents=2, sync_every=1),
        lambda **options: RobustTD(COIN, uncertainty=sa_rl.TotalVariation(0.0), **options),
    ],
    ids=["window", "federation", "multilevel"],
)
def test_bounds_cover_an_early_update(build_agent):
    agent = build_agent(gamma=0.5, sampling="iid", stepsize=0.5, n_runs=200, seed=0)
    agent = agent.variant(initial=agent.operator.fixed_point).learn(1)
    bounds = agent.bounds()
    assert 0 < compute_rms_error(agent) <= bounds["lyapunov"].value < np.inf
    assert agent.errors().max() <= min(bounds["tail"].value, bounds["visit"].value)


def test_average_td_with_a_transient_state_has_no_bound():
    agent = AverageTDLambda(TRANSIENT_START, lam=0.5, stepsize=1e-3)
    bound = agent.bounds(1000)["lyapunov"]
    assert not bound.applies
    assert "transient states" in bound.reason
    bound = agent.variant(features=np.array([[1e3], [0.0], [1.0]])).bounds(1000)["lyapunov"]
    assert not bound.applies
    assert "state 0" in bound.reason


def test_bounds_cover_the_rounding_error_of_a_run():
    agent = NStepTD(build_mdp((0, 0, 1.0, 0, 1.0, False)), gamma=0.5, stepsize=0.01).learn(100_000)
    bounds = agent.bounds()
    assert 0 < agent.errors()[0] <= min(bound.value for bound in bounds.values())
    assert bounds["lyapunov"].value < 1e-7


def test_data_dependent_stop_makes_bounds_inapplicable(tmp_path):
    agent = NStepTD(RARE_TERMINATION, gamma=0.5, stepsize=0.3, n_runs=20, seed=0).learn(episodes=3)
    # Every run stops at the rare outcome, which is unlikely at any fixed step.
    assert compute_rms_error(agent) > agent.bounds(agent.num_timesteps)["lyapunov"].value
    assert f"Does not apply. {DATA_DEPENDENT_STOP_REASON}" in " ".join(agent.report().split())
    agent.save(tmp_path / "agent.npz")
    callback_agent = agent.variant().learn(1000, callback=lambda _: False)
    for stopped_agent in agent, NStepTD.load(tmp_path / "agent.npz"), callback_agent:
        assert not any(bound.applies for bound in stopped_agent.bounds().values())
    assert agent.variant().learn(1000).bounds()["lyapunov"].applies


def test_synchronous_target_network_matches_the_analyzed_rounds():
    # With one successor, a sweep equals the mean update.
    mdp = garnet(3, 2, 1, seed=1)
    settings = {"features": np.eye(6), "restart": True, "target_every": 28}
    stepsize = sa_rl.Polynomial(2, 10)
    agent = QLearning(mdp, gamma=0.5, sampling="synchronous", stepsize=stepsize, **settings)
    assert agent.operator.rounds.length == 5
    expected = agent.operator.iterate(np.zeros(6), stepsize, 16)
    np.testing.assert_allclose(agent.learn(16 * 6).weights, expected, atol=1e-12)


def test_single_state_span_bound_is_not_nan():
    agent = AverageTDLambda(build_mdp((0, 0, 1.0, 0, 1.0, False)), stepsize=1.5)
    assert agent.bounds(10_000)["lyapunov"].value >= 0


def test_equal_rewards_leave_the_visit_bound_informative():
    agent = QLearning(build_mdp((0, 0, 1.0, 1, 1.0), (1, 0, 1.0, 0, 1.0)), gamma=0.9)
    bound = agent.bounds(10**6)["visit"]
    assert bound.informative and bound.value < 0.01
    assert "too rarely" not in agent.bounds(1)["visit"].reason
