"""base + Φᵀimage in one pass and into memory that the caller owns, for loops that need no gradients."""

from collections.abc import Sequence

import torch
from torch import Tensor

from cassi_fast.ops import backends
from cassi_fast.ops.physics import definitions, launch, stencil
from cassi_fast.ops.physics.registration import DISPERSION, STENCIL, define


def _launch(
    base: Tensor, image: Tensor, mask: Tensor, out: Tensor, offsets: list[float], vertical: bool, backend: str
) -> None:
    kernels, context = launch.kernels_for(backend, base, len(offsets))
    kernels.spread(out, mask, image, base, None, None, None, 1, offsets, vertical, context)


def _launch_stencil(
    base: Tensor, image: Tensor, mask: Tensor, out: Tensor, table: Tensor, height: int, backend: str
) -> None:
    kernels, context = launch.kernels_for(backend, base, table.shape[0])
    kernels.gather(out, mask, image.contiguous(), base, table, height, context)


_OPERANDS = "Tensor base, Tensor image, Tensor mask, Tensor(a!) out"
define("back_project", f"({_OPERANDS}, {DISPERSION}) -> ()", _launch, lambda *call: None)
define("back_project_stencil", f"({_OPERANDS}, {STENCIL}) -> ()", _launch_stencil, lambda *call: None)


def back_project(
    base: Tensor, image: Tensor, mask: Tensor, offsets: Sequence[float], vertical: bool, *, out: Tensor
) -> Tensor:
    """Operands are float32 and batched, as in ``definitions``. ``out`` is contiguous and apart from ``base``."""
    backend = backends.choose(base, on_gpu="native")
    if backend == "torch" or backends.is_transformed():
        return torch.add(base, definitions.adjoint(image, mask, offsets, vertical), out=out)
    torch.ops.cassi_fast.back_project.default(base, image, mask, out, offsets, vertical, backend)
    return out


def back_project_stencil(base: Tensor, image: Tensor, mask: Tensor, taps: stencil.Stencil, *, out: Tensor) -> Tensor:
    """The same for a camera with optics."""
    backend, table = backends.choose(base, on_gpu="native"), taps.table_for(base)
    if backend == "torch" or backends.is_transformed():
        return torch.add(base, stencil.gather(image, mask, table, taps.height, base.shape[2:]), out=out)
    torch.ops.cassi_fast.back_project_stencil.default(base, image, mask, out, table, taps.height, backend)
    return out
