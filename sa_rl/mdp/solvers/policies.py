"""Reduce a model's state-action arrays to the state arrays that a policy induces."""

from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np
from scipy import sparse

from sa_rl._util.types import Bools, Floats, Ints
from sa_rl.mdp.linear_solve import MAX_DENSE_SIZE
from sa_rl.mdp.model import FiniteMDP, _open_environment
from sa_rl.mdp.policies import build_policy_table, find_inactive_states


def build_reward_table(mdp: FiniteMDP) -> Floats:
    """Return the (S, A) mean rewards of `mdp`, with −inf for illegal actions."""
    return np.where(mdp.legal, mdp.mean_reward.reshape(mdp.legal.shape), -np.inf)


def find_states_without_actions(allowed: Bools) -> Bools:
    """Return the mask of the states in which no action is `allowed`."""
    return np.asarray(~allowed.any(axis=1))


def find_terminating_pairs(mdp: FiniteMDP) -> Bools:
    """Return the (S, A) mask of the pairs of `mdp` that can terminate the episode."""
    can_terminate = np.zeros(mdp.legal.size, dtype=bool)
    can_terminate[
        np.searchsorted(mdp.offsets, np.flatnonzero(mdp.terminated), side="right") - 1
    ] = True
    return can_terminate.reshape(mdp.legal.shape)


def compute_policy_reward(mdp: FiniteMDP, policy: Floats) -> Floats:
    """Return the mean reward in each state under the (S, A) table `policy`."""
    return np.einsum("sa,sa->s", policy, mdp.mean_reward.reshape(policy.shape))


def build_policy_matrix(continuation: Any, weights: Floats, *, may_be_dense: bool = False) -> Any:
    """Return the (S, S) matrix whose row s is the sum of `weights[s, a]` times row (s, a).

    The result is a CSR matrix, unless `may_be_dense` is set and S is small.
    """
    size, n_actions = weights.shape
    if may_be_dense and size <= MAX_DENSE_SIZE:
        pair = np.repeat(np.arange(weights.size), np.diff(continuation.indptr))
        flat_index = pair // n_actions * size + continuation.indices
        mass = continuation.data * weights.reshape(-1)[pair]
        return np.bincount(flat_index, mass, size * size).reshape(size, size)
    index_dtype = continuation.indices.dtype
    pairs = np.flatnonzero(weights)
    starts = np.searchsorted(pairs, np.arange(size + 1) * n_actions)
    mixture = weights.reshape(-1)[pairs], pairs.astype(index_dtype), starts.astype(index_dtype)
    return sparse.csr_array(mixture, shape=(size, weights.size), dtype=np.float64) @ continuation


def encode_one_hot(actions: Ints, legal: Bools) -> Floats:
    """Return the (..., S, A) table of `actions`, with zero rows where no action is legal."""
    is_selected = actions[..., None] == np.arange(legal.shape[-1])
    return np.asarray(is_selected & legal, dtype=np.float64)


def resolve_model(source: Any) -> FiniteMDP:
    """Return `source` if it is a `FiniteMDP`, and otherwise the model of that environment."""
    return source if isinstance(source, FiniteMDP) else FiniteMDP.from_env(source)


def resolve_model_and_policy(source: Any, policy: Any) -> tuple[FiniteMDP, Floats]:
    """Return the model of `source` and the table of `policy`, queried in the source's spaces."""
    model, tabulate = resolve_model_and_tabulator(source)
    return model, tabulate(policy)


def resolve_model_and_tabulator(source: Any) -> tuple[FiniteMDP, Callable[[Any], Floats]]:
    """Return the model of `source`, and the function that converts a policy to its table."""
    if isinstance(source, FiniteMDP):
        may_omit = partial(find_inactive_states, source)
        return source, partial(
            build_policy_table, legal=source.legal, names=source.names, may_omit=may_omit
        )
    environment = _open_environment(source)
    model = environment.require_model()
    return model, partial(environment.build_policy_table, legal=model.legal)
