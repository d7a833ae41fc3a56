"""The constants of the analysis that do not depend on its starting step, and the division of δ."""

import math

from sa_rl.bounds.instance.fluctuation import PATH_SUM_COUNT, Fluctuation
from sa_rl.bounds.instance.response import Response
from sa_rl.bounds.instance.schedule import Schedule
from sa_rl.sa.linearization import Linearization
from sa_rl.sa.stepsizes import Stepsize

_SIDE_EVENT_COUNT = 5
_SIDE_FRACTION = 0.02
_HARMONIC_SUM = 43.0  # Bounds the sum of 1/k over the steps of all cells.


class Problem:
    """One operator's linearization, under one stepsize and one failure probability.

    Args:
        linearization: The operator's constants.
        stepsize: The agent's stepsize.
        delta: The failure probability of the bound.
        agent_count: The number of agents that average their estimates.
        sync_period: The steps between two averages, or 0 for one agent.

    Attributes:
        side_delta: The failure probability of each of five events: the start, the counts, the
            visits in windows of steps, the envelope, and the path sums at the final step.
        final_delta: The rest of `delta`, for the martingales at the final step.
        final_iota: Minus the logarithm of the failure probability of each final path sum.
        envelope_iota: The same for each inequality of the envelope at step k, less log k.
        window_iota: The same for the visits in the windows that begin at step k, less log k.
    """

    def __init__(
        self,
        linearization: Linearization,
        stepsize: Stepsize,
        delta: float,
        agent_count: int = 1,
        sync_period: int = 0,
    ) -> None:
        self.linearization, self.sync_period = linearization, sync_period
        self.side_delta = _SIDE_FRACTION * delta
        self.final_delta = delta - _SIDE_EVENT_COUNT * self.side_delta
        side_iota = -math.log(self.side_delta)
        self.schedule = Schedule(stepsize, linearization.mixing, side_iota + math.log(agent_count))
        self.response = Response(linearization, self.schedule, sync_period)
        self.fluctuation = Fluctuation(linearization, self.schedule, self.response, agent_count)
        entry_count, row_count = self.response.entry_count, self.response.table.peak.shape[1]
        path_sum_count = PATH_SUM_COUNT * agent_count
        self.final_iota = side_iota + math.log(entry_count * path_sum_count)
        self.envelope_iota = side_iota + math.log(row_count * (2 + path_sum_count) * _HARMONIC_SUM)
        self.window_iota = side_iota + math.log(entry_count * agent_count * _HARMONIC_SUM)

    def allows_step(self, step: float) -> bool:
        """Return whether the stepsizes from the cell of `step` on are small enough."""
        bounds = self.schedule.get_bounds(step)
        is_slow = (self.sync_period + 2) * bounds.reference <= self.response.margin
        return is_slow and math.isfinite(self.fluctuation.compute_unit_step(bounds))
