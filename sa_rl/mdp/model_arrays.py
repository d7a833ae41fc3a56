"""The arrays of a `FiniteMDP`: their validation, and the quantities derived from them.

Compiled code relies on the invariants that are validated here, and performs no bounds checks.
"""

from collections.abc import Hashable, Sequence
from dataclasses import dataclass, fields
from functools import cached_property
from typing import TYPE_CHECKING, Any

import numpy as np

from sa_rl._util.arrays import (
    copy_read_only,
    validate_elements,
    validate_indices,
    validate_offsets,
    view_read_only,
)
from sa_rl._util.types import Bools, Floats, Ints
from sa_rl._util.validation import validate_integer
from sa_rl.mdp.columns import (
    convert_to_booleans,
    convert_to_floats,
    convert_to_integers,
    is_unit_sum,
)
from sa_rl.mdp.limits import validate_model_size
from sa_rl.mdp.names import Names
from sa_rl.mdp.outcomes import Labels, find_absorbing_states, resolve_start_distribution

if TYPE_CHECKING:
    from scipy.sparse import csr_array


@dataclass(frozen=True, eq=False, repr=False)
class ModelArrays:
    """The data of a `FiniteMDP`, which documents the fields.

    File writers depend on this class, so that `FiniteMDP` can import them without a cycle.
    """

    n_states: int
    n_actions: int
    offsets: Ints
    probability: Floats
    next_state: Ints
    reward: Floats
    terminated: Bools
    start: Floats
    time_limit: int | None = None
    state_labels: Sequence[Hashable] = ()
    action_labels: Sequence[Hashable] = ()
    estimated: bool = False
    name: str = ""

    def __post_init__(self) -> None:
        if self.time_limit is not None:
            object.__setattr__(self, "time_limit", validate_integer("time_limit", self.time_limit))
        vars(self).update(_validate_fields(self))
        if not self.name:
            object.__setattr__(self, "name", f"MDP {self.n_states}x{self.n_actions}")

    @property
    def n_pairs(self) -> int:
        """The number of state-action pairs, legal or not."""
        return self.n_states * self.n_actions

    @property
    def names(self) -> Names:
        """The formatter of state and action labels for messages."""
        return Names(self.state_labels.__getitem__, self.action_labels.__getitem__)

    @cached_property
    def legal(self) -> Bools:
        """The (S, A) mask of legal actions."""
        return view_read_only(np.diff(self.offsets) > 0).reshape(self.n_states, self.n_actions)

    @cached_property
    def can_act(self) -> Bools:
        """The states that have a legal action, of shape (S,)."""
        return view_read_only(np.diff(self.offsets[:: self.n_actions]) > 0)

    @cached_property
    def terminal(self) -> Bools:
        """The states in which episodes end, of shape (S,).

        Those are the states without a legal action, the absorbing states whose outcomes all
        terminate with zero reward, and the states that are entered only on termination.
        """
        if not self.terminated.any():
            return view_read_only(~self.can_act)
        state = self.outcome_pair // self.n_actions
        terminal = find_absorbing_states(state, self.next_state, self.reward, self.n_states)
        terminal[state[~self.terminated]] = False
        final_states = self.next_state[self.terminated]
        terminal[final_states] |= ~self.reachable[final_states]
        return view_read_only(terminal)

    @cached_property
    def outcome_pair(self) -> Ints:
        """The pair that each outcome belongs to, as int32."""
        pairs = np.arange(self.n_pairs, dtype=np.int32)
        return view_read_only(np.repeat(pairs, np.diff(self.offsets)))

    @cached_property
    def mean_reward(self) -> Floats:
        """Each pair's expected reward, of shape (S * A,); 0 where it is illegal."""
        legal = self.legal.ravel()
        mean = np.zeros(self.n_pairs)
        mean[legal] = np.add.reduceat(self.probability * self.reward, self.offsets[:-1][legal])
        return view_read_only(mean)

    @cached_property
    def continuation(self) -> csr_array:
        """The probability of each next state without termination, of shape (S * A, S).

        Its arrays are read-only: copy it before changing it.
        """
        from scipy.sparse import csr_array

        data, columns, offsets = self.probability, self.next_state, self.offsets.astype(np.int32)
        shape = (self.n_pairs, self.n_states)
        matrix = csr_array((data, columns, offsets), shape=shape)
        if self.terminated.any() or not matrix.has_canonical_format:
            matrix = csr_array((data * ~self.terminated, columns.copy(), offsets), shape=shape)
            matrix.sum_duplicates()
            matrix.eliminate_zeros()
        for name in "data", "indices", "indptr":
            setattr(matrix, name, view_read_only(getattr(matrix, name)))
        return matrix

    @cached_property
    def reward_range(self) -> tuple[float, float]:
        """The minimum and the maximum reward over all outcomes."""
        return float(self.reward.min()), float(self.reward.max())

    @cached_property
    def reachable(self) -> Bools:
        """The (S,) mask of the states in which some policy acts, ignoring the time limit."""
        if self.start.all():
            return view_read_only(np.ones(self.n_states, dtype=bool))
        return view_read_only(np.isfinite(self.compute_start_distances()))

    def compute_start_distances(self, allowed: Bools | None = None) -> Floats:
        """Return the minimum number of steps before acting in each state, or inf if unreachable.

        Args:
            allowed: The (S, A) mask of the pairs that a path may use. The default allows all.
        """
        from scipy.sparse import csr_array

        from sa_rl.sa.markov import compute_distances

        transitions = self.continuation
        if allowed is not None:
            transitions = csr_array(transitions.multiply(allowed.reshape(-1, 1)))
            transitions.eliminate_zeros()
        rows = np.ascontiguousarray(transitions.indptr[:: self.n_actions])
        graph = csr_array(
            (transitions.data, transitions.indices, rows), shape=(self.n_states, self.n_states)
        )
        return compute_distances(graph, self.start > 0)

    def outcomes(self, state: int, action: int) -> list[tuple[float, int, float, bool]]:
        """Return the outcomes of one pair, in the format of Gymnasium's transition tables.

        Args:
            state: The state index.
            action: The action index.

        Returns:
            The tuples (probability, next state, reward, terminated). An illegal pair has none.

        Raises:
            ValueError: If an index is out of range.
        """
        pair = np.ravel_multi_index((state, action), (self.n_states, self.n_actions))
        rows = slice(self.offsets[pair], self.offsets[pair + 1])
        columns = self.probability, self.next_state, self.reward, self.terminated
        return list(zip(*(column[rows].tolist() for column in columns), strict=True))

    def __getstate__(self) -> dict[str, Any]:
        # Cached properties are cheaper to compute again than to send to a worker.
        return {field.name: getattr(self, field.name) for field in fields(self)}

    def __setstate__(self, state: dict[str, Any]) -> None:
        # Unpickling and deep copying produce writable arrays.
        vars(self).update(state)
        self.__post_init__()


