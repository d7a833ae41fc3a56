"""Export and restore an agent's run state and history, for saved files and for pickles.

Every string key in this module is part of the file format. The keys of the learners' arrays are
declared with `sa_rl._util.stored_keys`, so no stored key depends on a name in the code.
"""

from dataclasses import replace
from typing import Any

import numpy as np

from sa_rl.agents.results import AgentResults
from sa_rl.agents.serialization.state_validation import validate_cursors, validate_saved_state
from sa_rl.bounds.transition_counts import TransitionCounts
from sa_rl.training.config import AgentConfig
from sa_rl.training.resolution import ResolvedConfig
from sa_rl.training.run_state import SampleOrigin
from sa_rl.training.runners.simulator import get_compiled_simulator

type _Arrays = dict[str, np.ndarray]


def tabulate_config(resolved: ResolvedConfig) -> AgentConfig:
    """Return the config of `resolved` with explicit defaults, and tables in place of functions."""
    config, task, model = resolved.config, resolved.tasks[0], resolved.environment.model
    has_fixed_stepsize = not (resolved.has_adaptive_stepsize or config.algorithm.is_model_based)
    changes: dict[str, Any] = {
        "stepsize": resolved.stepsize if has_fixed_stepsize else None,
        "restart_limit": resolved.restart_limit,
    }
    if resolved.environment.observations is not None:
        tables = {
            "policy": task.policy,
            "behavior": task.exploration or task.behavior,
            "features": task.features,
        }
        changes |= {key: table for key, table in tables.items() if getattr(config, key) is not None}
        if model is not None and callable(config.action_mask):
            changes["action_mask"] = model.legal
        if config.federation.behaviors:
            behaviors = tuple(each.exploration or each.behavior for each in resolved.tasks)
            changes["federation"] = replace(config.federation, behaviors=behaviors)
    return replace(config, **changes)


def export_state(agent: AgentResults) -> tuple[dict[str, Any], _Arrays]:
    """Return the run state and the history of `agent`, as JSON metadata and arrays."""
    state, indexer = agent.run_state, agent.resolved.indexer
    arrays = _add_prefix("state", state.learners.get_state_arrays())
    arrays |= _add_prefix("history", agent.monitor.measured)
    arrays["drawn"] = state.counts.outcome_counts
    if state.counts.start_counts.any():
        arrays["start_counts"] = state.counts.start_counts
    for run, counts in enumerate(state.counts.observed):
        arrays |= _add_prefix(f"tally{run}", counts.to_arrays())
    arrays |= state.dataset.to_arrays()
    if state.behavior_planner is not None:
        arrays["behavior_weights"] = state.behavior_planner.tables
    if masked_states := list(indexer.masks):
        arrays["masked_states"] = np.array(masked_states)
        arrays["masks"] = indexer.legal[masked_states]
    metadata = {
        "source": state.origin.value,
        "off_model": state.validity.model_mismatch_reason,
        "stopped_by_samples": state.validity.has_data_dependent_stop,
    }
    return metadata, arrays


def restore_state(agent: AgentResults, metadata: dict[str, Any], arrays: _Arrays) -> None:
    """Restore the result of `export_state` into an untrained `agent`.

    Raises:
        KeyError: If an entry is missing.
        ValueError: If an array does not fit the agent, or holds an index that is out of range.
    """
    resolved, state = agent.resolved, agent.run_state
    for key, array in state.learners.get_state_arrays().items():
        if key == "progress.reserve" and f"state/{key}" not in arrays:
            continue  # The agent learned live, or has format 1. The sampler fills an empty buffer.
        saved_array = arrays[f"state/{key}"]
        if (saved_array.shape, saved_array.dtype) != (array.shape, array.dtype):
            raise ValueError(
                f"The saved {key} does not fit the algorithm and features: expected shape "
                f"{array.shape} and dtype {array.dtype}, got {saved_array.shape} and "
                f"{saved_array.dtype}."
            )
        array[...] = saved_array
    validate_saved_state(resolved, state, arrays)
    for run, empty in enumerate(state.counts.observed):
        columns = _remove_prefix(f"tally{run}", arrays)
        if columns or run < resolved.config.certified_runs:
            state.counts.observed[run] = TransitionCounts.from_arrays(
                empty.n_states, empty.n_actions, columns
            )
    masks = zip(arrays.get("masked_states", ()), arrays.get("masks", ()), strict=True)
    resolved.indexer.record_masks({int(index): mask.tobytes() for index, mask in masks})
    if state.behavior_planner is not None:
        state.behavior_planner.restore_tables(arrays["behavior_weights"])
    state.origin = SampleOrigin(metadata["source"])
    state.validity.restore_events(bool(metadata.get("stopped_by_samples")), metadata["off_model"])
    state.dataset.restore_arrays(arrays, bool(metadata.get("logs_counted")))
    state.counts.restore_outcome_counts(arrays["drawn"])
    if "start_counts" in arrays:
        state.counts.restore_start_counts(arrays["start_counts"])
    was_live = arrays["drawn"].shape[-1] == 0 and state.origin == SampleOrigin.LIVE
    # The cursor is the entire state of a compiled simulator, so its episodes continue.
    is_resumable = get_compiled_simulator(resolved) and state.learners.cursors.any()
    if state.step_count and (was_live or resolved.environment.is_live) and not is_resumable:
        state.learners.reset_episodes()
        state.validity.record_restart()
    elif state.origin == SampleOrigin.DATASET:  # A callback may have saved it within an episode.
        state.learners.reset_episodes()
    validate_cursors(resolved, state)
    agent.monitor.restore_history(_remove_prefix("history", arrays))


def _add_prefix(prefix: str, arrays: _Arrays) -> _Arrays:
    return {f"{prefix}/{key}": array for key, array in arrays.items()}


def _remove_prefix(prefix: str, arrays: _Arrays) -> _Arrays:
    start = f"{prefix}/"
    return {key[len(start) :]: array for key, array in arrays.items() if key.startswith(start)}
