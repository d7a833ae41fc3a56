"""Built-in MDPs and Gymnasium adapters. Importing this package registers `sa_rl/Name-v0`."""

import lazy_loader

from sa_rl.envs.registration import register_environments

# The public names are listed in __init__.pyi and load on first use.
__getattr__, __dir__, __all__ = lazy_loader.attach_stub(__name__, __file__)

register_environments()
