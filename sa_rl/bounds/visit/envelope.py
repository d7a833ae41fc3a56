"""The recursion of the visit bound: a nonincreasing envelope of each entry's error.

An entry's error is a weighted average of its initial error, its noise terms, and the errors that
its targets read. The envelope at earlier grid times bounds the last of these, which gives the
envelope at the next grid time.
"""

import math
from typing import Any, NamedTuple

import numpy as np

from sa_rl._jit import compile_cached, kernel
from sa_rl._util.types import Floats, Ints
from sa_rl.bounds.visit.counts import (
    NoiseBound,
    StepsizeDecay,
    VisitTimes,
    compute_max_visits,
    compute_min_visits,
    compute_residual_weight,
)

# Older levels that contribute less than this fraction are combined into one term.
_NEGLIGIBLE_FRACTION = 1e-4


class EntryConstants(NamedTuple):
    """The constants of each entry, or their maxima over each group of entries.

    Attributes:
        group: The entry's index in the arrays of `VisitTimes`.
        deviation: σ, an upper bound on the standard deviation of the noise.
        size: R, an upper bound on the absolute value of the noise.
        initial_error: |e_0|.
        worst_case_error: A deterministic upper bound on |e| at all times.
    """

    group: Ints
    deviation: Floats
    size: Floats
    initial_error: Floats
    worst_case_error: Floats


class SuccessorLinks(NamedTuple):
    """`Successors` as flat arrays, in compressed sparse row format.

    State 0 denotes a target that reads no state, so each row sums to 1. `factor` is β.
    """

    offsets: Ints
    successor: Ints
    probability: Floats
    state: Ints
    weight: Floats
    gap: Floats
    greedy: float
    factor: float
    """β."""


