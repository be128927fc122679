"""From measurements to cubes, by any method, at any exposure."""

from .calibrating import calibrate
from .choosing import Weights
from .reconstructor import Reconstructor, reconstruct
from .reports import Report

__all__ = ["Reconstructor", "Report", "Weights", "calibrate", "reconstruct"]
