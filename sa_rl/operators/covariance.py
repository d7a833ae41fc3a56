"""The long-run covariance of the updates G_k = φ_k g_k of a window, at the root.

With F_k = G_k + G_{k+1} + …, it is E[G Fᵀ] + E[F Gᵀ] − E[G Gᵀ]. The mean of F is the Poisson
solution h, and E[g_m F] follows the recursion of g_m:

    E[g_m F] = E[g_m g] φ + E[lead · δ · h'] + E[carry · enter' · g'_{m−1} F'].

In a table every TD error has mean zero at the root, and so h = 0.
"""

from collections import deque
from collections.abc import Iterator
from typing import Any

import numpy as np

from sa_rl._util.types import Floats
from sa_rl.mdp.chain.time_limit import MAX_MULTIPLICATIONS
from sa_rl.mdp.sampling_mode import SamplingMode
from sa_rl.operators.base import (
    MAX_ARRAY_SIZE,
    MAX_WEIGHT_COUNT,
    ChainOperator,
    densify_matrix,
    scale_rows,
)
from sa_rl.operators.steps import TDErrors
from sa_rl.sa import markov

_QUANTITY_NAME = "the noise covariance"


def compute_window_covariance(
    operator: ChainOperator, errors: TDErrors, n: int, truncation_errors: TDErrors | None = None
) -> Floats:
    """Return the long-run covariance of updates from windows of `n` steps.

    `truncation_errors`, if given, replaces the `errors` of a one-step update at the time limit.
    """
    chain = operator.chain
    if chain.sampling != SamplingMode.TRAJECTORY or (n == 1 and operator.features is None):
        return _compute_uncorrelated_covariance(operator, errors, n, truncation_errors)
    require_covariance_size(operator, n)
    means, products = _compute_moment_tables(errors, n)
    features = operator.design_matrix[operator.pair_entries]
    if operator.features is not None:
        features = densify_matrix(features)
    half_covariance: Any = 0
    squares = np.zeros(operator.mdp.n_pairs)
    for weights, remaining_steps, poisson_solutions in _generate_episode_phases(
        operator, errors, means, features
    ):
        length = min(n, remaining_steps)
        future_moment: Any = None
        for index in reversed(range(length)):
            product = products[length - index - 1][:, min(n, remaining_steps - index) - 1]
            product = (
                truncation_errors.square if truncation_errors and remaining_steps == 1 else product
            )
            term = scale_rows(product, features)
            if index < len(poisson_solutions):
                term = term + errors.coupling @ poisson_solutions[index]
            future_moment = (
                term
                if future_moment is None
                else term + errors.steps.propagate_one_step(future_moment)
            )
        half_covariance = half_covariance + scale_rows(weights, future_moment)
        squares += weights * product
    half_covariance = densify_matrix(
        features.T @ (half_covariance - scale_rows(squares / 2, features))
    )
    return half_covariance + half_covariance.T


def require_covariance_size(operator: ChainOperator, n: int) -> None:
    """Raise `NotApplicable` if a dense covariance needs too much time or memory."""
    dimension, mdp = operator.dimension, operator.mdp
    markov.require_size(dimension, MAX_WEIGHT_COUNT, _QUANTITY_NAME, "coordinates")
    markov.require_size(
        mdp.n_pairs * dimension, MAX_ARRAY_SIZE, _QUANTITY_NAME, "pairs × coordinates"
    )
    markov.require_size(mdp.n_pairs * n * n, MAX_ARRAY_SIZE, _QUANTITY_NAME, "pairs × n²")
    if operator.chain.time_limit and operator.features is not None:
        work = len(operator.chain.occupancy) * n * (len(mdp.reward) * dimension + 50_000)
        markov.require_size(work, MAX_MULTIPLICATIONS, _QUANTITY_NAME, "multiplications")


def _compute_uncorrelated_covariance(
    operator: ChainOperator, errors: TDErrors, n: int, truncation_errors: TDErrors | None
) -> Floats:
    chain, weights = operator.chain, operator.pair_weights
    mean, square = errors.compute_moments(n)
    variances = weights * square
    if truncation_errors and chain.time_limit:
        variances += (chain.occupancy[-1] @ chain.behavior_matrix) * (
            truncation_errors.square - square
        )
    variances = variances.reshape(operator.n_entries, -1).sum(axis=1)
    if chain.sampling == SamplingMode.SYNCHRONOUS:
        means = (weights * mean).reshape(operator.n_entries, -1).sum(axis=1)
        variances = np.maximum(variances - means**2, 0.0)
    if operator.features is None:
        return variances[operator.covered_entries]
    return densify_matrix(operator.features.T @ scale_rows(variances, operator.features))


def _compute_moment_tables(errors: TDErrors, n: int) -> tuple[Floats, list[Floats]]:
    """Return the moments of the sums g_a of a weighted TD `errors`, for windows up to `n` steps.

    E[g_a] is in column a of the first result, and E[g_a g_b] at [a − 1][:, b − 1] of the second.
    """
    means = np.zeros((len(errors.mean), n + 1))
    for length in range(n):
        means[:, length + 1] = errors.mean + errors.steps.propagate_one_step(means[:, length])
    if n == 1:
        return means, [errors.square[:, None]]
    tables, shifted = [], np.zeros((len(means), n))
    for length in range(n):
        tables.append(errors.compute_product_moment(means[:, [length]] + means[:, :n], shifted))
        shifted[:, 1:] = tables[-1][:, :-1]
    return means, tables


def _generate_episode_phases(
    operator: ChainOperator, errors: TDErrors, means: Floats, features: Any
) -> Iterator[tuple[Floats, int, list[Floats]]]:
    """Yield the pair weights, the remaining steps, and h after each step of the window."""
    chain, n = operator.chain, means.shape[1] - 1
    continuation, max_remaining = operator.mdp.continuation, 2 * n

    def reduce_to_bootstrap(by_pair: Floats) -> Floats:
        return by_pair if errors.steps.samples_action else chain.behavior_matrix @ by_pair

    if operator.features is None:
        # All steps far from the time limit have the same moments.
        if not chain.time_limit:
            yield operator.pair_weights, max_remaining, []
            return
        distributions = chain.occupancy[::-1]
        for remaining_steps, distribution in enumerate(
            [*distributions[: max_remaining - 1], distributions[max_remaining - 1 :].sum(axis=0)],
            start=1,
        ):
            yield distribution @ chain.behavior_matrix, remaining_steps, []
    elif not chain.time_limit:
        updates = scale_rows(means[:, n], features)
        solution = updates + continuation @ chain.solve_poisson_equation(
            chain.behavior_matrix @ updates
        )
        yield operator.pair_weights, max_remaining, [reduce_to_bootstrap(solution)] * n
    else:
        poisson_solutions: deque[Floats] = deque(maxlen=n)
        solution = np.zeros(features.shape)
        for remaining_steps, distribution in enumerate(chain.occupancy[::-1], start=1):
            yield distribution @ chain.behavior_matrix, remaining_steps, list(poisson_solutions)
            solution = continuation @ (chain.behavior_matrix @ solution)
            solution += scale_rows(means[:, min(n, remaining_steps)], features)
            poisson_solutions.appendleft(reduce_to_bootstrap(solution))
