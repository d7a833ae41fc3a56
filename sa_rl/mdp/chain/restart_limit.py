"""Choose a sampling time limit for behaviors that would leave reachable states permanently."""

import math
from collections.abc import Sequence

import numpy as np
from scipy import sparse

from sa_rl._util.types import Floats
from sa_rl.mdp.chain.sampling import SamplingChain
from sa_rl.sa import markov

_MAX_MULTIPLICATIONS = 10**8
_PRODUCT_OVERHEAD = 10_000  # The cost of calling one sparse product, in multiplications.
_MIN_STEP_COUNT = 16
_FRONTIER_VISITS = 0.5  # The expected visits per episode from which a depth counts as reached.


def choose_restart_limit(chains: Sequence[SamplingChain], gamma: float = 0.0) -> int | None:
    """Return the number of steps after which episodes restart, or None if they need not.

    The limit doubles until the minimum state frequency is below half of its maximum so far, and
    the previous limit is returned. Longer episodes truncate fewer multi-step returns, so this is
    preferred to the maximizer itself. Every reachable state lies within the limit.

    Args:
        chains: The chain of each behavior that updates one estimate, all on the same model.
        gamma: The discount of a linear method, below 1. Short episodes can make on-policy linear
            TD diverge, so a limit qualifies only if the state frequencies d satisfy
            gamma * dP <= d, which makes the mean update dissipative. 0 imposes no condition.
    """
    if not any(chain.loses_states for chain in chains):
        return None
    start = chains[0].mdp.start
    depths = np.concatenate(
        [markov.compute_distances(chain.transitions, start > 0) for chain in chains]
    )
    is_reachable = np.isfinite(depths).reshape(len(chains), -1).any(axis=0)
    min_limit = int(depths[np.isfinite(depths)].max()) + 1
    transposed = sparse.block_diag([chain.transitions.T for chain in chains], format="csr")
    step_cost = _PRODUCT_OVERHEAD + transposed.nnz + len(depths)
    max_step_count = max(_MIN_STEP_COUNT, _MAX_MULTIPLICATIONS // step_cost)

    distribution, visits = np.tile(start, len(chains)), np.zeros(len(depths))
    limit, elapsed, candidate, frontiers = 1, 0, 0, []
    best_frequency = frequency = 0.0
    while limit <= max_step_count:
        for _ in range(limit - elapsed):
            visits += distribution
            distribution = transposed @ distribution
        if limit >= min_limit and (gamma * (transposed @ visits) <= visits).all():
            state_visits = visits.reshape(len(chains), -1).sum(axis=0)
            frequency = state_visits[is_reachable].min() / state_visits.sum()
            if frequency < best_frequency / 2:
                return candidate
            candidate, best_frequency = limit, max(best_frequency, frequency)
        frontiers.append(_find_frontier(depths, visits))
        elapsed, limit = limit, 2 * limit
    if frequency < best_frequency:
        return candidate
    spreading_limit = _extrapolate_limit(elapsed, frontiers[-2], frontiers[-1], min_limit)
    return spreading_limit + math.ceil(2 * gamma / (1 - gamma))


def _find_frontier(depths: Floats, visits: Floats) -> int:
    """Return the number of levels of `depths` that an episode likely reaches, given `visits`."""
    is_finite = np.isfinite(depths)
    visits_by_depth = np.bincount(depths[is_finite].astype(np.int64), visits[is_finite])
    return int(np.flatnonzero(visits_by_depth >= _FRONTIER_VISITS)[-1]) + 1


def _extrapolate_limit(elapsed: int, earlier_frontier: int, frontier: int, min_limit: int) -> int:
    """Return the steps in which the frontier reaches 2 * `min_limit`, at its last growth rate.

    The frontier grows like steps**exponent, between diffusion (1/2) and constant drift (1).
    """
    if frontier == earlier_frontier:
        return max(elapsed, 2 * min_limit)
    exponent = min(max(math.log2(frontier / earlier_frontier), 0.5), 1.0)
    return max(2 * min_limit, math.ceil(elapsed * (2 * min_limit / frontier) ** (1 / exponent)))
