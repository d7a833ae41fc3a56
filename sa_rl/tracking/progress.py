"""A progress bar on standard error."""

import sys
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial

_terminal_lock = threading.Lock()


@contextmanager
def open_progress_bar(
    total: int | None, description: str, enabled: bool | None = None
) -> Iterator[Callable[[int], None]]:
    """Display a progress bar, and yield a function that advances it by a count.

    If `enabled` is None, the bar is displayed only on a terminal. At most one bar is displayed at a
    time, so a nested or concurrent bar is disabled.
    """
    if enabled is None:
        enabled = sys.stderr is not None and sys.stderr.isatty()
    if not (enabled and _terminal_lock.acquire(blocking=False)):
        yield lambda count: None
        return
    try:
        from rich import progress
        from rich.console import Console

        console = Console(stderr=True)
        with progress.Progress(
            progress.TextColumn("{task.description}", markup=False),
            progress.BarColumn(),
            progress.TaskProgressColumn(),
            progress.TextColumn("{task.completed:,.0f}"),
            progress.TimeElapsedColumn(),
            progress.TimeRemainingColumn(),
            console=console,
            transient=console.is_terminal,
            refresh_per_second=4,
            # Redirecting would move what callbacks print from a piped stdout to the terminal.
            redirect_stdout=sys.stdout is not None and sys.stdout.isatty(),
        ) as bar:
            yield partial(bar.advance, bar.add_task(description, total=total))
    finally:
        _terminal_lock.release()
