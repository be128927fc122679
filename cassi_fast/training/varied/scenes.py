"""Scenes with any number of bands, from studio cubes, photographs and made-up shapes. They are tensors (L, H, W)."""

from collections.abc import Sequence

import numpy as np
import torch
from numpy.random import Generator
from scipy.interpolate import make_interp_spline
from scipy.special import expit
from torch import Tensor
from torch.nn import functional as F

from cassi_fast.training import synthetic
from cassi_fast.training.scenes import Scene, random_window
from cassi_fast.training.synthetic import Spectra, log_uniform

Size = tuple[int, int]
SRGB_GAMMA = 2.2


def blurred(images: Tensor, sigma: float) -> Tensor:
    """A Gaussian blur of planes (C, H, W), by at most a pixel or so."""
    bell = torch.exp(-0.5 * (torch.arange(-2, 3) / sigma) ** 2)
    taps = (bell / bell.sum()).tolist()
    padded = F.pad(images, (2, 2, 2, 2), mode="replicate")
    for axis in (1, 2):
        parts = [padded.narrow(axis, start, images.shape[axis]) for start in range(5)]
        padded = parts[0] * taps[0]
        for part, tap in zip(parts[1:], taps[1:], strict=True):
            padded.add_(part, alpha=tap)
    return padded


def _mixed(matrix: np.ndarray, planes: Tensor) -> Tensor:
    return torch.tensordot(torch.from_numpy(np.ascontiguousarray(matrix, np.float32)), planes, 1)


class Scenes:
    """``cubes`` keep their spectra or get new ones, and ``textures``, which may be photographs, always get new ones."""

    def __init__(self, cubes: Sequence[Scene], textures: Sequence[Scene]) -> None:
        if not cubes and not textures:
            raise ValueError("expected cubes to train on (--data), got none")
        self._cubes, self._textures = list(cubes or textures), list(textures or cubes)

    def draw(
        self, bands: int, size: Size, random: Generator, positions: np.ndarray | None = None, *, staged: bool = False
    ) -> Tensor:
        """``positions`` say where the bands lie in the cubes' range, from 0 to 1.

        A ``staged`` scene is more like those before a laboratory's rig: large, softly imaged objects in the dark.
        """
        spectra = Spectra(bands)
        zoom = random.uniform(1.3, 3.5) if random.random() < (0.75 if staged else 0.06) else 1
        whole, size = size, (max(round(size[0] / zoom), 4), max(round(size[1] / zoom), 4))
        cube = self._plain(spectra, size, random, positions)
        if random.random() < 0.2:
            edge = int(size[1] * random.uniform(0.3, 0.7))
            other = self._plain(spectra, (size[0], size[1] - edge), random, positions)
            cube[..., edge:] = other * (cube.mean() / other.mean().clamp_min(1e-4)) ** random.random()
        if random.random() < (0.5 if staged else 0.12):
            cube = _on_a_dark_ground(cube, random)
        if size != whole:
            cube = F.interpolate(cube[None], whole, mode="bicubic")[0]
        rare = 0.03 if staged else 0.08
        changes = {_through_fibres: 0.3 if staged else 0.02, _under_a_rough_lamp: rare}
        changes |= {_with_lines: 1.3 * rare, _with_points: rare}
        for change, share in changes.items():
            if random.random() < share:
                cube = change(cube, spectra, random)
        return cube.clamp_min_(0)

    def _plain(self, spectra: Spectra, size: Size, random: Generator, positions: np.ndarray | None) -> Tensor:
        kinds = {"real": 0.5, "recoloured": 0.18, "photo": 0.17, "leaves": 0.08, "dyes": 0.04, "smooth": 0.03}
        kind = random.choice(list(kinds), p=list(kinds.values()))
        if kind == "real":
            return _resampled(_busy_crop(self._cubes, size, random), spectra, random, positions)
        if kind == "smooth":
            return _smooth(spectra, size, random)
        source = _busy_crop(self._cubes if random.random() < 0.6 and kind != "photo" else self._textures, size, random)
        if len(source) == 3:
            source = source.pow_(SRGB_GAMMA if random.random() < 0.8 else 1)
        if kind == "dyes":
            return _stained(source, spectra, random)
        if len(source) == 3 and random.random() < 0.6:
            cube = _from_colours(source, spectra, random)
        else:
            cube = torch.from_numpy(synthetic.recolour(source.numpy(), spectra, random))
        return torch.from_numpy(synthetic.dead_leaves(cube.numpy(), spectra, random)) if kind == "leaves" else cube


def a_moment_before(cubes: Tensor, random: Generator) -> Tensor:
    """Cubes (B, L, H, W) as the last frame saw them, after it has been moved into place as well as can be."""
    before = cubes * random.normal(1, 0.003)
    for axis in (2, 3):
        before = before.lerp(before.roll(int(random.choice((-1, 1))), axis), 0.4 * random.random() ** 4)
    for cube in before:
        if random.random() < 0.06:  # something has moved on its own, or come into view
            window = random_window(cube.shape, [random.integers(2, part + 1) for part in cube.shape[1:]], random)
            cube[window] = cube.roll([int(random.normal(0, log_uniform(random, 1, 40))) for _ in "yx"], (1, 2))[window]
    return before


