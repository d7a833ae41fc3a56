"""The driver loop: short calls into compiled code, with logging and stopping between them.

The loop knows nothing of MDPs. Agents and `sa_rl.sa.run` both use it.
"""

import signal
import threading
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from enum import Enum, auto
from typing import Any

from sa_rl.engine.loop.chunking import ChunkSizer
from sa_rl.engine.loop.interpreter import declare_planned_steps
from sa_rl.tracking.progress import open_progress_bar
from sa_rl.training.adjustments import find_next_grid_step


class StopReason(Enum):
    """The stopping criterion that ended `run_loop`."""

    STEP_LIMIT = auto()
    EPISODE_LIMIT = auto()
    TARGET_REACHED = auto()
    CALLBACK = auto()
    STOP_EVENT = auto()


@dataclass(frozen=True)
class StopCondition:
    """The stopping criteria. The loop returns at the first one that holds.

    Attributes:
        step_count: The maximum number of further steps.
        is_episode_limit_reached: Evaluated before each chunk of steps.
        is_target_reached: Evaluated at each point of the step grid 100, 110, 121, ...
        stop_event: Another thread sets it to stop the loop.
    """

    step_count: int | None
    is_episode_limit_reached: Callable[[], bool] | None = None
    is_target_reached: Callable[[], bool] | None = None
    stop_event: threading.Event | None = None

    @property
    def is_data_dependent(self) -> bool:
        """Whether the samples can determine the step at which the loop stops."""
        return self.is_episode_limit_reached is not None or self.is_target_reached is not None

    @property
    def planned_step_count(self) -> int | None:
        """The number of further steps, or None if it is not known in advance."""
        return None if self.is_data_dependent else self.step_count


class LoopObserver:
    """Runs between chunks of steps. Subclasses override the methods that they need."""

    def get_next_step(self, now: int) -> int | None:
        """Return the first step count after `now` at which the loop must pause, or None."""
        return None

    def on_pause(self, now: int) -> bool:
        """Run after the chunk that ends at step count `now`. Return False to stop the loop."""
        return True


def run_loop(
    advance: Callable[[int], None],
    get_step_count: Callable[[], int],
    condition: StopCondition,
    observers: Sequence[LoopObserver] = (),
    *,
    chunk_sizer: ChunkSizer | None = None,
    name: str = "",
    show_progress: bool | None = False,
) -> StopReason:
    """Call `advance` on chunks of steps until `condition` holds or an observer returns False.

    Args:
        advance: Takes the given number of steps.
        get_step_count: Returns the number of steps taken so far.
        condition: The stopping criteria.
        observers: Called in order after each chunk.
        chunk_sizer: Retains the number of steps that fit in one call, from loop to loop.
        name: The label of the progress bar.
        show_progress: Whether to show a progress bar. None shows one on a terminal.

    Returns:
        The criterion that stopped the loop.

    Raises:
        KeyboardInterrupt: At the end of the chunk during which Ctrl-C was pressed.
    """
    chunk_sizer, now, remaining = (
        chunk_sizer or ChunkSizer(),
        get_step_count(),
        condition.step_count,
    )
    with (
        open_progress_bar(condition.planned_step_count, name, show_progress) as advance_progress,
        _defer_interrupts() as raise_pending_interrupt,
        declare_planned_steps(condition.planned_step_count),
    ):
        while remaining != 0:
            if condition.is_episode_limit_reached and condition.is_episode_limit_reached():
                return StopReason.EPISODE_LIMIT
            target_step = int(find_next_grid_step(now)) if condition.is_target_reached else None
            # Runs may be at different steps, so the remaining steps are counted separately.
            last_step = None if remaining is None else now + remaining
            pauses = last_step, target_step, *(each.get_next_step(now) for each in observers)
            max_size = min((pause - now for pause in pauses if pause is not None), default=None)
            chunk_size = chunk_sizer.advance_chunk(advance, max_size)
            remaining = None if remaining is None else remaining - chunk_size
            advance_progress(get_step_count() - now)
            now = get_step_count()
            for listener in observers:
                if not listener.on_pause(now):
                    return StopReason.CALLBACK
                raise_pending_interrupt()
            raise_pending_interrupt()
            if condition.stop_event is not None and condition.stop_event.is_set():
                return StopReason.STOP_EVENT
            if condition.is_target_reached and now == target_step and condition.is_target_reached():
                return StopReason.TARGET_REACHED
    return StopReason.STEP_LIMIT


@contextmanager
def _defer_interrupts() -> Iterator[Callable[[], None]]:
    """Defer Ctrl-C until the yielded function is called, when all runs are at the same step.

    A second Ctrl-C raises immediately, in case an environment hangs.
    """
    signals: list[int] = []

    def raise_pending_interrupt() -> None:
        if signals:
            raise KeyboardInterrupt

    def handle_signal(number: int, frame: Any) -> None:
        raise_pending_interrupt()
        signals.append(number)

    is_main_thread = threading.current_thread() is threading.main_thread()
    if not is_main_thread or signal.getsignal(signal.SIGINT) is not signal.default_int_handler:
        yield raise_pending_interrupt
        return
    signal.signal(signal.SIGINT, handle_signal)
    try:
        yield raise_pending_interrupt
    finally:
        signal.signal(signal.SIGINT, signal.default_int_handler)
    raise_pending_interrupt()
