"""The built-in MDPs as Gymnasium environments. Keyword arguments are passed to `build_mdp`."""

from typing import Any

from sa_rl.envs.builtin import chains, grids, operations
from sa_rl.envs.builtin.garnets import garnet
from sa_rl.envs.mdp_env import MDPEnv
from sa_rl.envs.rendering import GridRenderer


class AccessControlEnv(MDPEnv):
    """`access_control`, rendered with a row for each number of free servers."""

    build_mdp = staticmethod(operations.access_control)

    def __init__(self, render_mode: str | None = None, **settings: Any) -> None:
        mdp = self.build_mdp(**settings)
        width = len(settings.get("priorities", operations.PRIORITIES))
        super().__init__(mdp, render_mode, GridRenderer(["." * width] * (mdp.n_states // width)))


class BairdStarEnv(MDPEnv):
    """`baird_star`, rendered with the six upper states above the lower one."""

    def __init__(self, render_mode: str | None = None) -> None:
        super().__init__(chains.baird_star(), render_mode, GridRenderer(["... ...", "   .   "]))


class BoyanChainEnv(MDPEnv):
    """`boyan_chain`, rendered from the start to the end."""

    build_mdp = staticmethod(chains.boyan_chain)

    def __init__(self, render_mode: str | None = None, **settings: Any) -> None:
        mdp = self.build_mdp(**settings)
        super().__init__(mdp, render_mode, _create_row_renderer("S", mdp.n_states, "G"))


class ForestEnv(MDPEnv):
    """`forest`, rendered from the youngest stand to the oldest."""

    build_mdp = staticmethod(operations.forest)

    def __init__(self, render_mode: str | None = None, **settings: Any) -> None:
        mdp = self.build_mdp(**settings)
        super().__init__(mdp, render_mode, _create_row_renderer(".", mdp.n_states, "G"))


class GarnetEnv(MDPEnv):
    """`garnet`. Its `seed` determines the model, and the seed of `reset` the trajectory."""

    build_mdp = staticmethod(garnet)

    def __init__(self, render_mode: str | None = None, **settings: Any) -> None:
        super().__init__(self.build_mdp(**settings), render_mode)


class GridworldEnv(MDPEnv):
    """`gridworld`, rendered as its map."""

    build_mdp = staticmethod(grids.gridworld)

    def __init__(self, render_mode: str | None = None, **settings: Any) -> None:
        renderer = GridRenderer(grids.parse_layout(settings.get("layout", grids.FOUR_ROOMS)))
        super().__init__(self.build_mdp(**settings), render_mode, renderer)


class MachineReplacementEnv(MDPEnv):
    """`machine_replacement`, rendered from new to broken, and then the two repairs."""

    build_mdp = staticmethod(operations.machine_replacement)

    def __init__(self, render_mode: str | None = None, **settings: Any) -> None:
        mdp = self.build_mdp(**settings)
        super().__init__(mdp, render_mode, _create_row_renderer("S", mdp.n_states, "HRR"))


class RandomWalkEnv(MDPEnv):
    """`random_walk`, rendered from left to right."""

    build_mdp = staticmethod(chains.random_walk)

    def __init__(self, render_mode: str | None = None, **settings: Any) -> None:
        mdp = self.build_mdp(**settings)
        super().__init__(mdp, render_mode, _create_row_renderer("", mdp.n_states, ""))


class RiverSwimEnv(MDPEnv):
    """`river_swim`, rendered with the current flowing left."""

    build_mdp = staticmethod(chains.river_swim)

    def __init__(self, render_mode: str | None = None, **settings: Any) -> None:
        mdp = self.build_mdp(**settings)
        super().__init__(mdp, render_mode, _create_row_renderer("", mdp.n_states, "G"))


class SuttonBartoGridworldEnv(MDPEnv):
    """`sutton_barto_gridworld`, rendered as its map."""

    def __init__(self, render_mode: str | None = None) -> None:
        super().__init__(
            grids.sutton_barto_gridworld(), render_mode, GridRenderer(grids.SUTTON_BARTO)
        )


def _create_row_renderer(prefix: str, length: int, suffix: str) -> GridRenderer:
    return GridRenderer([prefix.ljust(length - len(suffix), ".") + suffix])
