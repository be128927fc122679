"""The noise of a view, from what the present estimate leaves unexplained."""

import torch
from torch import Tensor, nn

from .views import TINY, mean_of

STATISTICS, HIDDEN = 9, 48


class NoiseEstimator(nn.Sequential):
    """Gives each pixel's variance: shot noise, read noise, and a share of the doubt about its prediction."""

    def __init__(self, context: int) -> None:
        last = nn.Linear(HIDDEN, 3)
        with torch.no_grad():
            last.weight.zero_()
            last.bias.copy_(torch.tensor([-1.0, -2.0, -2.5]))
        super().__init__(nn.Linear(STATISTICS + context, HIDDEN), nn.SiLU(), last)

    def variance(
        self, y: Tensor, valid: Tensor, residual: Tensor, doubt: Tensor, context: Tensor
    ) -> tuple[Tensor, Tensor]:
        """Images are (B, H, W). Also returns a number near ±1 for the noise's share of the light, (B, 1)."""
        with torch.no_grad():
            level = (mean_of(y.abs()) / mean_of(valid).clamp_min(TINY)).clamp_min(1e-6)[:, None, None]
            light = ((y - residual) / level).clamp_min_(0)
            powers = _powers(y / level, valid, residual / level, light + 0.1)
            usual, contrast = powers[:, :1], mean_of(light * light).add_(0.1).log_()[:, None]
            statistics = torch.cat([usual / 4 + 1.5, powers[:, 1:] - usual, contrast], 1)
        shares = (2 * self(torch.cat([statistics, context], 1))).clamp(-16, 6).exp()
        shot, read, doubted = shares[..., None, None].unbind(1)
        power = usual.exp()[..., None]
        variance = torch.addcmul(read * (power * level * level), shot * (power * level * level), light)
        return torch.addcmul(variance, doubted + 1e-4, doubt), ((shot + read) * power + 1e-7).log()[:, 0] / 4 + 2


def _powers(y: Tensor, valid: Tensor, residual: Tensor, light: Tensor) -> Tensor:
    """(B, 8): the logarithms of the usual and of the mean power of the residual, its slopes, and the frame's grain.

    Noise is the same in every direction, and is there in smooth places too; unresolved detail is neither.
    """
    whole = valid * valid.roll(1, 1)
    whole = whole * whole.roll(1, 2)
    across = y - y.roll(1, 1)
    images = [residual, residual - residual.roll(1, 1), residual - residual.roll(1, 2), across - across.roll(1, 2)]
    sizes = torch.stack(images, 1).abs_().mul_((whole * light.rsqrt())[:, None])
    share = mean_of(whole).clamp_min(TINY)[:, None]
    mean = sizes.square().mean((2, 3)) / share
    usual = (sizes.sqrt_().mean((2, 3)) / share) ** 4
    return torch.cat([usual, mean], 1).add_(1e-9).log_()
