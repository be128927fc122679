"""A matrix times the spectrum of each pixel, into contiguous cubes that the caller owns. No gradient flows."""

from typing import Any

import torch
from torch import Tensor

from . import backends


def _launch(matrix: Tensor, planes: Tensor, out: Tensor, estimate: Tensor | None, momentum: float) -> None:
    backends.cpu_kernels().mix_bands(matrix, planes, out, estimate, momentum, torch.get_num_threads())


backends.LIBRARY.define(
    "mix_bands(Tensor matrix, Tensor planes, Tensor(a!) out, Tensor(b!)? estimate, float momentum) -> ()"
)
backends.LIBRARY.impl("mix_bands", _launch, "CPU")
torch.library.register_fake("cassi_fast::mix_bands", lambda *call: None, lib=backends.LIBRARY)


def is_native(planes: Tensor) -> bool:
    """On a GPU, cuBLAS does the product."""
    has_kernel = backends.choose(planes, on_gpu="torch") == "native" and not backends.is_transformed()
    return has_kernel and planes.dtype == torch.float32


def _rows(cube: Tensor) -> Tensor:
    return cube.view(len(cube), -1)


def mix(matrix: Tensor, planes: Tensor, *, out: Tensor) -> Tensor:
    """``matrix`` (M, K) times ``planes`` (K, H, W)."""
    if is_native(planes):
        torch.ops.cassi_fast.mix_bands.default(matrix, _rows(planes), _rows(out), None, 0.0)
    else:
        torch.mm(matrix, _rows(planes), out=_rows(out))
    return out


def mix_and_extrapolate(matrix: Tensor, planes: Tensor, momentum: float, *, estimate: Tensor, ahead: Tensor) -> None:
    """Replaces ``estimate`` with the positive part of `mix`; ``ahead`` lies beyond it by momentum times the change."""
    if is_native(planes):
        torch.ops.cassi_fast.mix_bands.default(matrix, _rows(planes), _rows(ahead), _rows(estimate), momentum)
    else:
        positive = mix(matrix, planes, out=torch.empty_like(estimate)).clamp_min_(0)
        torch.lerp(estimate, positive, 1 + momentum, out=ahead)
        estimate.copy_(positive)


def _define(name: str, arguments: str) -> Any:
    def launch(*call: Any) -> None:
        getattr(backends.cpu_kernels(), name)(*call, torch.get_num_threads())

    backends.LIBRARY.define(f"{name}({arguments}) -> ()")
    backends.LIBRARY.impl(name, launch, "CPU")
    torch.library.register_fake(f"cassi_fast::{name}", lambda *call: None, lib=backends.LIBRARY)
    return getattr(torch.ops.cassi_fast, name).default


# Only for a CPU. csrc/cpu/solvers.h says what they compute.
measure_components = _define(
    "measure_components",
    "Tensor synthesis, Tensor analysis, Tensor components, Tensor mask, float[] offsets, float momentum, "
    "Tensor(a!) frame, Tensor(b!) latest, Tensor(c!) ahead",
)
back_project_components = _define(
    "back_project_components", "Tensor analysis, Tensor frame, Tensor mask, float[] offsets, Tensor(a!) components"
)
