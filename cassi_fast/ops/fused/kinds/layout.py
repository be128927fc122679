"""Steps that bring values in or rearrange them."""

from collections.abc import Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from ..graph import Node, step
from .rules import common_level, define, group_size, like_inputs


def _as_given(node: Node) -> dict[str, Any]:
    return {}


# The image `operand`, which counts as this step's argument.
define("load", lambda _, like, a: a, shape=_as_given, gradient=lambda _, g: [g], cost=0, in_place=False)
define(
    "zeros",
    lambda node, like: like.new_zeros(()).expand(len(like), node.channels, *like.shape[2:]),
    shape=_as_given,
    gradient=lambda _, g: [],
    cost=1,
    in_place=False,
)


def _spread(node: Node, like: Tensor, weight: Tensor) -> Tensor:
    weight = weight / (like.shape[2] * like.shape[3]) if node.mean else weight
    return weight[..., None, None].expand(len(like), node.channels, *like.shape[2:])


# The weight (C) or (B, C) at every pixel, divided by the number of pixels if `mean`.
define(
    "spread",
    _spread,
    shape=lambda node: {"channels": node.weights[0].outputs},
    gradient=lambda node, g: [step("pixel_sum", g, mean=node.mean, per_sample=node.weights[0].per_sample)],
    cost=1,
    in_place=False,
)


# a + the same. A program holds it as a spread and a sum.
define(
    "offset",
    lambda _, a, weight: a + weight[..., None, None],
    shape=like_inputs,
    gradient=None,
    cost=2,
    in_place=True,
)


def _slice_shape(node: Node) -> dict[str, Any]:
    end, count = node.start + node.channels, node.inputs[0].channels
    if not 0 <= node.start < end <= count:
        raise ValueError(f"expected some of {count} channels, got {node.start} to {end}")
    return {"level": common_level(node)}


def _through_slice(node: Node, gradient: Node) -> Sequence[Node]:
    counts = node.start, node.inputs[0].channels - node.start - node.channels
    before, after = ([step("zeros", channels=count, level=node.level)] if count else [] for count in counts)
    return [step("concat", *before, gradient, *after)]


define(
    "slice",
    lambda node, a: a[:, node.start : node.start + node.channels],
    shape=_slice_shape,
    gradient=_through_slice,
    cost=0,
    in_place=False,
    has_row=False,
)
define(
    "concat",
    lambda _, *parts: torch.cat(parts, 1),
    shape=lambda node: {"channels": sum(part.channels for part in node.inputs), "level": common_level(node)},
    gradient=lambda node, g: [g.slice(start, part.channels) for start, part in node.parts()],
    cost=0,
    in_place=False,
    has_row=False,
)


def _factor(node: Node) -> int:
    """A shuffle is by 2 ** (the change of level)."""
    return 2 ** abs(node.level - node.inputs[0].level)


define(
    "unshuffle",
    lambda node, a: F.pixel_unshuffle(a, _factor(node)),
    shape=lambda node: {"channels": node.inputs[0].channels * _factor(node) ** 2},
    gradient=lambda node, g: [step("shuffle", g, level=node.inputs[0].level)],
    cost=2,
    in_place=False,
)
define(
    "shuffle",
    lambda node, a: F.pixel_shuffle(a, _factor(node)),
    shape=lambda node: {"channels": group_size(node.inputs[0].channels, _factor(node) ** 2)},
    gradient=lambda node, g: [step("unshuffle", g, level=node.inputs[0].level)],
    cost=2,
    in_place=False,
)


def _scale_border(node: Node, a: Tensor) -> Tensor:
    places = (torch.arange(size, device=a.device) for size in a.shape[2:])
    rows, columns = (a.new_ones(len(at)).masked_fill((at == 0) | (at == len(at) - 1), node.factor) for at in places)
    return a * (rows[:, None] * columns)


# The first and last row are multiplied by `factor`, and then those columns.
define("scale_border", _scale_border, shape=like_inputs, gradient=lambda node, g: [node.on(g)], cost=1, in_place=True)
