"""The inputs that a folder holds."""

from collections.abc import Iterable
from pathlib import Path

from . import images
from .reading import OPENERS, Source, opened, split_source


def _readable_files(folder: Path) -> list[Path]:
    return [entry for entry in images.visible(folder) if entry.suffix.lower() in OPENERS and entry.is_file()]


def find_frames(source: Source, but: Iterable[Source] = ()) -> list[Path]:
    """The frames that a path stands for, in natural order: itself, or a folder's files ``but`` for some."""
    path = Path(source)
    if not path.is_dir():
        return [path]
    others = {split_source(other)[0].resolve() for other in but}
    frames = [file for file in _readable_files(path) if file.resolve() not in others]
    if not frames:
        raise ValueError(f"{path}: expected frames in the folder, found none")
    return frames


def find_cubes(source: Source) -> list[Path]:
    """The cubes that a path stands for, in natural order: itself, or a folder's cube files and folders of bands."""
    path = Path(source)
    if not path.is_dir():
        return [path]
    files = _readable_files(path)
    cubes = [file for file in files if file.suffix.lower() not in images.PICTURE_SUFFIXES and not _is_one_band(file)]
    folders = [entry for entry in images.visible(path) if entry.is_dir() and images.band_files(entry)]
    if not cubes and len(folders) <= 1 and images.band_files(path):
        return [path]
    if not cubes + folders:
        raise ValueError(f"{path}: expected cubes or band images in the folder, found none")
    return sorted(cubes + folders, key=images.natural_order)


def _is_one_band(file: Path) -> bool:
    if file.suffix.lower() not in images.TIFF_SUFFIXES:
        return False
    try:
        with opened(file) as (contents, _):
            return contents["image"].rank == 2
    except ValueError:  # reading it will say what is wrong
        return False
