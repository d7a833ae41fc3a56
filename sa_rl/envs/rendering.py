"""Render a state as a marker on a grid of cells, as text or as an image."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Self

import numpy as np
from numpy.typing import NDArray

_COLORS = {
    " ": (255, 255, 255),
    ".": (226, 230, 236),
    "#": (62, 68, 81),
    "S": (176, 205, 240),
    "G": (96, 184, 122),
    "H": (214, 96, 86),
    "C": (150, 62, 74),
}
_DEFAULT_COLOR, _MARKER_COLOR = (240, 200, 96), (24, 78, 160)
_CELL_PIXELS, _IMAGE_PIXELS = 32, 1024


@dataclass(frozen=True)
class GridRenderer:
    """A grid of characters. The cells other than walls (`#`) and spaces are the states, by row."""

    rows: Sequence[str]

    @classmethod
    def from_state_count(cls, n_states: int) -> Self:
        """Create a nearly square grid of `n_states` cells, for states without a spatial layout."""
        width = math.ceil(math.sqrt(n_states))
        row_starts = range(0, n_states, width)
        return cls([("." * min(width, n_states - start)).ljust(width) for start in row_starts])

    def render_text(self, state: int) -> str:
        """Return the grid as text, with `@` in the cell of `state`."""
        cells = self._build_cells()
        cells[self._locate_state(state)] = "@"
        return "".join("".join(row) + "\n" for row in cells)

    def render_image(self, state: int) -> NDArray[np.uint8]:
        """Return an RGB array, with a disk in the cell of `state`."""
        cells = self._build_cells()
        colors = np.full((*cells.shape, 3), _DEFAULT_COLOR, dtype=np.uint8)
        for character, color in _COLORS.items():
            colors[cells == character] = color
        side = max(1, min(_CELL_PIXELS, _IMAGE_PIXELS // max(cells.shape)))
        image = colors.repeat(side, axis=0).repeat(side, axis=1)
        if side > 4:
            image[::side] = image[:, ::side] = _COLORS[" "]
        row, column = self._locate_state(state)
        offsets = np.arange(side) - side // 2
        disk = np.hypot(offsets[:, None], offsets) <= 0.32 * side
        image[row * side : (row + 1) * side, column * side : (column + 1) * side][disk] = (
            _MARKER_COLOR
        )
        return image

    def _build_cells(self) -> NDArray[np.str_]:
        return np.array(list(self.rows)).view("U1").reshape(len(self.rows), -1)

    def _locate_state(self, state: int) -> tuple[int, int]:
        return tuple(np.argwhere(~np.isin(self._build_cells(), ["#", " "]))[state])
