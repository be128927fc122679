"""Averages a step's gradients over the processes in one message, which lies between the step's two CUDA graphs."""

from collections.abc import Iterable, Sequence

import torch
from torch import Tensor, distributed


@torch.no_grad()
def take_from_first(tensors: Iterable[Tensor]) -> None:
    """Gives these tensors the first process's values, in one message for each dtype."""
    by_dtype: dict[torch.dtype, list[Tensor]] = {}
    for tensor in tensors:
        by_dtype.setdefault(tensor.dtype, []).append(tensor)
    for group in by_dtype.values():
        flat = torch.cat([tensor.flatten() for tensor in group])
        distributed.broadcast(flat, 0)
        parts = flat.split([tensor.numel() for tensor in group])
        torch._foreach_copy_(group, [part.view(tensor.shape) for part, tensor in zip(parts, group, strict=True)])


class Exchange:
    """``same_graph`` promises that every process and every step gives the same weights a gradient."""

    def __init__(self, weights: Sequence[Tensor], same_graph: bool) -> None:
        self._weights, self._same_graph, self._count = weights, same_graph, distributed.get_world_size()
        sizes = [weight.numel() for weight in weights]
        self._flat = weights[0].new_zeros(sum(sizes) + 1)
        *parts, self._loss = self._flat.split([*sizes, 1])
        # The fused Adam needs each gradient in its weight's layout.
        layouts = (torch.empty_like(weight, device="meta") for weight in weights)
        self._places = [part.as_strided(like.shape, like.stride()) for part, like in zip(parts, layouts, strict=True)]

    @torch.no_grad()
    def pack(self, loss: Tensor) -> None:
        """Moves the gradients and ``loss`` into the message."""
        pairs = zip(self._weights, self._places, strict=True)
        used = [(weight, place, weight.grad) for weight, place in pairs if weight.grad is not None]
        weights, places, gradients = zip(*used, strict=True)
        self._flat.zero_()
        torch._foreach_copy_(places, gradients)
        self._loss.copy_(loss)
        self._flat.div_(self._count)
        for weight, place in zip(weights, places, strict=True):
            weight.grad = place

    def average(self) -> Tensor:
        """Returns the mean loss. A weight that no process used keeps no gradient, so the optimisers leave it alone."""
        distributed.all_reduce(self._flat)
        if not self._same_graph:
            users = self._flat.new_tensor([weight.grad is not None for weight in self._weights])
            distributed.all_reduce(users)
            for weight, place, count in zip(self._weights, self._places, users.tolist(), strict=True):
                weight.grad = place if count else None
        return self._loss[0]
