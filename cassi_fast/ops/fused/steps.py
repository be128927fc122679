"""The steps that the kernels can do.

Inside a fused function each is recorded; elsewhere it is its plain-PyTorch definition. Images are (B, C, H, W), and
`graph.Operand` lists the weights' layouts. A result has its image's type.
"""

import functools
from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from . import values
from .graph import KINDS, Node
from .kinds.rules import group_size
from .shapes import Settings
from .strides import as_shuffled, as_unshuffled
from .values import current

__all__ = [
    *("channel_dot", "concat", "convolve", "gated_gelu", "gelu", "gram", "grow", "halves", "hard_sigmoid"),
    *("instance_norm", "layer_norm", "leaky_relu", "normalize", "pixel_mean", "relu", "rsqrt", "scale_border"),
    *("shrink", "shuffle", "sigmoid", "silu", "softmax", "tanh", "unshuffle", "upsample", "downsample"),
]

_SOME_IMAGE = Node("load", (), 0, 0)


def _step(kind: str, images: tuple[Tensor, ...], weights: tuple[Tensor, ...] = (), settings: Settings = ()) -> Any:
    if (tape := current.tape) is not None and (result := tape.step(kind, images, weights, settings)) is not None:
        return result
    node = Node(kind, (_SOME_IMAGE,), **{"channels": 0, "level": 0, **dict(settings)})
    return KINDS[kind].plain(node, *images, *(weight.to(images[0].dtype) for weight in weights))


def between(function: Callable[..., Any], *args: Tensor | int) -> Any:
    """One of this package's functions of small tensors and integers, as a single call between the kernels."""
    if (tape := current.tape) is None:
        return function(*args)
    results = tape.defer(function, args, is_ours=True)
    return values.call(function, args, {}, at_once=True) if results is None else results


# Channels


def channels(x: Tensor) -> int:
    return x.shape[1]


def halves(x: Tensor) -> tuple[Tensor, Tensor]:
    half = group_size(channels(x), 2)
    return x[:, :half], x[:, half:]


def concat(*parts: Tensor) -> Tensor:
    return _step("concat", parts)


