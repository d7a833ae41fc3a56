"""The accessors of the estimate, and the stacking of learners."""

import gc
import weakref

import numpy as np
import pytest

import sa_rl
from sa_rl._jit import compile_cached
from sa_rl.agents import QLearning
from sa_rl.engine.update.estimate import compute_stepsize, create_estimate, expected
from sa_rl.sa.stepsizes import Polynomial


@compile_cached
def compute_expected_values(estimate, float64_policy, float32_policy, fortran_policy):
    return (
        expected(estimate, float64_policy, 1),
        expected(estimate, float32_policy, 1),
        expected(estimate, fortran_policy, 1),
    )


def test_expected_accepts_a_policy_of_any_dtype_and_layout():
    estimate = create_estimate(np.arange(6.0), Polynomial(1), n_actions=3)
    policy = np.array([[1, 0, 0], [0.25, 0.25, 0.5]])
    policies = policy, policy.astype(np.float32), np.asfortranarray(policy)
    assert compute_expected_values(estimate, *policies) == (4.25,) * 3


@pytest.mark.parametrize("z", [0, 0.5, 0.6, 0.75, 1])
def test_stepsize_matches_the_documented_formula(z):
    assert compute_stepsize((2.0, 3.0, z), 11.0) == pytest.approx(2 / 14**z, rel=1e-15)


def test_learners_keep_no_reference_to_a_stacked_read_only_table():
    learners = QLearning(sa_rl.envs.garnet(10, 4, 3, seed=1)).run_state.learners
    table = np.zeros(3)
    table.flags.writeable = False
    learners.stack_templates([(table,)])
    reference, table = weakref.ref(table), None
    gc.collect()
    assert reference() is None
