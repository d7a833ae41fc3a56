"""The instance bound as a `Bound`. The statement and its proof are in docs/theory/instance.md."""

import math
from contextlib import suppress
from functools import partial

import numpy as np
from numpy.typing import ArrayLike

from sa_rl._util.types import Floats
from sa_rl._util.validation import validate_delta
from sa_rl.bounds.bound import Bound, validate_steps
from sa_rl.bounds.instance.problem import Problem
from sa_rl.bounds.instance.schedule import CELL_EDGES
from sa_rl.bounds.instance.start import StartSearch
from sa_rl.bounds.preconditions import validate_start
from sa_rl.bounds.projection import Projection
from sa_rl.bounds.search import Suggestion, find_min_steps
from sa_rl.bounds.worst_case import (
    compute_initial_error,
    compute_rounding_floor,
    compute_trivial_error,
    is_informative,
)
from sa_rl.sa.linearization import Linearization
from sa_rl.sa.operator import NotApplicable, Operator
from sa_rl.sa.stepsizes import PerVisit, Stepsize

# `Response` is truncated at 1e-30, so a smaller fraction of the starting error is not resolved.
_MIN_RADIUS_FRACTION = 1e-20


def compute_instance_bound(
    operator: Operator,
    stepsize: Stepsize,
    steps: ArrayLike,
    delta: float,
    start: Floats,
    projection: Projection | None = None,
    all_times: bool = False,
) -> Bound:
    """Bound the sup-norm error from the operator's Jacobian and noise covariance.

    Args:
        operator: The operator of an agent or of a federation.
        stepsize: The agent's stepsize.
        steps: The numbers of steps after which the error is bounded.
        delta: The failure probability of the bound at each of `steps`.
        start: The initial estimate, in the operator's coordinates.
        projection: The projection that the agent applies, or None if it applies none.
        all_times: If True, the bound holds at all steps simultaneously.

    Returns:
        The bound. It is infinite at the steps at which the stepsizes are still too large. If a
        condition fails at every step, the bound does not apply and its reason names the condition.
    """
    delta, steps, start = validate_delta(delta), validate_steps(steps), validate_start(start)
    try:
        search, first_step = _start_search(operator, stepsize, delta, start, projection)
    except NotApplicable as error:
        return Bound.from_failure("instance", str(error), steps, operator.error_norm, delta)

    value = _compute_errors(operator, start, search, -math.inf, steps, all_times)
    informative = is_informative(operator, start, value, compute_trivial_error(operator, start))
    reason = (
        f"With probability {1 - delta:.12g}, the error is at most this: the noise is carried "
        "through the linearized mean dynamics as a martingale, and the remainder is bounded."
    )
    reason += " It holds at all steps at once." * all_times
    if steps.size and not informative.flat[steps.argmax()]:
        cause = "the initial error or the noise is still too large in it"
        if steps.max() < first_step:
            cause = (
                f"the stepsizes are too large to bound the remainder before step {first_step:.3g}"
            )
        elif steps.max() >= CELL_EDGES[-1]:
            cause = f"it is computed up to step {CELL_EDGES[-1]:.1g}"
        reason += f" It is not informative after {steps.max():.3g} steps: {cause}."
    return Bound.from_values("instance", value, informative, reason, "sup", delta)


def suggest_instance_stepsize(
    operator: Operator, target: float, delta: float, start: Floats
) -> Suggestion | None:
    """Return the per-visit stepsize with which the bound reaches `target` in the fewest steps.

    Args:
        operator: The operator of a tabular method that needs no projection.
        target: The error to reach.
        delta: The failure probability.
        start: The initial estimate, in the operator's coordinates.

    Returns:
        The better of two stepsizes a/(n + a), or None if neither needs at most 1e18 steps.

    Raises:
        NotApplicable: If a condition of the bound fails under these stepsizes.
    """
    delta, start, linearization = (
        validate_delta(delta),
        validate_start(start),
        operator.linearization,
    )
    if linearization.features is not None or operator.box(start) is None:
        raise NotApplicable(
            "For this method the instance bound starts from a projection that only the default "
            "stepsize has, so there is no other stepsize to suggest. See bounds()."
        )
    gap = float((-linearization.jacobian.sum(axis=1) / operator.frequencies).min())
    if not gap > 0:
        raise NotApplicable(
            "Suggesting a stepsize for the instance bound requires gamma < 1, got "
            f"a contraction gap of {gap:.3g}."
        )
    suggestions = []
    for a in (float(f"{scale / gap:.3g}") for scale in (1.4, 2.0)):
        stepsize = PerVisit(a, a, 1.0)
        search = _start_search(operator, stepsize, delta, start, None)[0]
        steps = find_min_steps(partial(_compute_errors, operator, start, search, target), target)
        suggestions.append(Suggestion(stepsize, steps))
    best = min(suggestions, key=lambda suggestion: suggestion.steps)
    return best if math.isfinite(best.steps) else None


