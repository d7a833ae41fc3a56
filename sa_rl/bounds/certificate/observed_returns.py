"""The search for a trajectory whose return contradicts a declared `value_range`.

In a Markov process every path of possible transitions is a possible trajectory, whether or not one
episode has followed it. A path that does not terminate is completed with the declared minimum.
"""

from typing import NamedTuple

import numpy as np

from sa_rl._util.types import Floats, Ints
from sa_rl.mdp.names import Names
from sa_rl.sa.operator import NotApplicable

RETURN_TOLERANCE = 1e-7
"""The relative excess over `value_range` that is attributed to the rounding of rewards."""

_DOUBLING_COUNT = 16


class Edges(NamedTuple):
    """Possible transitions, sorted by state. The successor `state_count` is termination."""

    state_count: int
    states: Ints
    rewards: Floats
    successors: Ints


def check_returns(
    edges: Edges,
    gamma: float,
    horizon: int | None,
    value_range: tuple[float, float],
    names: Names,
    source: str,
) -> None:
    """Raise `NotApplicable` if a path along `edges` has a return outside `value_range`."""
    if not len(edges.states):
        return
    tolerance = RETURN_TOLERANCE * max(map(abs, value_range))
    for sign, relation in (1, "at least"), (-1, "at most"):
        low, high = sorted(sign * limit for limit in value_range)
        signed_edges = edges._replace(rewards=sign * edges.rewards)
        returns = _find_max_returns(signed_edges, gamma, horizon, low, high + tolerance, tolerance)
        if returns.max() > high + tolerance:
            raise NotApplicable(
                f"{source} form a trajectory from {names.format_state(int(returns.argmax()))} "
                f"with a return of {relation} {sign * returns.max():.8g}, outside the declared "
                f"value_range {value_range}. The range must contain the discounted return of "
                "every trajectory from every state, not only the expected returns: declare a "
                "wider one."
            )


def _find_max_returns(
    edges: Edges, gamma: float, horizon: int | None, low: float, high: float, tolerance: float
) -> Floats:
    """Return a lower bound on each state's maximum return. The search stops above `high`."""
    first_edges = np.flatnonzero(np.diff(edges.states, prepend=-1))
    states, sizes = edges.states[first_edges], np.diff(first_edges, append=len(edges.states))
    returns = np.zeros(edges.state_count + 1)
    if horizon is None:
        returns[:-1] = low
    for _ in range(horizon or len(states) + 1):
        targets = edges.rewards + gamma * returns[edges.successors]
        best_targets, previous = np.maximum.reduceat(targets, first_edges), returns[:-1].copy()
        if horizon is None:
            is_best = targets == np.repeat(best_targets, sizes)
            best_edges = np.maximum.reduceat(is_best * np.arange(len(targets)), first_edges)
            returns = _follow_edges(edges, best_edges, gamma, returns, high)
        else:
            returns[:-1], returns[states] = low, best_targets
        if returns[:-1].max() > high or np.abs(returns[:-1] - previous).max() <= tolerance / 100:
            break
    return returns[:-1]


def _follow_edges(edges: Edges, chosen: Ints, gamma: float, returns: Floats, high: float) -> Floats:
    """Improve `returns` by the paths of 1, 2, 4, ... steps along the `chosen` edges."""
    size, states = len(returns), edges.states[chosen]
    successors, rewards, discounts = np.arange(size), np.zeros(size), np.ones(size)
    successors[states], rewards[states] = edges.successors[chosen], edges.rewards[chosen]
    discounts[states] = gamma
    for _ in range(_DOUBLING_COUNT):
        returns = np.maximum(returns, rewards + discounts * returns[successors])
        if returns[:-1].max() > high:
            break
        rewards = rewards + discounts * rewards[successors]
        discounts, successors = discounts * discounts[successors], successors[successors]
    return returns
