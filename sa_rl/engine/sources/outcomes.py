"""Alias tables over the outcomes of a model."""

from typing import Any, NamedTuple

import numpy as np

from sa_rl._jit import kernel
from sa_rl._jit.trees import share_array
from sa_rl._util.types import Floats, Ints
from sa_rl.engine.sources.alias import AliasTable, build_alias_table, draw_slot
from sa_rl.mdp.model import FiniteMDP

_RECORD_DTYPE = np.dtype([("reward", "f8"), ("pair", "u4"), ("terminated", "?")], align=True)


class OutcomeTable(NamedTuple):
    """An alias table whose labels are next states, with each slot's other outcome fields."""

    table: AliasTable
    records: np.ndarray


def build_pair_outcomes(model: FiniteMDP) -> OutcomeTable:
    """Return the outcome table of `model`, with one row for each state-action pair."""
    return build_outcome_table(model, model.offsets, model.probability)


def build_state_outcomes(model: FiniteMDP, behavior: Floats) -> OutcomeTable:
    """Return a table that samples an action of `behavior` and its outcome, in each state."""
    weights = model.probability * behavior.ravel()[model.outcome_pair]
    return build_outcome_table(model, model.offsets[:: model.n_actions], weights)


def build_outcome_table(model: FiniteMDP, offsets: Ints, weights: Floats) -> OutcomeTable:
    """Return a table of the model's outcomes, with the given row `offsets` and `weights`."""
    table = build_alias_table(offsets, weights, model.next_state)
    records = np.zeros(len(table.items), _RECORD_DTYPE)
    records["reward"] = model.reward[table.items]
    records["pair"] = model.outcome_pair[table.items]
    records["terminated"] = model.terminated[table.items]
    return OutcomeTable(table, share_array(records))


@kernel
def get_outcome(outcomes: OutcomeTable, slot: int) -> tuple[int, float, bool]:
    """Return (pair, reward, terminated) of the outcome in `slot`."""
    record = outcomes.records[slot]
    return np.int64(record["pair"]), record["reward"], record["terminated"]  # type: ignore[return-value]


@kernel
def draw_outcome(outcomes: OutcomeTable, row: int, bits: Any) -> tuple[int, float, int, bool, int]:
    """Return (pair, reward, next_state, terminated, slot) of a random outcome in `row`."""
    slot, next_state = draw_slot(outcomes.table, row, bits)
    pair, reward, terminated = get_outcome(outcomes, slot)
    return pair, reward, next_state, terminated, slot
