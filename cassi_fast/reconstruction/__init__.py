"""From measurements to cubes, by any method, at any exposure."""

from .alignment import Alignment
from .calibrating import calibrate
from .choosing import Weights
from .reconstructor import Reconstructor, reconstruct
from .reports import Report

__all__ = ["Alignment", "Reconstructor", "Report", "Weights", "calibrate", "reconstruct"]
