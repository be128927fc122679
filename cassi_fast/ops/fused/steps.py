"""The steps that fused operations are written in.

On tensors, each is its plain-PyTorch definition. While an operation is traced it gets nodes, and adds one to the graph.
Images are (B, C, H, W) and also support ``+``, ``-`` and ``*``; `graph.Operand` lists the weights' layouts.
"""

from typing import Any

import torch
import torch.nn.functional as F

from .graph import Node, Operand, is_per_sample, step

Value = Any  # a tensor, or what stands for it in a trace


def _map(kind: str, x: Node, **attributes: Any) -> Node:
    return Node(kind, (x,), **{"channels": x.channels, "level": x.level, **attributes})


def _require_divisible(channels: int, groups: int) -> None:
    if groups < 1 or channels % groups:
        raise ValueError(f"expected channels that form {groups} equal groups, got {channels}")


def _require_bias(bias: Operand | None, channels: int) -> None:
    if bias is not None and (bias.shape != (channels,) or bias.per_sample):
        raise ValueError(f"expected a bias of shape ({channels},), got {bias.shape}")


def _for_sums(x: torch.Tensor) -> torch.Tensor:
    return x.to(torch.promote_types(x.dtype, torch.float32))


def channels(x: Value) -> int:
    return x.channels if isinstance(x, Node) else x.shape[1]


def halves(x: Value) -> tuple[Value, Value]:
    _require_divisible(channels(x), 2)
    half = channels(x) // 2
    return (x.slice(0, half), x.slice(half, half)) if isinstance(x, Node) else (x[:, :half], x[:, half:])


def concat(*parts: Value) -> Value:
    if not isinstance(parts[0], Node):
        return torch.cat(parts, 1)
    return step("concat", *parts)


def convolve(x: Value, weight: Value, bias: Value = None) -> Value:
    """A convolution that keeps the size. Its groups follow from the weight's shape, so a vector scales the channels."""
    if isinstance(x, Node):
        groups = x.channels // max(weight.inputs, 1)
        fits = 0 not in weight.shape and groups * weight.inputs == x.channels and weight.outputs % groups == 0
        if not fits or weight.window[0] not in (1, 3) or weight.window[1] not in (1, 3, 5):
            raise ValueError(f"expected a weight for {x.channels} channels, up to 3 × 5 and odd, got {weight.shape}")
        _require_bias(bias, weight.outputs)
        return _map(
            "convolve", x, channels=weight.outputs, weight=weight, bias=bias, groups=groups, window=weight.window
        )
    if weight.ndim <= 2:
        result = x * weight[..., None, None]
    else:
        kernel = weight[..., None, None] if weight.ndim == 3 else weight
        groups, padding = x.shape[1] // kernel.shape[-3], (kernel.shape[-2] // 2, kernel.shape[-1] // 2)
        if not is_per_sample(weight.ndim):
            return F.conv2d(x, kernel, bias, padding=padding, groups=groups)
        result = F.conv2d(x.flatten(0, 1)[None], kernel.flatten(0, 1), padding=padding, groups=len(x) * groups)
        result = result[0].unflatten(0, (len(x), -1))
    return result if bias is None else result + bias[:, None, None]


def _strided(kind: str, x: Node, weight: Operand, bias: Operand | None, level: int) -> Node:
    if weight.shape not in ((x.channels, 1, 2, 2), (x.channels, 1, 4, 4)) or weight.per_sample:
        raise ValueError(f"expected a ({x.channels}, 1, k, k) weight with k = 2 or 4, got {weight.shape}")
    _require_bias(bias, x.channels)
    return _map(kind, x, level=level, weight=weight, bias=bias, groups=x.channels, window=weight.window)


