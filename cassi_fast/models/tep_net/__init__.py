"""TEP-net (Jin, Wei and Xiao, ACCV 2022): half-quadratic splitting with a prior of multi-spectral channel attention."""

from .config import TEPNetConfig
from .network import TEPNet

__all__ = ["TEPNet", "TEPNetConfig"]
