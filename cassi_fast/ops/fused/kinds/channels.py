"""Steps across the channels of one pixel."""

import functools
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from ..graph import Node, concat, step
from .rules import common_level, define, group_size, like_inputs

EPSILON = 1e-5  # of `normalize`; that of `layer_norm` is its factor
_define = functools.partial(define, across_channels=True)


def _one_channel(node: Node) -> dict[str, Any]:
    return like_inputs(node) | {"channels": 1}


def _groups(a: Node, groups: int) -> list[Node]:
    size = a.channels // groups
    return [a.slice(start, size) for start in range(0, a.channels, size)]


_define(
    "channel_sum",
    lambda _, a: a.sum(1, keepdim=True),
    shape=_one_channel,
    gradient=lambda node, g: [step("zeros", channels=node.inputs[0].channels, level=node.level) + g],
    cost=1,
    in_place=False,
)
_define(
    "channel_max",
    lambda _, a: a.amax(1, keepdim=True),
    shape=_one_channel,
    gradient=None,
    cost=1,
    in_place=False,
    has_row=False,
)
_define(
    "channel_dot",
    lambda _, a, b: (a * b).sum(1, keepdim=True),
    shape=_one_channel,
    gradient=lambda node, g: [g * other for other in node.inputs[::-1]],
    expansion=lambda _, a, b: step("channel_sum", a * b),
    cost=1,
    in_place=False,
)


# gelu(the first half of the channels) · the second half


def _gated(_: Node, both: Node) -> Node:
    gate, value = _groups(both, 2)
    return step("gelu", gate) * value


def _gated_backward(_: Node, both: Node, gradient: Node) -> Node:
    gate, value = _groups(both, 2)
    return concat(step("gelu_backward", gate, gradient * value), gradient * step("gelu", gate))


def _plain_gated(_: Node, both: Tensor) -> Tensor:
    gate, value = both.chunk(2, 1)
    return F.gelu(gate) * value


def _plain_gated_backward(_: Node, both: Tensor, gradient: Tensor) -> Tensor:
    gate, value = both.chunk(2, 1)
    return torch.cat([torch.ops.aten.gelu_backward(gradient * value, gate), gradient * F.gelu(gate)], 1)


_define(
    "gated_gelu",
    _plain_gated,
    shape=lambda node: like_inputs(node) | {"channels": group_size(node.inputs[0].channels, 2)},
    gradient=lambda node, g: [step("gated_gelu_backward", node.inputs[0], g)],
    expansion=_gated,
    cost=9,
    in_place=True,
)
_define(
    "gated_gelu_backward",
    _plain_gated_backward,
    shape=lambda node: {"channels": node.inputs[0].channels, "level": common_level(node)},
    gradient=None,
    expansion=_gated_backward,
    cost=14,
    in_place=True,
)


# `normalize` is a / √(variance + ε), and `layer_norm` subtracts the mean first. Each formula serves tensors and nodes.


def _mean(a: Any) -> Any:
    return step("channel_sum", a) * (1 / a.channels) if isinstance(a, Node) else a.mean(1, keepdim=True)


def _centred_and_scale(a: Any, epsilon: float) -> tuple[Any, Any]:
    centred = a - _mean(a)
    variance = _mean(centred * centred) + epsilon
    return centred, step("rsqrt", variance) if isinstance(a, Node) else variance.rsqrt()


def _normalize_backward(_: Node, a: Any, gradient: Any) -> Any:
    centred, scale = _centred_and_scale(a, EPSILON)
    return (gradient + centred * (_mean(a * gradient) * scale * scale * -1.0)) * scale


def _layer_norm(node: Node, a: Node) -> Node:
    centred, scale = _centred_and_scale(a, node.factor)
    return centred * scale


def _layer_norm_backward(node: Node, a: Any, gradient: Any) -> Any:
    centred, scale = _centred_and_scale(a, node.factor)
    return (gradient - _mean(gradient) + centred * (_mean(centred * gradient) * scale * scale * -1.0)) * scale


_define(
    "normalize",
    lambda _, a: a * torch.rsqrt(a.var(1, correction=0, keepdim=True) + EPSILON),
    shape=like_inputs,
    gradient=lambda node, g: [step("normalize_backward", node.inputs[0], g)],
    expansion=lambda _, a: a * _centred_and_scale(a, EPSILON)[1],
    cost=4,
    in_place=True,
)
_define(
    "layer_norm",
    lambda node, a: F.layer_norm(a.movedim(1, -1), [int(a.shape[1])], eps=node.factor).movedim(-1, 1),
    shape=like_inputs,
    gradient=lambda node, g: [step("layer_norm_backward", node.inputs[0], g, factor=node.factor)],
    expansion=_layer_norm,
    cost=5,
    in_place=True,
)
for _name, _formula in ("normalize_backward", _normalize_backward), ("layer_norm_backward", _layer_norm_backward):
    _define(_name, _formula, shape=like_inputs, gradient=None, expansion=_formula, cost=8, in_place=True)


# The softmax is over the channels of each of `groups`.


def _softmax(node: Node, a: Node) -> Node:
    terms = [step("exp", group - step("channel_max", group)) for group in _groups(a, node.groups)]
    return concat(*(term * step("reciprocal", step("channel_sum", term)) for term in terms))


def _softmax_backward(node: Node, result: Node, gradient: Node) -> Node:
    pairs = zip(_groups(result, node.groups), _groups(gradient, node.groups), strict=True)
    return concat(*(r * (g - step("channel_sum", r * g)) for r, g in pairs))


def _plain_softmax_backward(node: Node, result: Tensor, gradient: Tensor) -> Tensor:
    r, g = (a.unflatten(1, (node.groups, -1)) for a in (result, gradient))
    return (r * (g - (r * g).sum(2, keepdim=True))).flatten(1, 2)


_define(
    "softmax",
    lambda node, a: a.unflatten(1, (node.groups, -1)).softmax(2).flatten(1, 2),
    shape=like_inputs,
    gradient=lambda node, g: [step("softmax_backward", node, g, groups=node.groups)],
    expansion=_softmax,
    cost=16,
    in_place=True,
)
_define(
    "softmax_backward",
    _plain_softmax_backward,
    shape=like_inputs,
    gradient=None,
    expansion=_softmax_backward,
    cost=3,
    in_place=True,
)
