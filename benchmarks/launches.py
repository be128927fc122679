"""Lists what a GPU would be asked to launch, by running the code on CPU tensors with the Triton launches held back."""

import math
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any
from unittest import mock

import torch
from torch import Tensor
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves, tree_map_only
from triton.runtime.jit import KernelInterface

from cassi_fast.ops import backends

ALLOCATIONS = ("empty", "empty_like", "empty_strided", "new_empty", "new_empty_strided", "_unsafe_view")


@dataclass
class Launch:
    """``traffic`` counts the bytes of each tensor that it is given once, whether or not a cache would serve them."""

    name: str
    traffic: int
    kernel: Any = None  # a Triton kernel, with its number of programs, its arguments and its options
    programs: int = 0
    arguments: tuple[Any, ...] = ()
    options: Any = None


def distinct_bytes(values: Any) -> int:
    """An axis of stride 0 counts once."""
    found = {}
    for tensor in tree_leaves(values):
        if isinstance(tensor, Tensor):
            sizes = [size for size, stride in zip(tensor.shape, tensor.stride(), strict=True) if stride]
            found[tensor.data_ptr()] = math.prod(sizes) * tensor.element_size()
    return sum(found.values())


def _one_element_like(tensor: Tensor) -> Tensor:
    """With the same type and alignment, which is all that a kernel is compiled for."""
    return torch.empty(16, dtype=tensor.dtype)[tensor.data_ptr() % 16 // tensor.element_size() :][:1]


class _PyTorchCalls(TorchDispatchMode):
    """Counts one launch for each call that moves data, which is the least that it takes."""

    def __init__(self, launches: list[Launch]) -> None:
        super().__init__()
        self.launches = launches

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        before, kwargs = len(self.launches), kwargs or {}
        if func.namespace == "cassi_fast":  # look inside
            with self:
                result = func._op_dk(torch._C.DispatchKey.CompositeExplicitAutograd, *args, **kwargs)
        else:
            result = func(*args, **kwargs)
        name = func.overloadpacket.__name__
        is_free = name in ALLOCATIONS or (func.is_view and name != "lift_fresh")  # that one copies from the host
        if len(self.launches) == before and not is_free:
            self.launches.append(Launch(func.name(), distinct_bytes((args, kwargs, result))))
        return result


@contextmanager
def recorded() -> Iterator[list[Launch]]:
    """Within this, operations choose their backends as on a GPU, and their results are meaningless."""
    launches: list[Launch] = []
    choose = backends.choose

    def choose_for_gpu(tensor: Tensor, *, on_gpu: backends.Backend = "triton") -> backends.Backend:
        return "torch" if choose(tensor) == "torch" else on_gpu

    def hold_back(kernel: Any, grid: tuple[int, ...]) -> Callable[..., None]:
        def launch(*arguments: Any, **options: Any) -> None:
            stand_ins = tree_map_only(Tensor, _one_element_like, arguments)
            launches.append(
                Launch(kernel.__name__, distinct_bytes(arguments), kernel, math.prod(grid), stand_ins, options)
            )

        return launch

    with (
        mock.patch.object(backends, "choose", choose_for_gpu),
        mock.patch.object(KernelInterface, "__getitem__", hold_back),
        _PyTorchCalls(launches),
    ):
        yield launches
