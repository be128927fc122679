"""Cameras as users bring them."""

import math
from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from numpy.random import Generator
from torch import Tensor

from cassi_fast.physics.dispersion import band_offsets, normalised
from cassi_fast.physics.side_camera import SideCamera
from cassi_fast.training import synthetic
from cassi_fast.training.scenes import random_window
from cassi_fast.training.synthetic import log_uniform
from cassi_fast.training.varied.scenes import Size, blurred

LONGEST_DISPERSION = 150  # pixels; a crop has to be about as wide


def random_bands(random: Generator) -> int:
    ranges = {(3, 7): 0.02, (8, 16): 0.24, (17, 30): 0.3, (31, 31): 0.22, (32, 48): 0.15, (49, 120): 0.07}
    low, high = list(ranges)[random.choice(len(ranges), p=list(ranges.values()))]
    return int(random.integers(low, high + 1))


def random_offsets(bands: int, random: Generator) -> tuple[float, ...]:
    """Even steps, whole or not, or a prism's, which grow towards the blue."""
    kind, longest = random.random(), LONGEST_DISPERSION / bands
    if kind < 0.72:
        step = min(int(random.choice((1, 2, 3), p=(0.45, 0.45, 0.1))), int(longest))
        offsets = np.array(band_offsets(bands, step))
    else:
        wavelengths = np.linspace(1, random.uniform(1.01, 1.9), bands)
        curve = (1 - wavelengths**-2) / (1 - wavelengths[-1] ** -2)
        offsets = curve * (bands - 1) * min(random.uniform(0.8, 2.6), longest)
    return normalised(offsets * random.choice((1, -1), p=(0.88, 0.12)))


def window_of(mask: Tensor, size: Size, random: Generator) -> Tensor:
    """A random part of a mask (1 or L, H, W), which is repeated if it is too small."""
    repeats = [math.ceil(part / whole) for part, whole in zip(size, mask.shape[1:], strict=True)]
    mask = mask.tile(repeats) if max(repeats) > 1 else mask
    return mask[random_window(mask.shape, size, random)]


def measured_mask(masks: Sequence[Tensor], size: Size, random: Generator) -> Tensor:
    window = window_of(masks[int(random.integers(len(masks)))], size, random)
    return window.flip([axis for axis in (1, 2) if random.random() < 0.5])


def random_mask(size: Size, kind: float, random: Generator) -> Tensor:
    """(1, H, W). ``kind`` from 0 to 1 chooses among fine and binary, sparse, coarse, and all the others."""
    if kind > 0.45:
        return torch.from_numpy(synthetic.aperture(size, random))[None]
    is_sparse, is_coarse = 0.25 < kind <= 0.37, kind > 0.37
    share = log_uniform(random, 0.04, 0.3) if is_sparse else random.choice((0.5, random.uniform(0.3, 0.75)))
    pitch = random.integers(3, 6) if is_coarse else 1
    elements = random.random(size) < share
    mask = torch.from_numpy(elements[np.ix_(*((np.arange(n) + random.integers(pitch)) // pitch for n in size))])
    return blurred(mask[None].float(), random.uniform(0.3, 1)) if random.random() < 0.15 else mask[None].float()


def per_band_mask(bands: int, size: Size, kind: float, random: Generator) -> Tensor:
    """(L, H, W): one pattern that a second prism has sheared, or colour filters."""
    if random.random() < 0.5:
        return random_mask((bands * size[0], size[1]), 0.45 * kind, random).view(bands, *size)
    wide = random_mask((size[0], size[1] + bands - 1), kind, random)[0]
    return wide.unfold(1, size[1], 1).transpose(0, 1).contiguous()


def random_response(bands: int, random: Generator) -> Tensor:
    """(L, 1, 1): a sensor's sensitivity times a lamp's spectrum."""
    gains = synthetic.Spectra(bands).tint(random, 0.6) * np.exp(random.normal(0, 0.3 * random.random() ** 2, bands))
    return torch.from_numpy(gains / gains.max()).float()[:, None, None]


def random_optics(offsets: Sequence[float], random: Generator) -> dict[str, Any]:
    """Keywords of `CASSI`, as a calibration finds them."""
    optics = {
        "blur": random.uniform(0.3, 0.9) * random.uniform(0.8, 1.2, 2),
        "tilt": random.normal(0, 0.7),
        "band_width": max(offsets) / len(offsets) * random.uniform(0.5, 1.1),
        "cut": True,
    }
    shares = 0.7, 0.3, 0.5, 0.2
    return {name: value for (name, value), share in zip(optics.items(), shares, strict=True) if random.random() < share}


def random_side_camera(bands: int, random: Generator) -> SideCamera:
    position = np.linspace(0, 1, bands)
    if random.random() < 0.25:
        centres, widths = random.uniform(0.3, 0.7, (1, 1)), np.full((1, 1), log_uniform(random, 0.3, 3))
    else:
        centres = random.normal([[0.78], [0.47], [0.15]], 0.06)
        widths = random.uniform(0.08, 0.2, (3, 1))
    response = np.exp(-0.5 * ((position - centres) / widths) ** 2) + 0.08 * random.random() ** 3
    return SideCamera(response / response.sum(1, keepdims=True))
