"""The weights at which an update, summed over the rows of a dataset, is zero.

Each iteration runs the algorithm's own compiled update over the rows. It reads fixed weights and
writes to a separate array, so the result depends on no stepsize. Least squares turns that sum into
a step of fitted value iteration, which Anderson acceleration extrapolates.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np
from scipy import sparse
from scipy.sparse.linalg import splu

from sa_rl._jit.trees import walk_tree
from sa_rl._util.types import Floats, Ints
from sa_rl.engine.loop.inner_loop import Learner
from sa_rl.engine.loop.learners import Learners
from sa_rl.engine.loop.progress import create_progress
from sa_rl.engine.sources.batches import TransitionBatch
from sa_rl.engine.sources.observations import build_sparse_features
from sa_rl.engine.update.estimate import LAST_ERROR, UPDATES, EstimateState, create_estimate
from sa_rl.sa.stepsizes import Polynomial
from sa_rl.training.algorithm import Algorithm, Task
from sa_rl.training.dataset.coverage import build_penalty

# A power of two scales exactly, and one so small keeps a lazy trace from changing what is read.
_PROBE_STEPSIZE = 2.0**-200
_RELATIVE_TOLERANCE = 1e-10
_MAX_VALUE_SCALE = 1e4
_RELATIVE_RIDGE = 1e-9
_HISTORY_LENGTH = 40
_MAX_STALLED_COUNT = 60
_MIN_ITERATION_LIMIT, _MAX_ITERATION_LIMIT, _UPDATE_BUDGET = 1000, 20_000, 10**9


class FixedPoint(NamedTuple):
    """The result of `find_fixed_point`."""

    weights: Floats
    residual: float
    """The largest change in a value that one more iteration would make."""
    iteration_count: int
    has_converged: bool


def find_fixed_point(
    algorithm: Algorithm, task: Task, block: TransitionBatch, weights: Floats
) -> FixedPoint:
    """Iterate from `weights` until the summed update on `block` is 0, or the iteration limit.

    `task.features` must be a matrix if `task.linear`. Weights that no row uses keep their values.
    """
    matrix = sparse.csr_array(task.features) if task.linear else None
    entries = block.pairs if algorithm.estimates_action_values else block.states
    used_entries, entry_counts = np.unique(entries, return_counts=True)
    identity = sparse.eye_array(len(weights), format="csr")
    design = (identity if matrix is None else matrix)[used_entries]
    used_weights = np.unique(design.indices[design.data != 0])
    if len(used_weights) == 0:
        return FixedPoint(weights, 0.0, 0, True)
    design = design[:, used_weights]
    project = _factorize_gram_matrix(design, entry_counts)
    sum_updates = _build_update_sum(algorithm, task, block, matrix, weights)
    weights, absolute_design = weights.copy(), abs(design)
    reward_scale = float(np.abs(block.rewards).max()) or 1.0

    def compute_step(iterate: Floats) -> tuple[Floats, float, bool]:
        weights[used_weights] = iterate
        step = project(sum_updates(weights)[used_weights]) / algorithm.window
        # Huge weights round every update to 0, which must not count as convergence.
        magnitude = float((absolute_design @ np.abs(iterate)).max())
        residual = max(float(np.abs(design @ step).max()), magnitude * np.finfo(float).eps)
        scale = np.clip(magnitude / 100, reward_scale, _MAX_VALUE_SCALE * reward_scale)
        return step, residual, residual <= _RELATIVE_TOLERANCE * scale

    iteration_limit = np.clip(
        _UPDATE_BUDGET // len(entries), _MIN_ITERATION_LIMIT, _MAX_ITERATION_LIMIT
    )
    with np.errstate(over="ignore", invalid="ignore"):
        result = _iterate_with_acceleration(
            compute_step, weights[used_weights], int(iteration_limit)
        )
    weights[used_weights] = result.weights
    return result._replace(weights=weights)


def load_weights(estimate: EstimateState, memory: Any, weights: Floats) -> None:
    """Copy `weights` into the stacked `estimate`, its target network and its Polyak average."""
    estimate.read[...] = estimate.write[...] = weights
    if estimate.lag is not None:
        estimate.lag[...] = 0.0
    for _, node in walk_tree(memory):
        if isinstance(
            node, EstimateState
        ):  # A target network shares the clock; other estimates are 0.
            node.read[...] = weights if node.clock is estimate.clock else 0.0
    estimate.clock[..., UPDATES] += 1.0  # Invalidates what an update has cached of the weights.


def _factorize_gram_matrix(design: sparse.csr_array, counts: Ints) -> Callable[[Floats], Floats]:
    """Return the solver for the Gram matrix of `design`, with its rows weighted by `counts`."""
    if design.nnz > 0.2 * design.shape[0] * design.shape[1]:
        dense = design.toarray()
        gram = sparse.csc_array(dense.T @ (dense * counts[:, None]))
    else:
        gram = design.T @ sparse.diags_array(counts.astype(float)) @ design
    regularized = (gram + sparse.diags_array(_RELATIVE_RIDGE * gram.diagonal())).tocsc()
    return splu(regularized, permc_spec="MMD_AT_PLUS_A", diag_pivot_thresh=0.0).solve


def _build_update_sum(
    algorithm: Algorithm,
    task: Task,
    block: TransitionBatch,
    matrix: sparse.csr_array | None,
    weights: Floats,
) -> Callable[[Floats], Floats]:
    """Return the function from weights to the sum of the updates on `block` at a stepsize of 1."""
    template = create_estimate(
        weights,
        Polynomial(_PROBE_STEPSIZE, 1.0, 0.0),
        n_actions=task.n_actions,
        penalty=build_penalty(task, algorithm),
        features=None
        if matrix is None
        else build_sparse_features(matrix.indptr, matrix.indices, matrix.data),
        trace=algorithm.uses_trace,
        sweeps=True,
    )._replace(clock_increment=1.0)
    rule = algorithm.rule(task, template)
    learner = Learner(rule.params, template, rule.memory, create_progress())
    learners = Learners(rule.update, [learner], 1, seed=0)

    def sum_updates(iterate: Floats) -> Floats:
        state = learners.state
        load_weights(state.estimate, state.memory, iterate)
        algorithm.set_gain(task, None, state.memory, block, iterate)
        state.estimate.write[...] = 0.0
        learners.replay_batch(block)
        if learners.diverged.any():
            learners.reset_episodes()
            state.estimate.clock[..., LAST_ERROR] = 0.0
            return np.full(len(iterate), np.inf)
        return state.estimate.write[0, 0] / _PROBE_STEPSIZE

    sum_updates(weights)  # An update may record which states exist as it observes them.
    return sum_updates


def _iterate_with_acceleration(
    compute_step: Callable[[Floats], tuple[Floats, float, bool]],
    iterate: Floats,
    iteration_limit: int,
) -> FixedPoint:
    """Run Anderson acceleration, and return the iterate with the smallest residual.

    When the residual stalls, it restarts from that iterate with a growing number of damped
    steps, which converge for every contraction.
    """
    best = FixedPoint(iterate, np.inf, 0, False)
    iterates: list[Floats] = []
    steps: list[Floats] = []
    stalled_count = damped_step_count = restart_count = 0
    for iteration in range(1, iteration_limit + 1):
        step, residual, has_converged = compute_step(iterate)
        if has_converged:
            return FixedPoint(iterate, residual, iteration, True)
        stalled_count += 1
        if residual < best.residual:
            best, stalled_count = FixedPoint(iterate, residual, iteration_limit, False), 0
        if not np.isfinite(residual) or (stalled_count > _MAX_STALLED_COUNT + damped_step_count):
            restart_count += 1
            iterate, iterates, steps, stalled_count = best.weights, [], [], 0
            damped_step_count = _MAX_STALLED_COUNT * 2 ** min(restart_count, 10)
        elif damped_step_count:
            iterate, damped_step_count, stalled_count = iterate + step / 2, damped_step_count - 1, 0
        else:
            iterates = [*iterates[-_HISTORY_LENGTH:], iterate]
            steps = [*steps[-_HISTORY_LENGTH:], step]
            iterate = iterate + step
            if len(steps) > 1:
                step_changes = np.diff(steps, axis=0)
                mixture = np.linalg.lstsq(step_changes.T, step, rcond=1e-12)[0]
                iterate -= mixture @ (np.diff(iterates, axis=0) + step_changes)
    return best._replace(iteration_count=iteration_limit)