def needs_projection(operator: Operator, stepsize: Stepsize, projection: Projection) -> bool:
    """Return whether `projection` is the only source of an initial error radius for the bound.

    Raises:
        NotApplicable: If another condition of the bound fails, such as stability.
    """
    _validate_stepsize(operator.linearization, stepsize)
    if operator.box(operator.root) is not None:
        return False
    with suppress(NotApplicable):
        if operator.visits.target_gap > 0:
            return False
    return projection.compute_margin(operator.compute_readout(operator.root)) > 0


def build_problem(operator: Operator, stepsize: Stepsize, delta: float) -> Problem:
    """Return the constants of the analysis, or raise `NotApplicable` with the failed condition."""
    linearization = operator.linearization
    _validate_stepsize(linearization, stepsize)
    if federation := operator.federation:
        return Problem(linearization, stepsize, delta, federation.n_agents, federation.sync_every)
    return Problem(linearization, stepsize, delta)


def _validate_stepsize(linearization: Linearization, stepsize: Stepsize) -> None:
    matrix = linearization.jacobian
    if not stepsize.is_global:
        if linearization.features is not None:
            raise NotApplicable(
                "With features, the instance bound requires one stepsize for all weights, got "
                f"stepsize={stepsize}. Use a number or Polynomial."
            )
        matrix = matrix / linearization.mixing.entry_frequencies[:, None] ** stepsize.z
    if (growth_rate := np.linalg.eigvals(matrix).real.max()) >= 0:
        raise NotApplicable(
            f"The mean dynamics are unstable under stepsize={stepsize}: their matrix has an "
            f"eigenvalue with real part {growth_rate:.3g}."
        )


def _start_search(
    operator: Operator,
    stepsize: Stepsize,
    delta: float,
    start: Floats,
    projection: Projection | None,
) -> tuple[StartSearch, float]:
    """Return the search from `start` and its first bounded step, or raise `NotApplicable`."""
    search = StartSearch(operator, build_problem(operator, stepsize, delta), start, projection)
    if (first_step := search.find_first_step()) is None:
        raise NotApplicable(_explain_missing_start(stepsize))
    return search, first_step


def _compute_errors(
    operator: Operator,
    start: Floats,
    search: StartSearch,
    target: float,
    steps: Floats,
    all_times: bool = False,
) -> Floats:
    """Return the bound at each of `steps`, and infinity after the first that reaches `target`."""
    errors, floor = np.full(steps.shape, math.inf), compute_rounding_floor(operator)
    find_envelope = search.find_last_envelope if all_times else search.find_envelope
    for index, step in np.ndenumerate(np.floor(steps)):
        if step == 0:
            errors[index] = compute_initial_error(operator, start)
        elif envelope := find_envelope(float(step)):
            compute_bound = envelope.compute_uniform_bound if all_times else envelope.compute_bound
            truncation_floor = _MIN_RADIUS_FRACTION * envelope.radius
            errors[index] = max(compute_bound(float(step)), floor, truncation_floor)
        if errors[index] <= target:
            break
    return errors


def _explain_missing_start(stepsize: Stepsize) -> str:
    if stepsize.is_constant:
        return (
            f"At stepsize={stepsize}, the noise that the error causes exceeds the contraction "
            "of the mean update in this bound. Use a smaller stepsize, or the default one."
        )
    return (
        f"With stepsize={stepsize}, no step below {CELL_EDGES[-1]:.1g} has both a known bound on "
        "the error and stepsizes that are small enough. With the default stepsize, an agent has a "
        "known bound if gamma < 1, unless it was saved by version 0.3.0 or earlier."
    )
