"""Cubes in any format, converted once into files that crops are read from, so that they need not fit in memory."""

import functools
import hashlib
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
from numpy.random import Generator

from cassi_fast import io
from cassi_fast.io.reading import UnknownBandAxis, files_of
from cassi_fast.io.writing import write_npy

PHOTO_SUFFIXES = (".jpg", ".jpeg", ".png", ".webp")
DARKEST_PEAK, BRIGHTEST_PEAK = 1 / 64, 100  # of a cube that was divided by the right value


def random_window(shape: Sequence[int], size: Sequence[int], random: Generator) -> tuple[Any, ...]:
    """The index of a window of ``size`` somewhere in the last two axes."""
    starts = (random.integers(whole - part + 1) for whole, part in zip(shape[-2:], size, strict=True))
    return ..., *(slice(start, start + part) for start, part in zip(starts, size, strict=True))


@dataclass(frozen=True)
class Scene:
    """A cube (L, H, W) in float16, whose rounding lies some 75 dB below the signal."""

    source: Path
    file: Path

    def array(self) -> np.ndarray:
        return _mapped(self.file)

    def digest(self) -> str:
        return self.file.with_suffix(".sha256").read_text()

    def random_crop(self, size: tuple[int, int], random: Generator) -> np.ndarray:
        """A float32 crop, turned and flipped in one of the eight ways."""
        cube = self.array()
        if random.random() < 0.5 and cube.shape[2] >= size[0] and cube.shape[1] >= size[1]:
            cube = cube.swapaxes(1, 2)
        down, right = random.choice((-1, 1), 2)
        return cube[random_window(cube.shape, size, random)][:, ::down, ::right].astype(np.float32, order="C")


@functools.lru_cache(maxsize=128)  # mapping a file takes as long as cropping it
def _mapped(file: Path) -> np.ndarray:
    return np.asarray(np.load(file, mmap_mode="r"))


def list_cubes(sources: Sequence[Path]) -> list[Path]:
    return [path for source in sources for path in io.find_cubes(source)]


def natural_wavelengths(source: Path, bands: int) -> tuple[float, ...] | None:
    """The wavelengths of a model with ``bands`` that is trained on cubes like this one."""
    known = _read(source, bands).wavelengths
    if known is None or len(known) == bands:
        return known
    return io.BENCHMARK_WAVELENGTHS if bands == len(io.BENCHMARK_WAVELENGTHS) else None


def prepare_scene(
    source: Path, folder: Path, peak: float | None, bands: int | None, wavelengths: Sequence[float] | None
) -> Scene:
    """The cube at ``source``, scaled to [0, 1] and given these bands, kept in ``folder`` unless it is there already."""

    def values() -> np.ndarray:
        cube = _read(source, bands)
        try:
            return _fitted(_normalised(cube, peak), bands, wavelengths).data
        except ValueError as error:
            raise ValueError(f"{source}: {error}") from error

    return _kept(source, folder, (peak, bands, wavelengths), values)


def list_photos(sources: Sequence[Path]) -> list[Path]:
    photos = []
    for source in sources:
        listed = sorted(path for path in source.glob("[!.]*") if path.suffix.lower() in PHOTO_SUFFIXES)
        if source.is_dir() and not listed:
            raise ValueError(f"{source}: expected pictures ({', '.join(PHOTO_SUFFIXES)}) in the folder, found none")
        photos += listed or [source]
    return photos


def prepare_photo(source: Path, folder: Path) -> Scene:
    """A picture's red, green and blue values as a cube."""

    def values() -> np.ndarray:
        from PIL import Image

        with Image.open(source) as picture:
            return np.moveaxis(np.asarray(picture.convert("RGB")), 2, 0) / 255

    return _kept(source, folder, ("photo",), values)


def _kept(source: Path, folder: Path, settings: tuple[Any, ...], convert: Callable[[], np.ndarray]) -> Scene:
    versions = [(status.st_size, status.st_mtime_ns) for status in map(Path.stat, files_of(source))]
    key = hashlib.sha256(repr((source, versions, *settings)).encode()).hexdigest()
    scene = Scene(source, folder / f"{key[:24]}.npy")
    if not scene.file.with_suffix(".sha256").exists() or not scene.file.exists():
        values = convert().astype(np.float16, order="C")
        try:
            with io.atomic_write(scene.file) as partial:
                write_npy(partial, values)
                partial.with_suffix(".sha256").write_text(digest(values))
        except OSError as error:
            raise OSError(f"{error}; --out needs room for a copy of every cube, at 2 bytes a voxel") from error
    return scene


def digest(values: np.ndarray) -> str:
    return hashlib.sha256(np.ascontiguousarray(values).data).hexdigest()[:16]


def _read(source: Path, bands: int | None) -> io.Cube:
    try:
        return io.read_cube(source, bands=bands)
    except ValueError as error:
        if not isinstance(error.__cause__, UnknownBandAxis):
            raise
        advice = "give their number with --bands, or " if bands else ""
        raise ValueError(f"{str(error).partition('; set')[0]}; {advice}convert the cube with --band-axis") from error


def _normalised(cube: io.Cube, peak: float | None) -> io.Cube:
    highest, divisor = float(cube.data.max()), cube.divisor(peak) or 1
    if peak and highest and not DARKEST_PEAK < highest / divisor < BRIGHTEST_PEAK:
        raise ValueError(
            f"expected values of about 0 to 1 after dividing by {divisor:g}, got up to {highest / divisor:.3g}; "
            "correct --peak, or convert cubes in other units with their own"
        )
    return cube.normalised(peak)


def _fitted(cube: io.Cube, bands: int | None, wavelengths: Sequence[float] | None) -> io.Cube:
    own = f"train a model for the cube's own with --bands {len(cube.data)}"
    if wavelengths and cube.wavelengths:
        try:
            return cube.resampled(wavelengths)
        except ValueError as error:
            raise ValueError(f"{error} for the model; {own}, or choose its --wavelengths") from error
    if bands not in (None, len(cube.data)):
        raise ValueError(
            f"expected {bands} bands as in the model, got {len(cube.data)}; {own}, "
            "or give both cube and model wavelengths to interpolate by"
        )
    return cube
