import numpy as np
import pytest
from gymnasium.spaces import Discrete

from sa_rl import EpsilonGreedy, Softmax
from sa_rl.mdp.policies import build_policy_table, build_uniform_policy
from sa_rl.mdp.spaces import index_space

LEGAL = np.array([[True, True], [False, True], [False, False]])


def test_tables_and_action_arrays_convert_to_probabilities():
    assert build_uniform_policy(LEGAL).tolist() == [[0.5, 0.5], [0, 1], [0, 0]]
    assert build_policy_table([0, 1, -1], LEGAL).tolist() == [[1, 0], [0, 1], [0, 0]]
    assert build_policy_table([[0.2, 0.8], [0, 1], [1, 0]], LEGAL).tolist() == [
        [0.2, 0.8],
        [0, 1],
        [0, 0],
    ]


@pytest.mark.parametrize("batched", [False, True])
def test_predict_is_queried_in_the_environment_spaces(batched):
    class Model:
        observation_space = Discrete(3, start=10) if batched else None

        def predict(self, observation, deterministic=False):
            assert deterministic
            assert np.ndim(observation) == batched
            return observation - 11, None

    spaces = index_space(Discrete(3, start=10)), index_space(Discrete(2, start=-1))
    assert build_policy_table(Model(), LEGAL, *spaces).tolist() == [[1, 0], [0, 1], [0, 0]]


@pytest.mark.parametrize(
    ("policy", "message"),
    [
        (np.ones((2, 3)), r"must be \(3, 2\)"),
        ([0, 0, 0], "action 0 in state 1.*not legal"),
        ([0, 2, 0], "action 2 in state 1"),
        ([0.5, 1, 0], "integers"),
        ([[0.5, 0.3], [0, 1], [0, 0]], "state 0 sum to 0.8"),
        ([[np.nan, 1], [0, 1], [0, 0]], "nan"),
        (EpsilonGreedy(0.1), "fixed policy"),
        ("greedy", "predict"),
    ],
)
def test_invalid_policy_raises_an_error(policy, message):
    with pytest.raises((ValueError, TypeError), match=message):
        build_policy_table(policy, LEGAL)


def test_invalid_epsilon_raises_value_error():
    with pytest.raises(ValueError, match="epsilon"):
        EpsilonGreedy(1.5)


def test_invalid_temperature_raises_value_error():
    with pytest.raises(ValueError, match="temperature"):
        Softmax(0)