def _busy_crop(scenes: Sequence[Scene], size: Size, random: Generator) -> Tensor:
    """The busiest of a few crops, at full or half size. Studio scenes are mostly backdrop, which teaches little."""
    cube = scenes[int(random.integers(len(scenes)))].array()
    if random.random() < 0.5:
        cube = cube.swapaxes(1, 2)
    fits = min(cube.shape[1] // size[0], cube.shape[2] // size[1])
    zoom = 2 if fits > 1 and random.random() < 0.25 else 1
    wanted = [min(zoom * part, whole) for part, whole in zip(size, cube.shape[1:], strict=True)]
    crops = [cube[random_window(cube.shape, wanted, random)] for _ in range(random.integers(1, 6))]
    busiest = max(crops, key=lambda crop: np.abs(np.diff(crop[len(crop) // 2, ::6, ::6].astype(np.float32))).sum())
    crop = torch.from_numpy(busiest.copy("K")).float()
    crop = F.avg_pool2d(crop, 2) if zoom == 2 else crop if fits else F.interpolate(crop[None], size, mode="bilinear")[0]
    return crop.flip([axis for axis in (1, 2) if random.random() < 0.5]).contiguous()


def _resampled(cube: Tensor, spectra: Spectra, random: Generator, positions: np.ndarray | None) -> Tensor:
    bands = len(spectra.position)
    if positions is None or random.random() < 0.2:
        whole = random.random() < 0.4
        first, last = (0, 1) if whole else (random.uniform(0, 0.3), random.uniform(0.65, 1))
        positions = np.linspace(first, last, bands)[:: random.choice((1, -1), p=(0.85, 0.15))]
    order = min(1 if bands <= len(cube) else 3, len(cube) - 1)
    matrix = make_interp_spline(np.linspace(0, 1, len(cube)), np.eye(len(cube)), k=order)(positions)
    return _mixed(matrix * spectra.tint(random, 0.4 * random.random() ** 2)[:, None], cube)


def _from_colours(photo: Tensor, spectra: Spectra, random: Generator) -> Tensor:
    """Each pixel is white, a secondary and a primary colour (Smits, 1999), whose spectra are random."""
    red, green, blue = photo[random.permutation(3)] if random.random() < 0.5 else photo
    white = photo.amin(0)
    cyan, magenta, yellow = (torch.minimum(*pair) - white for pair in ((green, blue), (red, blue), (red, green)))
    primaries = red - magenta - yellow, green - cyan - yellow, blue - cyan - magenta
    amounts = torch.stack([white, cyan, magenta, yellow, *(primary - white for primary in primaries)])

    def above(centre: float) -> np.ndarray:
        return expit((spectra.position - centre - random.normal(0, 0.06)) / log_uniform(random, 0.02, 0.09))

    low, high = 0.3, 0.65
    curves = [np.ones_like(spectra.position), 1 - above(high), 1 - above(low) + above(high), above(low)]
    curves += [above(high), above(low) * (1 - above(high)), 1 - above(low)]
    palette = np.stack([curve * spectra.tint(random, 0.15) for curve in curves], 1)
    return _mixed(palette * spectra.tint(random, 0.25)[:, None], amounts)


def _stained(source: Tensor, spectra: Spectra, random: Generator) -> Tensor:
    """Light that adds up, as in fluorescence, or surfaces with jagged spectra, as in remote sensing."""
    count = random.integers(2, 6)
    amounts = _mixed(random.normal(size=(count, len(source))), source)
    amounts = (amounts - amounts.mean((1, 2), keepdim=True)) / (amounts.std((1, 2), keepdim=True) + 1e-4)
    if random.random() < 0.5:
        distance = spectra.position[:, None] - random.uniform(0, 0.9, count)
        widths = random.uniform(0.03, 0.12, count) * np.where(distance > 0, random.uniform(1, 2), 1)
        return _mixed(np.exp(-0.5 * (distance / widths) ** 2), F.softplus(amounts - random.uniform(-1, 1), 4) / 4)
    palette = np.stack([spectra.draw(random) * _roughness(spectra, random) for _ in range(count)], 1)
    light = source.mean(0) + random.random() * source.mean()
    return _mixed(palette, (amounts * random.uniform(0.5, 2)).softmax(0) * light)


def _smooth(spectra: Spectra, size: Size, random: Generator) -> Tensor:
    count, knots = random.choice((1, 1, 2, 3)), [int(part / log_uniform(random, 10, 100)) + 2 for part in size]
    coarse = torch.from_numpy(random.random((1, count, *knots), np.float32))
    amounts = F.interpolate(coarse, size, mode="bicubic", align_corners=True)[0] + random.uniform(0.15, 0.6)
    palette = np.stack([spectra.draw(random) * _roughness(spectra, random) for _ in range(count)], 1)
    return _mixed(palette, amounts / 2)


def _roughness(spectra: Spectra, random: Generator) -> np.ndarray:
    """A gain that jumps from band to band, or from knot to knot if the bands are many."""
    knots = min(len(spectra.position), int(random.integers(8, 40)))
    gains = random.normal(0, log_uniform(random, 0.03, 0.5), knots)
    return np.exp(np.interp(spectra.position, np.linspace(0, 1, knots), gains))


def _on_a_dark_ground(cube: Tensor, random: Generator) -> Tensor:
    """Lit objects with sharp outlines, as in a laboratory."""
    knots = [int(part / log_uniform(random, 8, 40)) + 2 for part in cube.shape[1:]]
    field = torch.from_numpy(random.standard_normal((1, 1, *knots), np.float32))
    field = F.interpolate(field, cube.shape[1:], mode="bicubic")[0]
    lit = ((field - field.quantile(random.uniform(0.4, 0.9))) * log_uniform(random, 8, 60)).sigmoid()
    return cube * (lit + 0.05 * random.random() ** 3)


def _through_fibres(cube: Tensor, spectra: Spectra, random: Generator) -> Tensor:
    """Times the uneven lattice of an endoscope's bundle, or of a weave."""
    height, width = cube.shape[1:]
    knots = [int(part / log_uniform(random, 4, 30)) + 2 for part in (height, width)]
    wobble = F.interpolate(torch.from_numpy(random.normal(0, 1, (1, 2, *knots))), (height, width), mode="bicubic")[0]
    rows, columns = torch.arange(height)[:, None] + wobble[0] / 2, torch.arange(width) + wobble[1] / 2
    count, frequency = random.choice((3, 3, 2)), 2 * np.pi / log_uniform(random, 2, 5)
    angles = np.pi * (random.random() + np.arange(count) / count)
    lattice = sum((frequency * (rows * np.cos(angle) + columns * np.sin(angle))).cos() for angle in angles)
    grain = torch.from_numpy(random.normal(0, random.uniform(0.3, 1), (height, width)))
    return cube * ((random.random() * lattice + grain) * random.uniform(0.1, 0.55)).exp().float()


def _under_a_rough_lamp(cube: Tensor, spectra: Spectra, random: Generator) -> Tensor:
    """With the lines of a fluorescent tube, or the absorption bands of air."""
    gain = _roughness(spectra, random)
    for _ in range(random.integers(0, 4)):
        distance = (np.arange(len(cube)) - random.integers(len(cube))) / log_uniform(random, 0.3, 1.5)
        gain *= log_uniform(random, 0.15, 5) ** np.exp(-0.5 * distance**2)
    return cube * torch.from_numpy(gain / gain.mean()).float()[:, None, None]


def _line(bands: int, random: Generator) -> Tensor:
    distance = torch.arange(bands) - int(random.integers(bands))
    return torch.exp(-0.5 * (distance / log_uniform(random, 0.15, 0.9)) ** 2)[:, None, None]


def _with_lines(cube: Tensor, spectra: Spectra, random: Generator) -> Tensor:
    """Discs that shine in a band or two, or a whole scene under lasers."""
    bands, height, width = cube.shape
    if random.random() < 0.15:
        return cube * (sum(_line(bands, random) for _ in range(random.integers(1, 4))) + 0.1 * random.random() ** 3)
    level = float(cube.amax(0).mean()) + 0.02
    for _ in range(random.choice((1, 1, 2))):
        rows, columns = (torch.arange(part) - random.uniform(0, part) for part in (height, width))
        inside = log_uniform(random, 5, 35) - torch.hypot(rows[:, None], columns)
        disc = torch.sigmoid(inside / log_uniform(random, 0.1, 2))
        cube = cube + level * log_uniform(random, 0.7, 10) * disc * _line(bands, random)
    return cube


def _with_points(cube: Tensor, spectra: Spectra, random: Generator) -> Tensor:
    """Highlights on the scene, or stars and beads in the dark."""
    height, width = cube.shape[1:]
    level, count = float(cube.amax(0).mean()) + 0.02, int(log_uniform(random, 1, 30))
    points = torch.zeros(3, height, width)
    places = [torch.from_numpy(random.integers(part, size=count)) for part in points.shape]
    points[tuple(places)] = torch.from_numpy(level * random.uniform(1, 4, count) ** 2).float()
    sigma = log_uniform(random, 0.2, 1.5)
    palette = np.stack([spectra.draw(random) ** random.uniform(0, 2) for _ in range(3)], 1)
    background = random.choice((1, 1, 0.05, 0.002, 0))
    return background * cube + _mixed(palette, blurred(points, sigma) * max(1, 4 * sigma**2))
