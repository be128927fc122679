"""ENVI: a text header beside a file of raw values."""

import math
import warnings
from pathlib import Path

import numpy as np

from .stored import Contents, Stored

DATA_SUFFIXES = ("", ".img", ".dat", ".raw", ".bsq", ".bil", ".bip", ".bin", ".cube")
NANOMETRES_PER_UNIT = {"nm": 1, "nanometers": 1, "um": 1e3, "micrometers": 1e3, "microns": 1e3, "unknown": 1}


def envi_files(path: Path) -> tuple[Path, Path] | None:
    """The header and the data file, given either: NAME.hdr or NAME.img.hdr, beside NAME.img."""
    if path.suffix.lower() == ".hdr":
        names = [path.stem + suffix for suffix in DATA_SUFFIXES]
    else:
        names = [f"{path.name}.hdr", f"{path.stem}.hdr"]
    siblings = {file.name.lower(): file for file in path.parent.iterdir() if file.is_file()}
    other = next((siblings[name.lower()] for name in names if name.lower() in siblings), None)
    if other is None:
        return None
    return (path, other) if path.suffix.lower() == ".hdr" else (other, path)


def open_envi(path: Path) -> Contents:
    from spectral.io import envi

    files = envi_files(path)
    if files is None:
        raise ValueError(f"expected ENVI's {'data file' if path.suffix.lower() == '.hdr' else '.hdr file'} beside it")
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Parameters with non-lowercase names")
        image = envi.open(*(str(file.resolve()) for file in files))
    promised, size = image.offset + math.prod(image.shape) * image.sample_size, files[1].stat().st_size
    if size < promised:
        raise ValueError(f"its header promises {promised} bytes, but {files[1].name} has {size}")

    full_scale = image.scale_factor if "reflectance scale factor" in image.metadata else None
    contents = {"image": Stored(image.shape, lambda: np.array(image.open_memmap()), -1, True, full_scale)}
    unit = NANOMETRES_PER_UNIT.get((image.bands.band_unit or "unknown").lower())
    if image.bands.centers and unit:
        contents["wavelengths"] = Stored.of(np.multiply(image.bands.centers, unit))
    return contents
