"""Chains of convolutions and activations, written once on `steps` and run as one kernel on any backend."""

from .joining import together
from .operation import Image, Weight, fused

__all__ = ["Image", "Weight", "fused", "together"]
