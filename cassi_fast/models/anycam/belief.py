"""What the denoiser tells the data step: a Gaussian over the components (B, K, H, W) of the scene."""

from typing import NamedTuple

import torch
from torch import Tensor, nn

from cassi_fast.ops.fused import fused, steps

LEVELS = 3  # errors are correlated over up to 2 ** LEVELS pixels
SPREADS = 2
DARK = 0.03  # of the scene's mean light; a pixel's hue fades below it
TENT_ENERGY = 0.45  # about the variance that a level with a variance of 1 gives a pixel
BOOST = 4  # logarithms are stored divided by this, so that they learn as fast as the other weights


def tents(channels: int) -> Tensor:
    """The windows with which `steps.grow` interpolates linearly."""
    line = torch.tensor([1.0, 3, 3, 1]) / 4
    return torch.outer(line, line).repeat(channels, 1, 1, 1)


class Covariance(NamedTuple):
    """Errors of single pixels, along single spectra, and smooth ones."""

    spreads: Tensor  # (B, SPREADS, H, W): the variances of slow and of fast components,
    profiles: Tensor  # (B, K, SPREADS): and each component's part in them
    doubts: tuple[Tensor, ...]  # each u adds u uᵀ at its pixel,
    certainties: tuple[Tensor, ...]  # and each v takes v vᵀ away
    broad: Tensor  # (B, 1, H, W): the size of the smooth errors,
    pyramid: tuple[Tensor, ...]  # (B, K + 1) for each level: and their variances, the last along the first doubt
    tent: Tensor  # the window that leads from one level to the next

    def times(self, g: Tensor) -> Tensor:
        along = [steps.channel_dot(u, g) for u in self.doubts]
        smooth = self._smoothed(steps.concat(self.broad * g, along[0]), self.pyramid)
        along[0] = along[0] + smooth[:, -1:]
        product = steps.convolve(self.spreads, self.profiles) * g + self.broad * smooth[:, :-1]
        for u, amount in zip(self.doubts, along, strict=True):
            product = product + u * amount
        for v in self.certainties:
            product = product - v * steps.channel_dot(v, g)
        return product

    def _smoothed(self, image: Tensor, pyramid: tuple[Tensor, ...]) -> Tensor:
        coarse = steps.shrink(image, self.tent)
        own = steps.convolve(coarse, pyramid[0])
        return steps.grow(own + self._smoothed(coarse, pyramid[1:]) if pyramid[1:] else own, self.tent)


class Belief(NamedTuple):
    mean: Tensor
    covariance: Covariance
    trace: Tensor  # (B, 1, H, W): the variance of a pixel's components together


class Doubts(NamedTuple):
    """A covariance as the denoiser gives it, in maps alone."""

    sizes: Tensor  # (B, SPREADS + 1, H, W): standard deviations, the last of the smooth errors
    directions: tuple[Tensor, ...]
    energy: Tensor  # (B, 1, H, W): of the directions together


class Profiles(nn.Linear):
    """Shares `Doubts` out among the components and the levels, as suits the camera and the stage."""

    tent: Tensor

    def __init__(self, components: int, context: int) -> None:
        super().__init__(context, SPREADS * components + LEVELS * (components + 1))
        k = torch.arange(1.0, components + 1)
        pyramid = [torch.cat([share * k**-1.5, torch.tensor([0.3])]) for share in (0.05, 0.1, 0.1)]
        with torch.no_grad():
            self.weight.zero_()
            self.bias.copy_(torch.cat([0.1 * k**-3, 0.03 / k, *pyramid]).log() / BOOST)
        self.register_buffer("tent", tents(components + 1), persistent=False)

    def belief(self, mean: Tensor, doubts: Doubts, present: Tensor, context: Tensor) -> Belief:
        """``present`` (K) is 0 for components that the bands cannot resolve."""
        count = len(present)
        fine, coarse = (BOOST * self(context)).exp().split([SPREADS * count, LEVELS * (count + 1)], 1)
        profiles = (fine.unflatten(1, (SPREADS, count)) * present).mT.contiguous()
        pyramid = coarse.unflatten(1, (LEVELS, count + 1))
        totals = torch.cat([profiles.sum(1), TENT_ENERGY * (pyramid[..., :-1] * present).sum((1, 2))[:, None]], 1)
        spreads, broad, trace = _variances(doubts.sizes, totals[:, None], doubts.energy)
        covariance = Covariance(spreads, profiles, doubts.directions, (), broad, pyramid.unbind(1), self.tent)
        return Belief(mean, covariance, trace)


@fused
def _variances(sizes: Tensor, totals: Tensor, energy: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    variances = sizes * sizes
    return variances[:, :SPREADS], sizes[:, SPREADS:], steps.convolve(variances, totals) + energy
