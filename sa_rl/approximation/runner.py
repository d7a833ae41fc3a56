"""`sa_rl.sa.run`: many seeded runs of a stochastic approximation with no MDP in it."""

import os
import time
from collections import deque
from collections.abc import Callable, Sequence
from functools import partial

import numpy as np

from sa_rl._util.validation import validate_integer
from sa_rl.approximation.kernels import build_noise_source, build_update_kernel
from sa_rl.approximation.result import Runs
from sa_rl.engine.loop.inner_loop import Learner
from sa_rl.engine.loop.learners import DivergenceError, Learners
from sa_rl.engine.loop.progress import create_progress
from sa_rl.engine.loop.simulation import Simulation, advance_uncompiled
from sa_rl.engine.update.estimate import compute_reported_weights, create_estimate
from sa_rl.sa.compilation import compile_mapping
from sa_rl.sa.problem import Problem
from sa_rl.sa.problem_operator import ProblemOperator
from sa_rl.sa.stepsizes import Polynomial, Stepsize, convert_to_stepsize
from sa_rl.tracking.directories import new_run_directory
from sa_rl.tracking.history import build_log_steps, validate_log_at
from sa_rl.training.loop import LoopObserver, StopCondition, run_loop


def run(
    problem: Problem,
    steps: float = 100_000,
    *,
    stepsize: float | Stepsize | None = None,
    n_runs: int = 1,
    seed: int = 0,
    polyak: bool = False,
    log_at: Sequence[float] | None = None,
    tensorboard_log: str | os.PathLike[str] | None = None,
    threads: int | None = None,
) -> Runs:
    """Run the stochastic approximation x ← x + α(F(x, Y) − x) several times independently.

    Args:
        problem: The mapping F, the noise Y and the initial point.
        steps: The number of updates in each run.
        stepsize: A constant or a `Polynomial`. The default depends on the problem's constants.
        n_runs: The number of independent runs.
        seed: The random seed. A run's result depends only on the seed and the run's index.
        polyak: Whether to report and measure the mean of the iterates instead of the last one.
        log_at: The steps at which to measure. The default is ten per decade.
        tensorboard_log: The directory in which to create a TensorBoard run. The run is written even
            after a divergence or an interruption.
        threads: The number of threads. The default is the number of cores.

    Returns:
        The iterates, with their errors, bounds and forecast.

    Raises:
        TypeError: If `problem` is not a `Problem`.
        ValueError: If a count is out of range.
        DivergenceError: If an iterate diverges.
    """
    if not isinstance(problem, Problem):
        raise TypeError(f"problem must be a sa_rl.sa.Problem(F, noise, start), got {problem!r}.")
    step_count, n_runs = validate_integer("steps", steps, 0), validate_integer("n_runs", n_runs)
    seed, polyak = validate_integer("seed", seed, 0), bool(polyak)
    threads = None if threads is None else validate_integer("threads", threads)
    logged_steps = build_log_steps(0, step_count) if log_at is None else validate_log_at(log_at)
    schedule = (
        problem.get_default_stepsize(polyak) if stepsize is None else convert_to_stepsize(stepsize)
    )
    schedule = Polynomial(
        schedule.a, schedule.h, schedule.z
    )  # Every update visits every coordinate.

    mapping, source = compile_mapping(problem), build_noise_source(problem.noise)
    estimate = create_estimate(problem.start, schedule, polyak=polyak)
    template = Learner(problem.params, estimate, np.zeros(problem.dimension), create_progress())
    learners = Learners(build_update_kernel(mapping.image), [template], n_runs, seed)
    if mapping.is_compiled:
        advance = partial(Simulation(learners, [source]).advance, threads=threads)
    else:
        advance = partial(advance_uncompiled, learners, source)

    operator = ProblemOperator(problem, mapping)
    runs = Runs(operator, schedule, seed, polyak, mapping.is_compiled, np.empty((n_runs, 0)))
    runs.record_metrics(0, np.tile(problem.start, (n_runs, 1)), 0.0)
    pause_steps = {step_count, *(step for step in logged_steps if step < step_count)} - {0}
    recorder = _RunRecorder(runs, learners, advance, sorted(pause_steps))
    if tensorboard_log is not None:
        runs.directory = new_run_directory(tensorboard_log, problem.name)
    try:
        run_loop(
            recorder.advance, lambda: recorder.step_count, StopCondition(step_count), [recorder]
        )
    finally:
        if runs.directory is not None:
            from sa_rl.tracking.run_log import write_run  # TensorBoard is slow to import.

            hparams, report = runs.get_settings(), runs.build_report()
            write_run(
                runs.directory, runs.history, hparams=hparams, report=report, title=problem.name
            )
    return runs


class _RunRecorder(LoopObserver):
    """Counts and times the steps, and records the iterates in `runs` at each of `logged_steps`."""

    def __init__(
        self,
        runs: Runs,
        learners: Learners,
        advance: Callable[[int], None],
        logged_steps: list[int],
    ) -> None:
        self._runs, self._learners, self._advance = runs, learners, advance
        self._pending_steps = deque(logged_steps)
        self.step_count, self._seconds = 0, 0.0

    def advance(self, step_count: int) -> None:
        start_time = time.perf_counter()
        self._advance(step_count)
        self._seconds += time.perf_counter() - start_time
        self.step_count += step_count

    def get_next_step(self, now: int) -> int:
        return self._pending_steps[0]

    def on_pause(self, now: int) -> bool:
        if now == self._pending_steps[0]:
            self._pending_steps.popleft()
            if divergence := self._learners.find_first_divergence():
                raise DivergenceError(*divergence, "Use a smaller stepsize, and check F.")
            iterates = compute_reported_weights(self._learners.state.estimate)[:, 0].copy()
            self._runs.record_metrics(now, iterates, self._seconds)
        return True
