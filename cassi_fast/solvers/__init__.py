"""Reconstruction methods that need no training."""

from .methods import ADMMTV, GAPTV, PlugAndPlay, SpectralTV, TwIST
from .problem import View
from .solver import Method, Progress, Solver

METHODS: dict[str, type[Method]] = {method.name: method for method in (SpectralTV, GAPTV, ADMMTV, TwIST, PlugAndPlay)}
DEFAULT_METHOD = SpectralTV.name

__all__ = ["DEFAULT_METHOD", "GAPTV", "METHODS", "Method", "Progress", "Solver", "SpectralTV", "View"]
