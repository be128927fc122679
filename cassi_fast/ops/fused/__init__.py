"""Chains of convolutions and activations, written once on `steps` and run as one kernel on any backend."""

from .joining import computed, joining
from .operation import Image, Weight, fused

__all__ = ["Image", "Weight", "computed", "fused", "joining"]
