"""Derives a program's backward pass, which recomputes what it needs from the operands and so saves nothing else."""

import functools
import itertools
import operator
from collections import defaultdict
from typing import NamedTuple

from .graph import Node, Operand, Program, concat, program_of, step
from .kinds import KINDS


class Backward(NamedTuple):
    """``program`` takes the forward one's operands and then its results' gradients.

    Each of its results is a term in the gradient of the operand that ``owners`` names. A weight has one for each use.
    """

    program: Program
    owners: tuple[int, ...]


@functools.cache
def backward_of(forward: Program, wanted: tuple[int, ...], unused: tuple[int, ...] = ()) -> Backward:
    """For the operands ``wanted``. Results that went ``unused`` have no gradient, not even zeros: 0 · ∞ is NaN."""
    used = [result for number, result in enumerate(forward.results) if number not in unused]
    terms: dict[Node, list[Node]] = defaultdict(list)
    found: dict[int, list[Node]] = defaultdict(list)

    def pass_on(node: Node, gradient: Node | Operand) -> None:
        rule = KINDS[node.kind].gradient
        if rule is None:
            raise ValueError(f"the step {node.kind} has no gradient")
        gradients = rule(node, gradient)
        for source, term in zip(node.inputs, gradients, strict=False):
            terms[source].append(term)
        for index, term in zip(node.operands, gradients[len(node.inputs) :], strict=True):
            found[index].append(term)

    for index, result in enumerate(used, forward.operands):
        if result.is_sum:
            pass_on(result, Operand(index, result.shape, result.per_sample))
        else:
            terms[result].append(step("load", channels=result.channels, level=result.level, operand=index))
    for node in reversed(forward.nodes):
        if node in terms:
            pass_on(node, _total(terms[node]))

    owners = tuple(index for index in wanted for _ in found[index])
    results = [term for index in wanted for term in found[index]]
    return Backward(program_of(f"{forward.name}_backward", forward.operands + len(used), results), owners)


def _total(terms: list[Node]) -> Node:
    """The sum. Slices' gradients are padded with zeros, which are left out of it."""
    padded = [term for term in terms if term.kind == "concat" and any(part.kind == "zeros" for part in term.inputs)]
    whole = [term for term in terms if term not in padded]
    if padded:
        cuts = sorted({terms[0].channels, *(start for term in padded for start, _ in term.parts())})
        pieces = ([term.slice(low, high - low) for term in padded] for low, high in itertools.pairwise(cuts))
        whole.append(concat(*(_sum([p for p in piece if p.kind != "zeros"] or piece[:1]) for piece in pieces)))
    return _sum(whole)


def _sum(terms: list[Node]) -> Node:
    return functools.reduce(operator.add, terms)
