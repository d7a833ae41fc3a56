"""Read transition and reward arrays in the conventions of QuantEcon and pymdptoolbox."""

from collections.abc import Hashable, Sequence
from typing import Any

import numpy as np
from scipy import sparse

from sa_rl._util.types import Bools, Floats, Ints
from sa_rl.mdp.columns import convert_to_floats, convert_to_integers
from sa_rl.mdp.limits import validate_model_size
from sa_rl.mdp.outcomes import Labels, OutcomeColumns

_LAYOUTS = 'layout="sas" for P[state, action, next] or layout="ass" for P[action, state, next]'


def read_array_outcomes(
    P: Any,
    R: Any,
    layout: str | None,
    s_indices: Any,
    a_indices: Any,
    state_labels: Sequence[Hashable],
    action_labels: Sequence[Hashable],
) -> dict[str, Any]:
    """Convert the arguments of `FiniteMDP.from_arrays` to those of `FiniteMDP.from_outcomes`."""
    if layout not in (None, "sas", "ass"):
        raise ValueError(f"layout={layout!r} is not a layout. Pass {_LAYOUTS}.")
    matrix, shape = _stack_matrices(P, "P")
    if len(shape) not in (2, 3) or 0 in shape:
        raise ValueError(f"P must have three non-empty axes, got shape {shape}. Pass {_LAYOUTS}.")
    n_states = shape[-1]
    if s_indices is None and a_indices is None:
        layout = _infer_layout(shape, layout, _is_sparse_list(P))
        n_actions = matrix.shape[0] // n_states
        validate_model_size(n_states, n_actions)
        rows = np.arange(matrix.shape[0])
        state, action = divmod(rows, n_actions) if layout == "sas" else divmod(rows, n_states)[::-1]
    else:
        state, action = _validate_pair_indices(shape, s_indices, a_indices)
        n_actions = int(action.max()) + 1
    validate_model_size(n_states, n_actions, _count_nonzero_entries(matrix))

    entries = sparse.coo_array(matrix)
    entries.eliminate_zeros()
    # A pair without entries gets one of probability 0, so that its reward is validated too.
    empty_rows = np.flatnonzero(np.bincount(entries.row, minlength=len(state)) == 0)
    row = np.concatenate((entries.row, empty_rows))
    next_state = np.concatenate((entries.col, state[empty_rows]))
    probability = np.concatenate((entries.data, np.zeros(len(empty_rows))))

    reward = _look_up_rewards(R, shape, (n_states, n_actions), state, action, row, next_state)
    is_illegal = np.bincount(row, reward != -np.inf) == 0
    selection = ~is_illegal[row] if is_illegal.any() else slice(None)
    columns = (
        state[row[selection]],
        action[row[selection]],
        probability[selection],
        next_state[selection],
        reward[selection],
    )
    infeasible = np.bincount(state[~is_illegal], minlength=n_states) == 0
    if infeasible.any():
        outcomes = OutcomeColumns.from_columns(*columns, False)
        labels = Labels.from_columns(outcomes, n_states, n_actions, state_labels, action_labels)
        _reject_infeasible_successors(outcomes, infeasible, labels)
    names = "states", "actions", "probability", "next_state", "reward"
    return dict(zip(names, columns, strict=True)) | {"n_states": n_states, "n_actions": n_actions}


def _reject_infeasible_successors(
    outcomes: OutcomeColumns, infeasible: Bools, labels: Labels
) -> None:
    """Raise a ValueError if one of `outcomes` leads to an `infeasible` state.

    Such a state would get the value 0 instead of −inf.
    """
    enters_infeasible = infeasible[outcomes.next_state] & (outcomes.probability > 0)
    if enters_infeasible.any():
        index = enters_infeasible.argmax()
        pair = outcomes.state[index] * len(labels.actions) + outcomes.action[index]
        raise ValueError(
            f"State {labels.states[outcomes.next_state[index]]!r} is infeasible: it has no action "
            f"with a reward above -inf. But {labels.format_pair(pair)} leads to it. Set the reward "
            "of every action that leads there to -inf too. If the state is terminal, give it a "
            "self-loop with reward 0."
        )


def _is_list(value: Any) -> bool:
    is_objects = isinstance(value, np.ndarray) and value.dtype == object and value.ndim == 1
    return is_objects or isinstance(value, list | tuple)


