"""Files that hold one frame or side image, or a stack of them that is read one at a time."""

from collections.abc import Callable, Iterator
from pathlib import Path

import imageio.v3 as iio
import numpy as np
import tifffile

from . import images
from .reading import FRAME_NAMES, OPENERS, Source, choose, opened, read_frame, split_source
from .stored import Stored, describe, smaller_end
from .tiff import whole_tiff

PHOTO_SUFFIXES = (".png", ".bmp", ".jpg", ".jpeg")
SIDE_NAMES = ("side", "rgb", "img", "image", "meas")


class Recording:
    """``count`` float32 arrays, which ``starting_at`` yields. They are quickest to read in order."""

    def __init__(self, count: int, starting_at: Callable[[int], Iterator[np.ndarray]]) -> None:
        self.count, self._starting_at = count, starting_at
        self._ahead: tuple[int, Iterator[np.ndarray]] | None = None

    def read(self, index: int) -> np.ndarray:
        ahead, self._ahead = self._ahead, None
        rest = ahead[1] if ahead and ahead[0] == index else self._starting_at(index)
        array = np.array(next(rest), np.float32, order="C")
        self._ahead = (index + 1, rest) if index + 1 < self.count else None
        return array


def _one(read: Callable[[], np.ndarray]) -> Recording:
    return Recording(1, lambda _: iter([read()]))


def _stack(source: Source, name: str, stored: Stored, axis: int, arranged: Callable = np.asarray) -> Recording:
    """Along ``axis`` of the variable ``name``. Only formats that cannot be read in parts are held whole."""

    def starting_at(first: int) -> Iterator[np.ndarray]:
        with opened(source) as (contents, _):
            array = contents[name]
            parts = array.parts(axis, first) if array.parts else None
            yield from (arranged(part.squeeze()) for part in parts or np.moveaxis(array.load(), axis, 0)[first:])

    return Recording(stored.shape[axis], starting_at)


def _ends(stored: Stored) -> tuple[int, int]:
    """The first and the last axis that are longer than 1."""
    long = [axis for axis, size in enumerate(stored.shape) if size > 1]
    return long[0], long[-1]


def frames_in(source: Source, fits: Callable[[tuple[int, ...]], bool]) -> Recording:
    """A stack's frames lie along its first or last axis: the one that leaves a shape that ``fits`` the camera.

    Whatever else a file holds is one frame, and reading that says what is wrong.
    """
    single = _one(lambda: read_frame(source, finite=False))
    try:
        with opened(source) as (contents, variable):
            ranks = {stored.rank for name, stored in contents.items() if name.lower() in FRAME_NAMES}
            is_plain = variable is None and 3 not in ranks and any(stored.rank == 2 for stored in contents.values())
            name = choose(contents, variable, FRAME_NAMES, [2] if is_plain else [2, 3], "a frame")
    except (ValueError, OSError, MemoryError):
        return single
    if (stored := contents[name]).rank != 3:
        return single
    first, last = _ends(stored)
    is_last = stored.band_axis == -1 and (stored.labelled or split_source(source)[0].suffix.lower() == ".mat")
    for axis in (last, first) if is_last else (first, last):
        if fits(tuple(size for other, size in enumerate(stored.shape) if other != axis and size > 1)):
            return _stack(source, name, stored, axis)
    raise ValueError(
        f"{source}: expected one 2-D frame, found {name} ({describe(stored.shape)}), "
        "which is no stack of frames that fit the camera either"
    )


def find_side_images(source: Source) -> list[Path]:
    """`find_frames` for a side camera, whose images may be photographs."""
    if not Path(source).is_dir():
        return [Path(source)]
    return [path for path in images.visible(Path(source)) if path.suffix.lower() in (*OPENERS, *PHOTO_SUFFIXES)]


def side_images_in(source: Source, count: int) -> Recording:
    """The ``count`` grey or colour images (C, h, w) that go with as many frames."""
    path, _ = split_source(source)
    if not path.exists():
        raise FileNotFoundError(f"{path}: no such file or folder")
    if path.suffix.lower() in PHOTO_SUFFIXES:
        found = _one(lambda: _photo(path))
    elif path.suffix.lower() in images.TIFF_SUFFIXES and (pages := _colour_pages(path)):
        found = pages
    else:
        found = _arrays(source, count)
    if found.count != count:
        raise ValueError(f"{source}: expected a side image for each of {count} frames, got {found.count}")
    return found


def _colours(picture: np.ndarray) -> np.ndarray:
    """A picture (h, w) or (h, w, samples) without its alpha channel, and as one channel if it is grey."""
    channels = np.moveaxis(np.atleast_3d(picture), 2, 0)
    return channels[:3] if len(channels) > 2 and (channels[1:3] != channels[0]).any() else channels[:1]


def _photo(path: Path) -> np.ndarray:
    import imagecodecs

    try:  # Pillow would cut a PNG's 16 bits down to 8
        is_png = path.suffix.lower() == ".png"
        return _colours(imagecodecs.png_decode(path.read_bytes()) if is_png else iio.imread(path, plugin="pillow"))
    except (OSError, RuntimeError, ValueError) as error:
        raise ValueError(f"{path}: the file is damaged, cut short or of another format ({error})") from error


def _colour_pages(path: Path) -> Recording | None:
    def starting_at(first: int) -> Iterator[np.ndarray]:
        with opened(path), tifffile.TiffFile(path) as file:
            for number in range(first, len(file.pages)):
                page = file.pages[number].aspage()
                yield _colours(np.moveaxis(page.asarray(), page.axes.index("S"), 2))

    with opened(path), whole_tiff(path) as file:
        is_colour = file.pages.first.photometric in (tifffile.PHOTOMETRIC.RGB, tifffile.PHOTOMETRIC.YCBCR)
        return Recording(len(file.pages), starting_at) if is_colour else None


def _arrays(source: Source, count: int) -> Recording:
    def channels_first(image: np.ndarray) -> np.ndarray:
        return image[None] if image.ndim == 2 else np.moveaxis(image, smaller_end(image.shape), 0)

    def whole() -> np.ndarray:
        with opened(source) as (contents, _):
            return channels_first(contents[name].load().squeeze())

    with opened(source) as (contents, variable):
        name = choose(contents, variable, SIDE_NAMES, [2, 3] if count == 1 else [3, 4], f"{count} side image(s)")
        if count == 1:
            return _one(whole)
        for axis in _ends(stored := contents[name]):
            if stored.shape[axis] == count:
                return _stack(source, name, stored, axis, channels_first)
        raise ValueError(f"expected a side image for each of {count} frames, got {describe(stored.shape)}")
