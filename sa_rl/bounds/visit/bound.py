"""A high-probability bound for tabular updates, derived from the visit count of each entry.

docs/theory/visit.md gives the statement and the proof.
"""

import math
from functools import partial

import numpy as np
from numpy.typing import ArrayLike
from scipy import sparse

from sa_rl._util.types import Floats, Ints
from sa_rl._util.validation import validate_delta
from sa_rl.bounds.advice import get_advice
from sa_rl.bounds.bound import Bound, compute_decade_delta, validate_steps
from sa_rl.bounds.preconditions import count_updates, validate_start
from sa_rl.bounds.search import Suggestion, search_stepsize
from sa_rl.bounds.visit.counts import StepsizeDecay, VisitTimes, compute_noise_bound
from sa_rl.bounds.visit.envelope import (
    EntryConstants,
    SuccessorLinks,
    compute_envelope,
    compute_next_lag,
)
from sa_rl.bounds.worst_case import compute_rounding_floor, is_informative
from sa_rl.sa.operator import NotApplicable, Operator, Successors, Visits
from sa_rl.sa.stepsizes import PerVisit, Stepsize

_MAX_GROUP_COUNT = 32
# The number of levels per e-fold of time, in units of 1/(1 − β).
_LEVELS_PER_CONTRACTION = 7
_MAX_LEVEL_COUNT = 20_000
# The maximum of levels × entries for which each entry has a separate envelope.
_MAX_CELL_COUNT = 4_000_000
# The maximum of levels × successors for which each entry has a separate envelope.
_MAX_READ_COUNT = 40_000_000
# The visit counts and the sampled successors each get this fraction of δ. The noise gets the rest.
_AUXILIARY_DELTA_FRACTION = 0.1


def compute_visit_bound(
    operator: Operator,
    stepsize: Stepsize,
    steps: ArrayLike,
    delta: float,
    start: Floats,
    *,
    all_times: bool = False,
) -> Bound:
    """Return a bound on the sup-norm error that holds with probability 1 − `delta`.

    Args:
        operator: The mean operator of a tabular method.
        stepsize: A constant or per-visit stepsize of at most 1.
        steps: A step count, or an array of step counts.
        delta: The failure probability.
        start: The initial estimate, of shape (d,).
        all_times: If True, the bound holds at all steps simultaneously.

    Returns:
        The bound. It has `applies=False` if a precondition fails.

    Raises:
        ValueError: If `steps`, `delta` or `start` is invalid.
    """
    delta = validate_delta(delta)
    step_counts, start = validate_steps(steps), validate_start(start)
    try:
        visits = _validate_visits(operator)
        if violation := _find_stepsize_violation(visits, stepsize):
            raise NotApplicable(f"{violation} {_get_advice(operator, delta, start)}")
    except NotApplicable as error:
        return Bound.from_failure("visit", str(error), step_counts, operator.error_norm, delta)
    value = _compute_error(
        operator, delta, start, 0.0, stepsize, step_counts.ravel(), all_times
    ).reshape(step_counts.shape)
    informative = is_informative(operator, start, value, _compute_trivial_error(operator, start))
    reason = (
        f"With probability {1 - delta:.12g}, the error is at most this: entries average targets "
        f"that contract by {1 - visits.target_gap:.6g}, and the expected hitting time of an entry "
        f"is at most {visits.hitting_time.max():.4g} updates."
    )
    reason += " It holds at all steps at once." * all_times
    if step_counts.size and not informative.flat[step_counts.argmax()]:
        reason += f" It is not informative after {step_counts.max():.3g} steps."
        reason += f" {_get_advice(operator, delta, start)}"
    return Bound.from_values("visit", value, informative, reason, "sup", delta)


def suggest_visit_stepsize(
    operator: Operator, target: float, delta: float, start: Floats, max_evaluations: int = 12
) -> Suggestion | None:
    """Search for the stepsize with which the visit bound reaches `target` in the fewest steps.

    The result is None if no candidate needs at most 1e18 steps.
    """
    delta = validate_delta(delta)
    a = 2 / _validate_visits(operator).target_gap
    compute_error = partial(_compute_error, operator, delta, validate_start(start), target)
    return search_stepsize(compute_error, target, [PerVisit(a, a, 1.0)], max_evaluations)


