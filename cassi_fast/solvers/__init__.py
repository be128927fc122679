"""Reconstruction methods that need no training."""

from .methods import ADMMTV, GAPTV, PlugAndPlay, SpectralTV, TwIST
from .solver import Method, Progress, Solver

METHODS: dict[str, type[Method]] = {
    "spectral-tv": SpectralTV,
    "gap-tv": GAPTV,
    "admm-tv": ADMMTV,
    "twist": TwIST,
    "pnp": PlugAndPlay,
}
DEFAULT_METHOD = "spectral-tv"

__all__ = ["DEFAULT_METHOD", "METHODS", "Method", "Progress", "Solver"]
