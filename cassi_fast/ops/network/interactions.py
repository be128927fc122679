"""What joins the denoiser's blocks: across levels, and from one stage to the next."""

from ..fused import Image, Weight, fused
from ..fused.steps import convolve, gelu, grow, scale_border, shrink, shuffle, sigmoid, unshuffle


@fused
def downsample(x: Image, depthwise: Weight, project: Weight) -> Image:
    return convolve(convolve(unshuffle(x), depthwise), project)


@fused
def upsample_and_fuse(skip: Image, coarse: Image, depthwise: Weight, of_coarse: Weight, of_skip: Weight) -> Image:
    """conv3([Up(coarse), skip]), with Up's pointwise step folded into ``of_coarse``."""
    return convolve(convolve(shuffle(coarse), depthwise), of_coarse) + convolve(skip, of_skip)


def _bilinear_up(x: Image, taps: Weight) -> Image:
    # Beyond the border a quarter of the taps meets zeros, where interpolation repeats the border pixel.
    return scale_border(grow(x, taps), 4 / 3)


@fused
def mix_to_level_1(
    e1: Image, e2: Image, e3: Image, of_1: Weight, of_2: Weight, of_3: Weight, up: Weight, local: Weight
) -> Image:
    """Mix([e₁, up e₂, up up e₃]). The pointwise step commutes with up, so it runs at each image's own size."""
    coarse = convolve(e2, of_2) + _bilinear_up(convolve(e3, of_3), up)
    return convolve(gelu(convolve(e1, of_1) + _bilinear_up(coarse, up)), local)


@fused
def mix_to_level_2(
    e1: Image, e2: Image, e3: Image, of_1: Weight, of_2: Weight, of_3: Weight, down: Weight, up: Weight, local: Weight
) -> Image:
    """Mix([down e₁, e₂, up e₃])."""
    mixed = convolve(shrink(e1, down), of_1) + (convolve(e2, of_2) + _bilinear_up(convolve(e3, of_3), up))
    return convolve(gelu(mixed), local)


@fused
def stage_interaction(
    t: Image, encoded: Image, decoded: Image, of_encoded: Weight, of_decoded: Weight, gain: Weight, offset: Weight
) -> Image:
    """Modulates ``t`` by the previous stage's features."""
    h = gelu(convolve(encoded, of_encoded) + convolve(decoded, of_decoded))
    return sigmoid(convolve(h, gain)) * t + convolve(h, offset)
