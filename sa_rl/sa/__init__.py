"""Stochastic approximation in general form, independent of reinforcement learning.

The package defines the operator protocol, norms, stepsizes, Lyapunov functions, Markov chains and
user-defined problems. `run` is implemented in `sa_rl.approximation`.
"""

import importlib
from typing import Any

import lazy_loader

_load_attribute, __dir__, __all__ = lazy_loader.attach_stub(__name__, __file__)
__all__ += ["run"]


def __getattr__(name: str) -> Any:
    # The import is deferred because the runner depends on higher layers.
    if name == "run":
        return importlib.import_module("sa_rl.approximation.runner").run
    return _load_attribute(name)
