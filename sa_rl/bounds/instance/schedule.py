"""The deterministic reference stepsize, and how far the actual stepsizes deviate (Lemma 3)."""

import math
from typing import NamedTuple

import numpy as np

from sa_rl._util.types import Floats
from sa_rl.bounds.instance.concentration import bound_path_sum
from sa_rl.sa.linearization import MixingConstants
from sa_rl.sa.stepsizes import Stepsize

CELL_EDGES = np.append(0.0, np.floor(32 * 1.05 ** np.arange(779)))
"""The steps at which the envelope may change. The last one is about 1e18."""

_MAX_COUNT_DEVIATION = 0.5


class StepsizeBounds(NamedTuple):
    """Bounds that hold from the beginning of one cell onward, on the count event.

    Attributes:
        reference: s, the maximum reference stepsize.
        deviation: ε. Entry i's stepsize is within a fraction ε·η_i of its reference. It is
            infinite if the counts are still too small.
        decrement: ν, the maximum relative decrease of a stepsize at one update.
        clock_decrement: The same for the reference stepsize at one step.
    """

    reference: float
    deviation: float
    decrement: float
    clock_decrement: float


class Schedule:
    """The reference stepsize s_k·W of step k, where s_k is the increment of the time t(k).

    Args:
        stepsize: The agent's stepsize.
        mixing: The constants of the sampling chain.
        iota: The count event of one agent fails with probability at most exp(−iota).

    Attributes:
        gains: The diagonal of W for a per-visit stepsize, shape (m,). All ones otherwise.
        deviation_profile: η, shape (m,), at most 1.
    """

    def __init__(self, stepsize: Stepsize, mixing: MixingConstants, iota: float) -> None:
        self.stepsize = stepsize
        # The offset of a constant stepsize has no effect, and may be 0.
        self.offset = 1.0 if stepsize.is_constant else stepsize.h
        first, last = CELL_EDGES[:-1, None], CELL_EDGES[1:, None]
        frequencies = np.ones(len(mixing.entry_frequencies))
        count_deviations: Floats | float = 0.0
        self.deviation_profile = frequencies
        if not stepsize.is_global:
            frequencies, oscillations = mixing.entry_frequencies, mixing.count_oscillations
            iota += math.log(2 * len(frequencies) * len(first))
            means = frequencies * last
            count_deviations = bound_path_sum(means, oscillations, oscillations, iota) - means
            profile = np.sqrt(oscillations / frequencies)
            self.deviation_profile = profile / profile.max()
        self.gains = frequencies**-stepsize.z

        nominal_counts = frequencies * (first + self.offset)
        relative = count_deviations + self.offset * (1 - frequencies) + frequencies
        relative = relative / nominal_counts * (not stepsize.is_constant)
        retained = 1 - np.minimum(relative, _MAX_COUNT_DEVIATION)
        deviations = ((retained**-stepsize.z - 1) / self.deviation_profile).max(axis=1)
        table = np.column_stack(
            [
                stepsize(first[:, 0]),
                np.where(relative.max(axis=1) < _MAX_COUNT_DEVIATION, deviations, np.inf),
                stepsize.z / (nominal_counts * retained).min(axis=1),
                stepsize.z / (first[:, 0] + self.offset),
            ]
        )
        self._table = np.maximum.accumulate(table[::-1])[::-1]

    def get_bounds(self, step: float) -> StepsizeBounds:
        """Return the bounds of the cell that contains `step`."""
        return StepsizeBounds(*self._table[find_cell(step)].tolist())

    def compute_time(self, step: float) -> float:
        """Return the time of `step`: the integral of a/(k + h)^z over 0 ≤ k ≤ `step`."""
        growth, power = math.log1p(step / self.offset), 1 - self.stepsize.z
        if power == 0:
            return self.stepsize.a * growth
        return self.stepsize.a * self.offset**power * math.expm1(power * growth) / power

    def compute_reference(self, times: Floats) -> Floats:
        """Bound the reference stepsize of all steps whose time is at least each of `times`."""
        a, z = self.stepsize.a, self.stepsize.z
        if z == 1:
            return a / self.offset * np.exp(-times / a)
        return a * (self.offset ** (1 - z) + (1 - z) * times / a) ** (-z / (1 - z))


def find_cell(step: float) -> int:
    """Return the index of the cell that contains `step`."""
    return int(np.searchsorted(CELL_EDGES, step, side="right")) - 1
