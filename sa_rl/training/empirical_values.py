"""The values of a model-based agent, which are a function of each run's transition counts."""

import numpy as np

from sa_rl._util.types import Floats
from sa_rl.engine.loop.learners import Learners
from sa_rl.training.resolution import ResolvedConfig
from sa_rl.training.run_counts import RunCounts


class EmpiricalValues:
    """Solves a run's empirical model when its values are read, and at most once per step count.

    Reading leaves the learners unchanged, so no result depends on when the values were read.
    """

    def __init__(self, resolved: ResolvedConfig, learners: Learners, counts: RunCounts) -> None:
        self._resolved, self._learners, self._counts = resolved, learners, counts
        self._solutions: dict[int, tuple[int, Floats]] = {}

    def compute_weights(self, runs: slice) -> Floats:
        """Return the flat optimal action values of each of `runs`. They may be a cached array."""
        weights = [self._solve_run(run) for run in range(self._learners.n_runs)[runs]]
        return weights[0][None] if len(weights) == 1 else np.stack(weights)

    def adjust_run(self, run: int) -> None:
        """Copy the values to the estimate, which `EpsilonGreedy` and `Softmax` read."""
        self._learners.state.estimate.read[run] = self._solve_run(run)

    def _solve_run(self, run: int) -> Floats:
        step_count = int(self._learners.steps[run].max())
        if not step_count:
            return self._resolved.initial
        if run not in self._solutions or self._solutions[run][0] != step_count:
            from sa_rl.training.dataset.convergence import solve_optimal_table  # It imports SciPy.

            counts = self._counts.get_counts(run)
            weights = solve_optimal_table(self._resolved, self._learners, counts)
            self._solutions[run] = step_count, weights
        return self._solutions[run][1]
