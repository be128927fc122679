"""Folders of one image per band."""

from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np

from .cube import FULL_SCALES
from .pictures import NUMBER, nanometres_in, open_pgm, open_picture
from .stored import Contents, Stored, describe
from .tiff import open_tiff

TIFF_SUFFIXES = (".tif", ".tiff")
PICTURE_SUFFIXES = (".png", ".bmp", ".pgm")
CAVE_WAVELENGTHS = tuple(range(400, 701, 10))


def natural_order(path: Path) -> list[str | float]:
    """A sort key that puts band2 before band10."""
    return [float(part) if index % 2 else part for index, part in enumerate(NUMBER.split(str(path).lower()))]


def visible(folder: Path) -> list[Path]:
    """A folder's entries in natural order, without those that file managers and archivers add."""
    return sorted((path for path in folder.iterdir() if not path.name.startswith((".", "__"))), key=natural_order)


def open_image(path: Path) -> Contents:
    suffix = path.suffix.lower()
    return (open_tiff if suffix in TIFF_SUFFIXES else open_pgm if suffix == ".pgm" else open_picture)(path)


def band_files(folder: Path) -> list[Path]:
    """The images of the folder's commonest type, without RGB previews. CAVE nests them one level down."""
    entries = visible(folder)
    images = [
        path
        for path in entries
        if path.suffix.lower() in TIFF_SUFFIXES + PICTURE_SUFFIXES and not path.stem.lower().endswith("rgb")
    ]
    if not images:
        inner = [path for path in entries if path.is_dir()]
        return band_files(inner[0]) if len(inner) == 1 else []
    kinds = [path.suffix.lower()[:4] for path in images]
    commonest = Counter(kinds).most_common(1)[0][0]
    return [path for path, kind in zip(images, kinds, strict=True) if kind == commonest]


def _folder_wavelengths(files: list[Path]) -> list[float] | None:
    """Wavelengths, where the names give them. Names that show a stray file or a missing band are refused."""
    names = [file.stem.lower() for file in files]
    patterns = [NUMBER.sub("#", name) for name in names]
    usual = Counter(patterns).most_common(1)[0][0]
    for file, pattern in zip(files, patterns, strict=True):
        if pattern != usual or "#" not in pattern:
            raise ValueError(f"expected only band images, whose names differ in a number, got {file.name}")
    if wavelengths := nanometres_in(names):
        return wavelengths
    columns = zip(*(map(float, NUMBER.findall(name)) for name in names), strict=True)
    numbers = next((list(column) for column in columns if len(set(column)) > 1), [0.0] * len(files))
    gaps = np.diff(numbers)
    if not gaps.all():
        raise ValueError(f"expected one image per band, but number {numbers[gaps.argmin()]:g} is there twice")
    if gaps.size and np.median(gaps) == 1 and gaps.max() > 1:
        raise ValueError(f"expected consecutive bands, but number {numbers[gaps.argmax()] + 1:g} is missing")
    if usual.endswith("_ms_#") and numbers == list(range(1, 32)):
        return list(CAVE_WAVELENGTHS)
    return numbers if len(files) > 1 and numbers[0] >= 300 and numbers[-1] <= 2600 and gaps.min() > 1 else None


def open_folder(folder: Path) -> Contents:
    files = band_files(folder)
    if not files:
        raise ValueError("expected one PNG or TIFF image per band, found none")
    wavelengths = _folder_wavelengths(files)
    first = open_image(files[0])["image"]

    def read(file: Path) -> np.ndarray:
        try:
            return open_image(file)["image"].load()
        except MemoryError:
            raise
        except Exception as error:
            raise ValueError(f"{file.name}: {error}") from error

    def fetch() -> np.ndarray:
        with ThreadPoolExecutor(4) as pool:  # the decoders release the GIL
            bands = list(pool.map(read, files))
        for file, band in zip(files, bands, strict=True):
            if band.ndim != 2 or (band.shape, band.dtype) != (bands[0].shape, bands[0].dtype):
                raise ValueError(
                    f"expected every band to be one {describe(bands[0].shape[-2:])} image of {bands[0].dtype}, "
                    f"got {describe(band.shape)} {band.dtype} in {file.name}"
                )
        return np.stack(bands)

    # CAVE's dark scenes have 16 bits too.
    is_cave = wavelengths == list(CAVE_WAVELENGTHS) and "_ms_" in files[0].name.lower()
    full_scale = FULL_SCALES.get(read(files[0]).dtype.name) if is_cave else first.full_scale
    contents = {"bands": Stored((len(files), *first.shape[-2:]), fetch, 0, True, full_scale)}
    return contents | ({"wavelengths": Stored.of(wavelengths)} if wavelengths else {})
