"""Pictures of cubes."""

import lazy_loader

# Only sheets need matplotlib, which is slow to import.
__getattr__, __dir__, __all__ = lazy_loader.attach_stub(__name__, __file__)
