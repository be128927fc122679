"""Convolutions, and the sums over all pixels that are their weights' gradients."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.nn.grad import conv2d_weight

from ..graph import KINDS, Kind, Node, Operand, is_per_sample, step
from .rules import common_level, group_size


def _define(
    name: str,
    plain: Callable[..., Tensor],
    *,
    shape: Callable[[Node], dict[str, Any]],
    gradient: Callable[[Node, Any], Sequence[Node]] | None,
    taps_met: float = 1,
) -> None:
    KINDS[name] = Kind(
        plain=plain,
        shape=shape,
        reach=lambda node: ((node.window[0] - 1) // 2, (node.window[1] - 1) // 2),
        gradient=gradient,
        cost=lambda node: taps_met * node.window[0] * node.window[1] * _channel_pairs(node),
        in_place=False,
        row=name,
        formula=None,
        expansion=None,
    )


def _channel_pairs(node: Node) -> int:
    return node.channels if node.kind == "pixel_sum" else node.channels * node.inputs[-1].channels // node.groups


def _require_bias(node: Node, channels: int) -> None:
    if node.bias is not None and (node.bias.shape != (channels,) or node.bias.per_sample):
        raise ValueError(f"expected a bias of shape ({channels},), got {node.bias.shape}")


def _of_weights(node: Node, gradient: Node, kind: str, *inputs: Node) -> list[Node]:
    weight = node.weights[0]
    layout = {"groups": node.groups, "window": node.window, "per_sample": weight.per_sample, "shape": weight.shape}
    return [step(kind, *inputs, **layout), *(step("pixel_sum", gradient) for _ in node.weights[1:])]  # type: ignore[arg-type]


def for_sums(x: Tensor) -> Tensor:
    return x.to(torch.promote_types(x.dtype, torch.float32))


# A convolution that keeps the size, with any odd window. `transposed` is its adjoint.


def _convolve(node: Node, x: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    if weight.ndim <= 2:
        result = x * weight[..., None, None]
    else:
        kernel = weight[..., None, None] if weight.ndim == 3 else weight
        padding = int(kernel.shape[-2]) // 2, int(kernel.shape[-1]) // 2
        convolution: Any = F.conv_transpose2d if node.transposed else F.conv2d
        groups = node.groups if node.transposed else int(x.shape[1]) // int(kernel.shape[-3])
        if not is_per_sample(weight.ndim):
            return convolution(x, kernel, bias, padding=padding, groups=groups)
        if padding == (0, 0):
            matrices = kernel.flatten(2).unflatten(1, (groups, -1))
            result = (matrices.mT if node.transposed else matrices) @ x.flatten(2).unflatten(1, (groups, -1))
            result = result.flatten(1, 2).unflatten(2, x.shape[2:])
        else:
            result = convolution(x.flatten(0, 1)[None], kernel.flatten(0, 1), padding=padding, groups=len(x) * groups)
            result = result[0].unflatten(0, (len(x), -1))
    return result if bias is None else result + bias[:, None, None]


def _convolve_shape(node: Node) -> dict[str, Any]:
    (a,), weight = node.inputs, node.weights[0]
    groups = node.groups if node.transposed else a.channels // max(weight.inputs, 1)
    given, made = (groups * weight.inputs, weight.outputs)[:: -1 if node.transposed else 1]
    fits = 0 not in weight.shape and given == a.channels and weight.outputs % groups == 0
    if not fits or (len(weight.shape) == 1 and made != given) or not all(size % 2 for size in weight.window):
        raise ValueError(f"expected a weight for {a.channels} channels with an odd window, got {weight.shape}")
    _require_bias(node, made)
    return {"channels": made, "level": a.level, "groups": groups, "window": weight.window}


def _through_convolve(node: Node, gradient: Node) -> Sequence[Node]:
    adjoint = step("convolve", gradient, weight=node.weight, groups=node.groups, transposed=True)
    return adjoint, *_of_weights(node, gradient, "correlate", gradient, node.inputs[0])


_define("convolve", _convolve, shape=_convolve_shape, gradient=_through_convolve)


# `shrink` is depthwise with stride 2, and a window of 2 × 2 or, with padding 1, 4 × 4. `grow` is its adjoint.


def _strided(convolution: Callable[..., Tensor]) -> Callable[..., Tensor]:
    def plain(_: Node, x: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
        return convolution(x, weight, bias, stride=2, padding=int(weight.shape[-1]) // 2 - 1, groups=int(x.shape[1]))

    return plain


def _strided_shape(node: Node, halvings: int) -> dict[str, Any]:
    (a,), weight = node.inputs, node.weights[0]
    if weight.shape not in ((a.channels, 1, 2, 2), (a.channels, 1, 4, 4)) or weight.per_sample:
        raise ValueError(f"expected a ({a.channels}, 1, k, k) weight with k = 2 or 4, got {weight.shape}")
    _require_bias(node, a.channels)
    return {"channels": a.channels, "level": a.level + halvings, "groups": a.channels, "window": weight.window}


_define(
    "shrink",
    _strided(F.conv2d),
    shape=lambda node: _strided_shape(node, 1),
    gradient=lambda node, g: (
        step("grow", g, weight=node.weight),
        *_of_weights(node, g, "correlate_strided", g, node.inputs[0]),
    ),
)
_define(
    "grow",
    _strided(F.conv_transpose2d),
    shape=lambda node: _strided_shape(node, -1),
    gradient=lambda node, g: (
        step("shrink", g, weight=node.weight),
        *_of_weights(node, g, "correlate_strided", node.inputs[0], g),
    ),
    taps_met=1 / 4,
)

# Bilinear, with its taps as its weight. `algebra` spells it out, so no program holds it.
KINDS["upsample"] = replace(
    KINDS["grow"],
    plain=lambda _, a, *taps: F.interpolate(a, scale_factor=2.0, mode="bilinear"),
    shape=lambda node: {"channels": node.inputs[0].channels, "level": -1, "groups": node.inputs[0].channels},
    gradient=None,
    row=None,
)


# Sums over all pixels, and over the batch unless `per_sample`, in at least float32.


def _pixel_sum(node: Node, a: Tensor) -> Tensor:
    total = for_sums(a).mean((2, 3)) if node.mean else for_sums(a).sum((2, 3))
    return total if node.per_sample else total.sum(0)


def _like_first(node: Node) -> dict[str, Any]:
    return {"channels": node.inputs[0].channels, "level": node.inputs[0].level}


_define(
    "pixel_sum",
    _pixel_sum,
    shape=lambda node: _like_first(node) | {"shape": (node.inputs[0].channels,)},
    gradient=lambda node, g: [step("spread", level=node.level, weight=g, mean=node.mean)],
)


def _correlate(node: Node, a: Tensor, b: Tensor) -> Tensor:
    """The gradient of a convolution's weight: a is the gradient of its result, and b its input."""
    a, b, batch = for_sums(a), for_sums(b), a.shape[0]
    with torch.autocast("cpu" if a.is_meta else a.device.type, enabled=False):
        if node.window == (1, 1):
            a, b = (x.flatten(2).unflatten(1, (node.groups, -1)) for x in (a, b))
            is_depthwise = a.shape[2] == b.shape[2] == 1
            total = ((a * b).sum(3, keepdim=True) if is_depthwise else a @ b.mT).flatten(1, 2)
            total = total if node.per_sample else total.sum(0)
        else:
            stride, copies = 2 ** (node.level - node.inputs[1].level), batch if node.per_sample else 1
            size = (copies * node.channels, b.shape[1] // node.groups, *node.window)
            a, b = (x.reshape(batch // copies, -1, *x.shape[2:]) for x in (a, b))
            total = conv2d_weight(b, size, a, stride, KINDS[node.kind].reach(node), 1, copies * node.groups)
    return total.reshape(batch, *node.shape) if node.per_sample else total.reshape(node.shape)


def _correlate_shape(node: Node) -> dict[str, Any]:
    a, b = node.inputs
    shape = group_size(a.channels, node.groups) * node.groups, group_size(b.channels, node.groups)
    return {"channels": a.channels, "level": common_level(node), "shape": node.shape or shape}


def _through_correlate(node: Node, gradient: Operand) -> Sequence[Node]:
    a, b = node.inputs
    of_b = step("convolve", a, weight=gradient, groups=node.groups, transposed=True)
    return step("convolve", b, weight=gradient), of_b


_define("correlate", _correlate, shape=_correlate_shape, gradient=_through_correlate)
_define("correlate_strided", _correlate, shape=_like_first, gradient=None)  # a is the coarse image, b the fine one
