"""Fast reconstruction for coded-aperture snapshot spectral imaging (CASSI)."""

import lazy_loader

# Names load on first use, so that `cassi-fast --help` does not import torch. They are listed in __init__.pyi.
__getattr__, __dir__, __all__ = lazy_loader.attach_stub(__name__, __file__)
