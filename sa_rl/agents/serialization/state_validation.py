"""Validation of a saved agent's indices and counters, which kernels use without bounds checks."""

from collections.abc import Mapping
from typing import Any

import numpy as np
from scipy import sparse

from sa_rl._jit.trees import walk_tree
from sa_rl._util.arrays import validate_elements, validate_indices, validate_offsets
from sa_rl.engine.loop.inner_loop import Learner
from sa_rl.engine.loop.progress import CURSOR, EPISODES, STEPS
from sa_rl.engine.sources.alias import build_alias_table
from sa_rl.engine.update.estimate import UPDATES, EstimateState, Trace
from sa_rl.engine.update.windows import Window
from sa_rl.mdp.sampling_mode import SamplingMode
from sa_rl.training.resolution import ResolvedConfig
from sa_rl.training.run_state import RunState
from sa_rl.training.runners.simulator import get_compiled_simulator

_MAX_COUNT = 2**62


def validate_saved_state(
    resolved: ResolvedConfig, run_state: RunState, arrays: Mapping[str, np.ndarray]
) -> None:
    """Validate a restored state, before any kernel reads it. `validate_cursors` completes this.

    Args:
        resolved: The agent's configuration.
        run_state: A state whose learners hold the saved arrays.
        arrays: The archive's arrays, for the masks and outcome counts that are not yet restored.

    Raises:
        ValueError: If an index or a counter is out of range.
    """
    state = run_state.learners.state
    try:
        validate_indices("progress.counts", state.progress.counts[..., :CURSOR], _MAX_COUNT)
        steps, episodes = (state.progress.counts[..., index] for index in (STEPS, EPISODES))
        validate_elements("The episode count", episodes, episodes <= steps, "at most the steps")
        for path, node in walk_tree(state._replace(params=None)):
            if isinstance(node, Window):
                _validate_window(path, node, resolved)
            elif isinstance(node, Trace):
                _validate_trace(path, node)
            elif isinstance(node, EstimateState):
                _validate_update_counts(path, node)
        _validate_round_counter(state)
        _validate_presample_buffer(state.progress.presample_buffer, resolved)
        _validate_masks(arrays, resolved)
        _validate_outcome_counts(arrays["drawn"], resolved, run_state)
    except ValueError as error:
        raise _create_corruption_error(error) from None


def validate_cursors(resolved: ResolvedConfig, run_state: RunState) -> None:
    """Validate each learner's position in its sampler, after abandoned episodes have been reset.

    Raises:
        ValueError: If the agent's sampler cannot have produced a cursor.
    """
    cursors = run_state.learners.state.progress.counts[..., CURSOR:]
    if not cursors.any():
        return
    model, sampling = resolved.tasks[0].model, resolved.config.sampling
    try:
        if get_compiled_simulator(resolved):
            validate_indices("cursor state", cursors[..., 0], resolved.indexer.n_states)
            validate_indices("cursor step", cursors[..., 1], _MAX_COUNT)
            return
        if model is None or resolved.environment.is_live:
            validate_indices("cursor", cursors, 1)
            return
        states, elapsed, row_indices = np.moveaxis(cursors, -1, 0)
        on_trajectory = sampling == SamplingMode.TRAJECTORY
        # A window that has terminated early continues with the state -1.
        validate_indices("cursor state", states, model.n_states, 0 if on_trajectory else -1)
        step_limit = (
            (model.time_limit or _MAX_COUNT) if on_trajectory else resolved.algorithm.window
        )
        validate_indices("cursor step", elapsed, step_limit)
        can_continue = (elapsed == 0) | (states < 0) | model.can_act[states]
        validate_elements("cursor state", states, can_continue, "a state with a legal action")
        for index, task in enumerate(resolved.tasks):
            is_sweep = sampling == SamplingMode.SYNCHRONOUS
            row_count = int(resolved.get_swept_entries(task).sum()) if is_sweep else 1
            validate_indices("cursor row", row_indices[:, index], row_count)
    except ValueError as error:
        raise _create_corruption_error(error) from None


def build_sparse_setting(
    data: np.ndarray, indices: np.ndarray, indptr: np.ndarray, shape: tuple[int, int]
) -> Any:
    """Build a CSR matrix from saved arrays, which SciPy's constructor does not fully validate.

    Raises:
        ValueError: If the arrays are not those of a matrix of this `shape`.
    """
    try:
        validate_offsets("sparse indptr", indptr, shape[0], data.size)
        validate_indices("sparse indices", indices, shape[1])
        return sparse.csr_array((data, indices, indptr), shape=shape)
    except ValueError as error:
        raise _create_corruption_error(error) from None


