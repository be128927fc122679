"""ENVI: a text header beside a file of raw values."""

import math
import os
import re
import tempfile
import warnings
from pathlib import Path

import numpy as np

from .stored import Contents, Stored

DATA_SUFFIXES = (".img", "", ".dat", ".raw", ".bsq", ".bil", ".bip", ".bin", ".cube")  # ours comes first
WAVELENGTH_UNITS = re.compile(r"[^mc]m|nanomet.*|micro.*|unknown", re.IGNORECASE)  # their size tells nm from µm


def envi_files(path: Path) -> tuple[Path, Path] | None:
    """The header and the data file, given either: NAME.hdr or NAME.img.hdr, beside NAME.img."""
    siblings = {name.lower(): name for name in os.listdir(path.parent)}  # noqa: PTH208 (a Path for each is slow)

    def first_of(*names: str) -> Path | None:
        files = (path.with_name(siblings[name.lower()]) for name in names if name.lower() in siblings)
        return next(filter(Path.is_file, files), None)

    if path.suffix.lower() != ".hdr":
        header = first_of(f"{path.name}.hdr", f"{path.stem}.hdr")
        return (header, path) if header else None
    # NAME.dat is not NAME.hdr's if there is a NAME.dat.hdr.
    free = [suffix for suffix in DATA_SUFFIXES if not (suffix and first_of(f"{path.stem}{suffix}.hdr"))]
    data = first_of(*(path.stem + suffix for suffix in (*free, *DATA_SUFFIXES)))
    return (path, data) if data else None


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
