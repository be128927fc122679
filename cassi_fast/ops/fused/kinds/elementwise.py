"""Arithmetic and activations. A kind NAME_backward takes NAME's input or result, and then its result's gradient."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from ..graph import Node, step
from .rules import common_level, define, like_inputs

aten = torch.ops.aten


def _broadcast(node: Node) -> dict[str, Any]:
    counts = [source.channels for source in node.inputs]
    return {"channels": max(counts), "level": common_level(node)} if 1 in counts else like_inputs(node)


def _define(name: str, plain: Callable[..., Tensor], formula: str, gradient: Any, **more: Any) -> None:
    define(name, plain, shape=_broadcast, gradient=gradient, in_place=True, formula=formula, **more)


def _for(source: Node, gradient: Node) -> Node:
    """A one-channel input gets the gradients of all the channels that it went to."""
    return gradient if source.channels == gradient.channels else step("channel_sum", gradient)


def _product_for(source: Node, gradient: Node, other: Node) -> Node:
    return gradient * other if source.channels == gradient.channels else step("channel_dot", gradient, other)


def _through_product(node: Node, gradient: Node) -> Sequence[Node]:
    a, b = node.inputs
    return _product_for(a, gradient, b), _product_for(b, gradient, a)


def _through_quotient(node: Node, gradient: Node) -> Sequence[Node]:
    a, b = node.inputs
    return _for(a, gradient / b), _product_for(b, gradient / b, node) * -1.0


def _from_input(node: Node, gradient: Node) -> Sequence[Node]:
    return [step(f"{node.kind}_backward", node.inputs[0], gradient, factor=node.factor)]


def _from_result(node: Node, gradient: Node) -> Sequence[Node]:
    return [step(f"{node.kind}_backward", node, gradient)]


_define("add", lambda _, a, b: a + b, "{0} + {1}", lambda node, g: [_for(a, g) for a in node.inputs], cost=1)
_define("multiply", lambda _, a, b: a * b, "{0} * {1}", _through_product, cost=1)
_define("divide", lambda _, a, b: a / b, "{0} / {1}", _through_quotient, cost=4)
_define("plus", lambda node, a: a + node.factor, "{0} + {factor}", lambda _, g: [g], cost=1)
_define("times", lambda node, a: a * node.factor, "{0} * {factor}", lambda node, g: [g * node.factor], cost=1)
_define("reciprocal", lambda _, a: 1 / a, "1.0 / {0}", lambda node, g: [g * node * node * -1.0], cost=4)
_define("sqrt", lambda _, a: a.sqrt(), "tl.sqrt({0})", lambda node, g: [g / node * 0.5], cost=4)
_define("exp", lambda _, a: a.exp(), "tl.exp({0})", None, cost=12, has_row=False)

_define("rsqrt", lambda _, a: a.rsqrt(), "tl.rsqrt({0})", _from_result, cost=8)
_define("rsqrt_backward", lambda _, r, g: -0.5 * g * r * r * r, "-0.5 * {1} * {0} * {0} * {0}", None, cost=4)

_define("relu", lambda _, a: a.relu(), "tl.where({0} < 0, 0.0, {0})", _from_input, cost=1)
_define("relu_backward", lambda _, a, g: torch.where(a <= 0, 0, g), "tl.where({0} <= 0, 0.0, {1})", None, cost=1)

_define(
    "leaky_relu",
    lambda node, a: F.leaky_relu(a, node.factor),
    "tl.where({0} > 0, {0}, {0} * {factor})",
    _from_input,
    cost=2,
)
_define(
    "leaky_relu_backward",
    lambda node, a, g: torch.where(a > 0, g, g * node.factor),
    "tl.where({0} > 0, {1}, {1} * {factor})",
    None,
    cost=2,
)

_define("gelu", lambda _, a: F.gelu(a), "gelu({0})", _from_input, cost=16)
_define("gelu_backward", lambda _, a, g: aten.gelu_backward(g, a), "gelu_slope({0}) * {1}", None, cost=24)

_define("silu", lambda _, a: F.silu(a), "{0} * sigmoid({0})", _from_input, cost=16)
_define(
    "silu_backward",
    lambda _, a, g: aten.silu_backward(g, a),
    "sigmoid({0}) * (1 + {0} * (1 - sigmoid({0}))) * {1}",
    None,
    cost=20,
)

_define("sigmoid", lambda _, a: a.sigmoid(), "sigmoid({0})", _from_result, cost=16)
_define("sigmoid_backward", lambda _, r, g: r * (1 - r) * g, "{0} * (1 - {0}) * {1}", None, cost=2)

_define("tanh", lambda _, a: a.tanh(), "tanh({0})", _from_result, cost=20)
_define("tanh_backward", lambda _, r, g: (1 - r * r) * g, "(1 - {0} * {0}) * {1}", None, cost=2)

# F.hardsigmoid's float64 gradient holds a float32 sixth.
_define("hard_sigmoid", lambda _, a: (a / 6 + 0.5).clamp(0, 1), "hard_sigmoid({0})", _from_input, cost=3)
_define(
    "hard_sigmoid_backward",
    lambda _, a, g: torch.where(a.abs() <= 3, g / 6, 0),
    "tl.where(tl.abs({0}) <= 3, {1} * (1 / 6), 0.0)",
    None,
    cost=3,
)
