"""Searches for the step count and the stepsize with which an error curve reaches a target."""

import math
from collections.abc import Callable, Iterable
from functools import partial
from typing import NamedTuple

import numpy as np

from sa_rl._util.types import Floats
from sa_rl.sa.stepsizes import Stepsize

MAX_STEP_COUNT = 1e18


class Suggestion(NamedTuple):
    """A stepsize, and the number of steps after which it reaches the target error."""

    stepsize: Stepsize
    steps: float


def find_min_steps(
    compute_error: Callable[[Floats], Floats], target: float, max_steps: float = MAX_STEP_COUNT
) -> float:
    """Return the minimum step count, to within 3%, at which the error is at most `target`.

    The result is infinite if the error exceeds `target` up to `max_steps`.
    """
    steps = np.append(
        0.0, _build_step_grid(1.0, max_steps, 2 + int(4 * math.log10(max(max_steps, 1.0))))
    )
    reached_indices = np.flatnonzero(compute_error(steps) <= target)
    if len(reached_indices) == 0:
        return math.inf
    if reached_indices[0] <= 1:
        return float(steps[reached_indices[0]])
    refined_steps = _build_step_grid(steps[reached_indices[0] - 1], steps[reached_indices[0]], 32)
    return float(
        refined_steps[compute_error(refined_steps) <= target].min(initial=steps[reached_indices[0]])
    )


def search_stepsize(
    compute_error: Callable[[Stepsize, Floats], Floats],
    target: float,
    initial_stepsizes: Iterable[Stepsize],
    max_evaluations: int = 40,
) -> Suggestion | None:
    """Return the stepsize that reaches `target` in the fewest steps.

    A pattern search starts from the best of `initial_stepsizes`, and evaluates up to
    `max_evaluations` schedules of the same class and exponent. Parameters are rounded to three
    significant digits, so that the printed stepsize is the evaluated one. The result is None if no
    initial stepsize reaches `target` within 1e18 steps.
    """
    best_suggestion: Suggestion | None = None
    evaluated_stepsizes = set()

    def try_candidate(stepsize: Stepsize) -> bool:
        nonlocal best_suggestion
        if stepsize in evaluated_stepsizes:
            return False
        evaluated_stepsizes.add(stepsize)
        steps = find_min_steps(
            partial(compute_error, stepsize),
            target,
            best_suggestion.steps if best_suggestion else MAX_STEP_COUNT,
        )
        if steps >= (best_suggestion.steps if best_suggestion else math.inf):
            return False
        best_suggestion = Suggestion(stepsize, steps)
        return True

    for initial_stepsize in initial_stepsizes:
        try_candidate(_scale_stepsize(initial_stepsize, 1.0, 1.0))
    evaluation_budget, step_factor = len(evaluated_stepsizes) + max_evaluations, 2.5
    while (
        best_suggestion
        and best_suggestion.steps > 0
        and step_factor > 1.1
        and len(evaluated_stepsizes) < evaluation_budget
    ):
        moves = [
            (1.0, step_factor),
            (1.0, 1 / step_factor),
            (step_factor**0.5, 1.0),
            (step_factor**-0.5, 1.0),
        ]
        center = best_suggestion.stepsize
        if not any(
            try_candidate(_scale_stepsize(center, *move))
            for move in moves
            if len(evaluated_stepsizes) < evaluation_budget
        ):
            step_factor **= 0.5
    return best_suggestion


def _scale_stepsize(stepsize: Stepsize, a_factor: float, initial_factor: float) -> Stepsize:
    """Multiply a by `a_factor`, and the initial stepsize a/h^z by `initial_factor`."""
    if stepsize.is_constant:
        return type(stepsize)(_round_to_three_digits(stepsize.a * initial_factor), stepsize.h, 0.0)
    h = stepsize.h * (a_factor / initial_factor) ** (1 / stepsize.z)
    return type(stepsize)(
        _round_to_three_digits(stepsize.a * a_factor), _round_to_three_digits(h), stepsize.z
    )


def _round_to_three_digits(number: float) -> float:
    return float(f"{number:.3g}")


def _build_step_grid(low: float, high: float, count: int) -> Floats:
    """Return geometrically spaced integers that print exactly with three significant digits."""
    steps = np.geomspace(low, max(high, low), count)
    unit = 10 ** np.maximum(np.floor(np.log10(steps)) - 2, 0)
    return np.unique(np.round(steps / unit) * unit)
