"""Differentiable forms of the scores in `cassi_fast.metrics`. Each is 0 for equal cubes, and computes in float32."""

import math

import torch
from torch import Tensor, nn

from cassi_fast.ops.similarity import SSIM_WINDOW, check_window_fits, spectral_angles, structural_similarity

BLACK = 1e-6  # an angle's gradient grows as the spectrum gets darker, so a shorter one counts as black


class SSIMLoss(nn.Module):
    """1 − `cassi_fast.metrics.ssim`, averaged over the batch, for cubes whose values reach about ``peak``.

    >>> truth = torch.rand(2, 8, 16, 16)
    >>> bool(SSIMLoss()(0.9 * truth, truth) < SSIMLoss()(0.5 * truth, truth))
    True
    """

    def __init__(self, peak: float = 1.0) -> None:
        super().__init__()
        if not 0 < peak < math.inf:
            raise ValueError(f"expected a positive peak, got {peak}")
        self.peak = peak

    def forward(self, estimate: Tensor, truth: Tensor) -> Tensor:
        x, t = _checked(estimate, truth)
        check_window_fits(x, SSIM_WINDOW)
        return 1 - structural_similarity(x, t, self.peak).mean()


class SAMLoss(nn.Module):
    """`cassi_fast.metrics.sam` in radians, averaged over the batch. Spectra shorter than 1e-6 count as black.

    >>> truth = torch.rand(2, 8, 16, 16)
    >>> float(SAMLoss()(2 * truth, truth))
    0.0
    """

    def forward(self, estimate: Tensor, truth: Tensor) -> Tensor:
        angles, lit = spectral_angles(*_checked(estimate, truth), BLACK)
        return (angles.sum((-2, -1)) / lit.sum((-2, -1)).clamp(min=1)).mean()


def _checked(estimate: Tensor, truth: Tensor) -> tuple[Tensor, Tensor]:
    if not (isinstance(estimate, Tensor) and isinstance(truth, Tensor)):
        raise TypeError(f"expected two tensors, got {type(estimate).__name__} and {type(truth).__name__}")
    if estimate.shape != truth.shape or estimate.ndim not in (3, 4) or not estimate.numel():
        raise ValueError(
            f"expected two cubes or batches of one shape, got {tuple(estimate.shape)} and {tuple(truth.shape)}"
        )
    dtype = torch.float64 if torch.float64 in (estimate.dtype, truth.dtype) else torch.float32
    return estimate.to(dtype), truth.to(dtype)
