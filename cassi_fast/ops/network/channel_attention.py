"""TEP-net's residual block. Its attention needs a pooling over all pixels, which splits it into two passes."""

from ..fused import Image, Weight, fused
from ..fused.steps import convolve, gelu


@fused
def attention_features(x: Image, first: Weight, first_bias: Weight, second: Weight, second_bias: Weight) -> Image:
    return convolve(gelu(convolve(x, first, first_bias)), second, second_bias)


@fused
def gated_residual(x: Image, features: Image, gate: Weight) -> Image:
    return x + convolve(features, gate)
