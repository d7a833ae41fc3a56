import numpy as np
import pytest
from scipy import sparse

from sa_rl import FiniteMDP, solve

# Forest management, as P[action, state, next state] and R[state, action].
P = np.array([[[0.1, 0.9, 0], [0.1, 0, 0.9], [0.1, 0, 0.9]], [[1, 0, 0]] * 3])
R = np.array([[0, 0], [0, 1], [4, 2]], dtype=float)
SAS = P.transpose(1, 0, 2)
PER_TRANSITION = np.repeat(R.T[:, :, None], 3, axis=2)
REVERSED_PAIRS = {"s_indices": [2, 2, 1, 1, 0, 0], "a_indices": [1, 0, 1, 0, 1, 0]}


@pytest.mark.parametrize(
    ("transitions", "rewards", "options"),
    [
        (P, R, {}),
        (SAS, R, {}),
        (P.tolist(), R.tolist(), {"layout": "ass"}),
        (P, PER_TRANSITION, {}),
        (SAS, PER_TRANSITION.transpose(1, 0, 2), {"layout": "sas"}),
        ([sparse.csr_matrix(x) for x in P], sparse.csr_matrix(R), {}),
        ([sparse.csr_array(x) for x in P], [sparse.csr_array(x) for x in PER_TRANSITION], {}),
        (sparse.coo_array(SAS), R, {}),
        (sparse.csr_array(SAS.reshape(6, 3)), R.ravel(), {"layout": "sas"}),
        (sparse.csr_array(P.reshape(6, 3)), R, {"layout": "ass"}),
        (sparse.csr_array(SAS.reshape(6, 3)[::-1]), R.ravel()[::-1], REVERSED_PAIRS),
    ],
)
def test_every_array_layout_gives_the_same_values(transitions, rewards, options):
    mdp = FiniteMDP.from_arrays(transitions, rewards, **options)
    assert solve(mdp, 0.9).v == pytest.approx([26.244, 29.484, 33.484])


def test_state_rewards_apply_to_every_action():
    assert FiniteMDP.from_arrays(P, [1, 2, 3]).mean_reward == pytest.approx([1, 1, 2, 2, 3, 3])


@pytest.mark.parametrize(
    ("transitions", "rewards", "layout", "message"),
    [
        (np.full((2, 2, 2), 0.5), np.ones((2, 2)), None, "ambiguous"),
        (P, R, "sas", "does not fit"),
        (P, R, "ssa", "not a layout"),
        (P, R.T, None, r"must be \(3, 2\)"),
        (P * 0.8, R, None, "state 0, action 0 sum to 0.8"),
        (P, np.where(R == 4, np.nan, R), None, "state 2, action 0 is nan"),
    ],
)
def test_invalid_arrays_raise_value_error(transitions, rewards, layout, message):
    with pytest.raises(ValueError, match=message):
        FiniteMDP.from_arrays(transitions, rewards, layout)


def test_negative_infinite_reward_marks_an_illegal_action():
    transitions = [[(0.5, 0.5), (0, 1)], [(0, 1), (0.5, 0.5)]]
    mdp = FiniteMDP.from_arrays(transitions, [[5, 10], [-1, -np.inf]], "sas")
    assert mdp.legal.tolist() == [[True, True], [True, False]]
    assert solve(mdp, 0.95).v == pytest.approx([(5 - 0.475 * 20) / 0.525, -20])


def test_absorbing_state_with_zero_reward_is_terminal():
    mdp = FiniteMDP.from_arrays([[[0, 1, 0], [0, 0, 1], [0, 0, 1]]], [1, 1, 0])
    assert mdp.terminated.tolist() == [False, True, True]
    assert mdp.start.tolist() == [0.5, 0.5, 0]
