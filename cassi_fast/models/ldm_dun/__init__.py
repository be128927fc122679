"""LDM-DUN: the deep unfolding network with a latent diffusion prior of Wu, Lu, Fu and Yuan (ECCV 2024)."""

from .config import LDMDUNConfig
from .network import LDMDUN

__all__ = ["LDMDUN", "LDMDUNConfig"]
