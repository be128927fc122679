"""GAP-TV as the field runs it, for a 2-D mask and a step of 2, and scenes to run it on."""

from collections.abc import Callable
from pathlib import Path

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import pad

import cassi_fast as cf

STEP = 2
WEIGHT = 0.3
INNER_STEPS = 5  # scikit-image's count; its last update of the dual never reaches the result


def with_scikit_image(y: np.ndarray, mask: np.ndarray, bands: int, iterations: int, **options: float) -> np.ndarray:
    """Accelerated GAP in NumPy, with ``denoise_tv_chambolle`` and its ``options`` on each band."""
    from skimage.restoration import denoise_tv_chambolle

    windows = [np.s_[:, STEP * band : STEP * band + mask.shape[1]] for band in range(bands)]

    def measure(x: np.ndarray) -> np.ndarray:
        image = np.zeros_like(y)
        for window, band in zip(windows, x, strict=True):
            image[window] += mask * band
        return image

    def adjoint(image: np.ndarray) -> np.ndarray:
        return np.stack([mask * image[window] for window in windows])

    gram = measure(np.broadcast_to(mask, (bands, *mask.shape)))
    gram[gram == 0] = 1
    x, target = adjoint(y / gram), y.copy()
    for _ in range(iterations):
        explained = measure(x)
        target += y - explained
        x = x + adjoint((target - explained) / gram)
        x = denoise_tv_chambolle(x, WEIGHT, max_num_iter=INNER_STEPS, channel_axis=0, **options)
    return x


def _measure(x: Tensor, mask: Tensor) -> Tensor:
    """Rows padded by one step more than the detector's width, and read back at that width, are sheared."""
    bands, height, width = x.shape
    detector = width + STEP * (bands - 1)
    rows = pad((x * mask).transpose(0, 1), (0, STEP * bands)).flatten(1)
    return rows[:, : bands * detector].view(height, bands, detector).sum(1)


def _adjoint(image: Tensor, mask: Tensor) -> Tensor:
    return mask * image.unfold(1, mask.shape[1], STEP).transpose(0, 1)


def iteration(x: Tensor, target: Tensor, y: Tensor, mask: Tensor, gram: Tensor) -> tuple[Tensor, Tensor]:
    explained = _measure(x, mask)
    target = target + y - explained
    x = given = x + _adjoint((target - explained) / gram, mask)
    across = down = torch.zeros_like(x)
    for _ in range(INNER_STEPS - 1):
        right, below = pad(x.diff(dim=2), (0, 1)), pad(x.diff(dim=1), (0, 0, 0, 1))
        damping = 1 + 0.25 / WEIGHT * (right * right + below * below).sqrt()
        across, down = (across + 0.25 * right) / damping, (down + 0.25 * below) / damping
        x = given + across - pad(across[:, :, :-1], (1, 0)) + down - pad(down[:, :-1], (0, 0, 1, 0))
    return x, target


def with_torch(
    y: Tensor, mask: Tensor, bands: int, iterations: int, step: Callable[..., tuple[Tensor, Tensor]] = iteration
) -> Tensor:
    """The same in plain PyTorch, on all bands at once. ``step`` may be a compiled `iteration`."""
    gram = _measure(mask.expand(bands, -1, -1), mask)
    gram = gram.masked_fill(gram == 0, 1)
    x, target = _adjoint(y / gram, mask).contiguous(), y.clone()
    for _ in range(iterations):
        x, target = step(x, target, y, mask, gram)
    return x


def patchwork(bands: int, height: int, width: int) -> Tensor:
    """A shaded cube in [0, 1] of cells about 20 pixels across, each with a smooth spectrum of its own."""
    generator = torch.Generator().manual_seed(0)
    cells = max(3, height * width // 400)
    pixels = torch.cartesian_prod(torch.arange(height), torch.arange(width)).float()
    centres = torch.rand(cells, 2, generator=generator) * torch.tensor([height, width])
    cell = torch.cat([torch.cdist(part, centres).argmin(1) for part in pixels.split(4096)])
    level, colour = torch.rand(2, cells, generator=generator)
    spectra = level * (0.2 + 0.8 * (-(((torch.linspace(0, 1, bands)[:, None] - colour) / 0.3) ** 2)).exp())
    return (spectra[:, cell] * (0.85 + 0.15 * (pixels.sum(1) / 15).sin())).view(bands, height, width)


def validation_case(data: Path) -> tuple[Tensor, Tensor]:
    """The middle of CAVE's thread spools at the benchmark's wavelengths, and TSA-Net's mask."""
    scene = cf.io.read_cube(data / "cave-validation" / "thread_spools_ms", wavelengths=range(400, 701, 10))
    cube = scene.normalised().resampled(cf.io.BENCHMARK_WAVELENGTHS).data[:, 128:384, 128:384]
    return torch.from_numpy(cube).contiguous(), torch.from_numpy(cf.io.read_mask(data / "tsa" / "mask256.mat"))
