"""Cubes in any format, converted once into files that crops are read from, so that they need not fit in memory."""

import hashlib
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
from numpy.random import Generator

from cassi_fast import io
from cassi_fast.io.reading import files_of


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
        return np.asarray(np.load(self.file, mmap_mode="r"))

    def random_crop(self, size: tuple[int, int], random: Generator) -> np.ndarray:
        """A float32 crop, turned and flipped in one of the eight ways."""
        cube = self.array()
        if random.random() < 0.5 and cube.shape[2] >= size[0] and cube.shape[1] >= size[1]:
            cube = cube.swapaxes(1, 2)
        down, right = random.choice((-1, 1), 2)
        return cube[random_window(cube.shape, size, random)][:, ::down, ::right].astype(np.float32, order="C")


def list_cubes(sources: Sequence[Path]) -> list[Path]:
    return [path for source in sources for path in io.find_cubes(source)]


def natural_wavelengths(source: Path, bands: int) -> tuple[float, ...] | None:
    """The wavelengths of a model with ``bands`` that is trained on cubes like this one."""
    known = io.read_cube(source, bands=bands).wavelengths
    if known is None or len(known) == bands:
        return known
    return io.BENCHMARK_WAVELENGTHS if bands == len(io.BENCHMARK_WAVELENGTHS) else None


def prepare_scene(
    source: Path, folder: Path, peak: float | None, bands: int | None, wavelengths: Sequence[float] | None
) -> Scene:
    """The cube at ``source``, scaled to [0, 1] and given these bands, kept in ``folder`` unless it is there already."""
    versions = [(status.st_size, status.st_mtime_ns) for status in map(Path.stat, files_of(source))]
    key = hashlib.sha256(repr((source, versions, peak, bands, wavelengths)).encode()).hexdigest()
    scene = Scene(source, folder / f"{key[:24]}.npy")
    if not scene.file.exists():
        cube = io.read_cube(source, bands=bands)
        try:
            cube = cube.normalised(peak)
            if wavelengths and cube.wavelengths:
                cube = cube.resampled(wavelengths)
            if bands not in (None, len(cube.data)):
                raise ValueError(
                    f"expected {bands} bands, or wavelengths for both cube and model, got {len(cube.data)}"
                )
            if np.abs(cube.data).max() > 100:
                raise ValueError(f"expected values of about 0 to 1 after dividing by the peak, got {cube.data.max():g}")
        except ValueError as error:
            raise ValueError(f"{source}: {error}") from error
        with io.atomic_write(scene.file) as partial:
            np.save(partial, cube.data.astype(np.float16))
    return scene