def shuffle(x: Tensor, factor: int = 2) -> Tensor:
    return _step("shuffle", (x,), (), (("level", -(factor // 2)),)) if factor in (2, 4) else F.pixel_shuffle(x, factor)


def unshuffle(x: Tensor, factor: int = 2) -> Tensor:
    return _step("unshuffle", (x,), (), (("level", factor // 2),)) if factor in (2, 4) else F.pixel_unshuffle(x, factor)


# Convolutions


def convolve(x: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    """A convolution that keeps the size. Its groups follow from the weight's shape, so a vector scales the channels."""
    if bias is not None and bias.ndim == 2:
        return _step("offset", (convolve(x, weight),), (bias,))
    return _step("convolve", (x,), (weight,) if bias is None else (weight, bias))


def shrink(x: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    """A k × k convolution with stride 2 and padding (k − 1) // 2, which halves the size."""
    size, groups = int(weight.shape[-1]), int(channels(x)) // int(weight.shape[1])
    if weight.shape == (channels(x), 1, size, size) and size in (2, 4):
        return _step("shrink", (x,), (weight,) if bias is None else (weight, bias))
    if current.tape is None or not len(x):  # PyTorch's shuffles leave an empty batch as it is
        return F.conv2d(x, weight, bias, stride=2, padding=(size - 1) // 2, groups=groups)
    return convolve(unshuffle(x), between(as_unshuffled, weight), bias)


def grow(x: Tensor, weight: Tensor, bias: Tensor | None = None, groups: int | None = None) -> Tensor:
    """The transposed convolution that doubles the size. A weight (C, 1, k, k) is depthwise by default."""
    size = int(weight.shape[-1])
    groups = groups or (int(channels(x)) if weight.shape[1] == 1 else 1)
    if current.tape is None or not len(x):
        return F.conv_transpose2d(x, weight, bias, 2, (size - 1) // 2, size % 2, groups)
    if weight.shape != (groups, 1, size, size) or size not in (2, 4):
        biases = [] if bias is None else [between(Tensor.repeat_interleave, bias, 4)]
        return shuffle(convolve(x, between(as_shuffled, weight, groups), *biases))
    result = _step("grow", (x,), (weight,))
    return result if bias is None else result + bias[:, None, None].to(result.dtype)


@functools.cache
def _constant_taps(device: torch.device, channels: int, size: int) -> Tensor:
    with torch.inference_mode(False):
        line = 1 - (torch.arange(size, dtype=torch.float32, device=device) - (size - 1) / 2).abs() / 2
        taps = (torch.outer(line, line) if size == 4 else line.new_full((2, 2), 0.25)).expand(channels, 1, -1, -1)
    if type(taps) is Tensor:
        taps.is_constant = True  # type: ignore[attr-defined]
    return taps


def _bilinear_taps(x: Tensor, channels: int, size: int) -> tuple[Tensor]:
    """Those of ``size`` 4 go up, and those of size 2 down."""
    is_fake = torch._C._len_torch_dispatch_stack()
    return ((_constant_taps.__wrapped__ if is_fake else _constant_taps)(x.device, channels, size),)


def upsample(x: Tensor) -> Tensor:
    """Bilinear interpolation to twice the size."""
    return _step("upsample", (x,), () if current.tape is None else _bilinear_taps(x, 1, 4))


def downsample(x: Tensor) -> Tensor:
    """The mean of each 2 × 2 pixels, which is bilinear interpolation to half the size."""
    return F.avg_pool2d(x, 2) if current.tape is None else _step("shrink", (x,), _bilinear_taps(x, int(channels(x)), 2))


def scale_border(x: Tensor, factor: float) -> Tensor:
    """Multiply the first and last row by ``factor``, and then those columns."""
    return _step("scale_border", (x,), (), (("factor", float(factor)),))


# Activations


def relu(x: Tensor) -> Tensor:
    return _step("relu", (x,))


def leaky_relu(x: Tensor, negative_slope: float = 0.01) -> Tensor:
    return _step("leaky_relu", (x,), (), (("factor", float(negative_slope)),))


def gelu(x: Tensor) -> Tensor:
    return _step("gelu", (x,))


def gated_gelu(x: Tensor) -> Tensor:
    """gelu(first half of the channels) · second half."""
    return _step("gated_gelu", (x,))


def silu(x: Tensor) -> Tensor:
    return _step("silu", (x,))


def sigmoid(x: Tensor) -> Tensor:
    return _step("sigmoid", (x,))


def hard_sigmoid(x: Tensor) -> Tensor:
    return _step("hard_sigmoid", (x,))


def tanh(x: Tensor) -> Tensor:
    return _step("tanh", (x,))


def rsqrt(x: Tensor) -> Tensor:
    return _step("rsqrt", (x,))


# Across the channels of a pixel


def _affine(x: Tensor, weight: Tensor | None, bias: Tensor | None) -> Tensor:
    if weight is not None:
        return convolve(x, weight, bias)
    return x if bias is None else x + bias[..., None, None]


def normalize(x: Tensor, weight: Tensor | None = None) -> Tensor:
    """weight · x / √(variance over channels + 1e-5). The mean is not subtracted."""
    return _affine(_step("normalize", (x,)), weight, None)


def layer_norm(x: Tensor, weight: Tensor | None = None, bias: Tensor | None = None, eps: float = 1e-5) -> Tensor:
    """weight · (x − mean) / √(variance + eps) + bias, over each pixel's channels."""
    return _affine(_step("layer_norm", (x,), (), (("factor", float(eps)),)), weight, bias)


def softmax(x: Tensor, groups: int = 1) -> Tensor:
    """Over the channels of each of ``groups``."""
    return _step("softmax", (x,), (), (("groups", int(groups)),))


def channel_dot(a: Tensor, b: Tensor) -> Tensor:
    """Σ over channels of a · b, as a one-channel image."""
    return _step("channel_dot", (a, b))


# Across all pixels


def _as_pixel(sums: Tensor) -> Tensor:
    return sums[..., None, None]


def pixel_mean(x: Tensor, keepdim: bool = False) -> Tensor:
    """(B, C) or, with ``keepdim``, (B, C, 1, 1); in at least float32."""
    mean = _step("pixel_sum", (x,), (), (("mean", True), ("per_sample", True)))
    return between(_as_pixel, mean) if keepdim else mean


def gram(a: Tensor, b: Tensor, groups: int = 1) -> Tensor:
    """Σ over pixels of aᵢ bⱼ within each group: (B, a's channels, b's channels / groups), in at least float32."""
    shape = int(channels(a)), group_size(int(channels(b)), groups)
    return _step("correlate", (a, b), (), (("groups", int(groups)), ("per_sample", True), ("shape", shape)))


@functools.cache
def _inverse_deviation(eps: float) -> Callable[..., Tensor]:
    def gain(squares: Tensor, pixels: int, weight: Tensor | None = None) -> Tensor:
        inverse = (squares[..., 0] / pixels + eps).rsqrt()
        return inverse if weight is None else inverse * weight

    return gain


def instance_norm(x: Tensor, weight: Tensor | None = None, bias: Tensor | None = None, eps: float = 1e-5) -> Tensor:
    """weight · (x − mean) / √(variance + eps) + bias, over each channel's pixels."""
    centred = _step("offset", (x,), (between(torch.neg, pixel_mean(x)),))
    squares, pixels = gram(centred, centred, channels(x)), x.shape[2] * x.shape[3]
    gain = between(_inverse_deviation(float(eps)), squares, pixels, *([] if weight is None else [weight]))
    return convolve(centred, gain, bias)
