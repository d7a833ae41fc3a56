"""Compute optimal discounted values by policy iteration with inexact early evaluations.

Policy iteration is Newton's method on the Bellman equation, so each evaluation needs only enough
accuracy for the next step. In a slowly mixing chain, improvements propagate by one state per
iteration, so Gauss–Seidel sweeps in both directions run between evaluations. If convergence is
still slow, the solver also evaluates a policy that takes shortest paths to the states with high
values.
"""

from typing import Any

import numpy as np
from scipy import sparse

from sa_rl._jit.tiers import compile_when_hot
from sa_rl._util.arrays import view_read_only
from sa_rl._util.types import Floats, Ints
from sa_rl.mdp.linear_kernels import (
    CsrArrays,
    estimate_pass_iterations,
    flush_to_zero,
    multiply_row,
    run_gauss_seidel,
)
from sa_rl.mdp.linear_solve import (
    MAX_DENSE_SIZE,
    ROUNDING_TOLERANCE,
    LinearSystem,
    get_csr_arrays,
    solve_linear,
)
from sa_rl.mdp.solvers.policies import build_policy_matrix
from sa_rl.mdp.solvers.reward_chain import compute_distances_to
from sa_rl.sa.operator import NotApplicable

WARM_START_GAMMA = 1 - 1e-6
"""The discount whose optimal policy initializes the undiscounted and average-reward solvers."""

# The error allowed in a large model, as a fraction of the mean absolute value.
_ACCURACY = 1e-10
_SWEEP_COUNT = 8  # The number of sweeps between evaluations by BiCGSTAB, which cost much more.
# Few models need this many iterations. The interval doubles after each extrapolation.
_FIRST_EXTRAPOLATION = 32
_UNSET_ACTION = -2
_MAX_EXACT_STATE_COUNT = 1000  # Up to this many states, values are exact to within rounding error.


def compute_optimal_values(
    continuation: Any, reward: Floats, gamma: float
) -> tuple[Floats, Floats, Ints]:
    """Return the optimal state values, the optimal action values and the optimal actions.

    Args:
        continuation: The (S·A, S) CSR matrix of transition probabilities without termination.
        reward: The (S, A) mean rewards, with −inf for illegal actions.
        gamma: The discount, below 1.

    Raises:
        NotApplicable: If the values overflow.
    """
    rows, size = _get_read_only_rows(continuation), len(reward)
    accuracy = _ACCURACY * (1 - gamma) if size > _MAX_EXACT_STATE_COUNT else 0.0
    values, improved, q = np.zeros(size), np.empty(size), np.empty(reward.shape)
    actions = np.zeros(size, dtype=np.int64)
    buffers = _allocate_policy_buffers(rows, size)
    system = None
    tolerance_scale, min_residual, max_value_sum, is_exact = 1.0, np.inf, -np.inf, False
    iteration_count, next_extrapolation = 0, _FIRST_EXTRAPOLATION
    while True:
        residual, policy_residual, change_count, mean_value, max_value = _run_bellman_sweep(
            rows, reward, gamma, values, min_residual == np.inf, q, improved, actions
        )
        target_residual = max(accuracy * mean_value, ROUNDING_TOLERANCE * max_value)
        if not np.isfinite(target_residual):
            raise NotApplicable(
                f"The values are too large for float64 at gamma={gamma}. Scale the rewards down."
            )
        # After an exact evaluation, the policy's remaining residual is rounding error.
        if residual <= target_residual or (is_exact and residual <= 4 * policy_residual):
            return improved, q, actions
        # Exact steps increase the values. If they do not, rounding error is breaking ties.
        if is_exact and residual * (1 - gamma) <= ROUNDING_TOLERANCE * max_value:
            if improved.sum() <= max_value_sum:
                return improved, q, actions
            max_value_sum = improved.sum()
        if residual >= min_residual:
            tolerance_scale /= 2  # Inexact evaluations can cycle, and exact ones cannot.
        min_residual = min(min_residual, residual)
        if (iteration_count := iteration_count + 1) == next_extrapolation:
            # Every policy's values are a lower bound on V*, so their maximum is one too.
            extrapolated_values = _extrapolate_values(
                continuation, reward, gamma, improved, actions, buffers[2]
            )
            values, is_exact, next_extrapolation = (
                np.maximum(improved, extrapolated_values),
                False,
                2 * next_extrapolation,
            )
            continue
        if system is not None and system.rank is None and change_count and size > MAX_DENSE_SIZE:
            _propagate_values(rows, reward, gamma, improved, actions, _SWEEP_COUNT)
        policy_rows, policy_rewards = _select_policy_rows(rows, reward, gamma, actions, buffers)
        # The fraction of changed actions decreases quadratically. The last step must be exact.
        relative_tolerance = (
            min(0.2, 2 * change_count / size) if 100 * change_count**2 > size else 0.0
        )
        tolerance = max(target_residual / 2, residual * tolerance_scale * relative_tolerance)
        values[:] = improved
        # While Gauss–Seidel converges, the next Bellman sweep suffices to check its result.
        uses_sweeps = system is None and size > MAX_DENSE_SIZE and tolerance_scale > 0.1
        if uses_sweeps and run_gauss_seidel(policy_rows, policy_rewards, values, tolerance):
            continue
        system, is_exact = LinearSystem(policy_rows, like=system), tolerance == target_residual / 2
        values = system.solve(policy_rewards, improved, tolerance)


