"""A stand-in for CUDA graphs."""

import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves


class RecordedGraph(TorchDispatchMode):
    """A CUDA graph's semantics on a CPU: replays repeat the captured operations on the same memory, without Python."""

    def __init__(self, device):
        super().__init__()
        self.operations, self.replays = [], 0

    @staticmethod
    def applies_to(tensor):
        return True

    def warm_up(self, call):
        return call()

    def capture(self, call):
        self.captured.append(self)
        with self:
            return call()

    def __torch_dispatch__(self, operation, types, args=(), kwargs=None):
        assert operation is not torch.ops.aten._local_scalar_dense.default, "a graph cannot synchronise with the host"
        result = operation(*args, **(kwargs or {}))
        self.operations.append((operation, args, kwargs or {}, result))
        return result

    def replay(self):
        self.replays += 1
        if self.replays == 1:  # capturing on a CPU has already had the effects of one call
            return
        with torch.no_grad():
            for operation, args, kwargs, result in self.operations:
                if operation.is_view:
                    continue
                for kept, fresh in zip(tree_leaves(result), tree_leaves(operation(*args, **kwargs)), strict=True):
                    if isinstance(kept, torch.Tensor):
                        kept.data.copy_(fresh)
