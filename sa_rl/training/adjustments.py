"""Changes that Python makes to a run's state between compiled steps.

An adjustment is applied whenever a run's own step count reaches a point of a fixed geometric
grid. Results therefore depend neither on how `learn` is split nor on the other runs.
"""

from collections.abc import Callable, Sequence
from typing import Any, Protocol

import numpy as np

from sa_rl._util.types import Ints
from sa_rl.engine.loop.learners import Learners
from sa_rl.engine.update.estimate import EstimateState


class Adjustment(Protocol):
    """A change to one run's state, which may read the run's transition counts."""

    def adjust_run(self, run: int) -> None:
        """Modify the state of `run`, whose step count has just reached a grid point."""


class RuleAdjustment:
    """Applies the function `Rule.adjust` of an algorithm to each agent of a run."""

    def __init__(self, adjust: Callable[[EstimateState, Any], None], learners: Learners) -> None:
        self._adjust, self._learners = adjust, learners

    def adjust_run(self, run: int) -> None:
        """Call `Rule.adjust` on the estimate and the memory of each agent of `run`."""
        for agent in range(self._learners.n_agents):
            learner = self._learners.get_learner(run, agent)
            self._adjust(learner.estimate, learner.memory)


def _build_step_grid() -> Ints:
    grid = [100]
    while grid[-1] <= 2**62:
        grid.append(grid[-1] + grid[-1] // 10)
    return np.array(grid)


_STEP_GRID = _build_step_grid()


def find_next_grid_step(step_count: int | Ints) -> Ints:
    """Return the first point above `step_count` of the grid 100, 110, 121, ..."""
    return _STEP_GRID[np.searchsorted(_STEP_GRID, step_count, side="right")]


def get_grid_index(step_count: int) -> int:
    """Return the number of points of the grid that are below `step_count`."""
    return int(np.searchsorted(_STEP_GRID, step_count))


def advance_with_adjustments(
    advance: Callable[[int], None],
    learners: Learners,
    adjustments: Sequence[Adjustment],
    step_count: int,
) -> None:
    """Take `step_count` steps through `advance`, and adjust each run at its grid points."""
    if not adjustments:
        advance(step_count)
        return
    while step_count > 0 and not learners.diverged.any():
        is_active = (learners.remaining_episodes > 0).any(axis=1)
        steps = learners.steps.max(axis=1)
        grid_steps = find_next_grid_step(steps)
        chunk_size = int((grid_steps - steps).min(where=is_active, initial=step_count))
        advance(chunk_size)
        step_count -= chunk_size
        has_arrived = (learners.steps.max(axis=1) == grid_steps) & ~learners.diverged.any(axis=1)
        for run in np.flatnonzero(has_arrived).tolist():
            for adjustment in adjustments:
                adjustment.adjust_run(run)
