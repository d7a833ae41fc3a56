"""The induction over cells of steps from one starting step, and the final bound (the theorem)."""

import bisect
import math
from typing import NamedTuple

import numpy as np

from sa_rl._util.types import Floats
from sa_rl.bounds.instance.concentration import bound_martingale_maximum
from sa_rl.bounds.instance.coupling import compute_coupling_factor
from sa_rl.bounds.instance.fluctuation import Amplitudes, FluctuationTerms
from sa_rl.bounds.instance.mean_path import Comparison, update_comparison
from sa_rl.bounds.instance.problem import Problem
from sa_rl.bounds.instance.schedule import CELL_EDGES, StepsizeBounds, find_cell

_MAX_ATTEMPT_COUNT = 16
_INFLATION = 1.15


class _Cell(NamedTuple):
    """The bounds on the error, its half span and the mean returns in one cell of steps.

    It also holds the bounds on the mean path at the beginning of the cell.
    """

    first_step: float
    levels: Floats
    comparison: Comparison


class Envelope:
    """Bounds on every agent's error on consecutive cells, which are added one at a time.

    For a method with a `Switching`, the cells describe the run that is at x* at `first_step`, and
    the distance from that run is added to each bound.

    Args:
        problem: The constants of the analysis.
        first_step: k₀, at which all agents hold the same estimate.
        radius: A bound on the sup-norm error at `first_step`.

    Attributes:
        end_step: The envelope covers the steps from `first_step` up to but excluding this one.
    """

    def __init__(self, problem: Problem, first_step: float, radius: float) -> None:
        self._problem, self.radius = problem, radius
        self._switching = problem.linearization.switching
        self.first_step = self.end_step = first_step
        self._cells: list[_Cell] = []
        self._times = np.empty(len(CELL_EDGES))
        self._amplitudes = np.empty((len(CELL_EDGES), len(Amplitudes._fields)))

    def get_cell_error(self, step: float) -> float:
        """Return the bound on the absolute error in the cell that contains `step`."""
        return float(self._cells[self._find_index(step)].levels[0])

    def compute_uniform_bound(self, step: float) -> float:
        """Return the bound at a covered `step` that holds for all steps and agents at once."""
        return self.get_cell_error(step) + self._compute_coupling_distance(step)

    def compute_terms(self, step: float) -> FluctuationTerms:
        """Return the terms of the fluctuation bound at `step`, which the envelope must cover."""
        problem, count = self._problem, self._find_index(step) + 1
        time = problem.schedule.compute_time(step)
        return problem.fluctuation.compute_terms(
            self._times[:count], self._amplitudes[:count], (time, time), problem.final_iota
        )

    def compute_bound(self, step: float) -> float:
        """Return the bound on the error of the agents' mean at exactly a covered `step`."""
        problem, index = self._problem, self._find_index(step)
        time, entry_count = problem.schedule.compute_time(step), problem.response.entry_count
        terms = FluctuationTerms(*(term[:entry_count] for term in self.compute_terms(step)))
        comparison = self._cells[index].comparison.advance(time - self._times[index])
        offsets = terms.mismatch + terms.bias + self._bound_mean_path(comparison, time)
        bound = bound_martingale_maximum(
            offsets, terms.variance, terms.max_increment, problem.final_delta
        )
        return min(bound, self.get_cell_error(step)) + self._compute_coupling_distance(step)

    def add_cell(self) -> bool:
        """Extend the envelope by one cell, and return whether that was possible."""
        problem, first_step, index = self._problem, self.end_step, len(self._cells)
        if first_step >= CELL_EDGES[-1] or not problem.allows_step(first_step):
            return False
        end_step = float(CELL_EDGES[find_cell(first_step) + 1])
        time, end_time = map(problem.schedule.compute_time, (first_step, end_step))
        bounds, iota = problem.schedule.get_bounds(first_step), problem.envelope_iota
        iota += math.log(end_step)
        comparison = Comparison(np.zeros(problem.response.entry_count))
        candidate = np.zeros(3)
        if self._cells:
            comparison = self._cells[-1].comparison.advance(time - self._times[index - 1])
            candidate = self._cells[-1].levels
        self._times[index] = time
        times, amplitudes = self._times[: index + 1], self._amplitudes[: index + 1]
        # The updates since the last average can lie in earlier cells.
        round_start = max(self._find_index(first_step - problem.sync_period), 0)

        for _ in range(_MAX_ATTEMPT_COUNT):
            amplitudes[index] = problem.fluctuation.compute_amplitudes(bounds, *candidate)
            terms = problem.fluctuation.compute_terms(times, amplitudes, (time, end_time), iota)
            max_step = float(Amplitudes(*amplitudes[round_start:].max(axis=0)).step)
            levels, updated = self._compute_levels(
                terms.compute_total(iota), comparison, bounds, time, max_step
            )
            if (levels <= candidate).all():
                amplitudes[index] = problem.fluctuation.compute_amplitudes(bounds, *levels)
                self._cells.append(_Cell(first_step, levels, updated))
                self.end_step = end_step
                return True
            candidate = _INFLATION * levels
        return False

    def _find_index(self, step: float) -> int:
        return bisect.bisect_right(self._cells, step, key=lambda cell: cell.first_step) - 1

    def _compute_coupling_distance(self, step: float) -> float:
        if self._switching is None:
            return 0.0
        return self.radius * compute_coupling_factor(self._problem, self.first_step, step)

    def _bound_mean_path(self, comparison: Comparison, time: float) -> Floats:
        """Bound the absolute value of each entry of the mean path from `time` on."""
        if self._switching is None:
            return self.radius * self._problem.response.bound_transient(time - self._times[0])[:1]
        return np.maximum(comparison.upper, comparison.lower)

    def _compute_levels(
        self,
        rows: Floats,
        comparison: Comparison,
        bounds: StepsizeBounds,
        time: float,
        max_step: float,
    ) -> tuple[Floats, Comparison]:
        """Return the error, spread and drift levels that the fluctuation bounds `rows` imply.

        The bounds on the mean path are returned too.
        """
        problem, response = self._problem, self._problem.response
        returns, entry_count = problem.linearization.returns, response.entry_count
        disagreement = 2 * problem.sync_period * max_step
        values, centered = rows[: 2 * entry_count].reshape(2, -1)
        if self._switching is None:
            transient = self.radius * response.bound_transient(time - self._times[0])
            error = values.max() + transient[0] + disagreement
            spread = min(error, centered.max() + transient[1] + disagreement)
            drift = returns.bound_change(returns.mean_lipschitz, error, spread)
            return np.array([error, spread, drift]), comparison

        # The comparison runs in continuous time, so it needs w between two steps as well.
        decay = 2 * (1 + bounds.deviation) * bounds.reference * response.matrix_norm * values.max()
        between_steps = rows + 2 * (4 * max_step + decay)
        rates = problem.schedule.gains * problem.linearization.mixing.entry_frequencies
        rates = rates * max(1 - bounds.deviation, 0.0)
        comparison = update_comparison(self._switching, comparison, between_steps, rates)
        error = (values + self._bound_mean_path(comparison, time)).max() + disagreement
        spread = ((centered + comparison.upper).max() + centered.max() + comparison.lower) / 2
        drift = response.bound_drift(between_steps)
        return np.array([error, min(error, spread + disagreement), drift]), comparison