def _is_sparse_list(value: Any) -> bool:
    return _is_list(value) and any(map(sparse.issparse, value))


def _count_nonzero_entries(matrix: Any) -> int:
    return int(matrix.nnz if sparse.issparse(matrix) else np.count_nonzero(matrix))


def _stack_matrices(value: Any, name: str) -> tuple[Any, tuple[int, ...]]:
    """Return `value` with its leading axes merged into one, and its original shape."""
    if _is_sparse_list(value):
        blocks = [sparse.coo_array(block) for block in value]
        shapes = {block.shape for block in blocks}
        if len(shapes) > 1:
            raise ValueError(f"The matrices of {name} must have one shape, not {sorted(shapes)}.")
        return sparse.vstack(blocks), (len(blocks), *blocks[0].shape)
    if not sparse.issparse(value):
        value = convert_to_floats(list(value) if _is_list(value) else value, name)
    shape = value.shape
    return (value.reshape((shape[0] * shape[1], shape[2])) if len(shape) == 3 else value), shape


def _infer_layout(shape: tuple[int, ...], layout: str | None, one_matrix_per_action: bool) -> str:
    if len(shape) == 2:
        if shape[0] % shape[1]:
            raise ValueError(
                f"P has the shape {shape}, which is not one row for each state and action. Name "
                "the pair of each row with s_indices= and a_indices=."
            )
        candidates = ["sas"] if shape[0] == shape[1] and not layout else ["sas", "ass"]
    else:
        candidates = [name for name, axis in (("sas", 0), ("ass", 1)) if shape[axis] == shape[2]]
    if layout is None and len(candidates) == 2 and shape[-1] > 1:
        if one_matrix_per_action:
            return "ass"
        raise ValueError(f"The layout of P, of shape {shape}, is ambiguous. Pass {_LAYOUTS}.")
    if not candidates or layout not in (None, *candidates):
        raise ValueError(f"P, of shape {shape}, does not fit layout={layout!r}. Pass {_LAYOUTS}.")
    return layout or candidates[0]


def _validate_pair_indices(
    shape: tuple[int, ...], s_indices: Any, a_indices: Any
) -> tuple[Ints, Ints]:
    if len(shape) != 2 or not np.shape(s_indices) == np.shape(a_indices) == shape[:1]:
        raise ValueError(
            "s_indices and a_indices must both have one entry for each row of a two-dimensional "
            f"P, got the shapes {np.shape(s_indices)} and {np.shape(a_indices)} for P of shape "
            f"{shape}."
        )
    state, action = (
        convert_to_integers(s_indices, "s_indices"),
        convert_to_integers(a_indices, "a_indices"),
    )
    if state.min() < 0 or state.max() >= shape[1] or action.min() < 0:
        raise ValueError(
            f"s_indices must lie in [0, {shape[1] - 1}] and a_indices must be non-negative, got "
            f"s_indices from {state.min()} to {state.max()} and a_indices from {action.min()}."
        )
    return state, action


def _look_up_rewards(
    R: Any,
    transition_shape: tuple[int, ...],
    table_shape: tuple[int, int],
    state: Ints,
    action: Ints,
    row: Ints,
    next_state: Ints,
) -> Floats:
    """Return the reward in `R` of each (`row`, `next_state`); `state` and `action` are per row."""
    rewards, shape = _stack_matrices(R, "R")
    if shape == transition_shape == table_shape and len(state) > 1:
        raise ValueError(
            f"R, of shape {shape}, could be per pair or per transition. Pass one reward for each "
            "row of P."
        )
    if shape == transition_shape:
        lookup = sparse.csr_array(rewards) if sparse.issparse(rewards) else rewards
        return lookup[row, next_state]
    if shape not in (table_shape, table_shape[:1], state.shape) or (
        len(transition_shape) == 3 and shape not in (table_shape, table_shape[:1])
    ):
        raise ValueError(
            f"R has the shape {shape}. It must be {table_shape} for (state, action), "
            f"{table_shape[:1]} for states, or P's shape {transition_shape} for transitions."
        )
    rewards = rewards.toarray() if sparse.issparse(rewards) else rewards
    if shape == table_shape:
        return rewards[state, action][row]
    return rewards[row] if shape == state.shape else rewards[state[row]]
