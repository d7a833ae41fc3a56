"""Gridworlds that are defined by text maps."""

from collections.abc import Mapping, Sequence

import numpy as np

from sa_rl._util.types import Bools, Ints
from sa_rl._util.validation import validate_range
from sa_rl.envs.builtin.assembly import assemble_mdp
from sa_rl.mdp.limits import validate_model_size
from sa_rl.mdp.model import FiniteMDP

FOUR_ROOMS = (
    "S...#....",
    ".........",
    "....#....",
    "#.###..H.",
    "....###.#",
    "....#....",
    "........G",
)
SUTTON_BARTO = (".A.B.", ".....", "...b.", ".....", ".a...")

_DIRECTIONS = {"up": (-1, 0), "right": (0, 1), "down": (1, 0), "left": (0, -1)}
_REWARDS = {"G": 1.0, "H": -1.0, "C": -100.0}


def gridworld(
    layout: str | Sequence[str] = FOUR_ROOMS,
    slip: float = 0.0,
    step_reward: float = 0.0,
    rewards: Mapping[str, float] | None = None,
    time_limit: int | None = None,
) -> FiniteMDP:
    """Build a gridworld from a text map.

    `.` is floor, `#` is a wall and `S` is a start cell; without an `S`, episodes start on any floor
    cell. Entering a goal `G` has the reward 1 and entering a hole `H` the reward −1, and both
    terminate the episode. A cliff `C` has the reward −100 and leads back to the start.

    Args:
        layout: The map, as a list of rows or as text with one row on each line.
        slip: The probability of moving perpendicular to the chosen direction.
        step_reward: The reward of every other move.
        rewards: Rewards by character, which replace the defaults or define new floor types.
        time_limit: The number of steps after which an episode is truncated, or None.

    Returns:
        The model. Its states are the cells that are not walls, labeled (row, column), and its
        actions are up, right, down and left.

    Raises:
        ValueError: If `layout` is empty, is not rectangular, or has an unknown character or no
            start cell, or if `slip` is outside [0, 1].
    """
    rows, slip = parse_layout(layout), validate_range("slip", slip, 0, 1)
    validate_model_size(len(rows) * len(rows[0]), len(_DIRECTIONS))
    cell_rewards = {".": step_reward, "S": step_reward, **_REWARDS, **(rewards or {})}
    if unknown_cells := sorted(set("".join(rows)) - {"#", *cell_rewards}):
        raise ValueError(
            f"layout has the unknown character {unknown_cells[0]!r}. Use . # S G H C, or define "
            f"its reward with rewards={{{unknown_cells[0]!r}: ...}}."
        )
    cells = np.array(rows).view("U1").reshape(len(rows), -1)
    letter = cells[cells != "#"]
    starts = np.flatnonzero(letter == ("S" if "S" in letter else "."))
    if len(starts) == 0:
        raise ValueError("layout has no start cell. Mark a cell with S.")
    reward = np.select(
        [letter == character for character in cell_rewards], list(map(float, cell_rewards.values()))
    )
    is_terminal, is_cliff = np.isin(letter, ["G", "H"]), letter == "C"
    # Each cliff is entered from up to 4 sides, by 3 actions, and leads to every start.
    validate_model_size(
        len(letter), len(_DIRECTIONS), 12 * (len(letter) + int(is_cliff.sum()) * len(starts))
    )
    state, neighbors = np.flatnonzero(~is_terminal), _compute_neighbors(cells != "#")

    outcomes: list[tuple[object, ...]] = []
    for action in range(len(_DIRECTIONS)):
        outcomes.append(
            (np.flatnonzero(is_terminal), action, 1.0, np.flatnonzero(is_terminal), 0.0, True)
        )
        for turn, probability in (0, 1 - slip), (1, slip / 2), (-1, slip / 2):
            target = neighbors[(action + turn) % len(_DIRECTIONS)][state]
            move_reward = np.where(target == state, step_reward, reward[target])
            hits_cliff, avoids_cliff = is_cliff[target], ~is_cliff[target]
            outcomes += [
                (
                    state[avoids_cliff],
                    action,
                    probability,
                    target[avoids_cliff],
                    move_reward[avoids_cliff],
                    is_terminal[target[avoids_cliff]],
                ),
                (
                    state[hits_cliff],
                    action,
                    probability / len(starts),
                    starts[:, None],
                    move_reward[hits_cliff],
                    False,
                ),
            ]
    return assemble_mdp(
        outcomes,
        start=np.bincount(starts, minlength=len(letter)) / len(starts),
        time_limit=time_limit,
        state_labels=_list_coordinates(cells != "#"),
        action_labels=list(_DIRECTIONS),
    )


def sutton_barto_gridworld() -> FiniteMDP:
    """Build Sutton and Barto's continuing 5×5 gridworld, with a uniform start distribution.

    Every action in cell A has the reward 10 and leads to cell a. In cell B it has the reward 5 and
    leads to cell b. Elsewhere, a move into the edge has the reward −1.

    Returns:
        The model, with 25 states and 4 actions.
    """
    letters, is_open = "".join(SUTTON_BARTO), np.ones((5, 5), dtype=bool)
    state, target = np.arange(len(letters)), np.array(_compute_neighbors(is_open))
    reward = np.where(target == state, -1.0, 0.0)
    for source, jump_reward in ("A", 10.0), ("B", 5.0):
        target[:, letters.index(source)] = letters.index(source.lower())
        reward[:, letters.index(source)] = jump_reward
    return assemble_mdp(
        [(state, np.arange(len(_DIRECTIONS))[:, None], 1.0, target, reward, False)],
        state_labels=_list_coordinates(is_open),
        action_labels=list(_DIRECTIONS),
    )


def parse_layout(layout: str | Sequence[str]) -> list[str]:
    """Return the rows of `layout` without blank lines or spaces, and check their lengths."""
    lines = layout.splitlines() if isinstance(layout, str) else layout
    rows = [row for line in lines if (row := "".join(line.split()))]
    if not rows:
        raise ValueError("layout is empty. Use . for floor and # for walls.")
    for number, row in enumerate(rows, start=1):
        if len(row) != len(rows[0]):
            raise ValueError(
                f"Row {number} of layout has {len(row)} cells, expected {len(rows[0])}. "
                "Spaces are ignored: write . for floor."
            )
    return rows


def _compute_neighbors(is_open: Bools) -> list[Ints]:
    """Return each state's successor for each direction. Walls and edges block a move."""
    row, column = np.nonzero(is_open)
    state = np.arange(len(row))
    state_grid = np.full(np.add(is_open.shape, 2), -1)
    state_grid[row + 1, column + 1] = state
    targets = (
        state_grid[row + 1 + down, column + 1 + right] for down, right in _DIRECTIONS.values()
    )
    return [np.where(target < 0, state, target) for target in targets]


def _list_coordinates(is_open: Bools) -> list[tuple[int, ...]]:
    return list(map(tuple, np.argwhere(is_open).tolist()))
