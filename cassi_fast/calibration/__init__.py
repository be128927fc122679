"""Checks a camera against its own frames, and finds what puts it right."""

from .bad_pixels import without_bad_pixels
from .checking import Finding, check_camera
from .correction import Correction
from .pooling import pooled
from .searching import CameraMismatch

__all__ = ["CameraMismatch", "Correction", "Finding", "check_camera", "pooled", "without_bad_pixels"]
