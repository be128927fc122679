"""What tensor cores do to the operands of a product, for plain PyTorch in float32 on any device."""

import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_map_only


class TensorCores(TorchDispatchMode):
    def __init__(self, dtype):
        super().__init__()
        self.dtype = dtype

    def _narrowed(self, tensor):
        if self.dtype is not torch.float32:
            return tensor.to(self.dtype).float()
        return (tensor.view(torch.int32) & -(2**13)).view(torch.float32)  # TF32 drops the last bits without rounding

    @staticmethod
    def is_product(func):
        return "convolution" in func.name() or func.name().endswith("mm")

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        if self.is_product(func):
            args = tree_map_only(torch.Tensor, self._narrowed, args)
        return func(*args, **(kwargs or {}))
