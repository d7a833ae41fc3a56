"""Robust average rewards where the bias is 0, so that it gives no scale for rounding errors."""

from dataclasses import replace

import numpy as np
import pytest

import sa_rl
from sa_rl import FiniteMDP
from sa_rl.agents import RobustAverageTD

CYCLE = FiniteMDP.from_arrays([[[0.0, 1.0]], [[1.0, 0.0]]], [[0.1], [0.1]], layout="sas")


@pytest.mark.parametrize("set_type", [sa_rl.Contamination, sa_rl.TotalVariation, sa_rl.ChiSquare])
@pytest.mark.parametrize("radius", [0.1, 0.3, 0.5, 0.7])
def test_constant_reward_is_the_robust_gain(set_type, radius):
    garnet = sa_rl.envs.garnet(6, 2, 6)
    uncertainty = set_type(radius)
    for mdp in CYCLE, replace(garnet, reward=np.full_like(garnet.reward, -1e6 / 3)):
        for solution in (
            sa_rl.solve_average(mdp, uncertainty=uncertainty),
            sa_rl.evaluate_average(mdp, [0] * mdp.n_states, uncertainty=uncertainty),
        ):
            assert solution.gain == pytest.approx(mdp.reward[0], rel=1e-12)
            np.testing.assert_allclose(solution.bias / solution.gain, 0, atol=1e-12)


@pytest.mark.parametrize("radius", [0.1, 0.3, 0.5, 0.7])
def test_robust_average_td_has_bounds_and_errors(radius):
    agent = RobustAverageTD(CYCLE, uncertainty=sa_rl.Contamination(radius))
    assert not any("still changed" in bound.reason for bound in agent.bounds(1000).values())
    np.testing.assert_allclose(agent.errors(), 0, atol=1e-12)
