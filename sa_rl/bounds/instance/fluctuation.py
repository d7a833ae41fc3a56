"""The bound on w, the linear response to all that the mean dynamics leave out (Lemmas 4, 5, 7)."""

from typing import NamedTuple

import numpy as np

from sa_rl._util.types import Floats
from sa_rl.bounds.instance.concentration import bound_martingale, bound_path_sum
from sa_rl.bounds.instance.response import BinTable, Response
from sa_rl.bounds.instance.schedule import Schedule, StepsizeBounds
from sa_rl.sa.linearization import Linearization

PATH_SUM_COUNT = 4
"""The applications of Lemma 1 for each row and agent."""

_MAX_STEP_GAIN = 0.5


class Amplitudes(NamedTuple):
    """The size of each perturbation while the envelope and the count event hold.

    Each is a number for one cell, or an array over bins. s is the reference stepsize.

    Attributes:
        step: The maximum change of any value at one step.
        direct_noise: The conditional deviation of the martingale's remainder that comes from
            the open returns, per unit of response.
        timing_noise: The same for the part that comes from the Poisson solution.
        direct_jump: The size of the martingale's increments, per unit of s·`BinTable.peak`.
        timing_jump: The same per unit of s·`BinTable.timing_peak`.
        mismatch: The drift that the deviation of the stepsizes causes.
        corrector: The size of the corrector Ψ.
        corrector_drift: The same times the decrement of a global stepsize.
        memory: The drift per unit of response to the entries of the open returns.
        delay: The drift per unit of `BinTable.delay_mass`.
        coupling: The drift per unit of `BinTable.coupling_mass`.
        clock_decrement: The maximum relative decrease of s at one step.
    """

    step: float
    direct_noise: float
    timing_noise: float
    direct_jump: float
    timing_jump: float
    mismatch: float
    corrector: float
    corrector_drift: float
    memory: float
    delay: float
    coupling: float
    clock_decrement: float


class FluctuationTerms(NamedTuple):
    """The terms of the bound on the fluctuation w around the mean path, each of shape (rows,).

    Attributes:
        leading_deviation: The square root of the predictable variation of the noise at x*.
        remainder_deviation: The same for the rest of the martingale.
        max_increment: The bound on the martingale's increments.
        mismatch: The bound on the drift from the deviation of the stepsizes.
        bias: The bound on the other drifts.
    """

    leading_deviation: Floats
    remainder_deviation: Floats
    max_increment: Floats
    mismatch: Floats
    bias: Floats

    @property
    def variance(self) -> Floats:
        """The bound on the predictable variation of the whole martingale."""
        return (self.leading_deviation + self.remainder_deviation) ** 2

    def compute_total(self, iota: float) -> Floats:
        """Bound each row of the fluctuation, on each side with failure probability exp(−`iota`)."""
        martingale = bound_martingale(self.variance, self.max_increment, iota)
        return martingale + self.mismatch + self.bias


