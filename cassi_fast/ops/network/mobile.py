"""The MobileNet block. Its squeeze gate needs a mean over all pixels, which splits it into two passes."""

from torch import Tensor

from ..fused import Image, Weight, fused
from ..fused.steps import convolve, gelu, hard_sigmoid, pixel_mean, unshuffle


@fused
def mobile_hidden(
    x: Image, expand: Weight, depthwise: Weight, skip: Weight | None = None, *, unshuffle_by: int = 1
) -> tuple[Tensor, ...]:
    """The hidden channels h and their mean; then the skip connection, unless that is ``x`` itself."""
    given = x if unshuffle_by == 1 else unshuffle(x, unshuffle_by)
    hidden = gelu(convolve(gelu(convolve(given, expand)), depthwise))
    skipped = given if skip is None else convolve(given, skip)
    return (hidden, pixel_mean(hidden)) if skipped is x else (hidden, pixel_mean(hidden), skipped)


@fused
def squeeze_gate(mean: Image, squeeze: Weight, excite: Weight) -> Image:
    """The gate g, from h's mean as a one-pixel image."""
    return hard_sigmoid(convolve(gelu(convolve(mean, squeeze)), excite))


@fused
def mobile_output(hidden: Image, skip: Image, gate: Weight, project: Weight, *, residual: bool = False) -> Image:
    result = gelu(convolve(convolve(hidden, gate), project) + skip)
    return result + skip if residual else result
