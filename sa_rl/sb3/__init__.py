"""Stable-Baselines3 models as baselines, evaluated exactly and logged under sa_rl's tags."""

import lazy_loader

# Stable-Baselines3 imports torch, so the submodules are loaded on first use.
__getattr__, __dir__, __all__ = lazy_loader.attach_stub(__name__, __file__)
