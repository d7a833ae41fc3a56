"""Run the JAX peer in one process for each core, which is how it is fastest.

XLA keeps a scan on one core. It compiles a loop as a unit only if the loop uses little memory and
no second thread is available. Otherwise it interprets each operation, up to 20 times slower.
"""

import os
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ProcessPoolExecutor
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any

from sa_rl.engine.loop.threads import count_available_threads

_XLA_VARIABLES = {
    "PJRT_NPROC": "1",
    "XLA_FLAGS": f"--xla_backend_extra_options=xla_cpu_small_while_loop_byte_threshold={10**12}",
}
_jobs: list[Callable[[], Any]] = []


@contextmanager
def distribute_jobs(
    build: Callable[[int], Sequence[Callable[[], Any]]], n_runs: int
) -> Iterator[list[Callable[[], None]]]:
    """Yield jobs that split `n_runs` between processes. `build(run_count)` runs in each one."""
    cores = min(count_available_threads(), n_runs)
    with ExitStack() as stack:
        workers = [stack.enter_context(ProcessPoolExecutor(1)) for _ in range(cores)]
        run_counts = [len(range(core, n_runs, cores)) for core in range(cores)]
        counts = [w.submit(_build_jobs, build, n) for w, n in zip(workers, run_counts, strict=True)]
        n_jobs = min(count.result() for count in counts)
        yield [partial(_run_on_workers, workers, job) for job in range(n_jobs)]


def _build_jobs(build: Callable[[int], Sequence[Callable[[], Any]]], n_runs: int) -> int:
    os.environ.update(_XLA_VARIABLES)
    _jobs.extend(build(n_runs))
    return len(_jobs)


def _run_on_workers(workers: list[ProcessPoolExecutor], job: int) -> None:
    for future in [worker.submit(_run_job, job) for worker in workers]:
        future.result()


def _run_job(job: int) -> None:
    _jobs[job]()  # The result is discarded, so that its transfer is not timed.
