"""ENVI: a text header beside a file of raw values."""

import math
import re
import tempfile
import warnings
from pathlib import Path

import numpy as np

from .stored import Contents, Stored

DATA_SUFFIXES = ("", ".img", ".dat", ".raw", ".bsq", ".bil", ".bip", ".bin", ".cube")
WAVELENGTH_UNITS = re.compile(r"[^mc]m|nanomet.*|micro.*|unknown", re.IGNORECASE)  # their size tells nm from µm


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
    with tempfile.TemporaryDirectory() as folder, warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Parameters with non-lowercase names")
        # Cameras write ° and µ in Windows code pages, which Spectral Python takes for a binary file.
        header = Path(folder, "header.hdr")
        header.write_text(files[0].read_text("utf-8-sig", "replace"), "ascii", "replace")
        image = envi.open(str(header), str(files[1].resolve()))
    promised, size = image.offset + math.prod(image.shape) * image.sample_size, files[1].stat().st_size
    if size < promised:
        raise ValueError(f"its header promises {promised} bytes, but {files[1].name} has {size}")

    full_scale = image.scale_factor if "reflectance scale factor" in image.metadata else None
    contents = {"image": Stored(image.shape, lambda: np.array(image.open_memmap()), -1, True, full_scale)}
    if image.bands.centers and WAVELENGTH_UNITS.fullmatch(image.bands.band_unit or "unknown"):
        contents["wavelengths"] = Stored.of(image.bands.centers)
    return contents
