"""Scores, readers, writers and pictures on sizes that nothing was tuned to, beside the libraries that do the same."""

import os
import tempfile
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

import imageio.v3 as iio
import numpy as np
import scipy.io
import tifffile
import torch

from benchmarks.timing import OURS, Comparison, compare
from cassi_fast import io, metrics, plots

SIZES = ((64, 64, 8), (333, 517, 31), (1024, 1024, 28), (256, 256, 100), (810, 810, 28))
QUICK: dict[str, Any] = {"seconds": 0.3, "min_rounds": 3}
Size = tuple[int, int, int]


def scene(size: Size) -> io.Cube:
    """Smooth blotches with some noise, which compress about as real scenes do."""
    height, width, bands = size
    generator = torch.Generator().manual_seed(0)
    cube = torch.nn.functional.interpolate(
        torch.rand(1, bands, 9, 9, generator=generator), (height, width), mode="bilinear"
    )
    cube = 0.9 * cube[0] + 0.02 * torch.rand(bands, height, width, generator=generator)
    return io.Cube(cube.numpy(), tuple(np.linspace(420, 680, bands).tolist()))


def score(name: str, size: Size, device: torch.device, work: str) -> Comparison:
    from skimage import metrics as skimage
    from torchmetrics.functional import image

    t = scene(size).data
    x = t + np.random.default_rng(0).normal(0, 0.02, t.shape).astype(np.float32)
    estimate, truth = (torch.from_numpy(cube)[None].to(device) for cube in (x, t))
    ssim = partial(skimage.structural_similarity, data_range=1, gaussian_weights=True, use_sample_covariance=False)
    peers: dict[str, dict[str, Callable[[], Any]]] = {
        "psnr": {
            "torchmetrics": lambda: image.peak_signal_noise_ratio(estimate, truth, data_range=1.0, dim=(2, 3)),
            "scikit-image": lambda: np.mean([*map(partial(skimage.peak_signal_noise_ratio, data_range=1), t, x)]),
        },
        "ssim": {"scikit-image": lambda: ssim(x, t, channel_axis=0)},
        "uiqi": {},
        "sam": {"torchmetrics": lambda: image.spectral_angle_mapper(estimate, truth).rad2deg()},
        "ergas": {
            "torchmetrics": lambda: image.error_relative_global_dimensionless_synthesis(estimate, truth, ratio=1)
        },
    }
    # torchmetrics has other borders for SSIM and another window for UIQI, so its values are not compared.
    similar = {
        "ssim": lambda: image.structural_similarity_index_measure(estimate, truth, data_range=1.0),
        "uiqi": lambda: image.universal_image_quality_index(estimate, truth),
    }
    floors = {"torchmetrics": similar[name]} if name in similar else {}
    contenders = {OURS: lambda: getattr(metrics, name)(estimate, truth), **peers[name]}
    return compare(work, contenders, floors=floors, **QUICK)


def read(suffix: str, size: Size, work: str) -> Comparison:
    """From a file to a contiguous (L, H, W) array."""
    import spectral

    cube = scene(size)
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder, f"cube.{suffix}")
        if suffix == "png":
            path.mkdir()
            for number, band in enumerate(cube.data):
                iio.imwrite(path / f"{number:03}.png", (band * 65535).astype(np.uint16), compress_level=1)
        else:
            io.write_cube(path, cube)
        library, load = {
            "mat": ("SciPy", lambda: scipy.io.loadmat(path)["img"].transpose(2, 0, 1)),
            "npy": ("NumPy", lambda: np.load(path).transpose(2, 0, 1)),
            "tif": ("tifffile", lambda: tifffile.imread(path)),
            "hdr": ("Spectral Python", lambda: spectral.open_image(path).load().transpose(2, 0, 1)),
            "png": ("imageio", lambda: np.stack([iio.imread(file) for file in sorted(path.iterdir())])),
        }[suffix]
        contenders = {
            OURS: lambda: io.read_cube(path).data,
            library: lambda: np.require(np.asarray(load()), requirements=["C", "W"]),
        }
        return compare(work, contenders, **QUICK)


def write(size: Size, work: str) -> Comparison:
    def peer() -> None:
        with Path(folder, "peer.mat").open("wb") as file:
            scipy.io.savemat(file, {"img": cube.data.transpose(1, 2, 0)})
            os.fsync(file.fileno())

    cube = scene(size)
    with tempfile.TemporaryDirectory() as folder:
        contenders = {
            OURS: lambda: io.write_cube(Path(folder, "ours.mat"), cube, overwrite=True),
            "SciPy, synced to disk": peer,
        }
        return compare(work, contenders, tolerance=None, **QUICK)


def render(size: Size, work: str) -> Comparison:
    import colour

    cube = scene(size)
    shape = colour.SpectralShape(420, 680, 260 / (size[2] - 1))
    observer = colour.MSDS_CMFS["CIE 1931 2 Degree Standard Observer"].copy().align(shape)
    daylight = colour.SDS_ILLUMINANTS["D65"].copy().align(shape)

    def peer() -> np.ndarray:
        xyz = colour.msds_to_XYZ(cube.data.transpose(1, 2, 0), observer, daylight, method="Integration", shape=shape)
        return 255 * colour.XYZ_to_sRGB(xyz / 100).clip(0, 1)

    # The two differ in the white balance of a partial spectrum; the tests compare them on whole ones.
    contenders = {OURS: lambda: plots.srgb(cube.data, cube.wavelengths, peak=1), "colour-science": peer}
    return compare(work, contenders, tolerance=0.1, **QUICK)


def draw(size: Size, work: str) -> Comparison:
    cube = scene(size)
    frame = cube.data.sum(0)
    with tempfile.TemporaryDirectory() as folder:
        sheet = partial(plots.sheet, cube.data, cube.wavelengths, measurement=frame)
        ours = {OURS: lambda: plots.save(sheet(), Path(folder, "sheet.png"), overwrite=True)}
        return compare(work, ours, tolerance=None, **QUICK)


def cases(device: torch.device, compile: bool) -> dict[str, Callable[[str], Comparison]]:
    result: dict[str, Callable[[str], Comparison]] = {}
    for size in SIZES:
        label = " × ".join(map(str, size))
        for name in ("psnr", "ssim", "uiqi", "sam", "ergas"):
            result[f"{name.upper()}, {label}"] = partial(score, name, size, device)
        for suffix in ("mat", "npy", "tif", "hdr", "png"):
            result[f"read .{suffix}, {label}"] = partial(read, suffix, size)
        result[f"write .mat, {label}"] = partial(write, size)
        result[f"sRGB, {label}"] = partial(render, size)
        result[f"sheet, {label}"] = partial(draw, size)
    return result
