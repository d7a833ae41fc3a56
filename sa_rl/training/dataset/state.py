"""The dataset state of an agent: transition counts, observed actions and labels."""

from collections.abc import Iterable, Mapping
from typing import Any

import numpy as np

from sa_rl._util.types import Bools, Floats, Ints
from sa_rl.bounds.transition_counts import TransitionCounts
from sa_rl.training.dataset.labels import DatasetLabels
from sa_rl.training.resolution import ResolvedConfig


def merge_counts(
    first: TransitionCounts, others: Iterable[TransitionCounts | None]
) -> TransitionCounts:
    """Return the sum of the transition counts `first` and `others`. It may alias an argument."""
    parts = [counts for counts in (first, *others) if counts is not None and len(counts)]
    if len(parts) <= 1:
        return parts[0] if parts else first
    arrays = [counts.to_arrays() for counts in parts]
    columns = {name: np.concatenate([each[name] for each in arrays]) for name in arrays[0]}
    return TransitionCounts.from_arrays(first.n_states, first.n_actions, columns)


class DatasetState:
    """The part of an agent's state that `learn_from` sets.

    Attributes:
        counts: The transition counts of the latest dataset and of those accumulated with it.
        start_counts: The number of their episodes that start in each state.
        is_selected_by_outcome: Whether `counts` includes such a dataset, as in `Transitions`.
        is_logged: The pairs from which the values were learned, in the shape of `action_mask`.
        action_mask: The actions that the greedy policy may take, of shape (S, A), or (1, A) where
            the observations have no index. None if all legal actions are available.
        labels: The names of the states and actions, where only the datasets define them.
        has_mixed_counts: Whether the counts of `learn` include dataset rows, as in a file of
            version 0.3.0 or earlier. The next dataset that is not accumulated discards them.
    """

    def __init__(self, resolved: ResolvedConfig) -> None:
        self._shape = resolved.indexer.legal.shape
        self.counts: TransitionCounts | None = None
        self.start_counts: Ints | None = None
        self.is_selected_by_outcome = False
        self.is_logged: Bools | None = None
        self.action_mask: Bools | None = None
        self.labels = DatasetLabels()
        self.has_mixed_counts = False

    def add_counts_to(self, online_counts: TransitionCounts) -> TransitionCounts:
        """Return `online_counts` plus the datasets' counts, and modify neither."""
        return merge_counts(online_counts, [self.counts])

    def mask_values(self, values: Floats, states: Any = slice(None)) -> Floats:
        """Return the action `values` of `states`, with −inf for actions absent from the dataset."""
        mask = self.action_mask
        if mask is None:
            return values
        masked = np.where(mask if len(mask) == 1 else mask[states], values, -np.inf)
        return np.where(np.isneginf(masked).all(axis=-1, keepdims=True), values, masked)

    def to_arrays(self) -> dict[str, Any]:
        """Return the state as arrays whose names start with "dataset/"."""
        arrays = {
            "has_mixed_counts": np.array(self.has_mixed_counts),
            "start_counts": self.start_counts,
            "is_selected_by_outcome": np.array(True) if self.is_selected_by_outcome else None,
            "is_logged": self.is_logged,
            "action_mask": self.action_mask,
            "state_labels": np.array(self.labels.states, str) if self.labels.states else None,
            "action_labels": np.array(self.labels.actions, str) if self.labels.actions else None,
        }
        if self.counts is not None:
            arrays |= {f"counts/{name}": array for name, array in self.counts.to_arrays().items()}
        return {f"dataset/{name}": array for name, array in arrays.items() if array is not None}

    def restore_arrays(self, arrays: Mapping[str, Any], has_mixed_counts: bool) -> None:
        """Restore the state from a saved agent's `arrays`.

        `has_mixed_counts` is used for a file of version 0.3.0 or earlier, whose arrays lack it.

        Raises:
            ValueError: If a saved array does not fit the agent's spaces.
        """
        prefix, (state_count, action_count) = "dataset/counts/", self._shape
        self.has_mixed_counts = bool(arrays.get("dataset/has_mixed_counts", has_mixed_counts))
        self.is_selected_by_outcome = "dataset/is_selected_by_outcome" in arrays
        if columns := {k.removeprefix(prefix): v for k, v in arrays.items() if prefix in k}:
            self.counts = TransitionCounts.from_arrays(state_count, action_count, columns)
            self.start_counts = _validate_shape(arrays, "start_counts", [(state_count,)])
        for name in "is_logged", "action_mask":
            if f"dataset/{name}" in arrays:
                shapes = [self._shape, (1, action_count)]
                setattr(self, name, _validate_shape(arrays, name, shapes).astype(bool))
        self.labels = DatasetLabels(
            *(
                tuple(map(str, arrays.get(f"dataset/{name}", ())))
                for name in ("state_labels", "action_labels")
            )
        )


def _validate_shape(arrays: Mapping[str, Any], name: str, shapes: list[tuple[int, ...]]) -> Any:
    array = np.array(arrays[f"dataset/{name}"])
    if array.shape not in shapes:
        raise ValueError(
            f"The saved dataset/{name} has shape {array.shape}, expected {shapes[0]}. The file is "
            "damaged: save the agent again."
        )
    return array
