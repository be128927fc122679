"""Stretches scarce data: made-up scenes, and real ones given new spectra. Cubes are float32 arrays (L, H, W)."""

import functools
import warnings
from collections.abc import Sequence

import numpy as np
import torch
from numpy.random import Generator
from scipy.interpolate import make_interp_spline
from scipy.ndimage import gaussian_filter
from scipy.special import expit, softmax


def log_uniform(random: Generator, low: float, high: float) -> float:
    return float(low * (high / low) ** random.random())


def product(*matrices: np.ndarray) -> np.ndarray:
    """On torch's threads. NumPy's own would keep spinning afterwards, and slow the training step by a quarter."""
    return torch.linalg.multi_dot([torch.from_numpy(np.ascontiguousarray(m, np.float32)) for m in matrices]).numpy()


@functools.cache
def measured_reflectances(bands: int) -> np.ndarray:
    """The CIE 2017 colour evaluation samples and the ColorChecker, from 420 to 690 nm: (samples, bands)."""
    with warnings.catch_warnings(action="ignore"):
        import colour
        from colour.quality.cfi2017 import load_TCS_CIE2017

    samples = load_TCS_CIE2017(colour.SpectralShape(380, 780, 5)).to_sds()
    samples += colour.SDS_COLOURCHECKERS["ColorChecker N Ohta"].values()
    return np.array([np.interp(np.linspace(420, 690, bands), s.wavelengths, s.values) for s in samples])


class Spectra:
    """Random spectra with a peak of 1: stretches of measured reflectances, and smooth curves like those of dyes."""

    def __init__(self, bands: int) -> None:
        self.position = np.linspace(0, 1, bands)
        self._measured = measured_reflectances(64)

    def draw(self, random: Generator) -> np.ndarray:
        kind = random.random()
        if kind < 0.4:
            window = np.linspace(random.uniform(0, 12), random.uniform(48, 63), len(self.position))
            spectrum = np.interp(window, np.arange(64), random.choice(self._measured)) ** random.uniform(0.8, 1.8)
        elif kind < 0.85:
            spectrum = self._dye(random) + random.random() ** 3 * self._dye(random) + log_uniform(random, 0.01, 0.3)
        else:
            spectrum = self.tint(random, 0.1)
        return (spectrum / spectrum.max()).astype(np.float32)

    def tint(self, random: Generator, strength: float) -> np.ndarray:
        """A smooth gain around 1, as from a lamp or a detector."""
        orders = np.arange(1, 7)
        curve = random.normal(0, strength / orders**1.5) @ np.cos(np.pi * orders[:, None] * self.position)
        return np.exp(curve).astype(np.float32)

    def _dye(self, random: Generator) -> np.ndarray:
        """A pass band, either edge of which may lie outside the range."""
        centre, half_width = random.uniform(-0.1, 1.15), log_uniform(random, 0.05, 0.6)
        rise = expit((self.position - centre + half_width) / log_uniform(random, 0.025, 0.1))
        return rise * expit((centre + half_width - self.position) / log_uniform(random, 0.035, 0.14))


def recolour(cube: np.ndarray, spectra: Spectra, random: Generator) -> np.ndarray:
    """The edges, shading and texture of ``cube``, which may have any bands, with new spectra."""
    pixels = cube.reshape(len(cube), -1)
    if len(cube) > 3 and random.random() < 0.25:
        position = np.linspace(random.uniform(0, 0.2), random.uniform(0.6, 1), len(spectra.position))
        stretch = make_interp_spline(np.linspace(0, 1, len(cube)), np.eye(len(cube)), k=2)(position)
        result = product(stretch[:: random.choice((-1, 1))], pixels).clip(0)
        return (result * spectra.tint(random, 0.4)[:, None]).reshape(-1, *cube.shape[1:])

    # Each pixel gets a blend of the spectra of the few chosen pixels that it resembles. Dark ones count as grey.
    brightness = pixels.max(0)
    hue = (pixels + 0.03) / (brightness + 0.03)
    odds = brightness.astype(np.float64) + 1e-3
    chosen = hue[:, random.choice(len(odds), random.integers(3, 9), p=odds / odds.sum())]
    likeness = (2 * product(chosen.T, hue) - (chosen**2).sum(0)[:, None]) / len(cube)
    shares = softmax(likeness / log_uniform(random, 0.1, 0.25) ** 2, axis=0)
    palette = np.stack([spectra.draw(random) for _ in shares], 1) ** random.uniform(1, 1.6)  # blending pales them
    return product(palette, shares * brightness).reshape(-1, *cube.shape[1:])


