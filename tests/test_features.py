"""Arguments, seeding and bounds of the built-in feature maps."""

import numpy as np
from gymnasium.spaces import Box

from sa_rl import RandomFeatures, TileCoding
from sa_rl.agents import SARSA

SQUARE = Box(-1, 1, (2,))


def test_integral_float_is_accepted_as_a_count():
    assert RandomFeatures(1e2).build_encoder(SQUARE).size == 100
    assert TileCoding(4.0, 2.0).build_encoder(SQUARE).size == 4 * 3**2


def test_unseeded_random_features_are_saved_with_the_agent(tmp_path):
    features = RandomFeatures(5, seed=None)
    agent = SARSA("MountainCar-v0", features=features, initial=1.0)
    agent.save(tmp_path / "agent.npz")
    loaded = SARSA.load(tmp_path / "agent.npz")
    assert np.array_equal(loaded.value_of([-0.5, 0.0]), agent.value_of([-0.5, 0.0]))
    assert RandomFeatures(5, seed=None) != features


def test_maximum_float32_bound_is_treated_as_unbounded():
    def encode_point(bound):
        high = np.array([1, bound], np.float32)
        return RandomFeatures(8).build_encoder(Box(-high, high)).encode([0.5, 2.0])[1]

    assert np.array_equal(encode_point(np.finfo(np.float32).max), encode_point(np.inf))
