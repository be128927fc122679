"""The passes of a Trident block over its pixels. Each ends where the next needs a sum over all of them.

``x`` is the block's input. With ``split`` the spatial flow takes its first half and the spectral flow its second;
otherwise both take all of it.
"""

from torch import Tensor

from ..fused import Image, Weight, fused
from ..fused.steps import (
    channels,
    concat,
    convolve,
    gated_gelu,
    gelu,
    gram,
    grow,
    halves,
    normalize,
    pixel_mean,
    shrink,
    sigmoid,
    softmax,
)
from .mobile import mobile_hidden, mobile_output


def _flow_inputs(x: Image, split: bool) -> tuple[Image, Image]:
    return halves(x) if split else (x, x)


@fused
def spatial_hidden(x: Image, norm: Weight, expand: Weight, depthwise: Weight, *, split: bool) -> tuple[Tensor, ...]:
    """The hidden channels of the spatial flow's Mobile block, and their mean."""
    return mobile_hidden(normalize(_flow_inputs(x, split)[0], norm), expand, depthwise)


@fused
def spatial_flow(
    x: Image, hidden: Image, norm: Weight, gate: Weight, project: Weight, to_map: Weight, *, split: bool
) -> tuple[Image, Image]:
    """G(m), and the one-channel map σ."""
    m = mobile_output(hidden, normalize(_flow_inputs(x, split)[0], norm), gate, project)
    return gelu(m), convolve(m, to_map)


@fused
def attention_inputs(
    x: Image,
    spatial_map: Image,
    norm: Weight,
    map_down: Weight,
    map_down_bias: Weight,
    qk_down: Weight,
    qk_expand: Weight,
    qk_local: Weight,
    v_expand: Weight,
    v_expand_bias: Weight,
    v_local: Weight,
    v_down: Weight,
    query_down: Weight | None = None,
    token_keys: Weight | None = None,
    *,
    split: bool,
    heads: int,
) -> tuple[Tensor, ...]:
    """All that the two attentions need of the pixels; q, k and v are never stored.

    Returns q·k per head, the squared norms of [q, k], v at half size (before its pointwise step) and, with a prior,
    each pixel's attention to the tokens.
    """
    u = normalize(_flow_inputs(x, split)[1], norm)
    qk = convolve(convolve(shrink(u, qk_down), qk_expand), qk_local) * shrink(spatial_map, map_down, map_down_bias)
    v = convolve(convolve(u, v_expand, v_expand_bias), v_local) * spatial_map
    spectral = gram(*halves(qk), heads), gram(qk, qk, channels(qk)), shrink(v, v_down)
    if token_keys is None:
        return spectral
    return *spectral, softmax(convolve(shrink(v, query_down), token_keys), heads)


@fused
def cross_spectral_flow(values: Image, attention: Weight, up: Weight, project: Weight) -> tuple[Image, Tensor]:
    """e and its mean."""
    e = convolve(grow(convolve(values, attention), up), project)
    return e, pixel_mean(e)


@fused
def exchange_gate(mean: Image, squeeze: Weight, norm: Weight, excite: Weight) -> Image:
    """The gate γ, from e's mean as a one-pixel image."""
    return sigmoid(convolve(gelu(normalize(convolve(mean, squeeze), norm)), excite))


def _exchanged(x: Image, spatial: Image, spectral: Image, gate: Weight, mix: Weight, summed: bool) -> Image:
    xa, xb = _flow_inputs(x, channels(x) > channels(spatial))
    a, b = convolve(convolve(spatial, gate), mix) + xa, xb + spectral
    return a + b if summed else concat(a, b)


@fused
def exchange(x: Image, spatial: Image, spectral: Image, gate: Weight, mix: Weight) -> Image:
    """f, which ends a block's attention where it has no prior."""
    return _exchanged(x, spatial, spectral, gate, mix, summed=channels(x) == channels(spatial))


@fused
def cross_prior_merge(
    x: Image,
    spatial: Image,
    spectral: Image,
    token_attention: Image,
    gate: Weight,
    mix: Weight,
    token_values: Weight,
    up: Weight,
    of_flows: Weight,
    of_prior: Weight,
    bias: Weight,
    first_step: Weight | None = None,
    first_step_bias: Weight | None = None,
    *,
    summed: bool,
) -> Image:
    """t: the exchange, the cross-prior flow and their merge. ``first_step`` is given where a GELU follows each step."""
    f = _exchanged(x, spatial, spectral, gate, mix, summed)
    if first_step is not None:
        f = gelu(convolve(f, first_step, first_step_bias))
    t = convolve(f, of_flows, bias) + convolve(grow(convolve(token_attention, token_values), up), of_prior)
    return t if first_step is None else gelu(t)


@fused
def feed_forward(t: Image, norm: Weight, expand: Weight, depthwise: Weight, project: Weight) -> Image:
    return t + convolve(gated_gelu(convolve(convolve(normalize(t, norm), expand), depthwise)), project)
