"""Brings further shots, side images and the last frame's cube into line with a scene's first shot."""

from .aligning import Aligner, Alignment
from .following import Follower

__all__ = ["Aligner", "Alignment", "Follower"]
