"""The noise of a view, from what the present estimate leaves unexplained."""

import torch
from torch import Tensor, nn
from torch.nn.functional import avg_pool2d, interpolate, pad

from .views import TINY, level_of, mean_of

POWERS, HIDDEN = 8, 48
LIMIT = 2.5  # of what the layers are told: a frame unlike any that they know must not drive them wild
CELL = 8, 16  # pixels; the noise is judged over 3 × 3 of them, since a rig's faults grow with the light


class NoiseEstimator(nn.Module):
    """Gives each pixel's variance: shot noise, read noise, and shares of its doubt and of the light that it lacks.

    A pixel that is too dark may be dead. One that is too bright may show a star, and is believed.
    """

    def __init__(self, context: int) -> None:
        super().__init__()
        self.whole = nn.Sequential(nn.Linear(POWERS + 1 + context, HIDDEN), nn.SiLU(), nn.Linear(HIDDEN, 4))
        self.local = nn.Sequential(nn.Linear(2 * POWERS + 2 + context, HIDDEN), nn.SiLU(), nn.Linear(HIDDEN, 4))
        with torch.no_grad():
            for weight in *self.whole[2].parameters(), *self.local[2].parameters():
                weight.zero_()
            self.whole.get_parameter("2.bias").copy_(torch.tensor([-1.0, -2.0, -2.5, -2.5]))

    def forward(
        self, y: Tensor, valid: Tensor, residual: Tensor, doubt: Tensor, context: Tensor
    ) -> tuple[Tensor, Tensor]:
        """Images are (B, H, W). Also returns a number near ±1 for the noise's share of the light, (B, 1)."""
        with torch.no_grad():
            level = level_of(y, valid).clamp_min(1e-6)[:, None, None]
            light = ((y - residual) / level).clamp_min_(0)
            cells = _cells(y / level, valid, residual / level, light)
            overall = cells.mean((2, 3), keepdim=True)
            powers, nearby = (_powers(sums) for sums in (overall, avg_pool2d(cells, 3, 1, 1) + 0.01 * overall))
            usual, contrast = powers[..., :1], mean_of(light * light).add_(0.1).log_()[:, None, None, None]
            statistics = torch.cat([usual / 4 + 1.5, powers[..., 1:POWERS] - usual, contrast], 3)
            statistics, differences = (part.clamp_(-3 * LIMIT, 3 * LIMIT) for part in (statistics, nearby - powers))
        statistics = torch.cat([statistics, context[:, None, None]], 3)
        local = self.local(torch.cat([differences, statistics.expand(*nearby.shape[:3], -1)], 3))
        shares = (2 * self.whole(statistics) + 4 * local).clamp(-16, 6).exp().permute(0, 3, 1, 2)
        shot, read, doubted, outlying = interpolate(shares, y.shape[1:], mode="bilinear").unbind(1)
        power = usual.exp()[..., 0]
        variance = torch.addcmul(read, shot, light) * (power * level * level)
        variance = torch.addcmul(variance, outlying, residual.detach().clamp_max(0).square())
        noise = (shares[:, :2].sum(1) * power + 1e-7).log().mean((1, 2))
        return torch.addcmul(variance, doubted + 1e-4, doubt), (noise[:, None] / 4 + 2).clamp(-LIMIT, LIMIT)


def _cells(y: Tensor, valid: Tensor, residual: Tensor, light: Tensor) -> Tensor:
    """Each cell's sums of the roots and the squares of the residual, its slopes and the frame's grain; of the light;
    and of the pixels that count.

    Noise is the same in every direction, and is there in smooth places too; unresolved detail is neither.
    """
    whole = valid * valid.roll(1, 1)
    whole = whole * whole.roll(1, 2)
    across = y - y.roll(1, 1)
    images = [residual, residual - residual.roll(1, 1), residual - residual.roll(1, 2), across - across.roll(1, 2)]
    sizes = torch.stack(images, 1).abs_().mul_((whole * (light + 0.1).rsqrt_())[:, None])
    parts = sizes.sqrt(), sizes.square_(), torch.stack([light * whole, whole], 1)
    return torch.cat([_summed(part) for part in parts], 1)


def _summed(planes: Tensor) -> Tensor:
    for axis, size in zip((2, 3), CELL, strict=True):
        count = -(-planes.shape[axis] // size)
        margin = (0, 0) * (3 - axis) + (0, count * size - planes.shape[axis])
        planes = (pad(planes, margin) if margin[-1] else planes).unflatten(axis, (count, size)).sum(axis + 1)
    return planes


def _powers(sums: Tensor) -> Tensor:
    """(B, h, w, POWERS + 1): the logarithms of the usual and of the mean powers, and of the light."""
    roots, squares, light = (sums[:, :-1] / sums[:, -1:].clamp_min(TINY)).split(POWERS // 2, 1)
    return torch.cat([roots**4, squares, light + 0.03], 1).add_(1e-9).log_().permute(0, 2, 3, 1)
