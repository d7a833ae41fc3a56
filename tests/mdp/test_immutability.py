"""Models, feature recipes and uncertainty sets hold validated, read-only copies."""

import copy
import pickle
from dataclasses import replace

import numpy as np
import pytest
from gymnasium.spaces import Box

import sa_rl
from sa_rl import FiniteMDP

FIELDS = "offsets", "probability", "next_state", "reward", "terminated", "start"
PROPERTIES = "legal", "can_act", "terminal", "outcome_pair", "mean_reward", "reachable"


def create_arguments():
    """Return the constructor arguments of two alternating states, with the rewards 1 and 2."""
    return {
        "n_states": 2,
        "n_actions": 1,
        "offsets": np.array([0, 1, 2]),
        "probability": np.ones(2),
        "next_state": np.array([1, 0], np.int32),
        "reward": np.array([1.0, 2.0]),
        "terminated": np.zeros(2, bool),
        "start": np.array([1.0, 0.0]),
        "state_labels": ["left", "right"],
    }


def reload_model(mdp, path):
    mdp.save(path)
    return sa_rl.load_mdp(path)


@pytest.mark.parametrize("terminates", [False, True])
def test_arrays_are_read_only_however_the_model_was_obtained(tmp_path, terminates):
    original = FiniteMDP(**create_arguments() | {"terminated": [False, terminates]})
    for mdp in (
        original,
        replace(original, reward=2 * original.reward),
        copy.deepcopy(original),
        pickle.loads(pickle.dumps(original)),
        reload_model(original, tmp_path / "model.npz"),
        reload_model(original, tmp_path / "model.csv"),
    ):
        arrays = [getattr(mdp, name) for name in FIELDS + PROPERTIES]
        arrays += [mdp.continuation.data, mdp.continuation.indices, mdp.continuation.indptr]
        assert not any(array.flags.writeable for array in arrays)
        assert mdp.state_labels == ("left", "right")


def test_editing_the_arguments_does_not_change_the_model():
    arguments = create_arguments()
    read_only_view = np.broadcast_to(arguments["reward"], 2)
    mdp = FiniteMDP(**arguments | {"reward": read_only_view})
    for name in FIELDS:
        arguments[name][...] = 7
    arguments["state_labels"].reverse()
    assert sa_rl.solve(mdp, 0.5).start_value == pytest.approx((1 + 0.5 * 2) / (1 - 0.25))
    assert mdp.state_labels == ("left", "right")


def test_replace_shares_unchanged_arrays_and_recomputes_cached_ones():
    mdp = FiniteMDP(**create_arguments())
    np.testing.assert_array_equal(mdp.mean_reward, [1, 2])
    doubled = replace(mdp, reward=2 * mdp.reward)
    assert np.shares_memory(doubled.probability, mdp.probability)
    np.testing.assert_array_equal(doubled.mean_reward, [2, 4])


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"next_state": [1, 2]}, r"next_state\[1\] is 2"),
        ({"next_state": [-1, 0]}, r"next_state\[0\] is -1"),
        ({"next_state": [1, 2**32]}, r"next_state\[1\] is 4294967296"),
        ({"offsets": [0, 10**9, 2]}, r"offsets\[2\] is 2"),
        ({"offsets": [0, 1, 3]}, "offsets must run from 0 to 2"),
        ({"n_actions": 2}, "offsets must hold 5 integers"),
        ({"reward": [1.0]}, "equal length"),
        ({"reward": [1.0, np.nan]}, r"reward\[1\] is nan"),
        ({"probability": [1.0, -1.0]}, r"probability\[1\] is -1"),
        ({"probability": [1.0, 0.5]}, "state 'right', action 0 sum to 0.5"),
        ({"start": [1.0, 0.0, 0.0]}, "start must be"),
        ({"state_labels": ["left"]}, "state_labels must have 2 labels"),
    ],
)
def test_invalid_constructor_argument_raises_value_error(changes, message):
    with pytest.raises(ValueError, match=message):
        FiniteMDP(**create_arguments() | changes)


def test_constructor_terminates_outcomes_that_enter_a_state_without_actions():
    mdp = FiniteMDP(2, 1, [0, 1, 1], [1.0], [1], [3.0], [False], [1.0, 0.0])
    assert mdp.outcomes(0, 0) == [(1.0, 1, 3.0, True)]


@pytest.mark.parametrize(
    ("key", "values"),
    [
        ("offsets", [0, 2**63 - 1, -2, 3]),  # Its differences overflow to positive counts.
        ("offsets", [0.0, 1.0, 2.0, 3.0]),
        ("offsets", 3),
        ("next_state", [0, 1, 10**9]),
        ("start", [1.0]),
    ],
)
def test_damaged_model_file_raises_value_error(tmp_path, key, values):
    path = tmp_path / "model.npz"
    sa_rl.envs.garnet(3, 1, 1).save(path)
    np.savez(path, **dict(np.load(path)) | {key: values})
    with pytest.raises(ValueError, match="damaged"):
        sa_rl.load_mdp(path)


def test_feature_recipes_and_uncertainty_sets_copy_their_arrays():
    groups, limits, distance = np.array([0, 0, 1]), [1.0], 1 - np.eye(2)
    aggregation, ball = sa_rl.StateAggregation(groups), sa_rl.Wasserstein(0.1, distance)
    tiles = sa_rl.TileCoding(1, 4, low=[0.0], high=limits)
    groups[0], limits[0], distance[0, 1] = 1, 100.0, 5.0
    np.testing.assert_array_equal(aggregation.build_matrix(3).toarray(), [[1, 0], [1, 0], [0, 1]])
    assert tiles.build_encoder(Box(-9, 9, (1,))).encode([0.9])[0].tolist() == [3]
    assert ball.distance[0, 1] == 1
    assert not copy.deepcopy(aggregation).groups.flags.writeable
    assert not copy.deepcopy(ball).distance.flags.writeable


def test_random_features_reject_a_stateful_seed():
    with pytest.raises(TypeError, match="seed"):
        sa_rl.RandomFeatures(4, seed=np.random.default_rng(0))


def test_solution_does_not_alias_the_evaluated_policy():
    policy = np.ones((2, 1))
    solution = sa_rl.evaluate(FiniteMDP(**create_arguments()), policy, 0.5)
    assert not np.shares_memory(solution.policy, policy)