def _validate_fields(mdp: ModelArrays) -> dict[str, Any]:
    """Validate the constructor's arguments and return immutable copies of them, by field name.

    Raises:
        ValueError: If a shape, an index, a probability or a reward is invalid.
        TypeError: If an array does not hold numbers.
    """
    n_states = validate_integer("n_states", mdp.n_states)
    n_actions = validate_integer("n_actions", mdp.n_actions)
    offsets, next_state = (_convert_indices(mdp, name) for name in ("offsets", "next_state"))
    probability = convert_to_floats(mdp.probability, "probability")
    reward, terminated = (
        convert_to_floats(mdp.reward, "reward"),
        convert_to_booleans(mdp.terminated, "terminated"),
    )
    shapes = [column.shape for column in (probability, next_state, reward, terminated)]
    if len(set(shapes)) > 1 or probability.ndim != 1 or probability.size == 0:
        raise ValueError(
            "probability, next_state, reward and terminated must be non-empty one-dimensional "
            f"arrays of equal length, got the shapes {shapes}."
        )
    validate_model_size(n_states, n_actions, len(probability))
    labels = Labels(
        _copy_labels("state_labels", mdp.state_labels, n_states),
        _copy_labels("action_labels", mdp.action_labels, n_actions),
    )
    validate_offsets("offsets", offsets, n_states * n_actions, len(probability))
    offsets = copy_read_only(offsets, np.int64)
    validate_indices("next_state", next_state, n_states)
    validate_elements("reward", reward, np.isfinite(reward), "finite")
    _validate_probabilities(probability, offsets, labels)

    can_act: Bools = np.diff(offsets[::n_actions]) > 0
    if not can_act.all() and (enters_terminal := ~can_act[next_state] & ~terminated).any():
        terminated = terminated | enters_terminal
    start = resolve_start_distribution(mdp.start, can_act, ~can_act, labels)
    return {
        "n_states": n_states,
        "n_actions": n_actions,
        "offsets": offsets,
        "probability": copy_read_only(probability),
        "next_state": copy_read_only(next_state, np.int32),
        "reward": copy_read_only(reward),
        "terminated": copy_read_only(terminated),
        "start": copy_read_only(start),
        "state_labels": labels.states,
        "action_labels": labels.actions,
    }


def _convert_indices(mdp: ModelArrays, name: str) -> Ints:
    """Return the field `name` as integers. Keeping an integer dtype avoids an int64 copy."""
    values = getattr(mdp, name)
    is_integer = isinstance(values, np.ndarray) and values.dtype.kind in "iu"
    return np.asarray(values) if is_integer else convert_to_integers(values, name)


def _copy_labels(name: str, labels: Sequence[Hashable], count: int) -> Sequence[Hashable]:
    if len(labels) == 0:
        return range(count)
    if len(labels) != count:
        raise ValueError(f"{name} must have {count:,} labels, got {len(labels):,}.")
    if isinstance(labels, range):
        return labels
    return tuple(labels.tolist() if isinstance(labels, np.ndarray) else labels)


def _validate_probabilities(probability: Floats, offsets: Ints, labels: Labels) -> None:
    requirement = "positive. FiniteMDP.from_outcomes drops outcomes of probability 0"
    validate_elements("probability", probability, probability > 0, requirement)
    counts = np.diff(offsets)
    legal = counts > 0
    totals = np.add.reduceat(probability, offsets[:-1] if legal.all() else offsets[:-1][legal])
    if is_unit_sum(totals.min(), 1) and is_unit_sum(totals.max(), 1):
        return
    is_valid = is_unit_sum(totals, counts[legal])
    if not is_valid.all():
        index = is_valid.argmin()
        raise ValueError(
            f"The probabilities of {labels.format_pair(np.flatnonzero(legal)[index])} sum to "
            f"{totals[index]:.8g}, not 1."
        )
