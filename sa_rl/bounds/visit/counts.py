"""Bounds on an entry's visit count, and on the sample weights and the noise after those visits."""

import math
from typing import NamedTuple

import numpy as np

from sa_rl._jit import compile_cached, kernel
from sa_rl._util.types import Floats
from sa_rl.sa.stepsizes import Stepsize

# Visit counts below this are tabulated individually.
_TABLE_LENGTH = 8192
_CELL_GROWTH = 1 + 1 / 64
# The maximum decrease of the logarithm of a weight within one maximal inequality.
_MAX_BLOCK_DECAY = 0.25
# This replaces α = 1, for which log(1 − α) is infinite. It can only increase the bound.
_MAX_STEPSIZE = 1 - 2.0**-53


class VisitTimes(NamedTuple):
    """The constants of the time between visits, for each group of entries.

    Attributes:
        hitting_time: h, the maximum expected number of updates until the next visit.
        return_low: m⁻, the minimum expected return time.
        return_high: m⁺, the maximum expected return time.
        dispersion: b, the Bernstein variance of a return time over its mean, in [h, 2h].
        confidence: ι′. Each bound on a visit count fails with probability at most exp(−ι′).
    """

    hitting_time: Floats
    return_low: Floats
    return_high: Floats
    dispersion: Floats
    confidence: float


class StepsizeDecay(NamedTuple):
    """The stepsize a/(n + h)^z, with the sums −Σ log(1 − α) over the first n visits."""

    a: float
    h: float
    z: float
    cumulative: Floats

    @classmethod
    def from_stepsize(cls, stepsize: Stepsize) -> StepsizeDecay:
        log_decays = -np.log1p(-np.minimum(stepsize(np.arange(_TABLE_LENGTH)), _MAX_STEPSIZE))
        return cls(stepsize.a, stepsize.h, stepsize.z, np.append(0.0, np.cumsum(log_decays)))


class NoiseBound(NamedTuple):
    """An upper bound on the weighted noise of an entry with deviation σ and range R.

    From `counts[c]` visits onward, the bound is σ·deviation_factor[c] + R·range_factor[c].
    """

    counts: Floats
    deviation_factor: Floats
    range_factor: Floats


@kernel
def compute_min_visits(visit_times: VisitTimes, group: int, updates: float) -> float:
    """Return a high-probability lower bound on the visits to `group` in a window of `updates`."""
    h = visit_times.hitting_time[group]
    if h <= 1:
        return updates
    slack = visit_times.dispersion[group] * visit_times.confidence / 2
    root_duration = math.sqrt(max(updates - h * visit_times.confidence + slack, 0.0)) - math.sqrt(
        slack
    )
    if root_duration < math.sqrt(h):
        return 0.0
    return 1 + np.floor((root_duration**2 - h) / visit_times.return_high[group])


@kernel
def compute_max_visits(visit_times: VisitTimes, group: int, updates: float) -> float:
    """Return a high-probability upper bound on the visits to `group` in the first `updates`."""
    slack = visit_times.hitting_time[group] * visit_times.confidence
    max_duration = (math.sqrt(slack) + math.sqrt(slack + updates)) ** 2
    return min(updates, 1 + np.ceil(max_duration / visit_times.return_low[group]))


@kernel
def compute_residual_weight(decay: StepsizeDecay, first_count: float, visits: float) -> float:
    """Return an upper bound on the product of 1 − α(n) over `visits` counts from `first_count`."""
    if decay.z == 0:
        return math.exp(-visits * decay.cumulative[1])
    table_length = len(decay.cumulative) - 1
    total = 0.0
    if first_count < table_length:
        last_count = min(first_count + visits, table_length)
        total = decay.cumulative[int(last_count)] - decay.cumulative[int(first_count)]
        first_count, visits = last_count, first_count + visits - last_count
    # −log(1 − α) ≥ α, and the sum of a decreasing function is at least its integral.
    growth = math.log1p(visits / (first_count + decay.h))
    if decay.z < 1:
        power = 1 - decay.z
        growth = (first_count + decay.h) ** power * math.expm1(power * growth) / power
    return math.exp(-total - decay.a * growth)


def compute_noise_bound(
    stepsize: Stepsize, horizon: float, window: int, confidence: float
) -> NoiseBound:
    """Return a one-sided noise bound that holds at every visit count up to `horizon`.

    It fails with probability at most exp(−`confidence`). The counts are partitioned into cells, and
    the cells into blocks over which the weights decay little. One maximal inequality covers each
    block, so the union bound is over blocks rather than over counts.
    """
    cell_count = math.ceil(math.log(max(horizon, 1.0) + 1) / math.log(_CELL_GROWTH)) + 1
    edges = np.unique(np.ceil(_CELL_GROWTH ** np.arange(cell_count + 1)))
    counts, inner_counts = edges[:-1], np.diff(edges) - 1
    square_sums, max_weights = compute_weight_bounds(StepsizeDecay.from_stepsize(stepsize), edges)
    decay = -inner_counts * np.log1p(-np.minimum(stepsize(counts), _MAX_STEPSIZE))
    block_counts = np.maximum(np.ceil(decay / _MAX_BLOCK_DECAY), 1)
    block_decay = np.where(block_counts > inner_counts, 0.0, decay / block_counts)
    iota = window * (
        confidence + np.log(window * len(counts) * np.minimum(block_counts, inner_counts + 1))
    )
    deviation_factor = np.sqrt(2 * square_sums * iota) * np.cosh(block_decay / 2)
    range_factor = max_weights * iota * np.exp(block_decay) / 3
    suffix_maxima = (
        np.maximum.accumulate(term[::-1])[::-1] for term in (deviation_factor, range_factor)
    )
    return NoiseBound(np.append(0.0, counts), *(np.append(term[0], term) for term in suffix_maxima))


@compile_cached
def compute_weight_bounds(decay: StepsizeDecay, edges: Floats) -> tuple[Floats, Floats]:
    """Return upper bounds on v(n) and w(n) for each cell `edges[c]` ≤ n < `edges[c + 1]`.

    After n visits, v(n) is the sum of the squared sample weights and w(n) is the maximum weight.
    """
    square_sums, max_weights = np.empty(len(edges) - 1), np.empty(len(edges) - 1)
    count, v, w = 0.0, 0.0, 0.0
    for cell in range(-1, len(edges) - 1):
        max_v, max_w, end = v, w, edges[cell + 1]
        # Small strides keep the bound tight, and a stride of 1 makes the early counts exact.
        stride = 1.0 if count < _TABLE_LENGTH else np.ceil((end - count) / 4)
        while count < end:
            max_v, max_w = max(max_v, v), max(max_w, w)
            visits = min(stride, end - count)
            first_stepsize = decay.a / (count + decay.h) ** decay.z
            last_stepsize = decay.a / (count + visits - 1 + decay.h) ** decay.z
            # Each visit moves v toward α/(2 − α) by the fraction 1 − (1 − α)².
            level = first_stepsize / (2 - first_stepsize)
            residual_weight = math.exp(
                visits
                * math.log1p(-min(last_stepsize if v > level else first_stepsize, _MAX_STEPSIZE))
            )
            v = level + (v - level) * residual_weight * residual_weight
            w = max(w * compute_residual_weight(decay, count, visits), first_stepsize)
            if visits > 1:
                max_v, max_w = max(max_v, v), max(max_w, w)
            count = min(count + visits, end)
        if cell >= 0:
            square_sums[cell], max_weights[cell] = max_v, max_w
    return square_sums, max_weights
