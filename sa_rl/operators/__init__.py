"""The mean operator of each algorithm, with its fixed point and the constants of its bounds.

This namespace exports the classes and functions that a custom algorithm can reuse.
"""

import lazy_loader

__getattr__, __dir__, __all__ = lazy_loader.attach_stub(__name__, __file__)
