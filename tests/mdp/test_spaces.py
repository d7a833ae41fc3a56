import pickle

import numpy as np
import pytest
from gymnasium.spaces import Box, Dict, Discrete, MultiBinary, MultiDiscrete, Tuple

from sa_rl.mdp.limits import TooLarge
from sa_rl.mdp.spaces import NotFinite, index_space

PAIR = Tuple([Discrete(2), Discrete(3, start=5)])


@pytest.mark.parametrize(
    ("space", "size"),
    [
        (Discrete(3, start=-1), 3),
        (MultiDiscrete([2, 3], start=[-1, 4]), 6),
        (MultiDiscrete([[2, 1], [3, 2]]), 12),
        (MultiDiscrete([20, 20], dtype=np.int8), 400),
        (MultiBinary([2, 2]), 16),
        (PAIR, 6),
        (Tuple([PAIR, MultiBinary(2)]), 24),
        (Dict(b=PAIR, a=Discrete(2)), 12),
    ],
    ids=str,
)
def test_indices_and_elements_are_inverse(space, size):
    index = pickle.loads(pickle.dumps(index_space(space)))
    all_indices = list(range(size))
    elements = [index.get_element(i) for i in all_indices]
    batch = index.get_elements(np.arange(size))

    assert index.size == len(set(index.list_labels())) == size
    assert all(map(space.contains, elements))
    assert [index.index(element) for element in elements] == all_indices
    assert index.get_indices(elements).tolist() == index.get_indices(batch).tolist() == all_indices
    assert index.is_batch(batch)
    assert not index.is_batch(elements[0])


def test_the_last_component_changes_fastest():
    assert index_space(PAIR).index((1, 6)) == 4
    assert index_space(PAIR).get_indices(np.array([[0, 7], [1, 5]])).tolist() == [2, 3]
    assert index_space(Discrete(3, start=-1)).index(-1) == 0


@pytest.mark.parametrize(
    ("space", "element"),
    [
        (Discrete(3), 3),
        (Discrete(3), -1),
        (Discrete(3), 0.5),
        (MultiDiscrete([2, 2]), [0, 2]),
        (MultiDiscrete([2, 2]), [0, 1, 0]),
        (PAIR, (0, 0)),
        (PAIR, (0, 5, 0)),
        (Dict(a=Discrete(2)), {"b": 0}),
    ],
)
def test_nonmember_raises_value_error(space, element):
    with pytest.raises(ValueError, match="not an element"):
        index_space(space).index(element)
    with pytest.raises(ValueError, match=r"not|integers"):
        index_space(space).get_indices([element])


def test_infinite_or_oversized_space_raises_an_error():
    with pytest.raises(NotFinite):
        index_space(Tuple([Discrete(2), Box(0, 1)]))
    for space in MultiBinary(10**9), MultiDiscrete([2**32] * 2), Discrete(10**12):
        with pytest.raises(TooLarge):
            index_space(space)