def shrink(x: Value, weight: Value, bias: Value = None) -> Value:
    """A depthwise 2 × 2 or 4 × 4 convolution that halves the size."""
    if isinstance(x, Node):
        return _strided("shrink", x, weight, bias, x.level + 1)
    return F.conv2d(x, weight, bias, stride=2, padding=weight.shape[-1] // 2 - 1, groups=x.shape[1])


def grow(x: Value, weight: Value) -> Value:
    """A depthwise transposed 2 × 2 or 4 × 4 convolution that doubles the size."""
    if isinstance(x, Node):
        return _strided("grow", x, weight, None, x.level - 1)
    return F.conv_transpose2d(x, weight, stride=2, padding=weight.shape[-1] // 2 - 1, groups=x.shape[1])


def unshuffle(x: Value, factor: int = 2) -> Value:
    if isinstance(x, Node):
        return _map("unshuffle", x, channels=x.channels * factor**2, level=x.level + {2: 1, 4: 2}[factor])
    return F.pixel_unshuffle(x, factor)


def shuffle(x: Value) -> Value:
    if isinstance(x, Node):
        _require_divisible(x.channels, 4)
        return _map("shuffle", x, channels=x.channels // 4, level=x.level - 1)
    return F.pixel_shuffle(x, 2)


def scale_border(x: Value, factor: float) -> Value:
    """Multiply the first and last row by ``factor``, and then those columns."""
    if isinstance(x, Node):
        return _map("scale_border", x, factor=factor)
    rows, columns = x.new_ones(x.shape[2], 1), x.new_ones(x.shape[3])
    rows[0] = rows[-1] = columns[0] = columns[-1] = factor
    return x * rows * columns


def normalize(x: Value, weight: Value) -> Value:
    """weight · x / √(variance over channels + 1e-5). The mean is not subtracted."""
    if isinstance(x, Node):
        return convolve(_map("normalize", x), weight)
    return convolve(x * torch.rsqrt(x.var(1, correction=0, keepdim=True) + 1e-5), weight)


def softmax(x: Value, groups: int) -> Value:
    if isinstance(x, Node):
        _require_divisible(x.channels, groups)
        return _map("softmax", x, groups=groups)
    return x.unflatten(1, (groups, -1)).softmax(2).flatten(1, 2)


def gelu(x: Value) -> Value:
    return _map("gelu", x) if isinstance(x, Node) else F.gelu(x)


def gated_gelu(x: Value) -> Value:
    """gelu(first half of the channels) · second half."""
    gate, value = halves(x)
    return _map("gated_gelu", x, channels=gate.channels) if isinstance(x, Node) else F.gelu(gate) * value


def sigmoid(x: Value) -> Value:
    return _map("sigmoid", x) if isinstance(x, Node) else x.sigmoid()


def hard_sigmoid(x: Value) -> Value:
    # F.hardsigmoid's float64 gradient holds a float32 sixth.
    return _map("hard_sigmoid", x) if isinstance(x, Node) else (x / 6 + 0.5).clamp(0, 1)


def channel_dot(a: Value, b: Value) -> Value:
    """Σ over channels of a · b, as a one-channel image."""
    if isinstance(a, Node):
        return step("channel_dot", a, b)
    return (a * b).sum(1, keepdim=True)


def pixel_mean(x: Value) -> Value:
    """(B, C), in at least float32. It can only be returned."""
    if isinstance(x, Node):
        return _map("pixel_sum", x, mean=True, per_sample=True, shape=(x.channels,))
    return _for_sums(x).mean((2, 3))


def gram(a: Value, b: Value, groups: int) -> Value:
    """Σ over pixels of aᵢ bⱼ within each group: (B, C, C / groups), in at least float32. It can only be returned."""
    if isinstance(a, Node):
        _require_divisible(a.channels, groups)
        shape = (a.channels, a.channels // groups)
        return Node("correlate", (a, b), a.channels, a.level, groups=groups, per_sample=True, shape=shape)
    a, b = (_for_sums(x).flatten(2).unflatten(1, (groups, -1)) for x in (a, b))
    with torch.autocast("cpu" if a.is_meta else a.device.type, enabled=False):
        return (a @ b.mT).flatten(1, 2)
