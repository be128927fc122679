"""Derives a program's backward pass, which recomputes what it needs from the operands and so saves nothing else."""

import functools
import itertools
import operator
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import replace
from typing import cast

from .graph import REDUCTIONS, Kind, Node, Operand, Program


def backward_program(forward: Program, wanted: Sequence[int]) -> Program:
    """Takes ``forward``'s operands, then its results' gradients; returns the gradients of the operands ``wanted``."""
    # Each node's gradient is a sum of terms, each of which covers the channels from some start.
    terms: dict[Node, list[tuple[int, Node]]] = defaultdict(list)
    found: dict[int, Node] = {}

    def receive(node: Node, gradient: Node, start: int = 0) -> None:
        if node.kind == "slice":
            receive(node.inputs[0], gradient, start + node.start)
        else:
            terms[node].append((start, gradient))

    for index, result in enumerate(forward.results, forward.operands):
        if result.kind in REDUCTIONS:
            gradients = _through_reduction(result, Operand(index, result.shape, result.per_sample))
            for source, gradient in zip(result.inputs, gradients, strict=True):
                receive(source, gradient)
        else:
            receive(result, Node("load", (), result.channels, result.level, operand=index))

    for node in reversed(forward.nodes):
        if node not in terms:
            continue
        gradient = _total(node, terms[node])
        for index, result in _of_operands(node, gradient):
            if index in wanted and found.setdefault(index, result) is not result:
                raise ValueError(f"{forward.name} uses a learned weight twice; pass it once for each use")
        for source, term in zip(node.inputs, _through(node, gradient), strict=True):
            receive(source, term)
    if unused := [index for index in wanted if index not in found]:
        raise ValueError(f"{forward.name} does not use its operands {unused}")
    return Program(f"{forward.name}_backward", forward.operands + len(forward.results), (found[i] for i in wanted))


def _total(node: Node, terms: list[tuple[int, Node]]) -> Node:
    whole = [term for _, term in terms if term.channels == node.channels]
    partial = [(start, term) for start, term in terms if term.channels < node.channels]
    if partial:
        cuts = sorted({0, node.channels, *(cut for start, term in partial for cut in (start, start + term.channels))})
        parts = []
        for low, high in itertools.pairwise(cuts):
            pieces = [t.slice(low - start, high - low) for start, t in partial if start <= low < start + t.channels]
            parts.append(_sum(pieces) if pieces else Node("zeros", (), high - low, node.level))
        whole.append(Node("concat", tuple(parts), node.channels, node.level))
    return _sum(whole)


def _sum(terms: list[Node]) -> Node:
    return functools.reduce(operator.add, terms)


def _through(node: Node, gradient: Node) -> Sequence[Node]:
    """The gradient of each of ``node``'s inputs."""
    if node.kind == "load":
        return ()
    a, b = node.inputs[0], node.inputs[-1]

    def mirrored(kind: Kind, *inputs: Node) -> Node:
        return replace(node, kind=kind, inputs=inputs, channels=a.channels, level=a.level, bias=None)

    match node.kind:
        case "add":
            return gradient, gradient
        case "concat":
            starts = itertools.accumulate((part.channels for part in node.inputs), initial=0)
            return [gradient.slice(start, part.channels) for start, part in zip(starts, node.inputs, strict=False)]
        case "multiply" if b.channels < a.channels:
            return gradient * b, Node("channel_dot", (gradient, a), 1, node.level)
        case "multiply" | "channel_dot":
            return gradient * b, gradient * a
        case "times" | "scale_border":
            return [mirrored(node.kind, gradient)]
        case "convolve":
            return [replace(mirrored("convolve", gradient), transposed=True)]
        case "shrink" | "grow" | "shuffle" | "unshuffle":
            return [mirrored(_ADJOINTS[node.kind], gradient)]
        case "softmax" | "sigmoid":
            return [mirrored(cast(Kind, f"{node.kind}_backward"), node, gradient)]
        case "normalize" | "gelu" | "gated_gelu" | "hard_sigmoid":
            return [mirrored(cast(Kind, f"{node.kind}_backward"), a, gradient)]
    raise ValueError(f"the step {node.kind} has no gradient")


_ADJOINTS: dict[Kind, Kind] = {"shrink": "grow", "grow": "shrink", "shuffle": "unshuffle", "unshuffle": "shuffle"}


def _through_reduction(node: Node, gradient: Operand) -> Sequence[Node]:
    if node.kind == "pixel_sum":
        return [Node("spread", (), node.channels, node.level, weight=gradient, mean=node.mean)]
    a, b = node.inputs
    of_a = Node("convolve", (b,), a.channels, a.level, weight=gradient, groups=node.groups)
    return of_a, replace(of_a, inputs=(a,), transposed=True)


def _of_operands(node: Node, gradient: Node) -> list[tuple[int, Node]]:
    """The gradients of the tensors that ``node`` reads."""
    if node.operand is not None:
        return [(node.operand, gradient)]

    def reduction(kind: Kind, inputs: tuple[Node, ...], of: Operand) -> tuple[int, Node]:
        layout = Node(kind, inputs, inputs[0].channels, inputs[0].level, per_sample=of.per_sample, shape=of.shape)
        return of.index, layout if kind == "pixel_sum" else replace(layout, groups=node.groups, window=node.window)

    gradients = []
    if node.bias is not None:
        gradients.append(reduction("pixel_sum", (gradient,), node.bias))
    if node.weight is not None:
        inputs = (node.inputs[0], gradient) if node.kind == "grow" else (gradient, node.inputs[0])
        gradients.append(
            reduction("correlate" if node.kind == "convolve" else "correlate_strided", inputs, node.weight)
        )
    return gradients
