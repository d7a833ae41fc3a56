"""Convert between the mask formats of Gymnasium and sb3-contrib, and joint masks.

A joint mask has one flag for each action index. A component mask has one flag for each value of
each component, and allows every combination of the allowed values.
"""

from collections.abc import Mapping, Sequence
from functools import reduce
from typing import Any

import numpy as np
from gymnasium import spaces

from sa_rl._util.types import Bools, Ints
from sa_rl.mdp.columns import convert_to_booleans
from sa_rl.mdp.spaces import SpaceIndex

_NAME = "An action mask"
_FREE_BIT = 2  # In the mask of `MultiBinary.sample`, 0 and 1 fix a bit and 2 leaves it free.


def decode_mask(mask: Any, actions: SpaceIndex) -> Bools:
    """Return the joint mask that `mask` describes.

    Args:
        mask: The `mask` of Gymnasium's `space.sample`, sb3-contrib's concatenated component
            masks, or a joint mask. Where the last two have the same length, `MultiDiscrete` and
            `MultiBinary` follow sb3-contrib, which defines no mask for the other spaces.
        actions: The index of the action space.

    Returns:
        A new boolean array of shape (A,).

    Raises:
        ValueError: If `mask` has none of these formats.
    """
    array = _convert_to_regular_array(mask)
    if array is None:
        return _decode_nested(mask, actions)
    if isinstance(actions.space, spaces.MultiBinary) and array.shape == actions.space.shape:
        return _decode_bits(array)
    sizes = actions.component_sizes
    if len(sizes) > 1 and array.size == sum(sizes):
        is_flat_joint = array.ndim == 1 and bool(actions.subspaces)
        is_joint_grid = array.ndim > 2 and list(array.shape) == sizes
        if array.size != actions.size or not (is_flat_joint or is_joint_grid):
            parts = np.split(convert_to_booleans(array, _NAME).ravel(), np.cumsum(sizes)[:-1])
            return _combine_components(parts)
    if array.size != actions.size:
        return _decode_nested(mask, actions)
    flags = array.astype(bool)
    # Comparing bytes is the fastest check that int8 or bool values are all 0 or 1.
    if array.tobytes() != flags.tobytes():
        flags = convert_to_booleans(array, _NAME)
    return flags.ravel()


def decode_mask_batch(masks: Any, actions: SpaceIndex, batch_size: int) -> Bools:
    """Return the joint masks for the `action_masks` argument of `predict`.

    Args:
        masks: A sequence of masks that `decode_mask` accepts, or a tuple or dict of stacked
            component masks. If `batch_size` is 1, it may also be a single mask.
        actions: The index of the action space.
        batch_size: The number of observations.

    Returns:
        A boolean array of shape (batch_size, A).

    Raises:
        ValueError: If a mask is malformed or allows no action, or the mask count is wrong.
    """
    try:
        allowed = _decode_batch(masks, actions, batch_size)
        if not allowed.any(axis=1).all():
            raise ValueError(f"The mask at index {allowed.any(axis=1).argmin()} allows no action.")
    except ValueError as error:
        raise ValueError(
            f"action_masks must contain one mask for each of the {batch_size} observations, and "
            f"each mask must allow at least one action. {error}"
        ) from None
    return allowed


def encode_component_masks(legal: Bools, actions: SpaceIndex) -> Bools:
    """Return joint masks in the format that sb3-contrib's `MaskablePPO.predict` takes.

    Args:
        legal: Joint masks of shape (..., A).
        actions: The index of the model's action space.

    Returns:
        Along the last axis, whether each value of each component occurs in a legal action.
    """
    sizes, batch_shape = actions.component_sizes, legal.shape[:-1]
    grid = legal.reshape(-1, *sizes)
    axes = set(range(1, grid.ndim))
    parts = [grid.any(axis=tuple(axes - {axis})) for axis in sorted(axes)]
    return np.concatenate(parts, axis=1).reshape(*batch_shape, sum(sizes))


def _convert_to_regular_array(mask: Any) -> np.ndarray | None:
    """Return `mask` as an array of numbers, or None if it is a container of component masks."""
    if isinstance(mask, tuple) and not all(map(np.isscalar, mask)):
        return None
    try:
        array = np.asarray(mask)
        if array.dtype.hasobject:
            array = np.asarray(array.tolist())
    except ValueError:  # The components have different lengths.
        return None
    return None if array.dtype.hasobject else array


def _decode_bits(mask: np.ndarray) -> Bools:
    if mask.dtype == bool or not np.isin(mask, (0, 1, _FREE_BIT)).all():
        raise ValueError(
            "An action mask with the shape of a MultiBinary space must hold integers: 0 or 1 to "
            f"fix a bit, and 2 to allow both values. Got {mask.tolist()}."
        )
    return _combine_components([np.array([bit != 1, bit != 0]) for bit in mask.flat])


