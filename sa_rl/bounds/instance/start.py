"""The choice of the starting step, and the bound on the error at that step (Lemma 10)."""

import math
from collections.abc import Iterator

import numpy as np

from sa_rl._util.types import Floats
from sa_rl.bounds.instance.envelope import Envelope
from sa_rl.bounds.instance.problem import Problem
from sa_rl.bounds.instance.schedule import CELL_EDGES
from sa_rl.bounds.projection import Projection
from sa_rl.bounds.visit import compute_visit_bound
from sa_rl.sa.operator import Operator

_LOOKAHEAD = 16  # Two starting steps are compared at this multiple of the later one.
_MIN_IMPROVEMENT = 0.98
_MAX_GROWTH = 1e6  # An envelope that exceeds the problem's scale by this factor is not extended.


class StartSearch:
    """Selects the starting steps, independently of the steps for which bounds are requested.

    Args:
        operator: The agent's operator.
        problem: The constants of the analysis.
        start: The initial estimate, in the operator's coordinates.
        projection: The agent's projection, or None if it has none.
    """

    def __init__(
        self, operator: Operator, problem: Problem, start: Floats, projection: Projection | None
    ) -> None:
        self._operator, self._problem, self._start = operator, problem, start
        self._projection, self._values = projection, operator.compute_readout(operator.root)
        self._initial_error = float(np.abs(operator.compute_readout(start) - self._values).max())
        self._scale = self._initial_error + float(np.abs(self._values).max())
        self._scale += problem.linearization.returns.max_size
        self._envelopes: list[Envelope] = []
        self._stalled: set[Envelope] = set()
        self._errors_at_projections: dict[float, float] = {}
        self._search = self._iterate_starts()
        self._searched_step = -1.0

    def find_first_step(self) -> float | None:
        """Return the first step that has a bound, or None if no step has one."""
        while not self._envelopes and self._searched_step < math.inf:
            self._searched_step = next(self._search, math.inf)
        return self._envelopes[0].first_step if self._envelopes else None

    def find_last_envelope(self, step: float) -> Envelope | None:
        """Return the envelope of the best starting step, or None if it does not cover `step`."""
        while self._searched_step < math.inf:
            self._searched_step = next(self._search, math.inf)
        envelope = self._envelopes[-1]
        return envelope if envelope.first_step <= step and self._extend(envelope, step) else None

    def find_envelope(self, step: float) -> Envelope | None:
        """Return the best envelope that covers `step`, or None if none does."""
        while self._searched_step <= step:
            self._searched_step = next(self._search, math.inf)
        started = [envelope for envelope in self._envelopes if envelope.first_step <= step]
        # Any other envelope ends at the step at which it was compared with its successor.
        if started:
            self._extend(started[-1], step)
        covering = (envelope for envelope in started if step < envelope.end_step)
        return min(
            covering, key=lambda envelope: envelope.compute_uniform_bound(step), default=None
        )

    def _iterate_starts(self) -> Iterator[float]:
        """Try starting steps until one is no better than the last, and yield each step tried."""
        for first_step, radius in self._iterate_candidates():
            envelope = Envelope(self._problem, first_step, radius)
            step = _LOOKAHEAD * max(first_step, 1.0)
            if self._extend(envelope, step):
                if self._envelopes and self._extend(incumbent := self._envelopes[-1], step):
                    threshold = _MIN_IMPROVEMENT * incumbent.compute_uniform_bound(step)
                    if envelope.compute_uniform_bound(step) >= threshold:
                        return
                self._envelopes.append(envelope)
            yield first_step

    def _iterate_candidates(self) -> Iterator[tuple[float, float]]:
        """Yield each possible starting step, and the bound on the error there."""
        problem, period = self._problem, self._problem.sync_period
        yield 0.0, self._initial_error
        if problem.schedule.stepsize.is_constant:
            return  # The conditions are the same at every step.
        steps = self._projection.steps if self._projection else 2.0 ** np.arange(4, 60)
        for step in steps[steps < CELL_EDGES[-1] / (2 * _LOOKAHEAD)].tolist():
            first_step = period * (step // period + 1) if period else step
            # This test is much cheaper than the visit bound.
            if not (problem.allows_step(step) and Envelope(problem, first_step, 1.0).add_cell()):
                continue
            if self._projection is not None:
                yield first_step, self._compute_projected_radius(self._projection, step)
            elif math.isfinite(radius := self._compute_radius(first_step)):
                yield first_step, radius
            else:
                return

    def _extend(self, envelope: Envelope, step: float) -> bool:
        """Extend `envelope` to cover `step`, and return whether it does."""
        while envelope.end_step <= step and envelope not in self._stalled:
            cell_start = envelope.end_step
            if not (envelope.add_cell() and self._accept_cell(envelope, cell_start)):
                self._stalled.add(envelope)
        return step < envelope.end_step

    def _accept_cell(self, envelope: Envelope, cell_start: float) -> bool:
        """Return whether `envelope` may continue. It ends at a projection that can be active."""
        error, projection = envelope.get_cell_error(cell_start), self._projection
        if projection is not None and error > projection.compute_margin(self._values):
            steps = projection.steps[projection.steps > envelope.first_step]
            steps = steps[(steps >= cell_start) & (steps < envelope.end_step)]
            if steps.size:
                step = float(steps[0])
                envelope.end_step = step
                previous = self._errors_at_projections.get(step, math.inf)
                self._errors_at_projections[step] = min(previous, error)
                return False
        return error <= _MAX_GROWTH * max(envelope.radius, self._scale)

    def _compute_radius(self, step: float) -> float:
        """Return a bound on the error at `step` of an agent without a projection."""
        operator, stepsize = self._operator, self._problem.schedule.stepsize
        visit = compute_visit_bound(operator, stepsize, step, self._problem.side_delta, self._start)
        radius = float(visit.value)
        if stepsize(0) <= 1 and (box := operator.box(self._start)) is not None:
            radius = min(radius, max(box[1] - self._values.min(), self._values.max() - box[0]))
        return radius

    def _compute_projected_radius(self, projection: Projection, step: float) -> float:
        """Return a bound on the error after the projection at `step`, or the next average."""
        problem, returns = self._problem, self._problem.linearization.returns
        low, high = float(self._values.min()), float(self._values.max())
        radius = max(projection.high - low, high - projection.low)
        if problem.linearization.features is None:  # Clipping does not increase the error.
            radius = min(radius, self._errors_at_projections.get(step, math.inf))
        unit_step = problem.fluctuation.compute_unit_step(problem.schedule.get_bounds(step))
        growth = math.expm1(min(returns.path_lipschitz * unit_step * problem.sync_period, 500.0))
        return radius + growth * (radius + returns.max_size / returns.path_lipschitz)
