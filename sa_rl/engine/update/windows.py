"""A sliding window over the last n steps of an episode, for multi-step updates."""

from collections.abc import Callable
from functools import cache
from typing import Any, NamedTuple

import numpy as np

from sa_rl._jit import kernel
from sa_rl._jit.intrinsics import StaticLength, decode_static_length, encode_static_length, unlikely
from sa_rl._jit.kernels import allow_allocation
from sa_rl._jit.registers import keep_in_registers
from sa_rl._jit.tiers import is_interpretable, register_interpretable_kernel
from sa_rl._util.stored_keys import declare_stored_keys
from sa_rl._util.types import Ints
from sa_rl.engine.update.estimate import EstimateState
from sa_rl.engine.update.step import Step

_START, _SIZE = range(2)  # Indices into `Window.extent`.
_EXTRA_CAPACITY = 32
_STEP_DTYPE = np.dtype(  # Saved agents store these field names.
    [
        ("reward", "f8"),
        ("chance", "f8"),
        ("state", "u4"),
        ("pair", "u4"),
        ("next_state", "u4"),
        ("terminated", "?"),
        ("opens", "?"),
    ],
    align=True,
)


@keep_in_registers(extent=2)
@declare_stored_keys(steps="steps", extent="extent")
class Window(NamedTuple):
    """Consecutive steps of one episode. An update reads them with `step_at`.

    Attributes:
        length: The number of steps in a full window.
        static_length: `length` as a compile-time constant.
        steps: The buffer. The window slides along it, and is copied to the front at its end.
        extent: The index of the oldest step in `steps`, and the number of stored steps.
    """

    length: int
    static_length: StaticLength
    steps: np.ndarray
    extent: Ints


def new_window(length: int) -> Window:
    """Create an empty window, to use as the memory of an update from `over_windows`.

    Args:
        length: The number of steps, which must equal the algorithm's `window` attribute.

    Returns:
        The window.
    """
    steps = np.zeros(2 * length + _EXTRA_CAPACITY, _STEP_DTYPE)
    return Window(length, encode_static_length(length), steps, np.zeros(2, np.int64))


@kernel
def get_window_size(window: Window) -> int:
    """Return the number of steps in a window.

    Args:
        window: The window that `over_windows` passes to the update.

    Returns:
        The window's length, or fewer at the end of an episode.
    """
    return decode_static_length(window.static_length, window.length)


@kernel
def step_at(window: Window, index: int) -> Step:
    """Return one step of a window.

    Args:
        window: The window that `over_windows` passes to the update.
        index: 0 for the oldest step, up to `get_window_size(window) - 1` for the newest.

    Returns:
        The step. Its `last` is False and its `noise` is 0, because a window stores neither.
    """
    record = window.steps[np.uint64(window.extent[_START] + index)]
    return Step(
        np.int64(record["state"]),  # type: ignore[arg-type]
        np.int64(record["pair"]),  # type: ignore[arg-type]
        record["reward"],
        np.int64(record["next_state"]),  # type: ignore[arg-type]
        index == get_window_size(window) - 1
        and record["terminated"],  # Only the newest can terminate.
        False,
        record["chance"],
        record["opens"],
        np.uint64(0),
    )


@kernel
def _store_step(window: Window, index: int, step: Step) -> None:
    record = window.steps[np.uint64(index)]
    record["reward"], record["chance"] = step.reward, step.chance
    record["state"], record["pair"], record["next_state"] = step.state, step.pair, step.next_state
    record["terminated"], record["opens"] = step.terminated, step.opens


@kernel
def append_step(window: Window, step: Step) -> int:
    """Store `step` in a window that does not slide and is not full, and return its new size."""
    size = window.extent[_SIZE]
    _store_step(window, size, step)
    window.extent[_SIZE] = size + 1
    return int(size + 1)


@kernel
def clear_window(window: Window) -> None:
    """Remove the steps that `append_step` has stored in `window`."""
    window.extent[_SIZE] = 0


@cache
def over_windows(
    update_oldest: Callable[[Any, EstimateState, Window], None],
) -> Callable[..., None]:
    """Build a multi-step update from a kernel that updates the oldest step of a window.

    Args:
        update_oldest: The kernel `update_oldest(params, estimate, window)`. It is called once for
            each step: when the window that starts there is full, or when the episode ends.

    Returns:
        The kernel `update(params, estimate, window, step)`, whose memory is from `new_window`.
    """
    update_oldest = allow_allocation(update_oldest)
    register_kernel = register_interpretable_kernel if is_interpretable(update_oldest) else kernel

    @register_kernel
    def update_window(params: Any, estimate: EstimateState, window: Window, step: Step) -> None:
        start, size = window.extent[_START], window.extent[_SIZE]
        if unlikely(start + size == len(window.steps)):
            for index in range(size):
                window.steps[index] = window.steps[start + index]
            start = window.extent[_START] = 0
        if size + 1 == get_window_size(window):
            _store_step(window, start + get_window_size(window) - 1, step)  # A constant offset.
            if step_at(window, 0).opens:
                update_oldest(params, estimate, window)
            start = window.extent[_START] = start + 1
        else:
            _store_step(window, start + size, step)
            size += 1
        while step.last and size > 0:
            if step_at(window, 0).opens:
                update_oldest(params, estimate, Window(size, None, window.steps, window.extent))
            start, size = start + 1, size - 1
            window.extent[_START] = start
        window.extent[_SIZE] = size

    return update_window