def _validate_visits(operator: Operator) -> Visits:
    visits = operator.visits
    if not visits.target_gap > 0:
        raise NotApplicable(
            "The visit bound requires a target that contracts on every sample, and so gamma < 1, "
            f"but target_gap={visits.target_gap:g}."
        )
    if not np.isfinite(visits.hitting_time).all():
        raise NotApplicable(
            "Some entry may never be visited again: its hitting time is infinite. Use a behavior "
            "policy that reaches every entry."
        )
    if not np.isfinite(visits.noise_size).all():
        raise NotApplicable("The visit bound requires bounded noise, but noise_size is infinite.")
    return visits


def _find_stepsize_violation(visits: Visits, stepsize: Stepsize) -> str | None:
    # A sweep visits every entry, so the global update count equals each entry's visit count.
    if stepsize.is_global and not stepsize.is_constant and visits.hitting_time.max() > 1:
        return (
            "The stepsize must be constant or count each entry's own visits, but "
            f"stepsize={stepsize} follows the global update count."
        )
    if stepsize(0) > 1:
        return f"The stepsize must be at most 1, but it starts at {stepsize(0):.6g}."
    return None


def _get_advice(operator: Operator, delta: float, start: Floats) -> str:
    search = partial(suggest_visit_stepsize, operator, delta=delta, start=start, max_evaluations=0)
    return get_advice(
        operator, start, ("visit", delta), _compute_trivial_error(operator, start), search
    )


def _compute_trivial_error(operator: Operator, start: Floats) -> float:
    """Return the error that is known without the bound. A value range of width 0 is ignored."""
    low, high = operator.value_range or (0.0, math.inf)
    return min(float(_compute_worst_case_errors(operator, start).max()), high - low or math.inf)


def _compute_error(
    operator: Operator,
    delta: float,
    start: Floats,
    stop_error: float,
    stepsize: Stepsize,
    steps: Floats,
    all_times: bool = False,
) -> Floats:
    """Return the bound at each of `steps`, skipping decades after it falls below `stop_error`."""
    visits, worst_case_errors = operator.visits, _compute_worst_case_errors(operator, start)
    if _find_stepsize_violation(visits, stepsize):
        return np.full(steps.shape, np.inf)
    error, updates = np.abs(start - operator.root), count_updates(operator, steps)
    min_updates, max_updates = (
        np.maximum(np.floor(updates) - operator.update_lag, 0),
        np.ceil(updates),
    )
    horizons = 10 ** np.ceil(np.log10(np.maximum(max_updates, 1)))
    value = np.where(max_updates > 0, worst_case_errors.max(), error.max())
    exceeds_hitting_time = min_updates > visits.hitting_time.max()
    for horizon in np.unique(horizons[exceeds_hitting_time]):
        decade_delta = compute_decade_delta(delta, horizon) if all_times else delta
        grid, levels = _compute_levels(
            visits, stepsize, horizon, decade_delta, error, worst_case_errors
        )
        in_decade = exceeds_hitting_time & (horizons == horizon)
        value[in_decade] = levels[np.searchsorted(grid, min_updates[in_decade], side="right") - 1]
        if value[in_decade].min() < stop_error:
            break
    return np.maximum(value, compute_rounding_floor(operator) * (max_updates > 0))


def _compute_worst_case_errors(operator: Operator, start: Floats) -> Floats:
    """Return a deterministic upper bound on the error of each entry."""
    visits, error = operator.visits, np.abs(start - operator.root)
    worst_case_errors = np.full(
        len(error), max(error.max(), visits.noise_size.max() / visits.target_gap)
    )
    if (box := operator.box(start)) is not None:
        worst_case_errors = np.minimum(
            worst_case_errors, np.maximum(box[1] - operator.root, operator.root - box[0])
        )
    return np.maximum(worst_case_errors, error)


