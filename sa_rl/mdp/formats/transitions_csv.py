"""Read a dataset of transitions from a CSV file or a DataFrame."""

import re
from os import PathLike
from typing import Any

import numpy as np

from sa_rl.mdp.formats.frames import FrameTable
from sa_rl.mdp.formats.table import CsvTable

_NAMES = {
    "states": ("state", "states", "s", "obs", "observation", "observations", "idstatefrom"),
    "actions": ("action", "actions", "a", "idaction"),
    "rewards": ("reward", "rewards", "r"),
    "next_states": (
        *("next_state", "next_states", "s'", "sp", "s_prime", "s_next", "next_s", "state_next"),
        *("new_state", "next_obs", "next_observation", "next_observations", "idstateto"),
    ),
    "terminated": (
        *("terminated", "terminateds", "terminal", "terminals", "termination", "terminations"),
        *("is_terminal", "is_terminated"),
    ),
    "done": ("done", "dones", "is_done"),
    "truncated": (
        *("truncated", "truncateds", "truncation", "truncations", "timeout", "timeouts"),
        "is_truncated",
    ),
    "episode": ("episode", "episodes", "episode_id", "episode_ids"),
    "behavior_probabilities": (
        "behavior_probability",
        "behavior_probabilities",
        "behaviour_probability",
        "behaviour_probabilities",
        "propensity",
        "propensities",
    ),
}
_REQUIRED = ("states", "actions", "rewards")

_SIMILAR_HEADINGS = {
    "next_states": r"next|prime|succ|^new|^(to|ns|[sx]t?(ate)?(1|2|p|p1|to))$",
    "terminated": r"termin|done|finish|absorb|^(is|episode)?(end|ended|last|final|term)$",
}


def _reject_unrecognized_columns(table: CsvTable | FrameTable) -> None:
    """Raise a ValueError if an ignored heading of `table` resembles an absent optional column."""
    for name, pattern in _SIMILAR_HEADINGS.items():
        if name in table or (name == "terminated" and "done" in table):
            continue
        for heading in table.ignored_headings:
            if re.search(pattern, re.sub(r"[^a-z0-9]", "", heading.lower())):
                raise ValueError(
                    f"{table.path} has no column {_NAMES[name][0]}, but has {heading!r}. Rename it "
                    f"to {_NAMES[name][0]} if that is its meaning, and otherwise remove it."
                )


def read_transitions(path: str | PathLike[str], decimal: str | None) -> dict[str, Any]:
    """Return the arguments of `Transitions` that the file at `path` contains."""
    return _read_columns(CsvTable(path, _NAMES, _REQUIRED, decimal))


def read_frame_transitions(frame: Any, name: str) -> dict[str, Any]:
    """Return the arguments of `Transitions` in `frame`. `name` identifies it in errors."""
    table = FrameTable(frame, _NAMES, _REQUIRED, name)
    columns = _read_columns(table)
    if "episode" in table:
        # A table that is sorted by time interleaves its episodes, and each row would start one.
        (episodes,) = table.read_labels("episode")
        last_rows = np.flatnonzero(np.append(episodes[1:] != episodes[:-1], True))
        is_unfinished = ~columns["terminated"][last_rows]
        if "truncated" in table:
            is_unfinished &= ~table.read_flags("truncated")[last_rows]
        open_episodes = set()
        for index, episode in enumerate(episodes[last_rows].tolist()):
            if episode in open_episodes:
                problem = "continues an earlier episode. Sort the rows by episode, then by time"
                raise table.build_cell_error("episode", int(last_rows[index - 1]) + 1, problem)
            if is_unfinished[index]:
                open_episodes.add(episode)
    return columns


def _read_columns(table: CsvTable | FrameTable) -> dict[str, Any]:
    _reject_unrecognized_columns(table)
    rewards = table.read_numbers("rewards")
    truncated = (
        table.read_flags("truncated") if "truncated" in table else np.zeros(len(rewards), bool)
    )
    if "terminated" in table:
        terminated = table.read_flags("terminated")
        if "done" in table:
            truncated |= table.read_flags("done") & ~terminated
    elif "done" in table and "truncated" in table:
        terminated = table.read_flags("done") & ~truncated
    elif "done" in table:
        raise ValueError(
            f"The column done in {table.path} does not distinguish termination from truncation by "
            "a time limit. Rename it to terminated if no episode was truncated, or add a column "
            "truncated."
        )
    else:
        terminated = np.zeros(len(rewards), bool)
    if "episode" in table:
        (episode,) = table.read_labels("episode")
        truncated[:-1] |= (episode[1:] != episode[:-1]) & ~terminated[:-1]
    if "next_states" in table:
        states, next_states = table.read_labels("states", "next_states")
    else:
        (states,), next_states = table.read_labels("states"), None
    probabilities = None
    if "behavior_probabilities" in table:
        probabilities = table.read_numbers("behavior_probabilities")
        if not (is_valid := (probabilities > 0) & (probabilities <= 1)).all():
            problem = "must be above 0, since the action was taken, and at most 1"
            raise table.build_cell_error("behavior_probabilities", int(is_valid.argmin()), problem)
    return {
        "states": states,
        "actions": table.read_labels("actions")[0],
        "rewards": rewards,
        "next_states": next_states,
        "terminated": terminated,
        "truncated": truncated,
        "behavior_probabilities": probabilities,
    }
