"""Finite Markov chains: classes, period, stationary distribution, mixing and Poisson equation.

A chain is given by its dense or sparse transition matrix P, and μ is its stationary distribution.
The deviation matrix Z = (I − P + 1μᵀ)⁻¹ − 1μᵀ holds the expected visits in excess of μ, and Zf
solves the Poisson equation g − Pg = f − μᵀf. Z also exists for periodic chains.
"""

import math
from collections.abc import Callable
from typing import Any

import numpy as np
from scipy import sparse
from scipy.sparse import csgraph
from scipy.sparse.linalg import spsolve

from sa_rl._util.types import Bools, Floats, Ints
from sa_rl.sa.operator import NotApplicable

MAX_DEVIATION_STATES = 2_500
"""The maximum number of states for which the dense matrix Z is computed."""
MAX_MIXING_STATES = 1_000
"""The maximum number of states for which dense powers of P are computed."""

_MAX_ELIMINATION_STATES = 500
_MAX_SQUARING_COUNT = 50

type Solver = Callable[[Any, Floats], Floats]
"""A function that maps a sparse matrix M and a vector b to the solution of (I − M)x = b."""


def require_size(size: float, max_size: float, analysis: str, unit: str = "states") -> None:
    """Raise `NotApplicable` if `size` exceeds the `max_size` that `analysis` supports."""
    if size > max_size:
        raise NotApplicable(
            f"The problem is too large for {analysis}: it has {size:,.0f} {unit}, and the limit is "
            f"{max_size:,.0f}."
        )


def find_reachable_states(transitions: Any, sources: Bools) -> Bools:
    """Return a mask of the states that are reachable from `sources`, including `sources`."""
    if sources.all() or not sources.any():
        return sources.copy()
    graph = sparse.csr_array(transitions)
    size = len(sources)
    # One breadth-first search suffices, from an added state with an edge to every source.
    indices = np.concatenate([graph.indices, np.flatnonzero(sources).astype(graph.indices.dtype)])
    offsets = np.append(graph.indptr, len(indices)).astype(indices.dtype)
    graph = sparse.csr_array((np.ones(len(indices)), indices, offsets), shape=(size + 1, size + 1))
    is_reachable = np.zeros(size + 1, dtype=bool)
    is_reachable[csgraph.breadth_first_order(graph, size, return_predecessors=False)] = True
    return is_reachable[:size]


def compute_distances(transitions: Any, sources: Bools) -> Floats:
    """Return the minimum step count from `sources` to each state, or inf if there is no path."""
    indices = np.flatnonzero(sources)
    return csgraph.dijkstra(transitions, indices=indices, unweighted=True, min_only=True)


def label_recurrent_classes(transitions: Any, leaks: Bools | None = None) -> Ints:
    """Return the index of each state's recurrent class, or −1 for a transient state.

    `leaks` marks the states whose rows are substochastic, from which the chain can terminate.
    """
    graph = sparse.csr_array(transitions)
    count, labels = csgraph.connected_components(graph, connection="strong")
    origins = np.repeat(labels, np.diff(graph.indptr))
    is_open = np.zeros(count, dtype=bool)
    is_open[origins[origins != labels[graph.indices]]] = True
    if leaks is not None:
        is_open[labels[leaks]] = True
    return np.where(is_open, -1, np.cumsum(~is_open) - 1)[labels]


def compute_period(transitions: Any) -> int:
    """Return the period of the chain `transitions`, which must have one recurrent class."""
    graph = sparse.csr_array(transitions)
    is_source = np.arange(graph.shape[0]) == _find_recurrent_states(graph)[0]
    return compute_depth_gcd(graph, compute_distances(graph, is_source))


def compute_depth_gcd(graph: Any, depth: Floats) -> int:
    """Return the greatest common divisor of depth[i] + 1 − depth[j] over the edges i → j."""
    origins, targets = graph.nonzero()
    is_reachable = np.isfinite(depth[origins])
    depth_differences = depth[origins[is_reachable]] + 1 - depth[targets[is_reachable]]
    return int(np.gcd.reduce(depth_differences.astype(np.int64)))


