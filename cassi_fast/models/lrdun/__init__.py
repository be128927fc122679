"""LRDUN (Huang, Guo and He, CVPR 2026): unfolding on a cube's two factors, a few spectra and their images."""

from .config import LRDUNConfig
from .network import LRDUN

__all__ = ["LRDUN", "LRDUNConfig"]
