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
    """The lens and the bands' widths blur the scene with the mask, which the camera knows only in part. The mask and
    the dispersion are a little off, and some light strays."""
    mask = actual = camera.mask[0]
    severity = 1.3 * random.random() ** 0.7
    for axis in (1, 2):
        side, share = int(random.choice((-1, 1))), 0.35 * severity * random.random()
        if random.random() < 0.3:  # a mask that was moved by part of a pixel is softer than the true one
            mask = mask.lerp(mask.roll(side, axis), share)
        else:
            actual = actual.lerp(actual.roll(side, axis), share)
    gain = torch.from_numpy(random.normal(0, 0.25 * severity * random.random(), (2, *mask.shape[1:]))).float()
    flaws = blurred(gain, random.uniform(0.4, 1.2))
    actual = actual * (1 + flaws[0] / 3).clamp_min(0)  # more of it could not be told from the scene's texture
    y = camera.with_mask(actual[None])(truth)[None]
    # What the mask's image is like, and where it lands, changes along the spectrum.
    along = 1 if camera.axis == "height" else 2
    slopes = [(actual.roll(1, axis) - actual.roll(-1, axis)) / 2 for axis in (1, 2)]
    for change in *slopes, blurred(actual, 0.8) - actual, 2 * flaws[1] * actual:
        first, last = random.normal(0, 0.35 * severity, 2)
        y += camera.with_mask(change[None])(truth * torch.linspace(first, last, camera.bands)[:, None, None])
    if random.random() < 0.5:
        y += severity * _beyond_the_bands(truth, camera.with_mask(actual[None]), along, random)
    if random.random() < 0.75:
        sigma, smear = random.uniform(0.3, 0.5 + 0.5 * severity), 0.5 * min(2 * random.random(), 1)
        y, seen = (_smeared(blurred(image, sigma), smear, along) for image in (y, mask))
        mask = mask.lerp(seen, max(1 - severity * random.random(), 0))
    stray = F.interpolate(F.adaptive_avg_pool2d(y, (2, 5))[None], y.shape[1:], mode="bilinear")[0]
    y = y.lerp(stray, 0.15 * severity * random.random())
    gains = torch.from_numpy(random.normal(0, 0.05 * severity * random.random(), y.shape)).float()
    flaws = random.random(y.shape) < 0.01 * random.random() ** 2  # dust, and pixels not bad enough to be found
    gains += torch.from_numpy(flaws * random.normal(0, 0.4 * severity, y.shape)).float()
    pedestal = random.normal(0, 0.003) if random.random() < 0.8 else random.uniform(-0.03, 0.02)
    return Frame((y * (1 + blurred(gains, random.uniform(0.2, 0.7))) + pedestal * y.max())[0], mask)


def _beyond_the_bands(truth: Tensor, camera: CASSI, along: int, random: Generator) -> Tensor:
    """No filter ends sharply, so the light of one of the outermost bands goes on for a few pixels."""
    offsets = torch.tensor(camera.offsets)
    side = int(random.choice((1, 1, -1)))
    last = camera(truth * (torch.arange(camera.bands) == (side * offsets).argmax())[:, None, None])[None]
    reach = int(random.integers(2, 9))
    return torch.stack([(1 - shift / reach) / 2 * last.roll(side * shift, along) for shift in range(1, reach)]).sum(0)


def _smeared(images: Tensor, share: float, axis: int) -> Tensor:
    return images.lerp((images.roll(1, axis) + images.roll(-1, axis)) / 2, share)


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


def through_other_pixels(image: Tensor, photons: float, random: Generator) -> Tensor:
    """A side camera's noisy image (C, H, W), after it has been resampled to the scene's pixels."""
    scale = random.uniform(0.45, 1.1)
    size = [round(scale * part) for part in image.shape[1:]]
    own = F.interpolate(image[None], size, mode="bicubic", antialias=scale < 0.7)
    return F.interpolate(noisy(own, photons, random), image.shape[1:], mode="bicubic")[0]


def with_dead_pixels(y: Tensor, random: Generator) -> Tensor:
    """Many look too much like the scene's detail to be found beforehand."""
    return y * torch.from_numpy(random.random(y.shape) > log_uniform(random, 5e-4, 0.01))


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
