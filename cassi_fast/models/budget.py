"""Stops the building of a model that a file describes as far larger than the weights that it holds."""

import math
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode
from torch.utils._pytree import tree_leaves

# A constructor may make tables that are not saved, and layers that it then drops or ties.
SPARE_FACTOR, SPARE_TENSORS, SPARE_VALUES = 2, 2000, 2**27
FACTORIES = (torch.empty, torch.zeros, torch.ones, torch.full, torch.rand, torch.randn)


class NoLargerThan(TorchFunctionMode):
    """Within it, each new tensor is counted against those in ``contents`` before it is made."""

    def __init__(self, contents: Any) -> None:
        super().__init__()
        held = [leaf for leaf in tree_leaves(contents) if isinstance(leaf, Tensor)]
        # A pickled view may claim any shape, but has only its storage.
        self._held = sum(min(tensor.numel(), tensor.untyped_storage().nbytes()) for tensor in held)
        self._tensors = SPARE_FACTOR * len(held) + SPARE_TENSORS
        self._values = SPARE_FACTOR * self._held + SPARE_VALUES

    def __torch_function__(self, function: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if function in FACTORIES:
            size = kwargs.get("size", args[0] if args and isinstance(args[0], tuple | list) else args)
            self._tensors, self._values = self._tensors - 1, self._values - math.prod(size)
            if min(self._tensors, self._values) < 0:
                raise ValueError(
                    f"expected a model of the file's {self._held} weights, got settings for a far larger one"
                )
        return function(*args, **kwargs)
