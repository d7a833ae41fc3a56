"""Enumerate the outcomes of a transition function by breadth-first search from the start states."""

from array import array
from collections import Counter
from collections.abc import Callable, Hashable, Iterable, Mapping, Sequence
from contextlib import suppress
from numbers import Integral
from typing import Any

import numpy as np

from sa_rl._util.types import Ints
from sa_rl._util.validation import validate_integer
from sa_rl.mdp.formats.terminal_names import (
    TerminalStates,
    resolve_terminal_states,
    validate_terminal_names,
)
from sa_rl.mdp.limits import TooLarge, validate_model_size


def explore_outcomes(
    outcomes: Callable[[Any, Any], Iterable[Sequence[Any]] | None],
    start: Any,
    actions: Any,
    max_states: int,
    terminal_states: TerminalStates,
) -> dict[str, Any]:
    """Convert the arguments of `FiniteMDP.from_function` to those of `FiniteMDP.from_outcomes`.

    States are sorted if they are comparable. A state that is entered only on termination gets an
    index, but is never passed to `outcomes`.
    """
    starts = _resolve_start_probabilities(start)
    if isinstance(actions, Integral):
        validate_model_size(1, validate_integer("actions", actions))
        actions = range(int(actions))
    action_list = None if callable(actions) else list(actions)
    action_index = {action: index for index, action in enumerate(dict.fromkeys(action_list or ()))}
    state_index = {state: index for index, state in enumerate(starts)}
    queue, queued = list(starts), set(starts)
    integer_fields, float_fields = array("q"), array("d")

    for state in queue:  # The loop appends to the queue.
        source_index = state_index[state]
        for action in actions(state) if action_list is None else action_list:
            chosen_index = action_index.setdefault(action, len(action_index))
            for outcome in outcomes(state, action) or ():
                try:
                    probability, successor, reward, is_terminated = (
                        outcome if len(outcome) == 4 else (*outcome, False)
                    )
                    float_fields.extend((probability, reward))
                    # An outcome of probability 0 may name an invalid state, so it is not explored.
                    successor = successor if probability else state
                    successor_index = state_index.setdefault(successor, len(state_index))
                except (TypeError, ValueError) as error:
                    raise TypeError(
                        f"outcomes({state!r}, {action!r}) returned {outcome!r}. Expected a list of "
                        "(probability, next_state, reward) or (probability, next_state, reward, "
                        f"terminated), with a hashable state such as a tuple ({error})."
                    ) from None
                integer_fields.extend(
                    (source_index, chosen_index, successor_index, bool(is_terminated))
                )
                if not is_terminated and successor not in queued:
                    queued.add(successor)
                    queue.append(successor)
                if successor_index >= max_states:
                    raise TooLarge(
                        f"More than max_states={max_states:,} states can be reached, such as "
                        f"{successor!r}. Bound the state, raise max_states, or step the problem as "
                        "an environment and pass features= to make the agent linear."
                    )
        validate_model_size(len(state_index), len(action_index), len(float_fields) // 2)

    state, action, next_state, terminated = np.asarray(integer_fields).reshape(-1, 4).T
    probability, reward = np.asarray(float_fields).reshape(-1, 2).T
    labels = list(state_index)
    confirmed_labels = resolve_terminal_states(terminal_states, labels)
    validate_terminal_names(
        labels, state[probability > 0], next_state[terminated == 0], confirmed_labels
    )

    state_labels, state_rank = _sort_labels(labels)
    action_labels, action_rank = _sort_labels(
        list(action_index), keep_order=action_list is not None
    )
    return {
        "states": state_rank[state],
        "actions": action_rank[action],
        "probability": probability,
        "next_state": state_rank[next_state],
        "reward": np.where(probability == 0, 0.0, reward),
        "terminated": terminated,
        "start": np.bincount(state_rank[: len(starts)], list(starts.values()), len(state_rank)),
        "state_labels": state_labels,
        "action_labels": action_labels,
    }


def _resolve_start_probabilities(start: Any) -> Mapping[Hashable, float]:
    if isinstance(start, list | range | set) and start:
        return {state: count / len(start) for state, count in Counter(start).items()}
    if isinstance(start, Mapping) and start:
        return start
    if not isinstance(start, Hashable):
        raise TypeError(
            "start must be a hashable state, a list of states or a dict from states to "
            f"probabilities, not {start!r}."
        )
    return {start: 1.0}


def _sort_labels(labels: list[Any], keep_order: bool = False) -> tuple[list[Any], Ints]:
    """Return the labels, sorted if comparable and not `keep_order`, and each label's new index."""
    order = list(range(len(labels)))
    if not keep_order:
        with suppress(TypeError):
            order = sorted(order, key=labels.__getitem__)
    return [labels[index] for index in order], np.argsort(order)
