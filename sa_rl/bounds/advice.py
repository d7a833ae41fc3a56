"""The stepsize advice in a bound's `reason`, computed by evaluating that bound."""

import math
from collections.abc import Callable

from sa_rl._util.types import Floats
from sa_rl.bounds.search import Suggestion
from sa_rl.bounds.worst_case import compute_initial_error, compute_rounding_floor
from sa_rl.sa.operator import Operator


def get_advice(
    operator: Operator,
    start: Floats,
    cache_key: object,
    compute_trivial_error: float,
    search: Callable[[float], Suggestion | None],
) -> str:
    """Return a sentence that names a stepsize and a step count at which a bound is informative.

    Args:
        operator: The operator that is bounded. It caches the result.
        start: The initial estimate.
        cache_key: Identifies the bound and its parameters.
        compute_trivial_error: Returns the error known without the bound. The target is at most a
            tenth of it, and at most half of the initial error.
        search: Evaluates the bound to find a stepsize that reaches a target error.
    """
    key = (cache_key, start.tobytes())
    if key not in operator.advice_cache:
        operator.advice_cache[key] = _compute_advice(operator, start, compute_trivial_error, search)
    return operator.advice_cache[key]


def _compute_advice(
    operator: Operator,
    start: Floats,
    compute_trivial_error: float,
    search: Callable[[float], Suggestion | None],
) -> str:
    initial_error = compute_initial_error(operator, start)
    target = float(f"{min(compute_trivial_error / 10, initial_error / 2):.2g}")
    if not compute_rounding_floor(operator) < target < math.inf:
        return f"No stepsize makes it informative from an initial error of {initial_error:.3g}."
    suggestion = search(target)
    if suggestion is None:
        return f"No stepsize that was tried brings it to {target:g} within 1e18 steps."
    return (
        f"With stepsize={suggestion.stepsize} it would fall to {target:g} after "
        f"{suggestion.steps:.3g} steps."
    )
