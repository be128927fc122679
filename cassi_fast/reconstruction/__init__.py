"""From measurements to cubes, by any method, at any exposure."""

from .choosing import Weights
from .reconstructor import PRECISIONS, Reconstructor, reconstruct

__all__ = ["PRECISIONS", "Reconstructor", "Weights", "reconstruct"]
