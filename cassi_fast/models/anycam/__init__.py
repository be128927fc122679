"""AnyCam, the built-in network: one set of weights for any mask, dispersion, bands, noise and number of views."""

from .config import AnyCamConfig
from .network import AnyCam

__all__ = ["AnyCam", "AnyCamConfig"]
