"""Indices for named states and actions, where neither a model nor an environment defines them."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

import numpy as np
from gymnasium.spaces import Discrete

from sa_rl.envs.adapters.environment import Environment
from sa_rl.envs.spaces_only import SpacesOnly
from sa_rl.mdp.formats.cells import normalize_label
from sa_rl.mdp.transitions import Transitions, look_up_labels


@dataclass(frozen=True)
class DatasetLabels:
    """The names of the first elements of `SpacesOnly`'s spaces, in order of first appearance."""

    states: tuple[str, ...] = ()
    actions: tuple[str, ...] = ()

    def add_names(self, transitions: Transitions, environment: Environment) -> DatasetLabels:
        """Return these labels followed by the new names in `transitions`.

        Raises:
            ValueError: If there are more names than elements in a space, or two spellings of one.
        """
        if not isinstance(environment.source, SpacesOnly):
            return self
        states, actions = self.states, self.actions
        if _is_named(transitions.states, environment.observation_space):
            states = _append_names(states, transitions.state_labels, environment.observation_space)
        if _is_named(transitions.actions, environment.action_space):
            actions = _append_names(actions, transitions.action_labels, environment.action_space)
        return DatasetLabels(states, actions)

    def encode_transitions(self, transitions: Transitions, environment: Environment) -> Transitions:
        """Return `transitions` with each name replaced by its element of the space."""
        spaces: dict[str, tuple[tuple[str, ...], Any]] = {
            "states": (self.states, environment.observation_space),
            "next_states": (self.states, environment.observation_space),
            "actions": (self.actions, environment.action_space),
        }
        columns: dict[str, Any] = {
            name: look_up_labels(getattr(transitions, name), labels) + space.start
            for name, (labels, space) in spaces.items()
            if labels and _is_named(getattr(transitions, name), space)
        }
        return replace(transitions, **columns) if columns else transitions

    def encode_observation(self, observation: Any, environment: Environment) -> Any:
        """Return `observation`, or a batch, with each name replaced by its element of the space."""
        space: Any = environment.observation_space
        if self.states and isinstance(observation, str):
            if observation in self._state_indices:
                return self._state_indices[observation] + space.start
            return look_up_labels([observation], self.states)[0] + space.start
        if self.states and np.ndim(observation) == 1 and _is_named(observation, space):
            return look_up_labels(observation, self.states) + space.start
        return observation

    def decode_actions(self, actions: Any, environment: Environment) -> Any:
        """Return the name of an element of the action space, or the names of a batch."""
        if not self.actions:
            return actions
        space: Any = environment.action_space
        unnamed = range(space.start + len(self.actions), space.start + space.n)
        return np.array([*self.actions, *unnamed], object)[actions - space.start]

    @cached_property
    def _state_indices(self) -> dict[str, int]:
        return {label: index for index, label in enumerate(self.states)}


def _is_named(column: Any, space: Any) -> bool:
    if not isinstance(space, Discrete):
        return False
    first = next(iter(column), None)
    return isinstance(first, str)


def _append_names(labels: tuple[str, ...], names: Sequence[Any], space: Any) -> tuple[str, ...]:
    labels = tuple(dict.fromkeys((*labels, *map(str, names))))
    spellings: dict[str, str] = {}
    for label in labels:
        if (first := spellings.setdefault(normalize_label(label), label)) != label:
            raise ValueError(
                f"The names {first!r} and {label!r} differ only in case, width or a final period. "
                "Spell them alike if they are the same, and rename one if they are not."
            )
    if len(labels) > space.n:
        raise ValueError(
            f"The datasets have {len(labels):,} distinct names ({', '.join(labels[:5])}"
            f"{', ...' * (len(labels) > 5)}) for {space}. Correct any misspelled name, or use "
            "SpacesOnly(len(dataset.state_labels), len(dataset.action_labels))."
        )
    return labels