@kernel
def compute_next_lag(lag: int) -> int:
    """Return the successor of `lag` in the window lengths 1, 2, ..., 8, 10, 12, 15, ... levels."""
    return lag + max(1, lag // 4)


@kernel
def _find_maximum(values: Floats | Ints) -> Any:
    """Return `values.max()`, whose implementation in Numba takes a second to compile."""
    maximum = values[0]
    for value in values:
        if value > maximum or value != value:
            maximum = value
    return maximum


@kernel
def _compute_target_errors(
    links: SuccessorLinks, level: Floats, target_errors: Floats, greedy_errors: Floats
) -> None:
    """Write to `target_errors` the maximum error of a target at each state, if |e| ≤ `level`."""
    for state in range(len(target_errors)):
        target_errors[state] = greedy_errors[state] = 0.0
    for i in range(len(level)):
        state = links.state[i]
        target_errors[state] += links.weight[i] * level[i]
        greedy_errors[state] = max(greedy_errors[state], level[i] - links.gap[i])
    for state in range(len(target_errors)):
        target_errors[state] = links.factor * (
            target_errors[state] + links.greedy * greedy_errors[state]
        )


@kernel
def _bound_successor_average(
    links: SuccessorLinks,
    i: int,
    state_errors: Floats,
    deviation_factor: float,
    range_factor: float,
) -> float:
    """Bound the weighted average of `state_errors` over the sampled successors of entry `i`."""
    mean, variance, maximum = 0.0, 0.0, 0.0
    for link in range(links.offsets[i], links.offsets[i + 1]):
        mean += links.probability[link] * state_errors[links.successor[link]]
        maximum = max(maximum, state_errors[links.successor[link]])
    for link in range(links.offsets[i], links.offsets[i + 1]):
        variance += links.probability[link] * (state_errors[links.successor[link]] - mean) ** 2
    return min(
        maximum, mean + math.sqrt(variance) * deviation_factor + (maximum - mean) * range_factor
    )


@compile_cached
def compute_envelope(
    grid: Floats,
    visit_times: VisitTimes,
    decay: StepsizeDecay,
    noise: NoiseBound,
    successor_noise: NoiseBound,
    entries: EntryConstants,
    links: SuccessorLinks,
) -> Floats:
    """Return the values E_j that bound ‖e‖_∞ from time `grid[j]` to the horizon.

    `noise` bounds the noise at x*. `successor_noise` uses the same visit counts, and bounds the
    deviation that is due to the sampling of successor states.
    """
    n_entries, n_groups = len(entries.group), len(visit_times.hitting_time)
    n_states = max(_find_maximum(links.state), _find_maximum(links.successor)) + 1
    target_errors, decrease, scratch = np.empty(n_states), np.empty(n_states), np.empty(n_states)
    level, bound, initial_excess = (
        entries.worst_case_error.copy(),
        np.empty(n_entries),
        np.empty(n_entries),
    )
    # cumulative_decrease[l, i] sums the contributions to entry i of the envelope's decreases at
    # levels 1 to l, each evaluated at its own level.
    cumulative_decrease = np.zeros((len(grid), n_entries))
    max_visits, residual_weight = np.zeros((len(grid), n_groups)), np.empty(n_groups)
    cell = np.zeros(n_groups, np.int64)
    max_errors, max_cumulative_decrease = np.empty(len(grid)), np.zeros(len(grid))
    max_errors[0] = _find_maximum(level)
    _compute_target_errors(links, level, target_errors, scratch)
    for i in range(n_entries):
        initial_excess[i] = max(
            0.0,
            entries.initial_error[i] - _bound_successor_average(links, i, target_errors, 0.0, 0.0),
        )

    for j in range(1, len(grid)):
        for g in range(n_groups):
            visits = compute_min_visits(visit_times, g, grid[j])
            max_visits[j, g], residual_weight[g] = (
                compute_max_visits(visit_times, g, grid[j]),
                compute_residual_weight(decay, 0.0, visits),
            )
            while cell[g] + 1 < len(noise.counts) and noise.counts[cell[g] + 1] <= visits:
                cell[g] += 1
        for i in range(n_entries):
            c = cell[entries.group[i]]
            noise_term = (
                entries.deviation[i] * noise.deviation_factor[c]
                + entries.size[i] * noise.range_factor[c]
            )
            bound[i] = (
                min(entries.size[i], noise_term)
                + initial_excess[i] * residual_weight[entries.group[i]]
            )
            bound[i] += _bound_successor_average(
                links,
                i,
                target_errors,
                successor_noise.deviation_factor[c],
                successor_noise.range_factor[c],
            )

        lag = 1
        while lag < j and max_cumulative_decrease[j - lag] > 0:
            newest, oldest = j - lag, max(0, j - compute_next_lag(lag))
            for g in range(n_groups):
                visits = compute_min_visits(visit_times, g, grid[j] - grid[newest])
                residual_weight[g] = compute_residual_weight(decay, max_visits[newest, g], visits)
            max_contribution = _find_maximum(residual_weight) * max_cumulative_decrease[newest]
            if max_contribution < _NEGLIGIBLE_FRACTION * max_errors[j - 1] * (1 - links.factor):
                oldest = 0
            for i in range(n_entries):
                bound[i] += residual_weight[entries.group[i]] * (
                    cumulative_decrease[newest, i] - cumulative_decrease[oldest, i]
                )
            lag = j - oldest

        for i in range(n_entries):
            level[i] = min(level[i], bound[i])
        max_errors[j] = _find_maximum(level)
        for state in range(n_states):
            decrease[state] = target_errors[state]
        _compute_target_errors(links, level, target_errors, scratch)
        for state in range(n_states):
            decrease[state] -= target_errors[state]
        for i in range(n_entries):
            c = cell[entries.group[i]]
            average_decrease = _bound_successor_average(
                links,
                i,
                decrease,
                successor_noise.deviation_factor[c],
                successor_noise.range_factor[c],
            )
            cumulative_decrease[j, i] = cumulative_decrease[j - 1, i] + average_decrease
            max_cumulative_decrease[j] = max(max_cumulative_decrease[j], cumulative_decrease[j, i])
    return max_errors
