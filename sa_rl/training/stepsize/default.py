"""The default stepsize of a tabular agent: derived from the model, or from each run's counts."""

from collections.abc import Callable, Sequence
from dataclasses import astuple, replace

import numpy as np

from sa_rl._util.types import Floats
from sa_rl.bounds.transition_counts import TransitionCounts
from sa_rl.engine.loop.learners import Learners
from sa_rl.sa.stepsizes import PerVisit, Stepsize
from sa_rl.training.adjustments import find_next_grid_step
from sa_rl.training.algorithm import Algorithm, Task
from sa_rl.training.stepsize.profile import measure_error_profile
from sa_rl.training.stepsize.selection import select_horizon
from sa_rl.training.stepsize.transitions import TransitionTable, tabulate_counts, tabulate_model


def uses_effective_horizon(algorithm: Algorithm, task: Task) -> bool:
    """Return whether the default stepsize is per-visit and depends on `task.effective_gamma`."""
    if task.linear or not algorithm.discounted:
        return False
    short, long = (
        algorithm.compute_default_stepsize(replace(task, effective_horizon=h)) for h in (1.0, 1e3)
    )
    return short.counts_visits and short != long


def derive_default_stepsize(
    algorithm: Algorithm, tasks: Sequence[Task], initial: Floats | None
) -> Stepsize:
    """Return the default stepsize of the table that the agents with these `tasks` share.

    Args:
        algorithm: Converts the effective horizon to a stepsize.
        tasks: One for each agent of a federation.
        initial: The flat initial estimate, or None to use the horizon 1/(1 − gamma).
    """
    tasks = list(dict.fromkeys(tasks))
    model = tasks[0].model
    if initial is None or model is None or not uses_effective_horizon(algorithm, tasks[0]):
        return _compute_stepsize(algorithm, tasks, None)
    is_sampled = np.zeros(model.legal.shape, bool)
    for task in tasks:
        is_sampled |= task.legal if task.behavior is None else task.behavior > 0
    horizon = _estimate_horizon(algorithm, tasks[0], tabulate_model(model, is_sampled), initial)
    return _compute_stepsize(algorithm, tasks, horizon)


class StepsizeAdjustment:
    """Derives a run's stepsize from its observed transitions whenever its step count doubles."""

    def __init__(
        self,
        algorithm: Algorithm,
        tasks: Sequence[Task],
        initial: Floats,
        learners: Learners,
        get_counts: Callable[[int], TransitionCounts],
    ) -> None:
        self._algorithm, self._tasks, self._initial = algorithm, list(dict.fromkeys(tasks)), initial
        self._learners, self._get_counts = learners, get_counts

    def adjust_run(self, run: int) -> None:
        """Update the coefficients of `run` if it is at the last grid point below a power of 2."""
        step_count = int(self._learners.steps[run].max())
        if step_count.bit_length() == int(find_next_grid_step(step_count)).bit_length():
            return
        counts = self._get_counts(run)
        if not len(counts):
            return
        table = tabulate_counts(self._tasks[0].legal.shape, counts.to_arrays())
        # Other runs fill in rows of the shared tables, and must not influence this one.
        is_observed = np.zeros((counts.n_states, 1), bool)
        is_observed[table.states] = True
        tasks = [replace(task, legal=task.legal & is_observed) for task in self._tasks]
        horizon = _estimate_horizon(self._algorithm, tasks[0], table, self._initial)
        stepsize = _compute_stepsize(self._algorithm, tasks, horizon)
        np.asarray(self._learners.state.estimate.stepsize)[run] = astuple(stepsize)


def get_adapted_stepsize(learners: Learners, run: int = 0) -> Stepsize:
    """Return the current stepsize of `run`, for learners that hold their own coefficients."""
    return PerVisit(*np.asarray(learners.state.estimate.stepsize)[run, 0].tolist())


def _estimate_horizon(
    algorithm: Algorithm, task: Task, table: TransitionTable, initial: Floats
) -> float | None:
    """Return the effective horizon, or None to keep 1/(1 − gamma)."""
    with np.errstate(over="ignore", invalid="ignore"):  # Non-finite values give no profile.
        profile = measure_error_profile(algorithm, task, table, initial)
    if profile is None:
        return None
    is_continuing = task.gamma < 1 and table.continues.all()
    preferred = 1 / (1 - task.gamma) if is_continuing else None
    horizon = select_horizon(profile, preferred)
    return None if horizon == preferred else horizon


def _compute_stepsize(
    algorithm: Algorithm, tasks: Sequence[Task], horizon: float | None
) -> Stepsize:
    candidates = (
        algorithm.compute_default_stepsize(replace(task, effective_horizon=horizon))
        for task in tasks
    )
    return min(candidates, key=lambda stepsize: float(stepsize(0)))
