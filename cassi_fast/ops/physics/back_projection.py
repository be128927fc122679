"""base + Φᵀimage in one pass and into memory that the caller owns, for loops that need no gradients."""

from collections.abc import Sequence

import torch
from torch import Tensor

from cassi_fast.ops import backends
from cassi_fast.ops.physics import definitions, launch


def _launch(
    base: Tensor, image: Tensor, mask: Tensor, out: Tensor, offsets: list[float], vertical: bool, backend: str
) -> None:
    kernels, context = launch.kernels_for(backend, base, len(offsets))
    kernels.spread(out, mask, image, base, None, None, None, 1, offsets, vertical, context)


backends.LIBRARY.define(
    "back_project(Tensor base, Tensor image, Tensor mask, Tensor(a!) out, float[] offsets, bool vertical, str backend)"
    " -> ()"
)
backends.LIBRARY.impl("back_project", _launch, "CompositeExplicitAutograd")
torch.library.register_fake("cassi_fast::back_project", lambda *call: None, lib=backends.LIBRARY)


def back_project(
    base: Tensor, image: Tensor, mask: Tensor, offsets: Sequence[float], vertical: bool, *, out: Tensor
) -> Tensor:
    """Operands are float32 and batched, as in ``definitions``. ``out`` is contiguous and apart from ``base``."""
    backend = backends.choose(base, on_gpu="native")
    if backend == "torch" or backends.is_transformed():
        return torch.add(base, definitions.adjoint(image, mask, offsets, vertical), out=out)
    torch.ops.cassi_fast.back_project.default(base, image, mask, out, offsets, vertical, backend)
    return out
