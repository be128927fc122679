"""The only part that knows the cameras: it turns a belief and the views into the most likely components."""

from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor, nn

from cassi_fast.ops.fused import fused, steps

from .basis import mixed, refitted
from .belief import BOOST, LEVELS, Belief
from .config import AnyCamConfig
from .noise import NoiseEstimator
from .solving import conjugate_gradients
from .views import TINY, Shot, SideImage, Whitener, mean_of

REACH = 6  # times its variance; one pixel in ten thousand wants to move half as far


class Estimate(NamedTuple):
    components: Tensor  # (B, K, H, W)
    pull: Tensor  # the same: the gradient of the frames' log-likelihood at the belief's mean
    moved: Tensor  # (B, 1, H, W): the squared distance from that mean
    basis: Tensor  # (B, L, K)
    noise: Tensor  # (B, 2): of the coded frames and of the side images


class DataStep(nn.Module):
    def __init__(self, config: AnyCamConfig, context: int) -> None:
        super().__init__()
        components, self.side_pull = config.components, config.side_pull
        self.noise, self.side_noise = NoiseEstimator(context), NoiseEstimator(context)
        self.whitening = nn.Linear(context, 1 + (1 + LEVELS) * components)
        shares = -1.5 * torch.arange(1.0, components + 1).log()
        with torch.no_grad():
            self.whitening.weight.zero_()
            self.whitening.bias.copy_(torch.cat([torch.tensor([-3.5]), shares.repeat(1 + LEVELS)]) / BOOST)

    def forward(
        self,
        belief: Belief,
        basis: Tensor,
        shots: Sequence[Shot],
        sides: Sequence[SideImage],
        context: Tensor,
        iterations: int,
        *,
        refits: bool,
    ) -> Estimate:
        trace, side_noise, side_pulls = belief.trace, context.new_zeros(len(context), 1), []
        for side in sides:
            belief, side_pull, side_noise = self._given_side(belief, side, basis, context)
            side_pulls += [side_pull] * self.side_pull

        cube = mixed(belief.mean, basis)
        residuals = [(shot.y - shot.measure(cube)) * shot.valid for shot in shots]
        del cube
        weighed = [self._weighed(*pair, belief, context) for pair in zip(shots, residuals, strict=True)]
        whiteners, variances, noises = zip(*weighed, strict=True)
        if refits and basis.shape[1] > basis.shape[2]:
            basis, explained = refitted(basis, belief, residuals, whiteners)
            residuals = [residual - part for residual, part in zip(residuals, explained, strict=True)]
        reach = REACH * trace + 1e-6
        components, pull, moved = conjugate_gradients(belief, basis, residuals, variances, whiteners, iterations, reach)
        if sides:
            moved = moved + (trace - belief.trace).clamp_min(0)
        noise = torch.cat([torch.stack(noises).mean(0), side_noise], 1)
        return Estimate(components, sum(side_pulls, pull), moved, basis, noise)

    def _weighed(
        self, shot: Shot, residual: Tensor, belief: Belief, context: Tensor
    ) -> tuple[Whitener, Tensor, Tensor]:
        doubt = shot.measure(_product(shot.cover, belief.trace)).clamp_min(0)
        variance, noise = self.noise(shot.y, shot.valid, residual, doubt, context)
        weights = shot.valid * (doubt + variance + TINY).rsqrt()
        stakes = shot.valid * doubt.detach().sqrt()  # one filter serves the whole frame, so let it suit what matters
        resolved = (mean_of(stakes * doubt * weights * weights) / mean_of(stakes).clamp_min(TINY))[:, None]
        logarithms = BOOST * self.whitening(context)
        floor = logarithms[:, :1].exp() + 0.5 * (1 - resolved) / (resolved + 0.01)
        gains = shot.whitening(logarithms[:, 1:].softmax(1).unflatten(1, (1 + LEVELS, -1)), floor[..., None])
        return Whitener(shot, weights, gains), variance, noise

    def _given_side(
        self, belief: Belief, side: SideImage, basis: Tensor, context: Tensor
    ) -> tuple[Belief, Tensor, Tensor]:
        """Kalman's update of each pixel on its own, by one channel after another; the image's pull; and its noise."""
        responses = side.response @ basis
        residual = (side.y - mixed(belief.mean, responses)) * side.valid
        doubt = belief.trace * responses.square().sum(2)[..., None, None]
        y, valid, residual, doubt = (image.flatten(1, 2) for image in (side.y, side.valid, residual, doubt))
        variances, noise = self.side_noise(y, valid, residual, doubt, context)
        pull = mixed((residual / (0.25 * doubt + variances + TINY)).view_as(side.y), responses.mT.contiguous())
        channels = (image.split(1, 1) for image in (side.y, side.valid, variances.view_as(side.y), responses))
        for channel in zip(*channels, strict=True):
            mean, certainty, trace = _observed(belief, *channel)
            certainties = *belief.covariance.certainties, certainty
            belief = Belief(mean, belief.covariance._replace(certainties=certainties), trace)
        return belief, pull, noise


@fused
def _product(planes: Tensor, plane: Tensor) -> Tensor:
    return planes * plane


@fused
def _observed(
    belief: Belief, y: Tensor, valid: Tensor, variance: Tensor, response: Tensor
) -> tuple[Tensor, Tensor, Tensor]:
    mean, covariance, trace = belief
    gain = steps.convolve(covariance.spreads, covariance.profiles * response.mT)
    for u in covariance.doubts:
        gain = gain + u * steps.convolve(u, response)
    for v in covariance.certainties:
        gain = gain - v * steps.convolve(v, response)
    weight = valid * steps.rsqrt(steps.relu(steps.convolve(gain, response)) + variance + TINY)
    certainty = gain * weight
    mean = mean + certainty * (weight * (y - steps.convolve(mean, response)))
    return mean, certainty, steps.relu(trace - steps.channel_dot(certainty, certainty))
