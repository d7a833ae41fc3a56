"""Logging skips an analysis that does not apply, and propagates any other exception."""

from dataclasses import dataclass

import pytest

import sa_rl
from sa_rl.agents import Agent, NStepTD, QLearning
from sa_rl.envs import SpacesOnly

GARNET = sa_rl.envs.garnet(5, 2, 2, seed=0)


@pytest.mark.parametrize("error_type", [ValueError, ZeroDivisionError])
def test_unexpected_exception_in_an_analysis_propagates(error_type):
    def raise_error(*arguments, **keywords):
        raise error_type("unexpected")

    agent = QLearning(GARNET, gamma=0.5)
    agent.analysis.compute_bounds = raise_error
    with pytest.raises(error_type, match="unexpected"):
        agent.report()


def test_reward_outside_the_declared_range_skips_the_certificate():
    dataset = sa_rl.Transitions([0, 0], [0, 1], [0.0, 2.0], [0, 0], [True, True])
    agent = QLearning(SpacesOnly(1, 2), gamma=0.5, reward_range=(0, 1)).learn_from(dataset)
    assert "paid 2.0, outside" in agent.report()


def test_unbounded_optimal_value_is_skipped_with_its_reason():
    mdp = sa_rl.FiniteMDP.from_function(
        lambda state, action: [(1.0, 0, 1.0, action == 1)], start=0, actions=2
    )
    assert "unbounded" in QLearning(mdp, gamma=1).report()


def test_plan_lists_a_rejected_setting_and_propagates_other_errors():
    @dataclass(frozen=True)
    class ShortWindowTD(NStepTD.algorithm_type):
        def __post_init__(self):
            if self.n > 1:
                raise ValueError(f"n must be 1, got n={self.n}.")

    @dataclass(frozen=True)
    class FaultyTD(NStepTD.algorithm_type):
        def rule(self, task, estimate):
            if self.n > 1:
                raise ValueError("unexpected")
            return super().rule(task, estimate)

    plan = sa_rl.plan(Agent(GARNET, ShortWindowTD(n=1), gamma=0.5), 0.5)
    assert plan.settings[1].forecast.reason == "n must be 1, got n=2."
    with pytest.raises(ValueError, match="unexpected"):
        sa_rl.plan(Agent(GARNET, FaultyTD(n=1), gamma=0.5), 0.5)
