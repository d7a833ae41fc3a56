"""Execution of trials on threads, on a Dask cluster or on any `Executor`."""

import math
import sys
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import FIRST_COMPLETED, Executor, Future, ThreadPoolExecutor, wait
from contextlib import ExitStack, contextmanager
from typing import Any

from sa_rl._util.source_hash import BUILD_ID
from sa_rl._util.validation import validate_integer
from sa_rl.engine.loop.threads import count_available_threads
from sa_rl.experiment.result import Result
from sa_rl.experiment.training import TrialControl, build_failed_result, run_remote_trial, run_trial
from sa_rl.experiment.trials import Trial
from sa_rl.tracking.progress import open_progress_bar

_POLL_SECONDS = 0.25
_CONNECT_TIMEOUT_SECONDS = 10


def resolve_executor(executor: Any, trials: Sequence[Trial]) -> Executor | None:
    """Return `executor`, which may be a Dask client, as an `Executor` that can run `trials`."""
    if hasattr(executor, "get_executor"):
        executor = executor.get_executor(pure=False)
    if not (executor is None or isinstance(executor, Executor)):
        raise TypeError(
            f"executor must be a concurrent.futures.Executor or a Dask client, got {executor!r}."
        )
    if not _is_local(executor) and any(trial.environment_spec is None for trial in trials):
        raise ValueError(
            "An Agent instance cannot be sent to another process. Give each "
            "algorithm's class or name and its settings, and pass environments=. "
            f"Got executor of type {type(executor).__name__}."
        )
    return executor


def _is_local(executor: Executor | None) -> bool:
    return executor is None or isinstance(executor, ThreadPoolExecutor)


@contextmanager
def connect_dask_client(address: str) -> Iterator[Any]:
    try:
        from distributed import Client
    except ImportError:
        raise ValueError(
            "A scheduler address requires Dask. Install it with: pip install 'sa-rl[cluster]'"
        ) from None
    try:
        client = Client(address, timeout=_CONNECT_TIMEOUT_SECONDS, set_as_default=False)
    except (OSError, ValueError) as error:
        raise ValueError(f"Cannot connect to the Dask scheduler at {address}: {error}") from error
    with client:
        yield client


def execute_trials(
    trials: Sequence[Trial],
    on_result: Callable[[Result], None],
    executor: Executor | None,
    jobs: int | None,
    show_progress: bool | None,
) -> None:
    """Run `trials`, and call `on_result` on this thread with each result.

    An interruption of this thread stops the trials.

    Dask attributes a worker's death to every task assigned to that worker. Trials that it fails
    for that reason run again at the end, one at a time, so that only the cause fails.
    """
    core_count = count_available_threads()
    worker_count = min(
        core_count if jobs is None else validate_integer("jobs", jobs), max(len(trials), 1)
    )
    # Threads are oversubscribed twofold, so that cores stay busy when the last trials run alone.
    control = TrialControl(min(core_count, math.ceil(2 * core_count / worker_count)))
    total_samples = sum(map(_count_samples, trials))
    pending: dict[Future[Result], Trial] = {}
    retry_queue: list[Trial] = []
    is_isolated = len(trials) == 1
    with ExitStack() as stack:
        pool = executor or stack.enter_context(ThreadPoolExecutor(worker_count))
        stack.callback(_cancel_trials, pending, control)
        job: Any = (run_trial, control) if _is_local(pool) else (run_remote_trial, BUILD_ID)
        for trial in trials:
            pending[pool.submit(job[0], trial, job[1])] = trial
        advance = stack.enter_context(open_progress_bar(total_samples, "samples", show_progress))
        finished_samples = displayed_samples = 0
        while pending:
            for future in wait(pending, _POLL_SECONDS, FIRST_COMPLETED).done:
                trial = pending.pop(future)
                if not is_isolated and _has_killed_worker(future):
                    retry_queue.append(trial)
                    continue
                on_result(_get_result(future, trial))
                finished_samples += _count_samples(trial)
            if retry_queue and not pending:
                trial, is_isolated = retry_queue.pop(0), True
                pending[pool.submit(job[0], trial, job[1])] = trial
            fractions = dict(control.progress)
            running = (trial for trial in pending.values() if trial.label in fractions)
            completed_samples = max(
                displayed_samples,
                finished_samples
                + sum(int(fractions[trial.label]() * _count_samples(trial)) for trial in running),
            )
            advance(completed_samples - displayed_samples)
            displayed_samples = completed_samples


def _has_killed_worker(future: Future[Result]) -> bool:
    distributed = sys.modules.get("distributed")
    if distributed is None or future.cancelled():
        return False
    return isinstance(future.exception(), distributed.KilledWorker)


def _get_result(future: Future[Result], trial: Trial) -> Result:
    if future.cancelled():
        return build_failed_result(
            trial, "The executor canceled the trial. Dask does this if it loses its scheduler."
        )
    try:
        return future.result()
    except Exception as error:  # Raised by the executor, for example after repeated crashes.
        return build_failed_result(trial, f"{type(error).__name__}: {error}")


def _cancel_trials(pending: dict[Future[Result], Trial], control: TrialControl) -> None:
    for future in pending:
        future.cancel()
    control.stop.set()


def _count_samples(trial: Trial) -> int:
    return trial.steps[-1] * trial.samples_per_step * trial.resolved["n_runs"]
