"""Set an agent's values to the fixed point of its update on a dataset."""

import warnings
from dataclasses import replace

import numpy as np

from sa_rl._util.types import Bools, Floats
from sa_rl.bounds.transition_counts import TransitionCounts
from sa_rl.engine.loop.learners import Learners
from sa_rl.engine.sources.batches import TransitionBatch
from sa_rl.training.algorithm import Task
from sa_rl.training.dataset import empirical
from sa_rl.training.dataset.coverage import normalize_rows
from sa_rl.training.dataset.finite_horizon import compute_period_tables
from sa_rl.training.dataset.fixed_point import find_fixed_point, load_weights
from sa_rl.training.resolution import ResolvedConfig


def converge_values(
    resolved: ResolvedConfig,
    learners: Learners,
    task: Task,
    counts: TransitionCounts | None,
    block: TransitionBatch,
) -> None:
    """Set every run to the fixed point of the data, or warn that it was not reached.

    Args:
        resolved: The agent's configuration.
        learners: The state to modify.
        task: The agent's task, restricted to the actions in the dataset.
        counts: All transition counts; None where the observations have no index.
        block: The rows, for an algorithm whose fixed point does not follow from `counts` alone.
    """
    algorithm, state = resolved.algorithm, learners.state
    learners.reset_episodes()
    if task.horizon is not None and counts is not None:
        load_weights(state.estimate, state.memory, solve_optimal_table(resolved, learners, counts))
        return
    weights = algorithm.get_weights(state.estimate, state.memory)[0, 0].copy()
    table_counts = None if task.linear else counts
    if table_counts is not None and algorithm.discounted:
        weights = _solve_table(resolved, learners, task, table_counts)
    # A user's subclass inherits the hooks of its base class, but may have another fixed point.
    is_builtin = type(algorithm).__module__.startswith("sa_rl.")
    if task.linear or not (is_builtin and algorithm.has_exact_fixed_point(task)):
        if task.reward_range is None:
            task = replace(task, reward_range=(block.rewards.min(), block.rewards.max()))
        batch_algorithm = algorithm.get_batch_algorithm() if is_builtin else algorithm
        result = find_fixed_point(batch_algorithm, task, block, weights)
        weights = result.weights
        if not result.has_converged:
            warnings.warn(
                f"learn_from did not converge in {result.iteration_count:,} iterations: a value "
                f"still changes by {result.residual:.3g} per iteration. "
                f"{resolved.config.name} may have no fixed point on this dataset. The iterate with "
                "the smallest change is kept. Use a smaller gamma, other features or more data, "
                "or pass epochs=.",
                stacklevel=2,
            )
    if table_counts is not None and algorithm.estimates_action_values and algorithm.discounted:
        weights = _fill_unlogged_pairs(weights, task, table_counts.count_pairs() > 0)
    load_weights(state.estimate, state.memory, weights)
    algorithm.load_memory(state.memory, weights)
    algorithm.set_gain(task, state.params, state.memory, block, weights)


def solve_optimal_table(
    resolved: ResolvedConfig, learners: Learners, counts: TransitionCounts
) -> Floats:
    """Return the flat optimal action values that `counts` imply, without modifying `learners`."""
    task, is_logged = resolved.tasks[0], counts.count_pairs() > 0
    if task.horizon is not None:
        tables = compute_period_tables(counts, task.gamma, task.horizon)
        return np.concatenate([_fill_unlogged_pairs(table, task, is_logged) for table in tables])
    # At gamma = 1, the first samples often show only cycles, which does not merit a warning.
    weights = _solve_table(resolved, learners, task, counts, warns=False)
    return _fill_unlogged_pairs(weights, task, is_logged)


def _solve_table(
    resolved: ResolvedConfig,
    learners: Learners,
    task: Task,
    counts: TransitionCounts,
    warns: bool = True,
) -> Floats:
    """Return the values of the empirical model as flat weights."""
    algorithm, pair_counts = resolved.algorithm, counts.count_pairs()
    table = resolved.initial.reshape(task.n_states, -1).copy()
    if np.ndim(resolved.config.initial) == 0:
        table[:] = empirical.compute_unlogged_state_value(counts, task.gamma)
        unlogged_values = table[:, 0]
    elif not algorithm.estimates_action_values:
        unlogged_values = table[:, 0]
    elif task.policy is None:
        unlogged_values = table.max(axis=1, where=task.legal, initial=table.min())
    else:
        unlogged_values = (task.policy * table).sum(axis=1)
    model = empirical.build_model(counts, task.gamma, unlogged_values)
    policy = empirical.select_policy(counts, task.policy, algorithm.on_policy)
    solution = empirical.solve_model(model, policy, task.gamma, warns)
    has_data = pair_counts.any(axis=1, keepdims=True)
    algorithm.load_actor(learners.state.memory, solution.policy * has_data)
    if algorithm.estimates_action_values:
        table = np.where(pair_counts > 0, solution.q, table)
    else:
        table = np.where(has_data, solution.v[:, None], table)
    table[_find_terminal_states(counts, has_data[:, 0])] = 0.0
    return table.ravel()


def _find_terminal_states(counts: TransitionCounts, has_data: Bools) -> Bools:
    """Return the states that the data enter by termination only, and never leave."""
    rows, is_terminal = counts.to_arrays(), np.zeros(counts.n_states, bool)
    is_terminal[rows["next_states"][rows["terminated"]]] = True
    is_terminal[rows["next_states"][~rows["terminated"]]] = False
    return is_terminal & ~has_data


def _fill_unlogged_pairs(weights: Floats, task: Task, is_logged: Bools) -> Floats:
    """Set the `weights` of pairs outside `is_logged` so that state values are unchanged.

    In control that is just below the minimum observed value, and in prediction the state's value.
    """
    table = weights.reshape(is_logged.shape)
    if task.policy is None:
        minimum = table.min(axis=1, where=is_logged, initial=table.max(), keepdims=True)
        fill = minimum - 1e-9 * (np.abs(table).max() or 1.0)
    else:
        fill = (normalize_rows(task.policy * is_logged) * table).sum(axis=1, keepdims=True)
    return np.where(is_logged.any(axis=1, keepdims=True) & ~is_logged, fill, table).ravel()
