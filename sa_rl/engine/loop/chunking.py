"""Sizing of calls into compiled code, so that Ctrl-C and progress bars stay responsive."""

import time
from collections.abc import Callable

_TARGET_CALL_SECONDS = 0.05


class ChunkSizer:
    """Adapts the number of steps per call, so that each call takes about 50 ms."""

    def __init__(self, min_size: int = 1) -> None:
        self._chunk_size, self._min_size = 256, min_size

    def advance_chunk(self, advance: Callable[[int], None], max_steps: int | None) -> int:
        """Call `advance(n_steps)` once, with at most `max_steps` steps, and return `n_steps`."""
        chunk_size = max(self._chunk_size, self._min_size)
        n_steps = chunk_size if max_steps is None else min(chunk_size, max_steps)
        start_time = time.perf_counter()
        advance(n_steps)
        duration = max(time.perf_counter() - start_time, 1e-6)
        target_size = int(n_steps * _TARGET_CALL_SECONDS / duration) + 1
        # A partial chunk is mostly overhead, so it may not reduce the size. A call that stops at
        # an episode limit appears too fast, so growth is limited.
        if n_steps == chunk_size or target_size > chunk_size:
            self._chunk_size = min(target_size, max(chunk_size, 16 * n_steps))
        return n_steps