def _extrapolate_values(
    continuation: Any,
    reward: Floats,
    gamma: float,
    values: Floats,
    actions: Ints,
    previous_actions: Ints,
) -> Floats:
    """Return the values of a policy that takes shortest paths to the high-value states.

    Those are the states whose value is at least that of every state whose action just changed.
    """
    legal = np.isfinite(reward)
    is_target = values >= values[actions != previous_actions].max(initial=values.min())
    distance = compute_distances_to(
        build_policy_matrix(continuation, legal.astype(np.float64)), is_target
    )
    proximity = (continuation @ np.maximum(len(values) - distance, 0)).reshape(reward.shape)
    shortest_path_actions = np.where(legal, proximity, -np.inf).argmax(axis=1)
    keeps_action = is_target | np.isinf(distance)
    matrix, policy_rewards = build_policy_chain(
        continuation, reward, np.where(keeps_action, actions, shortest_path_actions)
    )
    return solve_linear(gamma * matrix, policy_rewards)


def build_policy_chain(continuation: Any, reward: Floats, actions: Ints) -> tuple[Any, Floats]:
    """Return the rows of `continuation` and the entries of `reward` that `actions` select.

    A negative or illegal action terminates with reward 0.
    """
    rows, size = _get_read_only_rows(continuation), len(actions)
    policy_rows, policy_rewards = _select_policy_rows(
        rows, reward, 1.0, actions, _allocate_policy_buffers(rows, size)
    )
    return sparse.csr_array(policy_rows[::-1], shape=(size, size)), policy_rewards


def _get_read_only_rows(continuation: Any) -> CsrArrays:
    indptr, indices, data = get_csr_arrays(continuation)
    return view_read_only(indptr), view_read_only(indices), view_read_only(data)


def _allocate_policy_buffers(rows: CsrArrays, size: int) -> tuple[CsrArrays, Floats, Ints]:
    """Allocate reusable buffers that fit the rows that any policy selects from `rows`."""
    indptr, indices, _ = rows
    capacity = min(len(indices), size * int(np.diff(indptr).max()))
    policy_rows = (
        np.zeros(size + 1, indptr.dtype),
        np.empty(capacity, indices.dtype),
        np.empty(capacity),
    )
    return policy_rows, np.empty(size), np.full(size, _UNSET_ACTION)


@compile_when_hot(estimate_pass_iterations)
def _select_policy_rows(
    rows: CsrArrays,
    reward: Floats,
    gamma: float,
    actions: Ints,
    buffers: tuple[CsrArrays, Floats, Ints],
) -> tuple[CsrArrays, Floats]:
    """Write `gamma` * `rows` and `reward` under `actions` to `buffers`, skipping unchanged rows."""
    indptr, indices, data = rows
    (starts, columns, weights), policy_rewards, stored_actions = buffers
    size, n_actions = reward.shape
    index, is_aligned = 0, True
    for state in range(size):
        if is_aligned and actions[state] == stored_actions[state]:
            index = starts[state + 1]
            continue
        policy_rewards[state], stored_actions[state] = 0.0, actions[state]
        if actions[state] >= 0 and reward[state, actions[state]] > -np.inf:
            pair = state * n_actions + actions[state]
            policy_rewards[state] = reward[state, actions[state]]
            for entry in range(np.uint64(indptr[pair]), np.uint64(indptr[pair + 1])):
                columns[np.uint64(index)], weights[np.uint64(index)] = (
                    indices[entry],
                    gamma * data[entry],
                )
                index += 1
        starts[state + 1], is_aligned = index, starts[state + 1] == index
    return (starts, columns[:index], weights[:index]), policy_rewards


@compile_when_hot(estimate_pass_iterations)
def _run_bellman_sweep(
    rows: CsrArrays,
    reward: Floats,
    gamma: float,
    values: Floats,
    all_zero: bool,
    q: Floats,
    improved: Floats,
    actions: Ints,
) -> tuple[float, float, int, float, float]:
    """Apply the Bellman operator to `values`, and write `q`, `improved` and `actions`.

    Returns:
        The Bellman residual, the residual under the previous actions, the number of changed
        actions, and the mean and the maximum absolute value.
    """
    size, n_actions = reward.shape
    residual, policy_residual, change_count, total, max_value = 0.0, 0.0, 0, 0.0, 0.0
    for state in range(size):
        best_value, best_action = -np.inf, 0
        for action in range(n_actions):
            action_value = reward[state, action]
            if not all_zero:
                action_value += gamma * multiply_row(rows, state * n_actions + action, values)
            q[state, action] = action_value
            best_action = action if action_value > best_value else best_action
            best_value = max(best_value, action_value)
        if best_value == -np.inf:
            improved[state] = 0.0
            continue
        policy_value = q[state, actions[state]]
        switches = best_value - policy_value > ROUNDING_TOLERANCE / 4 * abs(best_value)
        actions[state] = best_action if switches else actions[state]
        change_count += switches
        total, max_value = total + abs(best_value), max(max_value, abs(best_value))
        improved[state] = best_value
        residual = max(residual, abs(best_value - values[state]))
        policy_residual = max(policy_residual, abs(policy_value - values[state]))
    return residual, policy_residual, size if all_zero else change_count, total / size, max_value


@compile_when_hot(lambda rows, *rest: rest[-1] * estimate_pass_iterations(rows))
def _propagate_values(
    rows: CsrArrays, reward: Floats, gamma: float, values: Floats, actions: Ints, sweep_count: int
) -> None:
    """Apply `sweep_count` Bellman sweeps to `values` in place, alternating the state order."""
    size, n_actions = reward.shape
    for sweep in range(sweep_count):
        for step in range(size):
            state = size - 1 - step if sweep % 2 else step
            best_value, best_action = -np.inf, 0
            for action in range(n_actions):
                next_value = multiply_row(rows, state * n_actions + action, values)
                action_value = reward[state, action] + gamma * next_value
                best_action = action if action_value > best_value else best_action
                best_value = max(best_value, action_value)
            if best_value > -np.inf:
                values[state], actions[state] = flush_to_zero(best_value), best_action
