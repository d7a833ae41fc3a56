"""Distinguish a terminal state from a misspelled next state, since neither has outcomes."""

import re
import unicodedata
from collections import defaultdict
from collections.abc import Collection, Hashable, Iterable, Iterator, Sequence
from functools import cached_property
from itertools import compress, islice
from typing import Any

import numpy as np

from sa_rl._util.types import Ints
from sa_rl.mdp.model_arrays import ModelArrays

type TerminalStates = Hashable | list[Any] | set[Any]
"""One state's label, or a list or set of labels."""

_NUMBER = re.compile(r"(?:(?<!\w)-)?\d+")
_SEPARATOR = re.compile(r"[\s_\-.,;:'\"\u200b-\u200d\ufeff]")
_LETTER_SUFFIX = re.compile(r"(?:(?<=[\s_\-.])[^\W\d_]|(?<=[a-z])[A-Z])$")
_MIN_NAME_LENGTH = 3
_DENSITY_SAMPLE_SIZE = 200


def resolve_terminal_states(
    terminal_states: TerminalStates, labels: Collection[Hashable]
) -> set[Hashable]:
    """Return the labels that the argument `terminal_states` names.

    Raises:
        ValueError: If it names a state that is not in `labels`.
    """
    if terminal_states is None:
        return set()
    known_labels = set(labels)
    is_collection = isinstance(terminal_states, Iterable) and not isinstance(terminal_states, str)
    if isinstance(terminal_states, tuple) and terminal_states in known_labels:
        is_collection = False
    requested_labels: Any = terminal_states if is_collection else [terminal_states]
    resolved_labels = set()
    for label in requested_labels:
        # A command line gives the text label "3" as an integer.
        if label not in known_labels and str(label) not in known_labels:
            raise ValueError(f"terminal_states contains {label!r}, which is not a state.")
        resolved_labels.add(label if label in known_labels else str(label))
    return resolved_labels


def validate_terminal_states(mdp: ModelArrays, terminal_states: TerminalStates) -> None:
    """Raise a ValueError unless every label in `terminal_states` is a terminal state of `mdp`."""
    if confirmed_labels := resolve_terminal_states(terminal_states, mdp.state_labels):
        for label, is_terminal in zip(mdp.state_labels, mdp.terminal.tolist(), strict=True):
            if label in confirmed_labels and not is_terminal:
                raise ValueError(
                    f"terminal_states contains {label!r}, but that state has outcomes. Remove "
                    "them, or remove the state from terminal_states."
                )


def validate_terminal_names(
    labels: Sequence[Hashable],
    states: Ints,
    next_states: Ints,
    confirmed_labels: Collection[Hashable],
) -> None:
    """Reject a state without outcomes whose name nearly matches that of a state with outcomes.

    Args:
        labels: The label of each state index.
        states: The indices of the states that have outcomes.
        next_states: The next state indices of the outcomes that are not marked as terminated.
        confirmed_labels: The labels of the states that the user has declared terminal.

    Raises:
        ValueError: If two names differ only in case, separators or one edit. Strings inside tuple
            labels are compared with the strings at the same position.
    """
    has_outcomes = np.bincount(states, minlength=len(labels)) > 0
    implicit_terminals = (
        labels[index] for index in np.unique(next_states[~has_outcomes[next_states]])
    )
    unconfirmed_labels = (label for label in implicit_terminals if label not in confirmed_labels)
    candidates = [(label, *part) for label in unconfirmed_labels for part in _iterate_names(label)]
    if not candidates:
        return
    names: dict[tuple[int, ...], dict[str, None]] = defaultdict(dict)
    for label in compress(labels, has_outcomes):
        for position, name in _iterate_names(label):
            names[position][name] = None
    indexes = {position: _NameIndex(known_labels) for position, known_labels in names.items()}
    for label, position, name in candidates:
        if position in indexes and (match := indexes[position].find_intended_name(name)):
            raise ValueError(
                f"The next state {label!r} has no outcomes, so it would be terminal, but "
                f"{name!r} nearly matches {match!r}. Correct the spelling, or confirm the terminal "
                f"state with terminal_states=[{label!r}]."
            )


def _iterate_names(
    label: Hashable, position: tuple[int, ...] = ()
) -> Iterator[tuple[tuple[int, ...], str]]:
    if isinstance(label, str):
        yield position, label
    elif isinstance(label, tuple):
        for index, component in enumerate(label):
            yield from _iterate_names(component, (*position, index))


class _NameIndex:
    """An index of names by their one-character deletions, to find names within one edit.

    Only names that contain the same numbers are compared: `s10` is no misspelling of `s1`.
    """

    def __init__(self, names: Collection[str]) -> None:
        self._names, self._lengths = names, set(map(len, names))
        self._names_by_numbers: dict[tuple[str, ...], list[str]] = defaultdict(list)
        for name in names:
            self._names_by_numbers[_extract_numbers(name)].append(name)
        self._names_by_key: dict[tuple[str, ...], dict[str, list[str]]] = {}

    def find_intended_name(self, name: str) -> str | None:
        """Return the name of which `name` is probably a misspelling, or None."""
        match = None if name in self._names else next(self._find_matches(name), None)
        continues_code = len(name) in self._lengths or name[:-1] in self._names
        return None if match and continues_code and self._is_code else match

    @cached_property
    def _is_code(self) -> bool:
        """Whether most names are within one edit of another, as in encoded board positions."""
        sample = list(islice(self._names, _DENSITY_SAMPLE_SIZE))
        return 2 * sum(any(self._find_matches(name)) for name in sample) > max(len(sample), 4)

    def _find_matches(self, name: str) -> Iterator[str]:
        numbers = _extract_numbers(name)
        if numbers not in self._names_by_key:
            self._names_by_key[numbers] = defaultdict(list)
            for other in self._names_by_numbers.get(numbers, ()):
                for key in _list_deletions(_normalize_name(other)):
                    self._names_by_key[numbers][key].append(other)
        for key in _list_deletions(_normalize_name(name)):
            for other in self._names_by_key[numbers].get(key, ()):
                if other != name and _is_near_match(name, other):
                    yield other


def _extract_numbers(name: str) -> tuple[str, ...]:
    return tuple(_NUMBER.findall(name))


def _normalize_name(name: str) -> str:
    """Return `name` without case, character width, numbers and separators."""
    return _SEPARATOR.sub("", _NUMBER.sub("", unicodedata.normalize("NFKC", name))).casefold()


def _list_deletions(text: str) -> list[str]:
    """Return `text` and its one-character deletions. Strings within one edit share an item."""
    return [text, *(text[:index] + text[index + 1 :] for index in range(len(text)))]


def _is_near_match(first: str, second: str) -> bool:
    shorter, longer = sorted(map(_normalize_name, (first, second)), key=len)
    if shorter == longer:  # "a" and "A" are often distinct states.
        return max(len(first), len(second)) > 1
    if sum(map(str.isalpha, longer)) < _MIN_NAME_LENGTH:
        return False
    if len(shorter) < len(longer):
        return shorter in _list_deletions(longer)
    if shorter[:-1] == longer[:-1] and all(map(_LETTER_SUFFIX.search, (first, second))):
        return False  # An enumeration, such as room_a and room_b.
    differences = [index for index in range(len(longer)) if shorter[index] != longer[index]]
    if len(differences) != 2:
        return len(differences) == 1
    left, right = differences
    return right == left + 1 and (shorter[left], shorter[right]) == (longer[right], longer[left])
