from collections import defaultdict

import numpy as np
import pytest

from sa_rl.bounds.transition_counts import TransitionCounts


def draw_batch(size, n_states=30, n_actions=3, seed=0):
    rng = np.random.default_rng(seed)
    pairs, successors = (
        rng.integers(n_states * n_actions, size=size),
        rng.integers(n_states, size=size),
    )
    return pairs, successors, rng.normal(size=size), rng.random(size) < 0.2


def test_rows_match_a_dictionary():
    batch = draw_batch(20_000)
    transition_counts = TransitionCounts(30, 3)
    transition_counts.add(*batch)
    expected = defaultdict(list)
    for pair, successor, reward, terminated in zip(*batch, strict=True):
        expected[pair, successor, terminated].append(reward)
    rows = [
        (*key, len(rewards), sum(rewards), min(rewards), max(rewards))
        for key, rewards in sorted(expected.items())
    ]
    np.testing.assert_allclose(
        np.column_stack(list(transition_counts.to_arrays().values())), rows, atol=1e-12
    )
    assert transition_counts.samples == 20_000


def test_table_larger_than_the_cache_matches_numpy():
    pairs, successors, rewards, terminated = batch = draw_batch(300_000, 200, 2)
    transition_counts = TransitionCounts(200, 2)
    transition_counts.add(*batch)
    _, row, counts = np.unique(
        (pairs * 200 + successors) * 2 + terminated, return_inverse=True, return_counts=True
    )
    assert np.array_equal(transition_counts.to_arrays()["counts"], counts)
    assert np.array_equal(transition_counts.to_arrays()["reward_sum"], np.bincount(row, rewards))


def test_rows_are_bitwise_equal_across_batching_and_round_trips():
    batch = draw_batch(5000)
    single_batch, many_batches = TransitionCounts(30, 3), TransitionCounts(30, 3)
    single_batch.add(*batch)
    for start in range(0, 5000, 700):
        many_batches.add(*(column[start : start + 700] for column in batch))
        many_batches = TransitionCounts.from_arrays(30, 3, many_batches.to_arrays())
    np.testing.assert_equal(many_batches.to_arrays(), single_batch.to_arrays())


def test_continuous_rewards_add_no_rows():
    transition_counts = TransitionCounts(2, 2)
    for seed in range(5):
        transition_counts.add(*draw_batch(10_000, 2, 2, seed))
    assert len(transition_counts) == 4 * 2 * 2


def test_counts_are_equivalent_to_repeated_transitions():
    counted, repeated = TransitionCounts(2, 1), TransitionCounts(2, 1)
    counted.add([0, 1, 1], [1, 0, 1], [0.5, 2.0, 9.0], [False, True, False], counts=[3, 1, 0])
    repeated.add([0, 0, 0, 1], [1, 1, 1, 0], [0.5, 0.5, 0.5, 2.0], [False, False, False, True])
    np.testing.assert_equal(counted.to_arrays(), repeated.to_arrays())


@pytest.mark.parametrize(
    ("pair", "successor", "reward", "count"),
    [
        (4, 0, 0, 1),
        (-1, 0, 0, 1),
        (0, 2, 0, 1),
        (0, 0, np.nan, 1),
        (0, 0, np.inf, 1),
        (0, 0, 0, -1),
    ],
)
def test_invalid_batch_raises_and_adds_nothing(pair, successor, reward, count):
    transition_counts = TransitionCounts(2, 2)
    with pytest.raises(ValueError, match="Transition 1"):
        transition_counts.add([0, pair], [0, successor], [0.0, reward], [False, False], [1, count])
    assert len(transition_counts) == 0


def test_malformed_input_raises_with_the_cause():
    with pytest.raises(ValueError, match="one length"):
        TransitionCounts(2, 2).add([0, 1], [0], [0.0], [False])
    with pytest.raises(TypeError, match="integers"):
        TransitionCounts(2, 2).add([0.5], [0], [0.0], [False])
    with pytest.raises(ValueError, match="lack pairs"):
        TransitionCounts.from_arrays(2, 2, {})
    with pytest.raises(ValueError, match="cannot index"):
        TransitionCounts(2**31, 2)
