"""Compute undiscounted values: the expected sum of all rewards, which may be infinite.

At γ = 1 the Bellman equation has many solutions, and a greedy policy may cycle forever. Policy
iteration avoids both problems if it starts from a policy that stops with probability 1 and changes
an action only for a strict improvement: a cycle can then arise only if its total reward is
unbounded. Staying forever among actions of zero reward counts as stopping.
"""

from typing import Any

import numpy as np
from scipy.sparse import csgraph

from sa_rl._jit import compile_cached
from sa_rl._util.types import Bools, Floats, Ints
from sa_rl.mdp.linear_solve import compute_sup_norm
from sa_rl.mdp.model import FiniteMDP
from sa_rl.mdp.solvers.discounted import (
    WARM_START_GAMMA,
    build_policy_chain,
    compute_optimal_values,
)
from sa_rl.mdp.solvers.policies import (
    build_policy_matrix,
    build_reward_table,
    compute_policy_reward,
    find_states_without_actions,
    find_terminating_pairs,
)
from sa_rl.mdp.solvers.reward_chain import GAIN_TOLERANCE, RewardChain, compute_distances_to
from sa_rl.sa.operator import NotApplicable

_STOP = -1
_REMEDY = "Use gamma < 1, or sa_rl.mdp.average.solve_average for the reward per step."


def compute_total_values(mdp: FiniteMDP, policy: Floats) -> tuple[Floats, Floats]:
    """Return the state and action values of `policy` in `mdp`, in the limit gamma → 1."""
    can_terminate = (find_terminating_pairs(mdp) & (policy > 0)).any(axis=1) | ~mdp.can_act
    matrix = build_policy_matrix(mdp.continuation, policy)
    chain = RewardChain(matrix, compute_policy_reward(mdp, policy), can_terminate)
    values, next_values = chain.total, mdp.continuation @ chain.total
    if (is_indeterminate := np.isnan(next_values)).any():
        rows = mdp.continuation[is_indeterminate]
        gain = rows @ chain.gain
        cancels = np.abs(gain) <= GAIN_TOLERANCE * (rows @ np.abs(chain.gain))
        next_values[is_indeterminate] = np.where(
            cancels, rows @ chain.bias, np.copysign(np.inf, gain)
        )
    return values, np.where(
        mdp.legal, (mdp.mean_reward + next_values).reshape(policy.shape), -np.inf
    )


def compute_optimal_total_values(mdp: FiniteMDP) -> tuple[Floats, Floats, Ints]:
    """Return the optimal state values, action values and actions of `mdp` at gamma = 1.

    The optimum is over the policies that stop with probability 1.

    Raises:
        NotApplicable: If the optimal value is unbounded or has no limit.
    """
    continuation, legal = mdp.continuation, mdp.legal
    reward, terminating_pairs = build_reward_table(mdp), find_terminating_pairs(mdp)
    zero_reward_pairs = find_end_components(continuation, (reward == 0) & ~terminating_pairs)
    may_stop = zero_reward_pairs.any(axis=1) | find_states_without_actions(legal)
    stopping_pairs, distance = _find_stopping_pairs(
        continuation, legal, terminating_pairs, may_stop
    )
    trapped = np.isinf(distance)
    if trapped.any():
        _validate_trapped_states(mdp, trapped, terminating_pairs)

    masked_reward = np.where(stopping_pairs, reward, -np.inf)
    fallback = choose_exit_actions(continuation, stopping_pairs, terminating_pairs, distance)
    fallback[may_stop | trapped] = _STOP
    actions = compute_optimal_values(continuation, masked_reward, WARM_START_GAMMA)[2]
    actions[trapped | find_states_without_actions(legal)] = _STOP
    chain = _build_chain(continuation, masked_reward, terminating_pairs, actions)
    actions = np.where(
        np.isfinite(compute_distances_to(chain.matrix, chain.classes >= 0)), fallback, actions
    )
    chain = _build_chain(continuation, masked_reward, terminating_pairs, actions)

    while True:
        values = chain.bias
        q = masked_reward + (continuation @ values).reshape(legal.shape)
        # The index _STOP selects the last column.
        candidate_values = np.column_stack([q, np.where(may_stop, 0.0, -np.inf)])
        improves = candidate_values.max(axis=1) > values + GAIN_TOLERANCE / 10 * compute_sup_norm(
            values
        )
        proposal = np.where(improves, candidate_values.argmax(axis=1), actions)
        proposal[proposal == mdp.n_actions] = _STOP
        while (
            chain := _build_chain(continuation, masked_reward, terminating_pairs, proposal)
        ).n_classes:
            if (has_positive_reward := (chain.classes >= 0) & (chain.gain > 0)).any():
                raise NotApplicable(
                    "At gamma = 1 the optimal value is unbounded: from "
                    f"{mdp.names.format_state(has_positive_reward.argmax())} a policy "
                    f"collects reward forever without terminating. {_REMEDY}"
                )
            # Undo cycles that rounding error created by breaking a tie.
            proposal = np.where(chain.classes >= 0, actions, proposal)
        if np.array_equal(proposal, actions):
            break
        actions = proposal

    # If a state stays in a zero-reward loop, its successors must too. Otherwise they could incur a
    # cost and return to it.
    stays_in_loop = zero_reward_pairs.any(axis=1) & (
        values <= GAIN_TOLERANCE * compute_sup_norm(values)
    )
    actions = np.where(stays_in_loop, zero_reward_pairs.argmax(axis=1), actions)
    actions = np.where(actions == _STOP, reward.argmax(axis=1), actions)
    return np.where(trapped, -np.inf, values), q, actions


