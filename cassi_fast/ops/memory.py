"""Recycles the memory of large results on the CPU.

The C library hands large blocks back to the system, and the page faults of the next one can cost as much as the kernel
that fills it. Each change to the tables is one dictionary operation, so threads and finalizers need no lock.
"""

import math
import weakref
from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor

SMALLEST = 2**18  # floats
LOOSEST_FIT = 1.5
CACHE_LINE = 16  # floats
MOST_IDLE = 2**28  # bytes, or as many as are in use

_idle: dict[int, np.ndarray] = {}  # the longest idle first
_in_use: dict[int, int] = {}
_recycling = True


def empty_cache() -> None:
    """Give the idle memory of earlier CPU results back to the system. Tensors that are in use keep theirs."""
    _idle.clear()


def recycle_memory(enabled: bool) -> None:
    """Turn the recycling of large CPU results on (the default) or off, for every thread.

    Without it, results come from PyTorch's allocator and nothing is kept idle.
    """
    global _recycling
    _recycling = enabled
    if not enabled:
        empty_cache()


def new_result(like: Tensor, shape: Sequence[int], dtype: torch.dtype, smallest: int = SMALLEST) -> Tensor:
    """As ``like.new_empty``, for real tensors. Results of fewer than ``smallest`` floats are not recycled."""
    size = math.prod(shape)
    if not _recycling or size < smallest or dtype is not torch.float32 or not like.is_cpu:
        return like.new_empty(shape, dtype=dtype)
    block = _take(size)
    lease = np.ndarray(shape, np.float32, block)  # lives as long as the tensor's storage
    weakref.finalize(lease, _give_back, block).atexit = False
    return torch.from_numpy(lease)


def _take(size: int) -> np.ndarray:
    fitting = [block for block in reversed(_idle.copy().values()) if size <= block.size <= LOOSEST_FIT * size]
    for block in sorted(fitting, key=len):
        if _idle.pop(id(block), None) is not None:
            break
    else:
        block = _new_block(size)
    _in_use[id(block)] = block.nbytes
    return block


def _new_block(size: int) -> np.ndarray:
    padded = np.empty(size + CACHE_LINE, np.float32)  # NumPy asks for huge pages
    start = -padded.ctypes.data // padded.itemsize % CACHE_LINE
    return padded[start : start + size]


def _give_back(block: np.ndarray) -> None:
    del _in_use[id(block)]
    _idle[id(block)] = block
    idle = _idle.copy()
    allowed = max(MOST_IDLE, sum(_in_use.copy().values())) if _recycling else 0
    excess = sum(block.nbytes for block in idle.values()) - allowed
    for key, oldest in idle.items():
        if excess > 0:
            _idle.pop(key, None)
            excess -= oldest.nbytes