def texture(shape: Sequence[int], random: Generator) -> np.ndarray:
    """A gain around 1: stripes, or noise with a grain of some size and direction."""
    if random.random() < 0.25:
        angle = random.choice((0, np.pi / 2, random.uniform(0, np.pi))) + random.normal(0, 0.08)
        rows, columns = np.ogrid[: shape[0], : shape[1]]
        pattern = np.sin((rows * np.cos(angle) + columns * np.sin(angle)) * 2 * np.pi / log_uniform(random, 3, 30))
    else:
        pattern = gaussian_filter(random.standard_normal(shape), [log_uniform(random, 0.6, 5) for _ in range(2)])
    return np.exp(log_uniform(random, 0.01, 0.3) * (pattern - pattern.mean()) / (pattern.std() + 1e-2))


def dead_leaves(background: np.ndarray, spectra: Spectra, random: Generator) -> np.ndarray:
    """``background`` partly covered by shaded, textured shapes that cast shadows on one another."""
    cube, (height, width) = background.copy(), background.shape[1:]
    size, blur = log_uniform(random, 7, 40), random.uniform(0.25, 0.8)
    count = random.uniform(0.15, 0.5) * (height + size) * (width + size) / size**2
    for _ in range(int(count) + 1):
        long = size * log_uniform(random, 0.5, 2.2)
        short, reach = long * log_uniform(random, 0.2, 1), int(1.42 * long) + 6
        row, column = random.uniform(-size / 2, (height + size / 2, width + size / 2)).astype(int)
        rows = np.arange(max(row - reach, 0), min(row + reach, height))
        columns = np.arange(max(column - reach, 0), min(column + reach, width))
        if not rows.size or not columns.size:
            continue
        angle = random.choice((0, np.pi / 2, random.uniform(0, np.pi))) + random.normal(0, 0.05)
        turned = (columns - column + 1j * (rows[:, None] - row)) * np.exp(1j * angle)
        along, across = turned.real / long, turned.imag / short
        if random.random() < 0.5:  # a ball
            radius = np.hypot(along, across)
            outside = (radius - 1) * (radius + 1e-3) / (np.hypot(along / long, across / short) + 1e-3 / short)
        else:  # a card or a cylinder
            radius = np.abs(across)
            outside = np.maximum((np.abs(along) - 1) * long, (radius - 1) * short)

        roundness = random.choice((0, random.uniform(0.3, 0.95)))
        light = np.sqrt(1 - roundness * np.minimum(radius, 1) ** 2) * texture(radius.shape, random)
        light *= log_uniform(random, 0.12, 0.9) * np.exp(random.normal(0, 0.2) * (along + across).clip(-2, 2))
        gloss = roundness * random.random() ** 4 * np.exp(-((radius / random.uniform(0.1, 0.4)) ** 2))
        cover = expit(-outside / blur)
        kept = (1 - cover) * (1 - random.uniform(0, 0.9) * expit(-outside / 2))
        window = cube[:, rows[0] : rows[-1] + 1, columns[0] : columns[-1] + 1]
        window *= kept.astype(np.float32)
        window += spectra.draw(random)[:, None, None] * (cover * light).astype(np.float32)
        window += (cover * light * gloss).astype(np.float32)
    return cube * spectra.tint(random, 0.15)[:, None, None]


def aperture(shape: Sequence[int], random: Generator) -> np.ndarray:
    """A random mask: binary, uniformly grey, or as a calibration sees it, with coarse and blurred elements."""
    kind = random.random()
    if kind < 0.07:
        return random.random(shape, dtype=np.float32)
    pitch = random.choice((1, 2), p=(0.7, 0.3)) if kind < 0.25 else random.choice((2, random.uniform(1.3, 3)))
    elements = random.random([int(n / pitch) + 3 for n in shape]) < random.uniform(0.4, 0.6)
    if kind < 0.25:
        return elements[np.ix_(*(np.arange(n) // pitch for n in shape))].astype(np.float32)
    spread = random.uniform(0.15, 0.5)
    weights = []
    for pixels, count in zip(shape, elements.shape, strict=True):
        edges = np.arange(count + 1) * pitch - np.arange(pixels)[:, None] - pitch - random.random()
        weights.append(np.diff(expit(edges / (0.55 * spread))))
    gain = random.uniform(0.85, 1.15) + random.normal(0, 0.02, shape)
    return (random.uniform(0, 0.04) + gain * product(weights[0], elements, weights[1].T)).clip(0, 1).astype(np.float32)
