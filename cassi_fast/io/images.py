"""Image formats: TIFF, PNG and their like, and folders of one image per band."""

import logging
import re
from collections import Counter
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from pathlib import Path

import imageio.v3 as iio
import numpy as np
import tifffile

from .stored import Contents, Stored, describe, smaller_end

TIFF_SUFFIXES = (".tif", ".tiff")
PICTURE_SUFFIXES = (".png", ".bmp", ".pgm")
CAVE_WAVELENGTHS = tuple(range(400, 701, 10))
NUMBER = re.compile(r"(\d+(?:\.\d+)?)")


def natural_order(path: Path) -> list[str | float]:
    """A sort key that puts band2 before band10."""
    return [float(part) if index % 2 else part for index, part in enumerate(NUMBER.split(str(path).lower()))]


def visible(folder: Path) -> list[Path]:
    """A folder's entries in natural order, without those that file managers and archivers add."""
    return sorted((path for path in folder.iterdir() if not path.name.startswith((".", "__"))), key=natural_order)


def grey(image: np.ndarray) -> np.ndarray:
    """A grey image that may have been saved as RGB or with an alpha channel."""
    if image.ndim == 2:
        return image
    if image.shape[-1] > 2 and (image[..., :3] != image[..., :1]).any():
        raise ValueError("expected a grey image, got one in colour")
    return image[..., 0]


def open_picture(path: Path) -> Contents:
    def fetch() -> np.ndarray:
        if path.suffix.lower() == ".png":  # Pillow would cut 16-bit RGB down to 8 bits
            import imagecodecs

            return grey(imagecodecs.png_decode(path.read_bytes()))
        return grey(iio.imread(path, plugin="pillow"))

    return {"image": Stored(iio.improps(path, plugin="pillow").shape[:2], fetch)}


@contextmanager
def _whole_tiff(path: Path) -> Iterator[tifffile.TiffFile]:
    """Open a TIFF file. tifffile only logs that one is cut short, and carries on with fewer bands."""
    faults: list[str] = []

    def record(entry: logging.LogRecord) -> bool:
        if entry.levelno >= logging.ERROR:
            faults.append(entry.getMessage())
        return False

    tifffile.logger().addFilter(record)
    try:
        with tifffile.TiffFile(path) as file:
            yield file
    finally:
        tifffile.logger().removeFilter(record)
    if faults:
        raise ValueError(f"the file is damaged or cut short ({faults[0]})")


def open_tiff(path: Path) -> Contents:
    with _whole_tiff(path) as file:
        first = file.series[0]
        # Pages that were appended one by one are each a series.
        count = len(file.series) if first.ndim == 2 and all(s.shape == first.shape for s in file.series) else 1
        shape, axes = ((count, *first.shape), "IYX") if count > 1 else (first.shape, first.axes)
        is_picture = axes == "YXS" and first.keyframe.photometric == tifffile.PHOTOMETRIC.RGB and shape[-1] <= 4
        labels = (file.imagej_metadata or (file.shaped_metadata or [{}])[0]).get("Labels", [])

    def fetch() -> np.ndarray:
        with _whole_tiff(path) as file:
            array = np.stack([series.asarray() for series in file.series]) if count > 1 else file.asarray()
            array = _as_shown(array, file)
        return grey(array) if is_picture else array

    if "Q" in axes:  # an array saved as it was, whose pages need not be images
        contents = {"image": Stored(shape, fetch, smaller_end(shape))}
    else:
        contents = {"image": Stored(shape[:2] if is_picture else shape, fetch, -1 if axes[-1] == "S" else 0, True)}
    if wavelengths := _nanometres(labels):
        contents["wavelengths"] = Stored.of(wavelengths)
    return contents


def _as_shown(array: np.ndarray, file: tifffile.TiffFile) -> np.ndarray:
    """The greys that a viewer shows, where zero is white or there is a grey palette."""
    page = file.series[0].keyframe
    if file.is_shaped or file.is_imagej or page.bitspersample > 8:  # arrays and measurements, stored as they are
        return array
    if page.photometric == tifffile.PHOTOMETRIC.MINISWHITE:
        return (2**page.bitspersample - 1 - array).astype(array.dtype)
    palette = page.colormap if page.photometric == tifffile.PHOTOMETRIC.PALETTE else None
    if palette is not None and (palette == palette[0]).all():
        return (palette[0] >> 8).astype(np.uint8).take(array)
    return array


def _nanometres(names: list[str]) -> list[float] | None:
    matches = [re.search(NUMBER.pattern + r"[ _]?nm", name, re.IGNORECASE) for name in names]
    found = [float(match[1]) for match in matches if match]
    return found if len(set(found)) == len(names) else None


def open_image(path: Path) -> Contents:
    return open_tiff(path) if path.suffix.lower() in TIFF_SUFFIXES else open_picture(path)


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
    if wavelengths := _nanometres(names):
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

    contents = {"bands": Stored((len(files), *first.shape[-2:]), fetch, 0, True)}
    return contents | ({"wavelengths": Stored.of(wavelengths)} if wavelengths else {})