def _decode_nested(mask: Any, actions: SpaceIndex) -> Bools:
    """Return the joint mask of `mask`, which has a mask or None per subspace of `actions`."""
    if shape := actions.space.shape:
        return _decode_array_components(mask, np.reshape(actions.component_sizes, shape))
    if not actions.subspaces:
        if isinstance(mask, tuple) and len(mask) in (1, actions.size):
            return decode_mask(list(mask), actions)
        raise _build_format_error(mask, actions)
    if isinstance(actions.space, spaces.Dict):
        has_all_parts = isinstance(mask, Mapping) and mask.keys() == actions.space.keys()
    else:
        has_all_parts = _get_length(mask) == len(actions.subspaces)
    if not has_all_parts:
        raise _build_format_error(mask, actions)
    parts = [
        np.ones(part.size, bool) if mask[key] is None else decode_mask(mask[key], part)
        for key, part in actions.subspaces
    ]
    if isinstance(actions.space, spaces.OneOf):
        return np.concatenate(parts)
    return _combine_components(_default_empty_components(parts))


def _decode_array_components(mask: Any, sizes: Ints) -> Bools:
    """Decode `mask`, whose tuples are nested like `sizes`, a `MultiDiscrete` `nvec`."""
    if sizes.ndim == 0 and mask is None:
        return np.ones(int(sizes), bool)
    if sizes.ndim > 1 and _get_length(mask) == sizes.size != len(sizes):
        sizes = sizes.ravel()
    if sizes.ndim == 0 and np.shape(mask) == (sizes,):
        return convert_to_booleans(mask, _NAME).copy()
    if sizes.ndim == 0 or _get_length(mask) != len(sizes):
        raise ValueError(
            f"An action mask for components of the sizes {sizes.tolist()} needs a mask for each "
            f"component, {sizes.sum()} concatenated flags, or a flag for each of the "
            f"{sizes.prod()} actions. Got {mask!r}."
        )
    parts = list(map(_decode_array_components, mask, sizes, strict=True))
    return _combine_components(_default_empty_components(parts))


def _default_empty_components(parts: list[Bools]) -> list[Bools]:
    """Allow the first value of each all-False mask in `parts`, unless all are all-False."""
    if not any(part.any() for part in parts):
        return parts
    return [part if part.any() else np.arange(len(part)) == 0 for part in parts]


def _combine_components(parts: Sequence[Bools]) -> Bools:
    return reduce(lambda joint, part: np.logical_and.outer(joint, part).flatten(), parts)


def _get_length(mask: Any) -> int | None:
    is_sequence = isinstance(mask, tuple | list) or (isinstance(mask, np.ndarray) and mask.ndim)
    return len(mask) if is_sequence else None


def _build_format_error(mask: Any, actions: SpaceIndex) -> ValueError:
    array = _convert_to_regular_array(mask)
    description = f"is {mask!r}" if array is None else f"has the shape {array.shape}"
    alternative = (
        "" if isinstance(actions.space, spaces.Discrete) else " or a mask for each subspace"
    )
    return ValueError(
        f"An action mask needs a 0 or 1 for each of the {actions.size} actions of "
        f"{actions.space}{alternative}, but the given mask {description}."
    )


def _decode_batch(masks: Any, actions: SpaceIndex, batch_size: int) -> Bools:
    if isinstance(actions.space, spaces.Discrete):
        flags = convert_to_booleans(masks, _NAME)
        if flags.size != batch_size * actions.size:
            raise ValueError(f"A mask must have {actions.size} flags, got the shape {flags.shape}.")
        return flags.reshape(batch_size, actions.size)
    if batch_size == 1 and not (isinstance(masks, list) and len(masks) == 1):
        try:
            return decode_mask(masks, actions)[None]
        except ValueError:
            if _get_length(masks) != 1 and not _is_stacked(masks):
                raise
    array = _convert_to_regular_array(masks)
    if array is not None and array.ndim == 1 and batch_size and array.size % batch_size == 0:
        masks = array.reshape(batch_size, -1)
    rows = [decode_mask(mask, actions) for mask in _split_batch(masks, batch_size)]
    return np.array(rows, bool).reshape(batch_size, actions.size)


def _is_stacked(masks: Any) -> bool:
    """Return whether `masks` has one batch for each component, not one mask for each item."""
    if isinstance(masks, tuple):
        return all(
            part is None or _is_stacked(part) or (isinstance(part, np.ndarray) and part.ndim > 1)
            for part in masks
        )
    return isinstance(masks, Mapping)


def _split_batch(masks: Any, batch_size: int) -> list[Any]:
    if masks is None:
        return [None] * batch_size
    if isinstance(masks, Mapping):
        rows = _split_batch_components(list(masks.values()), batch_size)
        return [dict(zip(masks, row, strict=True)) for row in rows]
    if _is_stacked(masks):
        return _split_batch_components(masks, batch_size)
    if _get_length(masks) != batch_size:
        raise ValueError(f"Expected a sequence of {batch_size} masks, got {masks!r}.")
    return list(masks)


def _split_batch_components(batches: Sequence[Any], batch_size: int) -> list[tuple[Any, ...]]:
    return list(zip(*(_split_batch(batch, batch_size) for batch in batches), strict=True))