def compute_stationary_distribution(transitions: Any, solve: Solver | None = None) -> Floats:
    """Return the stationary distribution of `transitions`, which has one recurrent class.

    On large chains, `solve` replaces sparse LU.
    """
    graph = sparse.csr_array(transitions, dtype=np.float64)
    states = _find_recurrent_states(graph)
    recurrent_transitions = graph if len(states) == graph.shape[0] else graph[states][:, states]
    if len(states) <= _MAX_ELIMINATION_STATES:
        weights = _eliminate_states(recurrent_transitions.toarray())
    else:
        # Count the expected visits between two returns to a state that is likely to be frequent.
        approximate_weights = np.ones(len(states))
        for _ in range(8):
            approximate_weights = approximate_weights + approximate_weights @ recurrent_transitions
        reference_state = int(approximate_weights.argmax())
        stopped_transitions = recurrent_transitions.T.tocsr()
        stopped_transitions.data[
            stopped_transitions.indptr[reference_state] : stopped_transitions.indptr[
                reference_state + 1
            ]
        ] = 0.0
        reference_indicator = (np.arange(len(states)) == reference_state).astype(np.float64)
        weights = np.maximum(
            (solve or _solve_by_sparse_lu)(stopped_transitions, reference_indicator), 0.0
        )
    distribution = np.zeros(graph.shape[0])
    distribution[states] = weights / weights.sum()
    return distribution


def compute_deviation_matrix(transitions: Any, distribution: Floats) -> Floats:
    """Return the deviation matrix of `transitions`, given its stationary `distribution`."""
    require_size(len(distribution), MAX_DEVIATION_STATES, "the deviation matrix")
    return (
        np.linalg.inv(np.eye(len(distribution)) - _convert_to_dense(transitions) + distribution)
        - distribution
    )


def compute_poisson_constant(transitions: Any) -> float:
    """Return the maximum absolute row sum of the deviation matrix of `transitions`."""
    deviation = compute_deviation_matrix(transitions, compute_stationary_distribution(transitions))
    return float(np.abs(deviation).sum(axis=1).max())


def compute_hitting_times(transitions: Any, target: int, solve: Solver | None = None) -> Floats:
    """Return the expected step count from each state to the recurrent state `target`."""
    is_not_target = (np.arange(transitions.shape[0]) != target).astype(np.float64)
    stopped_transitions = sparse.diags_array(is_not_target) @ sparse.csr_array(transitions)
    return (solve or _solve_by_sparse_lu)(stopped_transitions, is_not_target)


def compute_mixing_time(transitions: Any, alpha: float, start: Floats | None = None) -> float:
    """Return the first step count with total variation at most `alpha` from stationarity.

    The chain starts from the worst state, or from the distribution `start`. The result is infinite
    if the distance never falls to `alpha`.
    """
    if not 0 < alpha < 1:
        raise ValueError(f"The mixing time requires alpha in (0, 1), got alpha={alpha}.")
    require_size(transitions.shape[0], MAX_MIXING_STATES, "the mixing time")
    if compute_period(transitions) > 1:
        return math.inf
    distribution = compute_stationary_distribution(transitions)
    # Powers of P − 1μᵀ keep their relative accuracy as they converge to 0.
    excess = (np.eye(len(distribution)) if start is None else start[None]) - distribution

    def exceeds_tolerance(difference: Floats) -> bool:
        return bool(np.abs(difference).sum(axis=1).max() > 2 * alpha)

    if not exceeds_tolerance(excess):
        return 0.0
    powers = [_convert_to_dense(transitions) - distribution]
    while exceeds_tolerance(excess @ powers[-1]):
        if len(powers) > _MAX_SQUARING_COUNT:
            return math.inf
        powers.append(powers[-1] @ powers[-1])
    steps = 0
    for exponent in reversed(range(len(powers) - 1)):
        if exceeds_tolerance(next_excess := excess @ powers[exponent]):
            excess, steps = next_excess, steps + 2**exponent
    return float(steps + 1)


def _find_recurrent_states(graph: Any) -> Ints:
    labels = label_recurrent_classes(graph)
    if labels.max() > 0:
        first, second = (int(np.argmax(labels == label)) for label in (0, 1))
        raise NotApplicable(
            f"The chain has {labels.max() + 1} recurrent classes, but exactly one is required: "
            f"states {first} and {second} never reach each other."
        )
    return np.flatnonzero(labels == 0)


def _eliminate_states(matrix: Floats) -> Floats:
    """Return the unnormalized stationary distribution of `matrix`, by GTH elimination."""
    for last in range(len(matrix) - 1, 0, -1):
        matrix[:last, last] /= matrix[last, :last].sum()
        predecessors = np.flatnonzero(matrix[:last, last])
        matrix[predecessors, :last] += np.outer(matrix[predecessors, last], matrix[last, :last])
    weights = np.ones(len(matrix))
    for state in range(1, len(matrix)):
        weights[state] = weights[:state] @ matrix[:state, state]
        weights[: state + 1] /= max(1.0, weights[state])
    return weights


def _solve_by_sparse_lu(matrix: Any, b: Floats) -> Floats:
    return np.atleast_1d(spsolve(sparse.csc_array(sparse.eye_array(len(b)) - matrix), b))


def _convert_to_dense(matrix: Any) -> Floats:
    return matrix.toarray() if sparse.issparse(matrix) else np.asarray(matrix, dtype=np.float64)
