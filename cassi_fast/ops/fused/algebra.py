"""Rewrites steps into fewer or cheaper ones, so that a model can be written layer by layer."""

import functools
import operator
from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any

from torch import Tensor

from ..network import folds
from .graph import Operand, in_order, step
from .items import Item


def simplify(results: Sequence[Item]) -> None:
    """Changes the items in place."""
    for rule in (_gate, _fold_gain, _fold, _fold_attention, _share_upsampling, _spell_out_upsampling):
        items = in_order(results)
        uses = Counter([*results, *(source for item in items for source in item.inputs)])
        for item in items:
            if (better := rule(item, lambda source, uses=uses: uses[source] <= 1)) is not None:  # type: ignore[misc]
                item.form, item.images, item.tensors = better.form, better.images, better.tensors


IsPrivate = Callable[[Item], bool]  # whether an item has only one use


def _new(
    like: Item, kind: str, images: Sequence[Item], weights: Sequence[tuple[Item, Any]] = (), **settings: Any
) -> Item:
    """A step in place of ``like``. Each weight comes with its shape without the batch; a matrix is one per sample."""
    assert like.form is not None
    operands: dict[str, Any] = {
        name: Operand(0, shape, len(shape) == 2) for name, (_, shape) in zip(("weight", "bias"), weights, strict=False)
    }
    node = step(kind, *(step("load", channels=image.node.channels) for image in images), **operands, **settings)
    return Item(replace(like.form, node=node), list(images), [weight for weight, _ in weights], name=like.name)


def _call(function: Callable[..., Any], *tensors: Item) -> Item:
    return Item(function=function, tensors=list(tensors))


def _gate(item: Item, is_private: IsPrivate) -> Item | None:
    """gelu(the first half) · the second half is one step."""
    for gate, value in (item.images, item.images[::-1]) if item.kind == "multiply" else ():
        if gate.kind == "gelu" and is_private(gate) and gate.images[0].kind == value.kind == "slice":
            first, both, half = gate.images[0], value.images[0], value.node.channels
            places = first.node.start, first.node.channels, value.node.start, both.node.channels
            if first.images[0] is both and places == (0, half, half, 2 * half):
                return _new(item, "gated_gelu", [both])
    return None


def _is_dense(item: Item) -> bool:
    """Whether it is a convolution without groups that is the same for all samples."""
    if item.kind != "convolve":
        return False
    weight = item.node.weights[0]
    return item.node.groups == 1 and len(weight.shape) == 4 and not weight.per_sample


def _folds_into(first: Item, second: Item, is_private: IsPrivate) -> bool:
    """Whether the pointwise ``first`` is better done on the weight of ``second``."""
    if not (_is_dense(first) and is_private(first) and first.node.window == (1, 1)):
        return False
    if first.node.bias is not None and second.node.window != (1, 1):  # the padding has no bias
        return False
    for_each_input = second.cost / second.images[0].node.channels
    return for_each_input * first.images[0].node.channels < first.cost + for_each_input * first.node.channels


def _commutes_with(first: Item, second: Item) -> bool:
    """Whether the pointwise ``second`` is better done before the upsampling ``first``."""
    is_narrowing = second.node.channels <= first.node.channels
    return first.kind == "upsample" and second.node.window == (1, 1) and is_narrowing


def _fold(item: Item, is_private: IsPrivate) -> Item | None:
    """A dense convolution of concatenated parts is a sum of one for each, which may join the step before it."""
    if not _is_dense(item):
        return None
    (source,), (weight, *bias), node = item.images, item.tensors, item.node
    parts = source.images if source.kind == "concat" and is_private(source) else [source]
    folded = [_folds_into(part, item, is_private) for part in parts]
    if not any(folded) and not any(_commutes_with(part, item) for part in parts):
        return None
    split = _call(functools.partial(Tensor.split, split_size=[part.node.channels for part in parts], dim=1), weight)
    weights = [split.part(number) for number in range(len(parts))] if len(parts) > 1 else [weight]
    if folded == [True, True] and bias and [len(part.tensors) for part in parts] == [2, 1]:  # one launch on a GPU
        merged = _call(folds.compose_merge, *weights, *bias, *parts[0].tensors, *parts[1].tensors)
        weights, bias = [merged.part(0), merged.part(1)], [merged.part(2)]
    else:
        for number in (number for number, folds_in in enumerate(folded) if folds_in):
            first, *first_bias = parts[number].tensors
            bias = [_call(_composed_bias, weights[number], *first_bias, *bias)] if first_bias else bias
            weights[number] = _call(folds.compose, weights[number], first)

    terms: list[Item] = []
    for part, own, folds_in in zip(parts, weights, folded, strict=True):
        image = part.images[0] if folds_in else part
        operands: list[Any] = [(own, (node.channels, image.node.channels, *node.window))]
        terms.append(_convolved(item, image, operands + [(b, (node.channels,)) for b in bias if not terms]))
    terms.sort(key=lambda term: term.kind != "upsample")
    return functools.reduce(lambda total, term: _new(item, "add", [total, term]), terms)


