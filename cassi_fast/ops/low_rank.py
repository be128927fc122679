"""The measurement of a cube from its factors on a CPU, without the cube's trip through memory. No gradient flows."""

import torch
from torch import Tensor

from . import backends


def _new_frames(spectra: Tensor, images: Tensor, mask: Tensor, step: int) -> Tensor:
    return images.new_empty(images.shape[0], images.shape[2], images.shape[3] + step * (spectra.shape[2] - 1))


def _launch(spectra: Tensor, images: Tensor, mask: Tensor, step: int) -> Tensor:
    frames = _new_frames(spectra, images, mask, step)
    rows = [tensor if tensor.stride(-1) == 1 else tensor.contiguous() for tensor in (images, mask)]
    backends.cpu_kernels().measure_factors(spectra, *rows, frames, step, torch.get_num_threads())
    return frames


backends.LIBRARY.define("measure_factors(Tensor spectra, Tensor images, Tensor mask, int step) -> Tensor")
backends.LIBRARY.impl("measure_factors", _launch, "CPU")
torch.library.register_fake("cassi_fast::measure_factors", _new_frames, lib=backends.LIBRARY)


def can_measure(*tensors: Tensor) -> bool:
    """Whether `measure_factors` takes these."""
    is_native = backends.choose(tensors[0]) == "native" and not backends.is_transformed()
    needs_gradient = torch.is_grad_enabled() and any(tensor.requires_grad for tensor in tensors)
    return is_native and not needs_gradient and all(tensor.dtype is torch.float32 for tensor in tensors)


def measure_factors(spectra: Tensor, images: Tensor, mask: Tensor, step: int) -> Tensor:
    """The sum over the bands l of mask · Σₖ spectra[k, l] images[k], moved right by l · ``step`` pixels.

    ``spectra`` is (B, k, L), ``images`` (B, k, H, W) and ``mask`` (B, H, W).
    """
    return torch.ops.cassi_fast.measure_factors.default(spectra, images, mask, step)
