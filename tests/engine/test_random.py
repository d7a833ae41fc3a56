"""The random streams, and the behavior policies that draw from them."""

import numpy as np
import pytest
from scipy import stats

from sa_rl.engine.update import exploration
from sa_rl.engine.update.estimate import create_estimate
from sa_rl.engine.update.random import generate_bits, generate_stream_keys
from sa_rl.sa.stepsizes import Polynomial

SOFTMAX_WEIGHTS = np.exp([2.0, 4.0, -np.inf, 4.0])


def test_generator_matches_reference_splitmix64():
    state, expected = 1234567, []
    for _ in range(4):
        state = bits = (state + 0x9E3779B97F4A7C15) % 2**64
        for shift, factor in (30, 0xBF58476D1CE4E5B9), (27, 0x94D049BB133111EB):
            bits = (bits ^ bits >> shift) * factor % 2**64
        expected.append(bits ^ bits >> 31)
    assert generate_bits(np.uint64(1234567), np.arange(1, 5, dtype=np.uint64)).tolist() == expected


def test_stream_keys_are_distinct_and_independent_of_the_learner_count():
    keys = generate_stream_keys(7, 200, 5)
    assert len(np.unique([keys, generate_stream_keys(8, 200, 5)])) == 2000
    np.testing.assert_array_equal(generate_stream_keys(7, 3, 2), keys[:3, :2])


@pytest.mark.parametrize(
    ("behavior", "expected"),
    [
        (exploration.create_epsilon_greedy(0.3), [0.1, 0.45, 0, 0.45]),
        (exploration.create_softmax(0.5), SOFTMAX_WEIGHTS / SOFTMAX_WEIGHTS.sum()),
        (exploration.create_table_behavior(np.array([[0.25, 0.75, 0, 0]])), [0.25, 0.75, 0, 0]),
    ],
    ids=["epsilon-greedy", "softmax", "table"],
)
def test_behavior_samples_actions_with_its_reported_probabilities(behavior, expected):
    values, expected = np.array([1.0, 2.0, 9.0, 2.0]), np.array(expected)
    penalty, setting = np.array([0, 0, -np.inf, 0]), behavior.setting
    estimate = create_estimate(values, Polynomial(1), n_actions=4, penalty=penalty)
    stream = generate_bits(np.uint64(5), np.arange(3000, dtype=np.uint64))
    with np.errstate(over="ignore"):
        action_bits = [behavior.precompute(setting, bits) for bits in stream]
        samples = [behavior.choose(setting, estimate, 0, bits) for bits in action_bits]
    actions, probabilities = map(np.array, zip(*samples, strict=True))
    counts = np.bincount(actions, minlength=4)
    assert not counts[expected == 0].any()
    assert stats.chisquare(counts[expected > 0], 3000 * expected[expected > 0]).pvalue > 1e-3
    np.testing.assert_allclose(probabilities, expected[actions])
    assert behavior.average(setting, estimate, 0) == pytest.approx(expected @ values)
