"""Reading and writing cubes, masks and frames. Arrays in Python are (L, H, W), whatever the file's order."""

import lazy_loader

# Saving a model needs only atomic_write, and none of the formats' libraries.
__getattr__, __dir__, __all__ = lazy_loader.attach_stub(__name__, __file__)
