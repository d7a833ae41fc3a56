"""The division of independent runs among threads."""

import math
import os
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from itertools import pairwise

MIN_SECONDS_PER_STEP = 5e-9
_MIN_SECONDS_PER_THREAD = 1e-3
_TASKS_PER_THREAD = 8  # With several tasks each, other threads take over from a delayed one.


def count_available_threads() -> int:
    """Return NUMBA_NUM_THREADS if it is set, else the number of cores that this process may use."""
    return max(1, int(os.environ.get("NUMBA_NUM_THREADS") or os.process_cpu_count() or 1))


def distribute_runs(
    advance_runs: Callable[[tuple[int, int]], None],
    n_runs: int,
    threads: int,
    expected_seconds: float,
    interleaved_runs: int = 1,
    group_size: int = 1,
) -> None:
    """Call `advance_runs((start, stop))` on ranges that partition `range(n_runs)`.

    Args:
        advance_runs: Advances a range of runs without the GIL.
        n_runs: The number of runs.
        threads: The maximum number of threads.
        expected_seconds: The expected duration of all calls. Short work uses fewer threads.
        interleaved_runs: Each range has a multiple of this many runs.
        group_size: The preferred minimum number of runs in a range.
    """
    threads = min(threads, n_runs, int(expected_seconds / _MIN_SECONDS_PER_THREAD))
    if threads <= 1:
        advance_runs((0, n_runs))
        return
    task_size = math.ceil(n_runs / (threads * _TASKS_PER_THREAD))
    task_size += -task_size % interleaved_runs
    task_size = max(task_size, min(group_size, math.ceil(n_runs / threads)))
    # A list iterator is thread-safe, so it serves as the work queue.
    tasks = iter(list(pairwise([*range(0, n_runs, task_size), n_runs])))

    def run_tasks() -> None:
        for runs in tasks:
            advance_runs(runs)

    # Each call creates its own pool, because a persistent one would not survive a fork.
    with ThreadPoolExecutor(threads - 1) as pool:
        futures = [pool.submit(run_tasks) for _ in range(threads - 1)]
        run_tasks()
    for future in futures:
        future.result()