def _composed_bias(second: Tensor, first_bias: Tensor, bias: Tensor | None = None) -> Tensor:
    matrix, vector = second.flatten(1), first_bias.to(second.dtype)
    return matrix @ vector if bias is None else bias.to(second.dtype).addmv(matrix, vector)


def _convolved(like: Item, image: Item, weights: Sequence[tuple[Item, Any]]) -> Item:
    if not _commutes_with(image, like):
        return _new(like, "convolve", [image], weights)
    return _upsampled(like, _convolved(like, image.images[0], weights), image)


def _upsampled(like: Item, image: Item, upsampling: Item) -> Item:
    return _new(like, "upsample", [image], [(upsampling.tensors[0], upsampling.node.weights[0].shape)])


def _fold_gain(item: Item, is_private: IsPrivate) -> Item | None:
    """A factor for each channel joins the weight and bias of the dense convolution before it."""
    if item.kind != "convolve" or len(item.tensors) > 1 or item.node.weights[0].per_sample:
        return None
    (first,), (gain,) = item.images, item.tensors
    if len(item.node.weights[0].shape) > 1 or not (_is_dense(first) and is_private(first)):
        return None
    scaled = [_call(_scale_outputs, tensor, gain) for tensor in first.tensors]
    return _new(item, "convolve", first.images, list(zip(scaled, (w.shape for w in first.node.weights), strict=True)))


def _scale_outputs(weight: Tensor, gain: Tensor) -> Tensor:
    return weight * (gain if weight.ndim == 1 else gain.view(-1, 1, 1, 1))


def _fold_attention(item: Item, is_private: IsPrivate) -> Item | None:
    """Each sample's own square matrix joins the weight of the pointwise convolution after it."""
    if not _is_dense(item) or item.node.window != (1, 1):
        return None
    (first,), (weight, *bias), outputs = item.images, item.tensors, item.node.channels
    if first.kind != "convolve" or not is_private(first) or len(first.tensors) > 1:
        return None
    inputs = first.images[0].node.channels
    if first.node.weights[0].shape != (inputs, inputs // first.node.groups):
        return None
    composed = _call(_compose_heads, weight, *first.tensors), (outputs, inputs)
    return _new(item, "convolve", first.images, [composed, *((b, (outputs,)) for b in bias)])


def _compose_heads(second: Tensor, first: Tensor) -> Tensor:
    depth = first.shape[2]
    by_head = second.reshape(len(second), -1, depth).transpose(0, 1)
    return (by_head.to(first.dtype) @ first.unflatten(1, (-1, depth))).transpose(1, 2).flatten(2)


def _share_upsampling(item: Item, is_private: IsPrivate) -> Item | None:
    """up(a) + up(b) = up(a + b)"""
    if item.kind != "add" or not all(term.kind == "upsample" and is_private(term) for term in item.images):
        return None
    return _upsampled(item, _new(item, "add", [term.images[0] for term in item.images]), item.images[0])


def _spell_out_upsampling(item: Item, is_private: IsPrivate) -> Item | None:
    if item.kind != "upsample":
        return None
    shape = (item.node.channels, 1, 4, 4)
    taps = _call(operator.methodcaller("expand", shape), item.tensors[0])
    # Beyond the border a quarter of the taps meets zeros, where interpolation repeats the border pixel.
    return _new(item, "scale_border", [_new(item, "grow", item.images, [(taps, shape)])], factor=4 / 3)
