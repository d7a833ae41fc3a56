"""The smallest proven bound at each step. docs/theory/best.md gives the statement and the proof."""

import math
from collections.abc import Mapping
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from sa_rl.bounds.bound import Bound

BEST = "best"


@dataclass(frozen=True, eq=False, kw_only=True)
class BestBound(Bound):
    """The minimum of several bounds. At each step, it holds with probability 1 − `delta`.

    Attributes:
        source: The name of the bound that attains the minimum, with the shape of `value`. It is
            empty if no bound applies.
    """

    source: str | NDArray[np.str_]


def compute_markov_factor(delta: float) -> float:
    """Return the c for which P(error > c · root mean square error) ≤ `delta`."""
    return 1 / math.sqrt(delta)


def select_best_bound(bounds: Mapping[str, Bound], delta: float) -> BestBound:
    """Return the pointwise minimum of `bounds`, each taken at the failure probability `delta`.

    The values do not depend on the samples, so selecting the minimum requires no union bound.

    Args:
        bounds: Bounds at the same steps, as `compute_bounds` returns them.
        delta: The failure probability with which `bounds` were computed.

    Returns:
        The best bound. It has `applies=False` if none of `bounds` applies.
    """
    candidates = [_convert_to_probability(b, delta) for b in bounds.values() if b.applies]
    if not candidates:
        first = next(iter(bounds.values()))
        reasons = {bound.reason for bound in bounds.values()}
        reason = first.reason if len(reasons) == 1 else "The conditions of every bound fail."
        failure = Bound.from_failure(BEST, reason, first.value, first.norm, delta)
        return BestBound(**vars(failure), source=np.full(np.shape(first.value), "")[()])
    candidates.reverse()  # Later bounds are usually tighter, so they win ties.
    values = np.array([bound.value for bound in candidates])
    informative = np.asarray(np.array([bound.informative for bound in candidates]).any(axis=0))
    names = np.array([bound.kind for bound in candidates])[values.argmin(axis=0)]
    reason = f"With probability {1 - delta:.12g} at any one step, the error is at most this."
    if names.size:
        name = str(names.flat[-1])
        reason += f" It comes from the {name} bound"
        if bounds[name].delta is None:
            reason += f", multiplied by {compute_markov_factor(delta):.3g} (Markov's inequality)"
        reason += "."
    best = Bound.from_values(
        BEST, values.min(axis=0), informative, reason, candidates[0].norm, delta
    )
    return BestBound(**vars(best), source=names if names.ndim else str(names))


def _convert_to_probability(bound: Bound, delta: float) -> Bound:
    """Return `bound` in a form that one run exceeds with probability at most `delta`."""
    if bound.delta is not None:
        return bound
    with np.errstate(over="ignore"):
        value = np.asarray(bound.value) * compute_markov_factor(delta)
    informative = value < bound.informative_threshold
    return Bound.from_values(bound.kind, value, informative, bound.reason, bound.norm, delta)