def _create_corruption_error(error: ValueError) -> ValueError:
    return ValueError(f"The saved agent is damaged: {error} Save or copy it again.")


def _validate_window(path: str, window: Window, resolved: ResolvedConfig) -> None:
    first, size = np.moveaxis(window.extent, -1, 0)
    capacity, n_states = window.steps.shape[-1], resolved.indexer.n_states
    validate_indices(f"{path} window size", size, window.length)
    is_inside = (first >= 0) & (first <= capacity - size)
    validate_elements(f"{path} window start", first, is_inside, f"within {capacity} steps")
    n_pairs = n_states * resolved.environment.actions.size
    for field, stop in ("state", n_states), ("next_state", n_states), ("pair", n_pairs):
        validate_indices(f"{path}.steps.{field}", window.steps[field], stop)


def _validate_trace(path: str, trace: Trace) -> None:
    if trace.active is None:
        return
    weight_count = trace.height.shape[-1]
    validate_indices(f"{path}.active count", trace.active[..., 0], weight_count + 1)
    for learner in np.ndindex(trace.active.shape[:-1]):
        active = trace.active[learner]
        weights = active[1 : active[0] + 1]
        validate_indices(f"{path}.active", weights, weight_count)
        # A listed weight of height 0 would be appended again, and the list could then overflow.
        if len(np.unique(weights)) < len(weights) or not trace.height[learner][weights].all():
            raise ValueError(
                f"{path}.active must list distinct weights whose height is not 0, got the indices "
                f"{weights} for learner {learner}."
            )


def _validate_update_counts(path: str, estimate: EstimateState) -> None:
    counters = {
        "clock": estimate.clock[..., UPDATES],
        "visits": estimate.visits,
        "recent": estimate.recent,
    }
    for name, counts in counters.items():
        if counts is not None:
            is_count = (counts >= 0) & (counts < np.inf)
            validate_elements(f"{path}.{name}", counts, is_count, "finite and non-negative")


def _validate_round_counter(state: Learner) -> None:
    """Validate that the round counter in `state` is less than the round length."""
    if (counter := getattr(state.memory, "steps_in_round", None)) is not None:
        period = getattr(state.params, "period", _MAX_COUNT)
        validate_indices("memory.steps_in_round", counter, period)


def _validate_presample_buffer(buffer: np.ndarray | None, resolved: ResolvedConfig) -> None:
    model = resolved.environment.model
    if buffer is None or model is None:
        return
    # The last row says whether the others are filled. The sampler overwrites an empty buffer.
    filled = buffer[buffer[..., -1, 0] != 0][:, :-1]
    if not len(filled):
        return
    offsets = model.offsets[:: model.n_pairs // filled.shape[1]]
    table = build_alias_table(offsets, model.probability)
    slots, next_states = np.moveaxis(filled, -1, 0)
    validate_indices("progress.reserve slot", slots, len(table.items))
    validate_indices("progress.reserve next state", next_states, model.n_states)
    outcomes = table.items[slots]
    in_row = (table.offsets[:-1] <= slots) & (slots < table.offsets[1:])
    in_row &= (offsets[:-1] <= outcomes) & (outcomes < offsets[1:])
    is_valid = (in_row & (model.next_state[outcomes] == next_states)) | (np.diff(offsets) == 0)
    validate_elements("progress.reserve", slots, is_valid, "an outcome of its row")


def _validate_masks(arrays: Mapping[str, np.ndarray], resolved: ResolvedConfig) -> None:
    if "masked_states" not in arrays and "masks" not in arrays:
        return
    states, masks = arrays["masked_states"], arrays["masks"]
    n_states, n_actions = resolved.indexer.legal.shape
    if states.ndim != 1 or masks.shape != (len(states), n_actions) or masks.dtype != bool:
        raise ValueError(
            f"masks must hold {n_actions} booleans for each of masked_states, got shape "
            f"{masks.shape} and dtype {masks.dtype} for shape {states.shape}."
        )
    validate_indices("masked_states", states, n_states)


def _validate_outcome_counts(
    counts: np.ndarray, resolved: ResolvedConfig, run_state: RunState
) -> None:
    model = resolved.environment.model
    expected_shape = (
        len(run_state.counts.outcome_counts),
        1,
        0 if model is None else len(model.reward),
    )
    if counts.ndim != 3 or (counts.size and counts.shape != expected_shape):
        raise ValueError(f"drawn must have shape {expected_shape}, got {counts.shape}.")
    validate_indices("drawn", counts, _MAX_COUNT)