def choose_exit_actions(continuation: Any, allowed: Bools, exits: Bools, distance: Floats) -> Ints:
    """Choose in each state an `allowed` action that is an exit, or can reduce `distance` to one."""
    shape = allowed.shape
    mean_distance = (continuation @ np.where(np.isinf(distance), 0.0, distance)).reshape(shape)
    is_closer = (
        _compute_successor_minimum(continuation, distance).reshape(shape) < distance[:, None]
    )
    return np.where(allowed & (exits | is_closer), mean_distance, np.inf).argmin(axis=1)


def _build_chain(
    continuation: Any, reward: Floats, terminating_pairs: Bools, actions: Ints
) -> RewardChain:
    can_terminate = (actions == _STOP) | terminating_pairs[np.arange(len(actions)), actions]
    return RewardChain(*build_policy_chain(continuation, reward, actions), can_terminate)


def _compute_successor_minimum(continuation: Any, values: Any) -> Floats:
    """Return each pair's minimum of `values` over its successors, or inf if it has none."""
    minimum = np.full(continuation.shape[0], np.inf)
    has_successor = np.diff(continuation.indptr) > 0
    starts = continuation.indptr[:-1][has_successor]
    minimum[has_successor] = np.minimum.reduceat(values[continuation.indices], starts)
    return minimum


def find_end_components(continuation: Any, allowed: Bools) -> Bools:
    """Return the mask of the `allowed` pairs that some policy can repeat forever."""
    while allowed.any():
        adjacency = build_policy_matrix(continuation, allowed.astype(np.float64))
        component = csgraph.connected_components(adjacency, connection="strong")[1]
        low = _compute_successor_minimum(continuation, component).reshape(allowed.shape)
        high = -_compute_successor_minimum(continuation, -component).reshape(allowed.shape)
        internal_pairs = allowed & (low == high) & (low == component[:, None])
        if np.array_equal(internal_pairs, allowed):
            break
        allowed = _remove_dead_ends(
            continuation, internal_pairs, np.zeros(len(allowed), dtype=bool)
        )
    return allowed


def _find_stopping_pairs(
    continuation: Any, allowed: Bools, terminating_pairs: Bools, may_stop: Bools
) -> tuple[Bools, Floats]:
    """Return the `allowed` pairs that can stop with probability 1, and the distances to an exit."""
    while True:
        adjacency = build_policy_matrix(continuation, allowed.astype(np.float64))
        distance = compute_distances_to(
            adjacency, may_stop | (allowed & terminating_pairs).any(axis=1)
        )
        if not allowed[np.isinf(distance)].any():
            return allowed, distance
        candidate_pairs = allowed & np.isfinite(distance)[:, None]
        allowed = _remove_dead_ends(continuation, candidate_pairs, may_stop)


def _remove_dead_ends(continuation: Any, allowed: Bools, exempt: Bools) -> Bools:
    """Return `allowed` without the pairs that can reach a non-`exempt` state with no action."""
    predecessors = continuation.tocsc()
    allowed = allowed.copy()
    _prune_pairs(predecessors.indptr, predecessors.indices, allowed, allowed.sum(axis=1) + exempt)
    return allowed


@compile_cached
def _prune_pairs(
    starts: Ints, predecessor_pairs: Ints, allowed: Bools, action_counts: Ints
) -> None:
    """Clear in `allowed` each pair that leads to a state with an action count of 0, recursively."""
    n_actions = allowed.shape[1]
    stack = [state for state in range(len(action_counts)) if action_counts[state] == 0]
    while stack:
        state = stack.pop()
        for pair in predecessor_pairs[starts[state] : starts[state + 1]]:
            origin, action = divmod(pair, n_actions)
            if allowed[origin, action]:
                allowed[origin, action] = False
                action_counts[origin] -= 1
                if action_counts[origin] == 0:
                    stack.append(origin)


def _validate_trapped_states(mdp: FiniteMDP, trapped: Bools, terminating_pairs: Bools) -> None:
    """Raise `NotApplicable` unless the value −inf is correct for the `trapped` states."""
    repeatable_pairs = find_end_components(
        mdp.continuation, mdp.legal & ~terminating_pairs & trapped[:, None]
    )
    has_positive_reward = (
        repeatable_pairs & (mdp.mean_reward.reshape(repeatable_pairs.shape) > 0)
    ).any(axis=1)
    if has_positive_reward.any() or trapped[mdp.can_act].all():
        state = mdp.names.format_state(
            (has_positive_reward if has_positive_reward.any() else trapped).argmax()
        )
        raise NotApplicable(
            f"At gamma = 1 the total reward is unbounded or has no limit: from {state} no policy "
            f"terminates with probability 1, and nonzero rewards recur. {_REMEDY}"
        )
