"""Mask formats, against the actions that Gymnasium samples under the same mask."""

from itertools import product

import numpy as np
import pytest
from gymnasium.spaces import Box, Dict, Discrete, MultiBinary, MultiDiscrete, OneOf, Tuple

from sa_rl.mdp.action_masks import decode_mask, decode_mask_batch, encode_component_masks
from sa_rl.mdp.spaces import index_space

FIRST, SECOND, BOTH, NEITHER = np.int8([[1, 0], [0, 1], [1, 1], [0, 0]])
OUTER = np.int8([1, 0, 1])
TWO_BITS = Tuple([Discrete(2), Discrete(2)])
GYMNASIUM_MASKS = [
    (Discrete(3, start=-1), OUTER),
    (MultiBinary(1), np.int8([0])),
    (MultiBinary(2), np.int8([2, 1])),
    (MultiBinary(3), np.int8([1, 0, 1])),
    (MultiBinary([2, 2]), np.int8([[2, 0], [1, 2]])),
    (MultiDiscrete([2, 2]), (FIRST, BOTH)),
    (MultiDiscrete([3, 2], start=[5, -1]), (OUTER, SECOND)),
    (MultiDiscrete([3, 2]), (OUTER, NEITHER)),
    (MultiDiscrete([[2, 3], [2, 2]]), ((SECOND, OUTER), (BOTH, FIRST))),
    (TWO_BITS, (FIRST, BOTH)),
    (TWO_BITS, (None, SECOND)),
    (TWO_BITS, (NEITHER, SECOND)),
    (Tuple([MultiBinary(2), MultiBinary(2)]), (np.int8([2, 0]), np.int8([1, 2]))),
    (Dict(b=Discrete(3), a=Discrete(2)), {"a": SECOND, "b": OUTER}),
    (
        Dict(x=Tuple([MultiBinary(2), Discrete(2)]), y=MultiDiscrete([2, 3]), z=Box(0, 1, (), int)),
        {"x": (np.int8([0, 2]), None), "y": (SECOND, OUTER), "z": None},
    ),
    (OneOf([Discrete(3), TWO_BITS]), (OUTER, (FIRST, BOTH))),
]


def list_allowed_actions(mask, space):
    return np.flatnonzero(decode_mask(mask, index_space(space))).tolist()


@pytest.mark.parametrize(("space", "mask"), GYMNASIUM_MASKS, ids=str)
def test_gymnasium_mask_allows_exactly_the_sampled_actions(space, mask):
    space.seed(0)
    actions = index_space(space)
    expected = sorted({actions.index(space.sample(mask=mask)) for _ in range(400)})
    assert list_allowed_actions(mask, space) == expected
    for masks, batch_size in (mask, 1), ([mask], 1), ([mask] * 2, 2), ([mask] * 3, 3):
        for row in decode_mask_batch(masks, actions, batch_size):
            assert np.flatnonzero(row).tolist() == expected


@pytest.mark.parametrize(
    ("space", "sizes"),
    [
        (MultiBinary(2), [2, 2]),
        (MultiBinary(3), [2, 2, 2]),
        (MultiDiscrete([2, 2]), [2, 2]),
        (MultiDiscrete([1, 2, 3]), [1, 2, 3]),
        (Dict(a=Discrete(3), b=MultiBinary(1)), [3, 2]),
    ],
    ids=str,
)
def test_concatenated_mask_allows_every_combination_of_allowed_values(space, sizes):
    actions = index_space(space)
    nonempty = [[row for row in product([0, 1], repeat=size) if any(row)] for size in sizes]
    for parts in product(*nonempty):
        flat = [flag for part in parts for flag in part]
        expected = [all(flags) for flags in product(*parts)]
        formats = [flat, np.array(flat, bool), tuple(flat), list(parts)]
        for mask in formats[: 3 if isinstance(space, Dict) else 4]:
            assert decode_mask(mask, actions).tolist() == expected
        assert encode_component_masks(np.array([expected]), actions).tolist() == [flat]


@pytest.mark.parametrize("space", [MultiBinary(2), MultiDiscrete([2, 2]), TWO_BITS], ids=str)
def test_rows_of_a_square_array_are_component_masks(space):
    assert list_allowed_actions(np.array([FIRST, BOTH]), space) == [0, 1]


@pytest.mark.parametrize(
    ("space", "shape"),
    [
        (MultiDiscrete([2, 3]), (6,)),
        (MultiDiscrete([3, 3]), (3, 3)),
        (MultiDiscrete([1, 2, 3]), (1, 2, 3)),
        (MultiBinary(3), (8,)),
        (TWO_BITS, (4,)),
        (Dict(a=Discrete(2), b=Discrete(3)), (6,)),
    ],
    ids=str,
)
def test_joint_mask_is_unchanged(space, shape):
    mask = np.zeros(shape, np.int8)
    mask.flat[[0, -1]] = 1
    assert list_allowed_actions(mask, space) == [0, mask.size - 1]


def test_stacked_component_masks_are_split_by_observation():
    stacked = np.array([FIRST, SECOND]), np.array([BOTH, FIRST])
    expected = [[1, 1, 0, 0], [0, 0, 1, 0]]
    for space, masks in (
        (TWO_BITS, stacked),
        (Dict(a=Discrete(2), b=Discrete(2)), dict(zip("ab", stacked, strict=True))),
        (MultiBinary(2), np.hstack(stacked)),
    ):
        assert decode_mask_batch(masks, index_space(space), 2).tolist() == expected


def test_fully_masked_components_allow_no_action():
    assert list_allowed_actions((NEITHER, NEITHER), TWO_BITS) == []
    with pytest.raises(ValueError, match="allows no action"):
        decode_mask_batch((NEITHER, NEITHER), index_space(TWO_BITS), 1)


@pytest.mark.parametrize(
    ("space", "mask", "message"),
    [
        (MultiBinary(3), np.array([True, False, True]), "must hold integers"),
        (MultiDiscrete([3, 2]), (BOTH, OUTER), "components of the sizes 3"),
        (MultiDiscrete([3, 2]), np.ones(4), "5 concatenated flags"),
        (TWO_BITS, (BOTH,), "a mask for each subspace"),
        (TWO_BITS, (BOTH, np.int8([2, 1])), "not 2"),
        (Dict(a=Discrete(2)), {"b": BOTH}, "a mask for each subspace"),
        (Discrete(2), None, "is None"),
    ],
    ids=str,
)
def test_malformed_mask_raises_value_error(space, mask, message):
    with pytest.raises(ValueError, match=message):
        list_allowed_actions(mask, space)
