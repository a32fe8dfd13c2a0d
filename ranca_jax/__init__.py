"""Segment and count nuclei in fluorescence microscopy.

Public names are imported lazily, so that `ranca --help` does not import JAX.
"""

import lazy_loader

__getattr__, __dir__, __all__ = lazy_loader.attach_stub(__name__, __file__)
