"""The compiled training loop and its sample sources.

This namespace exports the types and kernels that a custom update may use. The implementation is in
three subpackages: `update` has those kernels, `sources` draws the steps, and `loop` applies an
update to the steps of a source.
"""

import lazy_loader

__getattr__, __dir__, __all__ = lazy_loader.attach_stub(__name__, __file__)
