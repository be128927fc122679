"""What a real rig makes of a scene, after its camera has been calibrated as well as it can be."""

from typing import NamedTuple

import torch
from numpy.random import Generator
from torch import Tensor
from torch.nn import functional as F

from cassi_fast.physics.camera import CASSI
from cassi_fast.training.synthetic import log_uniform
from cassi_fast.training.varied.scenes import blurred


class Frame(NamedTuple):
    y: Tensor
    mask: Tensor  # as the network is told


def miscalibrated(truth: Tensor, camera: CASSI, random: Generator) -> Frame:
    """The lens blurs the scene with the mask, the mask is a little off, and some light strays."""
    mask = actual = camera.mask[0]
    for axis in (1, 2):
        actual = actual.lerp(actual.roll(int(random.choice((-1, 1))), axis), 0.2 * random.random() ** 2)
    y = camera.with_mask(actual[None])(truth)[None]
    if random.random() < 0.7:
        sigma = random.uniform(0.35, 0.9)
        y, mask = blurred(y, sigma), blurred(mask, sigma * random.uniform(0.8, 1.1))
    stray = F.interpolate(F.adaptive_avg_pool2d(y, (2, 5))[None], y.shape[1:], mode="bilinear")[0]
    y = y.lerp(stray, 0.1 * random.random() ** 2)
    gains = torch.from_numpy(random.normal(1, 0.02 * random.random(), y.shape)).float()
    pedestal = random.normal(0, 0.002) if random.random() < 0.85 else random.uniform(-0.025, 0.02)
    return Frame((y * gains + pedestal * y.max())[0], mask)


def random_photons(random: Generator) -> float:
    """At the brightest pixel of a crop."""
    return log_uniform(random, 15, 400) if random.random() < 0.15 else log_uniform(random, 400, 30000)


def noisy(y: Tensor, photons: float, random: Generator) -> Tensor:
    gain = photons / max(float(y.max()), 1e-9)
    electrons = gain * y.numpy()
    counts = random.poisson(electrons.clip(0)) + electrons.clip(None, 0)
    if random.random() < 0.5:
        counts += random.normal(0, log_uniform(random, 0.05, 0.7) * photons**0.5, counts.shape)
    return torch.from_numpy(counts / gain).float()


def usable_pixels(y: Tensor, random: Generator) -> Tensor:
    """False at dead or saturated pixels, and beyond the sensor's edges."""
    kind = random.random()
    if kind < 0.55:
        return torch.from_numpy(random.random(y.shape) > log_uniform(random, 0.001, 0.15))
    if kind < 0.75:
        return y <= y.flatten()[::7].quantile(random.uniform(0.95, 1))
    valid = torch.zeros_like(y, dtype=torch.bool)
    top, bottom = random.integers(0, 3, 2)
    left, right = random.integers(0, y.shape[-1] // 8 + 1, 2)
    valid[..., top : y.shape[-2] - bottom, left : y.shape[-1] - right] = True
    return valid
