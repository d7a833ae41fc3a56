"""Register the Gymnasium ids of the built-in MDPs."""

import gymnasium as gym

NAMES = (
    "AccessControl",
    "BairdStar",
    "BoyanChain",
    "Forest",
    "Garnet",
    "Gridworld",
    "MachineReplacement",
    "RandomWalk",
    "RiverSwim",
    "SuttonBartoGridworld",
)


def register_environments() -> None:
    """Register each built-in environment with Gymnasium as `sa_rl/Name-v0`.

    The classes are not imported until `gym.make` is called.
    """
    for name in NAMES:
        if f"sa_rl/{name}-v0" not in gym.registry:
            gym.register(f"sa_rl/{name}-v0", f"sa_rl.envs.builtin.catalog:{name}Env")
