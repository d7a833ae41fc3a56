"""The interpreted loop, for jobs that take less time than their compilation would."""

from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from functools import cache
from typing import Any

import numpy as np

from sa_rl._jit.compilation import EntryPoint
from sa_rl._jit.tiers import PythonBudget, is_interpretable
from sa_rl._jit.trees import get_learner_view
from sa_rl.engine.loop.inner_loop import Learner, build_advance_kernel
from sa_rl.engine.loop.outer_loop import NO_OUTCOME_COUNTS, LoopSchedule, prepare_loop
from sa_rl.engine.sources.sampler import Source

MAX_PYTHON_STEPS = 25_000
"""For each variant of the loop. Python takes this many steps in half the time of a compilation."""

_MIN_STEPS_PER_CALL = 20  # The overhead of a call, which makes many short calls compile too.
_planned_step_count: ContextVar[int | None] = ContextVar("planned_step_count", default=None)


@contextmanager
def declare_planned_steps(step_count: int | None) -> Iterator[None]:
    """Declare `step_count` steps per learner within the block. Undeclared jobs always compile."""
    token = _planned_step_count.set(step_count)
    try:
        yield
    finally:
        _planned_step_count.reset(token)


def should_interpret(
    update: Callable[..., None], source: Source, learners: Learner, n_steps: int
) -> bool:
    """Return whether to take `n_steps` steps of every learner with `interpret_steps`.

    That requires a short job, kernels that are bitwise equal in Python, and no machine code.
    """
    planned_step_count, estimate = _planned_step_count.get(), learners.estimate
    learner_count = learners.progress.key.size
    if planned_step_count is None or planned_step_count * learner_count > MAX_PYTHON_STEPS:
        return False
    is_table = estimate.dense is None and estimate.sparse is None
    if not (is_table and is_interpretable(update) and is_interpretable(source.sampler.draw)):
        return False
    loop = prepare_loop(update, source, learners, LoopSchedule())
    work = learner_count * max(n_steps, _MIN_STEPS_PER_CALL)
    return _get_budget(loop).try_spend(work, lambda: loop.argument_types)


@cache
def _get_budget(loop: EntryPoint) -> PythonBudget:
    return PythonBudget(loop.dispatcher, MAX_PYTHON_STEPS)


def interpret_steps(
    update: Callable[..., None],
    source: Source,
    learners: Learner,
    n_steps: int,
    outcome_counts: Any = NO_OUTCOME_COUNTS,
    indices: Iterable[tuple[int, ...]] | None = None,
) -> None:
    """Run the loop's kernels in Python, on the same random numbers, checking every index.

    Args:
        update: The update kernel.
        source: The source, with stacked data.
        learners: The stacked learners.
        n_steps: The number of steps of each learner.
        outcome_counts: As in `Simulation`.
        indices: The (run, agent) of each learner to advance, by default all.
    """
    advance = build_advance_kernel(update, source.sampler)
    with np.errstate(over="ignore", invalid="ignore"):  # SplitMix64 relies on integer overflow.
        for run, agent in indices or np.ndindex(learners.progress.key.shape[:2]):
            counts = (
                outcome_counts[run, 0] if run < len(outcome_counts) else outcome_counts.flat[:0]
            )
            advance((*get_learner_view((learners, source.data), run, agent), counts), n_steps)
