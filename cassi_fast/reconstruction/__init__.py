"""From measurements to cubes, by any method, at any exposure."""

from .choosing import Weights
from .reconstructor import Reconstructor, reconstruct

__all__ = ["Reconstructor", "Weights", "reconstruct"]
