"""A single convolution with what usually follows it."""

from ..fused import Image, Weight, fused
from ..fused.steps import convolve, gelu, unshuffle


@fused
def convolution(
    x: Image,
    weight: Weight,
    bias: Weight | None = None,
    residual: Image | None = None,
    *,
    unshuffle_by: int = 1,
    activate: bool = False,
) -> Image:
    """[unshuffle] → convolution → [GELU] → [+ residual]."""
    x = convolve(x if unshuffle_by == 1 else unshuffle(x, unshuffle_by), weight, bias)
    x = gelu(x) if activate else x
    return x if residual is None else x + residual
