"""One record for each kind of step. `graph.Kind` explains the fields; a and b stand for a step's inputs."""

from ..graph import KINDS, Node, Program, rewritten
from . import channels, elementwise, layout, windows  # noqa: F401  # they fill KINDS

__all__ = ["KINDS", "expanded"]


def expanded(program: Program) -> list[Node]:
    """The program's results, with every composite step spelled out."""
    return rewritten(program.results, _expanded)


def _expanded(node: Node) -> Node:
    expansion = KINDS[node.kind].expansion
    return node if expansion is None else expansion(node, *node.inputs)
