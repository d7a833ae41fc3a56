"""Read a dataset of transitions from a local Minari dataset."""

from collections.abc import Mapping
from typing import Any

import numpy as np

from sa_rl.mdp.formats.frames import import_extra


def read_minari_episodes(dataset: Any) -> dict[str, Any]:
    """Return the arguments of `Transitions` for a `MinariDataset`, or for the id of a local one."""
    minari = import_extra("minari", "minari")
    if isinstance(dataset, str):
        dataset = minari.load_dataset(dataset, download=False)
    if not isinstance(dataset, minari.MinariDataset):
        raise TypeError(f"dataset must be a MinariDataset or its id, got {type(dataset).__name__}.")
    episodes = [episode for episode in dataset.iterate_episodes() if len(episode)]
    if not episodes:
        raise ValueError(f"The Minari dataset {dataset.id} has no steps.")
    terminated = np.concatenate([episode.terminations for episode in episodes]).astype(bool)
    truncated = np.concatenate([episode.truncations for episode in episodes]).astype(bool)
    last_rows = np.cumsum([len(episode) for episode in episodes]) - 1
    truncated[last_rows] |= ~terminated[last_rows]
    observations = [episode.observations for episode in episodes]
    return {
        "states": _concatenate_batches(observations, slice(None, -1)),
        "actions": _concatenate_batches([episode.actions for episode in episodes], slice(None)),
        "rewards": np.concatenate([episode.rewards for episode in episodes]),
        "next_states": _concatenate_batches(observations, slice(1, None)),
        "terminated": terminated,
        "truncated": truncated,
    }


def _concatenate_batches(batches: list[Any], rows: slice) -> Any:
    """Concatenate the `rows` of each batch. A dict or a tuple has one batch for each subspace."""
    if isinstance(first := batches[0], Mapping):
        return {key: _concatenate_batches([batch[key] for batch in batches], rows) for key in first}
    if isinstance(first, tuple):
        return tuple(_concatenate_batches(list(part), rows) for part in zip(*batches, strict=True))
    return np.concatenate([batch[rows] for batch in batches])
