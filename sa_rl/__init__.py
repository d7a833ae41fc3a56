"""Reinforcement learning on finite MDPs, with error bounds that are true and usable."""

import lazy_loader

# The public names are listed in __init__.pyi and load on first use, which keeps start-up short.
__getattr__, __dir__, __all__ = lazy_loader.attach_stub(__name__, __file__)

# Registers the shipped environments, so that `gymnasium.make("sa_rl/Garnet-v0")` works.
import sa_rl.envs  # noqa: E402, F401
