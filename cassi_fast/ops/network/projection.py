"""LDM-DUN's learned projection, on the sheared grid."""

from ..fused import Image, Weight, fused
from ..fused.steps import channel_dot, channels, concat, convolve, gelu


@fused
def refine_mask(
    mask: Image,
    y: Image,
    expand_1: Weight,
    depthwise_1: Weight,
    project_1: Weight,
    expand_2: Weight,
    depthwise_2: Weight,
    project_2: Weight,
) -> Image:
    """Φ̂: the mask, corrected from the measurement."""
    h = concat(y, mask)
    for expand, depthwise, project in (expand_1, depthwise_1, project_1), (expand_2, depthwise_2, project_2):
        h = convolve(gelu(convolve(gelu(convolve(h, expand)), depthwise)), project)
    return mask + h


@fused
def learned_projection(
    s: Image,
    mask: Image,
    y: Image,
    residual: Weight,
    residual_bias: Weight,
    depthwise_1: Weight,
    project_1: Weight,
    depthwise_2: Weight,
    project_2: Weight,
) -> Image:
    predicted = channel_dot(s, mask) * (2 / channels(s))
    r = convolve(concat(predicted - y, predicted, y), residual, residual_bias)
    h = convolve(convolve(concat(s, mask * r), depthwise_1), project_1)
    return convolve(gelu(convolve(h, depthwise_2)), project_2)


@fused
def separable_convolution(x: Image, depthwise: Weight, project: Weight) -> Image:
    return convolve(convolve(x, depthwise), project)
