"""PNG, BMP and PGM: formats of one grey picture."""

import re
from pathlib import Path

import imageio.v3 as iio
import numpy as np

from .cube import FULL_SCALES
from .stored import Contents, Stored

NUMBER = re.compile(r"(\d+(?:\.\d+)?)")


def grey(image: np.ndarray) -> np.ndarray:
    """A grey image that may have been saved as RGB or with an alpha channel."""
    if image.ndim == 2:
        return image
    if image.shape[-1] > 2 and (image[..., :3] != image[..., :1]).any():
        raise ValueError("expected a grey image, got one in colour")
    return image[..., 0]


def nanometres_in(names: list[str]) -> list[float] | None:
    """The wavelengths in the names of pictures, if each has its own."""
    matches = [re.search(NUMBER.pattern + r"[ _]?nm", name, re.IGNORECASE) for name in names]
    found = [float(match[1]) for match in matches if match]
    return found if len(set(found)) == len(names) else None


def open_picture(path: Path) -> Contents:
    def fetch() -> np.ndarray:
        if path.suffix.lower() == ".png":  # Pillow would cut 16-bit RGB down to 8 bits
            import imagecodecs

            return grey(imagecodecs.png_decode(path.read_bytes()))
        return grey(iio.imread(path, plugin="pillow"))

    return {"image": Stored(iio.improps(path, plugin="pillow").shape[:2], fetch)}


def open_pgm(path: Path) -> Contents:
    """Pillow would stretch the counts to 8 or 16 bits."""
    import netpbmfile

    with netpbmfile.NetpbmFile(path) as file:
        shape, is_colour, highest = file.shape, file.depth > 1, float(file.maxval)

    def fetch() -> np.ndarray:
        array = netpbmfile.imread(path)
        return grey(array) if is_colour else array

    full_scale = None if highest in FULL_SCALES.values() else highest  # 65535 is written for fewer bits too
    return {"image": Stored(shape[:-1] if is_colour else shape, fetch, 0, True, full_scale)}