def _compute_levels(
    visits: Visits,
    stepsize: Stepsize,
    horizon: float,
    delta: float,
    error: Floats,
    worst_case_errors: Floats,
) -> tuple[Floats, Floats]:
    """Return a grid of times up to `horizon`, and the bound that holds from each time onward."""
    grid = _build_time_grid(visits, horizon)
    group = _assign_groups(visits.return_time_high, _MAX_GROUP_COUNT)
    lag_count, lag = 0, 1
    while lag < len(grid):
        lag_count, lag = lag_count + 1, compute_next_lag(lag)
    entry_confidence = math.log(len(error)) - math.log(delta)
    hitting_time = _compute_group_maxima(visits.hitting_time, group)
    max_return_time = np.minimum(
        _compute_group_maxima(visits.return_time_high, group), hitting_time
    )
    visit_times = VisitTimes(
        hitting_time,
        -_compute_group_maxima(-visits.return_time_low, group),
        max_return_time,
        2 * hitting_time - max_return_time,
        entry_confidence + math.log(len(grid) * (lag_count + 2) / _AUXILIARY_DELTA_FRACTION),
    )
    noise, successor_noise = (
        compute_noise_bound(stepsize, horizon, visits.window, entry_confidence + math.log(events))
        for events in (
            2 / (1 - 2 * _AUXILIARY_DELTA_FRACTION),
            2 * len(grid) / _AUXILIARY_DELTA_FRACTION,
        )
    )
    columns = np.sqrt(visits.noise_variance), visits.noise_size, error, worst_case_errors
    successors, factor = visits.successors, 1 - visits.target_gap
    if (
        successors is not None
        and len(grid) * len(error) <= _MAX_CELL_COUNT
        and len(grid) * successors.probability.nnz <= _MAX_READ_COUNT
    ):
        entries = EntryConstants(group, *(np.array(column, dtype=np.float64) for column in columns))
        links = build_successor_links(successors, factor)
    else:
        entries = EntryConstants(
            np.arange(group.max() + 1), *(_compute_group_maxima(c, group) for c in columns)
        )
        links = build_worst_case_links(len(entries.group), factor)
    return grid, compute_envelope(
        grid,
        visit_times,
        StepsizeDecay.from_stepsize(stepsize),
        noise,
        successor_noise,
        entries,
        links,
    )


def _build_time_grid(visits: Visits, horizon: float) -> Floats:
    """Return geometrically growing times whose spacing is at least the maximum hitting time."""
    hitting_time, growth = visits.hitting_time.max(), visits.target_gap / _LEVELS_PER_CONTRACTION
    while (levels := math.log1p(horizon * growth / hitting_time) / growth) > _MAX_LEVEL_COUNT:
        growth *= 1.5
    times = hitting_time / growth * np.expm1(growth * np.arange(math.ceil(levels)))
    return np.unique(np.append(np.floor(times[times < horizon]), horizon))


def _assign_groups(values: Floats, max_group_count: int) -> Ints:
    """Return group indices that cluster `values` on a logarithmic scale."""
    logarithm = np.log(values / values.min())
    bins = np.floor(logarithm * (max_group_count - 0.5) / max(logarithm.max(), 0.5))
    return np.unique(bins, return_inverse=True)[1].astype(np.int64)


def _compute_group_maxima(values: Floats, group: Ints) -> Floats:
    maxima = np.full(group.max() + 1, -np.inf)
    np.maximum.at(maxima, group, values)
    return maxima


def build_successor_links(successors: Successors, factor: float) -> SuccessorLinks:
    """Return the links of targets that read the states in `successors`."""
    termination_probability = np.maximum(
        1 - np.asarray(successors.probability.sum(axis=1)).reshape(-1, 1), 0.0
    )
    probability = sparse.csr_array(
        sparse.hstack([sparse.csr_array(termination_probability), successors.probability])
    )
    indices = (probability.indptr, probability.indices, successors.state + 1)
    offsets, successor, state = (np.array(index, dtype=np.int64) for index in indices)
    weight, gap = (np.array(x, dtype=np.float64) for x in (successors.weight, successors.gap))
    greedy = float(successors.greedy)
    return SuccessorLinks(
        offsets, successor, probability.data, state, weight, gap, greedy, float(factor)
    )


def build_worst_case_links(size: int, factor: float) -> SuccessorLinks:
    """Return links for `size` entries whose targets depend on `factor` times the maximum error."""
    ones, zeros = np.ones(size, dtype=np.int64), np.zeros(size)
    return SuccessorLinks(
        np.arange(size + 1), ones, np.ones(size), ones, zeros, zeros, 1.0, float(factor)
    )
