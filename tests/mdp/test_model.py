import pickle

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from sa_rl import FiniteMDP, solve


def test_only_outcomes_with_equal_rewards_are_merged():
    mdp = FiniteMDP.from_outcomes(0, 0, [0.25, 0.5, 0.25], 0, [1, 2, 1])
    assert mdp.outcomes(0, 0) == [(0.5, 0, 1.0, False), (0.5, 0, 2.0, False)]
    assert mdp.continuation.toarray().tolist() == [[1.0]]
    assert mdp.probability.tolist() == [0.5, 0.5]


@pytest.mark.parametrize(
    ("probability", "reward", "message"),
    [
        ([0.4, 0.4], [0, 0], "sum to 0.8"),
        ([1.5, -0.5], [0, 0], "is -0.5"),
        ([np.nan, 1], [0, 0], "is nan"),
        ([np.inf, 1], [0, 0], "sum to inf"),
        ([0.5, 0.5], [0, np.nan], "reward .* is nan"),
        ([0, 0], [0, 3], "sum to 0,"),
    ],
)
def test_invalid_outcome_error_names_its_labels(probability, reward, message):
    columns = [0, 1, 1], [0, 1, 1], [1, *probability], [0, 0, 1], [0, *reward]
    with pytest.raises(ValueError, match=message) as error:
        FiniteMDP.from_outcomes(*columns, state_labels=["a", "b"], action_labels=["x", "y"])
    assert "state 'b', action 'y'" in str(error.value)


def test_rounded_thirds_are_rescaled():
    mdp = FiniteMDP.from_outcomes(0, 0, [0.333333] * 3, [0, 1, 2], 1)
    assert mdp.probability == pytest.approx([1 / 3] * 3, abs=1e-15)
    assert mdp.terminated.tolist() == [False, True, True]
    assert mdp.start.tolist() == [1, 0, 0]


def test_illegal_action_has_negative_infinite_value():
    mdp = FiniteMDP.from_outcomes([0, 1, 1], [0, 0, 1], 1, [0, 1, 1], [-1, 0, 1])
    assert solve(mdp, 0.9).q[0] == pytest.approx([-10, -np.inf])


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"start": 1}, "no legal action"),
        ({"start": [0.5, 0]}, "sum to 1"),
        ({"start": 7}, "not a state's index"),
        ({"n_states": 1}, "next state"),
        ({"time_limit": 0}, "time_limit"),
        ({"state_labels": ["a", "a"]}, "same label"),
        ({"n_states": 10**12}, "features="),
    ],
)
def test_invalid_option_raises_value_error(options, message):
    with pytest.raises(ValueError, match=message):
        FiniteMDP.from_outcomes(0, 0, 1, 1, 0, **options)


@settings(derandomize=True, deadline=None, max_examples=40)
@given(st.integers(0, 10**6))
def test_summaries_match_dense_sums(seed):
    rng = np.random.default_rng(seed)
    state, action, next_state = rng.integers([[6], [2], [6]], size=(3, rng.integers(1, 30)))
    pair, weight = state * 2 + action, rng.random(len(state))
    probability = weight / np.bincount(pair, weight)[pair]
    reward, terminated = rng.integers(2, size=len(state)), rng.random(len(state)) < 0.2
    mdp = FiniteMDP.from_outcomes(
        state,
        action,
        probability,
        next_state,
        reward,
        terminated,
        n_states=6,
        n_actions=2,
        start=state[0],
    )
    dense = np.zeros((12, 6))
    np.add.at(dense, (pair, next_state), probability * (~terminated & np.isin(next_state, state)))
    reach = np.linalg.matrix_power(np.eye(6) + dense.reshape(6, 2, 6).sum(axis=1), 6)

    assert mdp.continuation.toarray() == pytest.approx(dense)
    assert mdp.mean_reward == pytest.approx(np.bincount(pair, probability * reward, 12))
    assert mdp.reachable.tolist() == (reach[state[0]] > 0).tolist()
    assert len(mdp.reward) == len(
        set(zip(pair, next_state, reward, terminated & np.isin(next_state, state), strict=True))
    )
    assert "continuation" not in vars(pickle.loads(pickle.dumps(mdp)))