class Fluctuation:
    """Evaluates the fluctuation bound for one linearization, schedule and number of agents."""

    def __init__(
        self, linearization: Linearization, schedule: Schedule, response: Response, agent_count: int
    ) -> None:
        self._returns, self._mixing = linearization.returns, linearization.mixing
        self._schedule, self._response, self._agent_count = schedule, response, agent_count
        self._max_poisson_weight = self._mixing.max_poisson_weight
        self._staleness = self._compute_staleness()

    def compute_unit_step(self, bounds: StepsizeBounds) -> float:
        """Return the maximum change of a value at one step, per unit of the return's size.

        It is infinite if the stepsizes are too large for the analysis.
        """
        returns = self._returns
        gain = returns.max_updates_per_step * self._response.reach * bounds.reference
        gain *= (1 + bounds.deviation) * self._compute_stale_factor(bounds)
        if not returns.path_lipschitz * gain < _MAX_STEP_GAIN:
            return np.inf
        return gain / (1 - returns.path_lipschitz * gain)

    def compute_amplitudes(
        self, bounds: StepsizeBounds, error: float, spread: float, drift: float
    ) -> Amplitudes:
        """Return the amplitudes in one cell.

        Args:
            bounds: The cell's stepsize bounds, for which `compute_unit_step` is finite.
            error: E, the envelope of the absolute error.
            spread: Z, the envelope of half the span of the error.
            drift: F, the envelope of the mean returns on which the stepsizes' deviation acts.
        """
        returns, is_global = self._returns, self._schedule.stepsize.is_global
        inflation, stale_factor = 1 + bounds.deviation, self._compute_stale_factor(bounds)
        mean_change = returns.bound_change(returns.mean_lipschitz, error, spread)
        size = returns.max_size + returns.bound_change(returns.path_lipschitz, error, spread)
        step = self.compute_unit_step(bounds) * size
        size += returns.path_lipschitz * step

        mean_size, later_mean = returns.max_mean + mean_change, returns.decay * returns.max_mean
        deviation = float(returns.td_deviations.max()) + later_mean
        random_change = returns.bound_change(returns.innovation_lipschitz, error, spread)
        corrector = returns.pending_count * size + self._max_poisson_weight * mean_size
        memory = bounds.decrement * (self._staleness * size + (not is_global) * corrector)
        memory += (returns.max_updates_per_step > 1) * stale_factor * returns.path_lipschitz * step
        innovation = returns.max_td_error + later_mean + mean_change
        return Amplitudes(
            step=step,
            direct_noise=inflation * random_change + bounds.deviation * deviation,
            timing_noise=inflation * mean_change + bounds.deviation * returns.max_mean,
            direct_jump=2 * inflation * returns.total_weight * innovation,
            timing_jump=2 * inflation * mean_size,
            mismatch=bounds.deviation * drift,
            corrector=inflation * corrector,
            corrector_drift=is_global * inflation * bounds.decrement * corrector,
            memory=inflation * memory,
            delay=inflation * returns.pending_lipschitz * step,
            coupling=inflation**2 * stale_factor * bounds.reference * size,
            clock_decrement=bounds.clock_decrement,
        )

    def compute_terms(
        self,
        cell_times: Floats,
        amplitudes: Floats,
        time_range: tuple[float, float],
        iota: float,
    ) -> FluctuationTerms:
        """Bound the fluctuation w at any one step whose time lies in `time_range`.

        Args:
            cell_times: The time at which each cell so far begins. w is 0 at the first.
            amplitudes: One row of `Amplitudes` for each of those cells.
            time_range: The minimum and the maximum time.
            iota: Minus the logarithm of the failure probability of each path sum.
        """
        response, returns = self._response, self._returns
        max_lag = time_range[1] - cell_times[0]
        count = int(np.searchsorted(response.edges[:-1], max_lag, side="right"))
        table = BinTable(*(column[:count] for column in response.table))
        near, far = response.edges[:count], response.edges[1 : count + 1]
        lengths = np.minimum(far, max_lag) - near + response.margin
        earliest = np.maximum(time_range[0] - far - response.margin, cell_times[0])
        stepsizes = self._schedule.compute_reference(earliest)
        later_maxima = np.maximum.accumulate(amplitudes[::-1])[::-1]
        size = Amplitudes(*later_maxima[np.searchsorted(cell_times, earliest, side="right") - 1].T)

        def scale(factors: Floats | float, column: Floats) -> Floats:
            return (stepsizes * factors)[:, None] * column

        def bound_sum(mean: Floats, peaks: Floats) -> Floats:
            peaks = self._mixing.oscillation * peaks
            return bound_path_sum(mean, peaks.max(axis=0), peaks.sum(axis=0), iota)

        oscillation = self._mixing.oscillation * (3 if returns.window is None else 1)
        peak = oscillation * scale(1.0, table.noise_peak).max(axis=0) ** 2
        slopes = scale(1.0, table.slope) + np.c_[size.clock_decrement] * table.peak
        variation = (lengths * stepsizes) @ (table.peak * slopes)
        variation *= 4 * oscillation * response.noise_deviations.max() ** 2
        mean = stepsizes @ table.variance
        leading = np.sqrt(bound_path_sum(mean, peak, peak + variation, iota))

        direct = bound_sum(
            (lengths * stepsizes * size.direct_noise**2) @ table.direct_variance,
            scale(size.direct_noise * returns.total_weight, table.peak) ** 2,
        )
        timing = bound_sum(
            (lengths * stepsizes * size.timing_noise**2) @ table.timing_variance,
            scale(size.timing_noise, table.timing_peak) ** 2,
        )
        remainder = np.sqrt(direct) + np.sqrt(timing)
        jumps = scale(size.direct_jump, table.peak) + scale(size.timing_jump, table.timing_peak)

        bias = bound_sum(
            (lengths * size.memory * returns.memory_weight) @ table.mass
            + (lengths * size.delay) @ table.delay_mass
            + (lengths * size.coupling) @ table.coupling_mass,
            scale((size.memory + size.delay) * returns.memory_weight, table.peak)
            + scale(size.coupling, table.coupling_peak),
        )
        bias += 2 * scale(size.corrector, table.peak).max(axis=0)
        bias += (lengths * stepsizes * size.corrector) @ table.slope
        bias += (lengths * size.corrector_drift) @ table.peak
        mismatch = (lengths * size.mismatch) @ table.deviation_mass
        speedup = np.sqrt(self._agent_count)
        max_increment = jumps.max(axis=0) / self._agent_count
        return FluctuationTerms(
            leading / speedup, remainder / speedup, max_increment, mismatch, bias
        )

    def _compute_stale_factor(self, bounds: StepsizeBounds) -> float:
        """Bound the ratio of an open return's stepsize to the current one, on average over lags."""
        return 1 + bounds.decrement * self._staleness * self._returns.memory_weight

    def _compute_staleness(self) -> float:
        """Return the staleness: the maximum over lags l of l(1 + l/h) × applied fraction / weight.

        h is the offset of the stepsize, and the weight is that of lag l in a return.
        """
        returns, offset = self._returns, self._schedule.offset
        if returns.window is not None:
            return (returns.window - 1) * (1 + (returns.window - 1) / offset)
        # l·q^l ≤ u and l²·q^l ≤ 4u², where q = √β and u = 1/(e·log(1/q)).
        peak = -2 / (np.e * np.log(returns.decay))
        return float((1 - returns.decay) * peak * (1 + 4 * peak / offset))
