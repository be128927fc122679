"""Runs a program in plain PyTorch, from the records' definitions."""

from collections.abc import Sequence
from typing import cast

import torch
from torch import Tensor

from .graph import Node, Program, size_at
from .kinds import KINDS


def evaluate(program: Program, tensors: Sequence[Tensor | None], dtype: torch.dtype | None = None) -> list[Tensor]:
    """The results, computed in ``dtype``; by default in at least float32. They may be views of ``tensors``."""
    first = cast(Tensor, tensors[0])
    dtype = dtype or torch.promote_types(first.dtype, torch.float32)
    operands = [tensor if tensor is None else tensor.to(dtype) for tensor in tensors]
    last_reader = {source: node for node in program.nodes for source in node.inputs if source not in program.results}
    values: dict[Node, Tensor] = {}
    with torch.autocast("cpu" if first.is_meta else first.device.type, enabled=False):
        for node in program.nodes:
            inputs = [values[source] for source in node.inputs] or [_blank(first, node.level, dtype)]
            values[node] = KINDS[node.kind].plain(node, *inputs, *(operands[index] for index in node.operands))
            for source in set(node.inputs):
                if last_reader.get(source) is node:
                    del values[source]
    return [values[result] for result in program.results]


def _blank(first: Tensor, level: int, dtype: torch.dtype) -> Tensor:
    return first.new_empty((), dtype=dtype).expand(len(first), 1, *(size_at(size, level) for size in first.shape[2:]))
