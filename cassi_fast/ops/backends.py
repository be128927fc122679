"""Which implementation an operation runs on, and access to the compiled modules."""

import functools
import importlib
import inspect
import os
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from types import ModuleType
from typing import Any, Literal, get_args

import torch
from torch.utils._python_dispatch import _get_current_dispatch_mode_stack

Backend = Literal["torch", "native", "triton"]
Choice = Backend | Literal["guarded"]
KERNEL_DTYPES = (torch.float32, torch.float16, torch.bfloat16)
LIBRARY = torch.library.Library("cassi_fast", "FRAGMENT")


class _Selection(threading.local):
    def __init__(self) -> None:
        self.backend: Backend | None = None
        self.instruction_set: str | None = None
        self.outer: tuple[tuple[Any, Backend | None], ...] = ()  # the checkpoint and backend around each open block


_selection = _Selection()


@contextmanager
def backend(name: Backend | None) -> Iterator[None]:
    """Run this thread's operations on one backend; ``None`` picks the fastest.

    ``"torch"`` is the plain definitions, ``"native"`` the C++ and CUDA kernels and ``"triton"`` the Triton kernels.
    Kernels that are asked for in this way run unchecked. A backward pass uses the backend of its forward pass.
    """
    if name is not None and name not in get_args(Backend):
        raise ValueError(f"expected one of the backends {get_args(Backend)}, got {name!r}")
    previous = _selection.backend, _selection.outer
    _selection.backend, _selection.outer = name, (*_selection.outer, (_open_checkpoint(), _selection.backend))
    try:
        yield
    finally:
        _selection.backend, _selection.outer = previous


def _open_checkpoint() -> Any:
    """The record of the non-reentrant ``torch.utils.checkpoint`` whose function is running, if any."""
    if torch.compiler.is_compiling() or (hooks := torch._C._autograd._top_saved_tensors_default_hooks(True)) is None:
        return None
    is_checkpoint = getattr(hooks[0], "__module__", None) == "torch.utils.checkpoint"
    return inspect.getclosurevars(hooks[0]).nonlocals.get("frame") if is_checkpoint else None


def _keep_backend(checkpoint: Any) -> None:
    """Backends save different tensors, so a checkpoint has to recompute on the one that it began with."""
    if not hasattr(checkpoint, "cassi_fast_backend"):
        began_with = next((name for around, name in _selection.outer if around is checkpoint), _selection.backend)
        checkpoint.cassi_fast_backend = began_with
        checkpoint.recompute_fn = backend(began_with)(checkpoint.recompute_fn)


def choose(tensor: torch.Tensor, *, on_gpu: Backend = "triton") -> Choice:
    """The backend for an operation on ``tensor``; ``on_gpu`` is the fastest that the operation has for a GPU.

    Unless a backend is forced, a GPU gets "guarded": the kernels of ``on_gpu``, once `gpu.guard` has found them right.
    """
    if (checkpoint := _open_checkpoint()) is not None:
        _keep_backend(checkpoint)
    forced = _selection.backend
    if forced == "torch" or tensor.dtype not in KERNEL_DTYPES or not (tensor.is_cpu or tensor.is_cuda):
        return "torch"
    if forced == "triton":
        if not is_on_gpu(tensor) and os.environ.get("TRITON_INTERPRET") != "1":
            raise ValueError("the triton backend expects CUDA tensors (or TRITON_INTERPRET=1), got a CPU tensor")
        return "triton"
    if not is_on_gpu(tensor):
        return "native"
    return on_gpu if forced or on_gpu == "torch" else "guarded"


def is_on_gpu(tensor: torch.Tensor) -> bool:
    return tensor.is_cuda


def existing_device(name: torch.device | str) -> torch.device:
    """That device, with its index if it has one."""
    try:
        return torch.empty(0, device=name).device
    except (RuntimeError, AssertionError) as error:  # CPU-only builds of torch assert
        raise ValueError(f"expected a device of this machine, such as cpu or cuda, got {str(name)!r}") from error


@functools.cache
def kernels(name: str) -> ModuleType:
    """A module of ``cassi_fast_kernels``, which holds the compiled modules and the Triton kernels."""
    try:
        return importlib.import_module(f"cassi_fast_kernels.{name}")
    except ImportError as error:
        raise ImportError(
            f"cassi_fast cannot load its kernels ({error}). Run `pip install .` in its source folder."
        ) from error


@functools.cache
def instruction_sets() -> tuple[str, ...]:
    """The instruction sets that this processor runs, fastest first."""
    return tuple(kernels("_cpu_baseline").instruction_sets())


@contextmanager
def instruction_set(name: str) -> Iterator[None]:
    """Run this thread's native CPU kernels with one of ``instruction_sets()``."""
    if name not in instruction_sets():
        raise ValueError(f"expected one of this processor's instruction sets {instruction_sets()}, got {name!r}")
    previous, _selection.instruction_set = _selection.instruction_set, name
    try:
        yield
    finally:
        _selection.instruction_set = previous


def cpu_kernels() -> ModuleType:
    """The compiled CPU module for the instruction set in use."""
    return kernels(f"_cpu_{_selection.instruction_set or instruction_sets()[0]}")


def is_transformed() -> bool:
    """Whether something is at work that has to see PyTorch's own operators.

    That is ``torch.func``, forward-mode differentiation, a trace, an export (also to ONNX) or a count of FLOPs.
    """
    if torch._C._are_functorch_transforms_active() or torch.autograd.forward_ad._current_level >= 0:
        return True
    return torch.jit.is_tracing() or torch.compiler.is_exporting() or _is_counted()


def _is_counted() -> bool:
    if torch.compiler.is_dynamo_compiling() or not torch._C._len_torch_dispatch_stack():
        return False
    return any(type(mode).__module__ == "torch.utils.flop_counter" for mode in _get_current_dispatch_mode_stack())
