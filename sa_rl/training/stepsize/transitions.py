"""The transitions of a model, or of a run's counts, in the compact form that sweeps read."""

from collections.abc import Mapping
from typing import NamedTuple

import numpy as np

from sa_rl._jit.tiers import compile_when_hot
from sa_rl._util.types import Bools, Floats, Ints
from sa_rl.mdp.model import FiniteMDP


class TransitionTable(NamedTuple):
    """Outcomes grouped by pair and pairs grouped by state, for the sampled states only."""

    states: Ints
    """The environment's index of each state."""
    pairs: Ints
    """The environment's index of each pair."""
    state_offsets: Ints
    """The pairs of state i are `state_offsets[i]:state_offsets[i + 1]`."""
    pair_offsets: Ints
    """The outcomes of pair j are `pair_offsets[j]:pair_offsets[j + 1]`."""
    probability: Floats
    reward: Floats
    reward_variance: Floats
    next_state: Ints
    """An index into `states`; arbitrary where `continues` is False."""
    continues: Bools
    """False if the outcome terminates the episode or leads to a state that has no samples."""


def tabulate_model(model: FiniteMDP, is_sampled: Bools) -> TransitionTable:
    """Tabulate the pairs of `model` that are reachable through the (S, A) mask `is_sampled`."""
    is_included = is_sampled.ravel()[model.outcome_pair]
    is_reachable = _find_reachable_states(
        model.offsets[:: model.n_actions].copy(),
        model.next_state.astype(np.int64),
        is_included & ~model.terminated,
        model.start > 0,
    )
    is_included &= is_reachable[model.outcome_pair // model.n_actions]
    columns: list[np.ndarray] = [
        model.outcome_pair,
        model.next_state,
        model.terminated,
        model.probability,
    ]
    pairs, next_states, terminated, probability = (column[is_included] for column in columns)
    reward = model.reward[is_included]
    moments = probability, reward, np.zeros_like(reward)
    return _build_table(model.legal.shape, pairs, next_states, terminated, *moments)


def tabulate_counts(shape: tuple[int, ...], counts: Mapping[str, np.ndarray]) -> TransitionTable:
    """Tabulate the observed frequencies in `counts`, from `TransitionCounts` of shape (S, A)."""
    pairs, sample_counts = counts["pairs"], counts["counts"]
    probability = sample_counts / np.bincount(pairs, sample_counts)[pairs]
    reward = counts["reward_sum"] / sample_counts
    # The counts hold no second moment, so use the Bhatia–Davis upper bound on the variance.
    variance = np.maximum((counts["greatest"] - reward) * (reward - counts["least"]), 0.0)
    outcomes = pairs, counts["next_states"], counts["terminated"]
    return _build_table(shape, *outcomes, probability, reward, variance)


def _build_table(
    shape: tuple[int, ...],
    outcome_pairs: Ints,
    next_states: Ints,
    terminated: Bools,
    probability: Floats,
    reward: Floats,
    reward_variance: Floats,
) -> TransitionTable:
    pairs, pair_offsets = _group_sorted(outcome_pairs)
    states, state_offsets = _group_sorted(pairs // shape[1])
    state_indices = np.full(shape[0], -1)
    state_indices[states] = np.arange(len(states))
    next_indices = state_indices[next_states]
    return TransitionTable(
        states,
        pairs,
        state_offsets,
        pair_offsets,
        probability,
        reward,
        reward_variance,
        np.maximum(next_indices, 0),
        ~terminated & (next_indices >= 0),
    )


def _group_sorted(keys: Ints) -> tuple[Ints, Ints]:
    """Return the distinct values of the sorted `keys` and the offsets of their groups."""
    starts = np.flatnonzero(np.diff(keys, prepend=-1))
    return keys[starts], np.append(starts, len(keys))


@compile_when_hot(lambda offsets, next_states, *_: len(next_states))
def _find_reachable_states(
    offsets: Ints, next_states: Ints, continues: Bools, is_start: Bools
) -> Bools:
    is_reachable, stack, size = np.zeros(len(is_start), np.bool_), np.empty_like(offsets), 0
    for state in range(len(is_start)):
        if is_start[state]:
            is_reachable[state], stack[size], size = True, state, size + 1
    while size:
        size -= 1
        state = stack[size]
        for outcome in range(offsets[state], offsets[state + 1]):
            successor = next_states[outcome]
            if continues[outcome] and not is_reachable[successor]:
                is_reachable[successor], stack[size], size = True, successor, size + 1
    return is_reachable
