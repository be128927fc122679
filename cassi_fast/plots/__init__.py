"""Pictures of cubes."""

from .rendering import is_true_colour, srgb

__all__ = ["is_true_colour", "srgb"]
