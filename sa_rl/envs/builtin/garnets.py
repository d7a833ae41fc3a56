"""Garnets: random MDPs with a chosen number of successors."""

import numpy as np

from sa_rl._util.arrays import copy_read_only
from sa_rl._util.types import Ints
from sa_rl._util.validation import validate_integer
from sa_rl.mdp.limits import validate_model_size
from sa_rl.mdp.model import FiniteMDP


def garnet(
    n_states: int = 10, n_actions: int = 3, branching: int = 3, seed: int | None = 0
) -> FiniteMDP:
    """Build a random continuing MDP with a uniform start distribution.

    Each state-action pair has `branching` distinct successors, probabilities drawn uniformly from
    the simplex, and one reward drawn uniformly from [0, 1).

    Args:
        n_states: The number of states.
        n_actions: The number of actions.
        branching: The number of successors of each pair.
        seed: The seed that determines the model.

    Returns:
        The model.

    Raises:
        ValueError: If a count is not a positive integer, `branching` exceeds `n_states`, or the
            model exceeds the size limit.
    """
    n_states, n_actions = (
        validate_integer("n_states", n_states),
        validate_integer("n_actions", n_actions),
    )
    branching = validate_integer("branching", branching)
    if branching > n_states:
        raise ValueError(f"branching={branching} must be at most n_states={n_states}.")
    n_pairs = n_states * n_actions
    validate_model_size(n_states, n_actions, n_pairs * branching)

    rng = np.random.default_rng(seed)
    # FiniteMDP copies any array that is not from copy_read_only. Converting each array as soon as
    # it is drawn avoids holding two copies of the model.
    shape = n_pairs, branching
    successors = copy_read_only(_draw_subsets(rng, n_pairs, branching, n_states))
    probability = rng.standard_exponential(shape)
    probability /= np.einsum("ij->i", probability)[:, None]
    probability = copy_read_only(probability)
    reward = copy_read_only(np.broadcast_to(rng.random(n_pairs)[:, None], shape))
    offsets = copy_read_only(np.arange(0, n_pairs * branching + 1, branching, dtype=np.int64))
    return FiniteMDP(
        n_states=n_states,
        n_actions=n_actions,
        offsets=offsets,
        probability=probability.ravel(),
        next_state=successors.ravel(),
        reward=reward.ravel(),
        terminated=np.broadcast_to(False, n_pairs * branching),
        start=np.full(n_states, 1 / n_states),
        name=f"Garnet {n_states}x{n_actions}x{branching}" + (f" seed {seed}" if seed else ""),
    )


def _draw_subsets(rng: np.random.Generator, count: int, size: int, population: int) -> Ints:
    """Draw `count` uniformly random subsets of range(population), as sorted int32 rows."""
    if 4 * size > population:
        candidates = np.broadcast_to(np.arange(population, dtype=np.int32), (count, population))
        return np.sort(rng.permuted(candidates, axis=1)[:, :size], axis=1)
    subsets = rng.integers(population, size=(count, size), dtype=np.int32)
    subsets.sort(axis=1)
    rows = np.unique(np.nonzero(subsets[:, 1:] == subsets[:, :-1])[0])
    while len(rows):  # Redrawing duplicates is symmetric, so the distribution stays uniform.
        block = subsets[rows]
        is_duplicate = block[:, 1:] == block[:, :-1]
        block[:, 1:][is_duplicate] = rng.integers(population, size=is_duplicate.sum())
        block.sort(axis=1)
        subsets[rows] = block
        rows = rows[(block[:, 1:] == block[:, :-1]).any(axis=1)]
    return subsets
