"""The inputs that a folder holds."""

from collections.abc import Iterable, Sequence
from contextlib import suppress
from pathlib import Path

from . import images, stacks
from .reading import CUBE_NAMES, FRAME_NAMES, OPENERS, Source, opened, short_name, split_source, stacks_in


def find_frames(source: Source, but: Iterable[Source] = ()) -> list[Path]:
    """The frames that a path stands for, in natural order: itself, or a folder's files ``but`` for some."""
    path, variable = split_source(source)
    if not path.is_dir():
        return [Path(source)]
    frames = [_naming(entry, variable) for entry in _entries(path, but, FRAME_NAMES) if _is_readable(entry)]
    if not frames:
        raise ValueError(f"{path}: expected frames in the folder, found none")
    return frames


def find_cubes(source: Source, but: Iterable[Source] = ()) -> list[Path]:
    """The cubes that a path stands for: itself, a stack's, or a folder's files and folders ``but`` for some."""
    path, variable = split_source(source)
    if not path.is_dir():
        return _cubes_in(path, variable) or [Path(source)]
    entries = _entries(path, but, CUBE_NAMES)
    cubes = [cube for entry in entries if _is_readable(entry) for cube in _cubes_in(entry, variable)]
    folders = [entry for entry in entries if entry.is_dir() and images.band_files(entry)]
    if not cubes and len(folders) <= 1 and images.band_files(path):
        return [Path(source)]
    if not cubes + folders:
        raise ValueError(f"{path}: expected cubes or band images in the folder, found none")
    return sorted(cubes + folders, key=images.natural_order)


def _naming(file: Path, variable: str | None) -> Path:
    """``FOLDER:VARIABLE`` stands for that variable in each of the folder's files."""
    return file if variable is None else Path(f"{file}:{variable}")


def _entries(folder: Path, but: Iterable[Source], names: Sequence[str]) -> list[Path]:
    """A file of ``but`` stays if it holds an input too, as one with both ``mask`` and ``meas`` does."""
    others = {split_source(other)[0].resolve() for other in but}
    return [entry for entry in images.visible(folder) if entry.resolve() not in others or _also_holds(entry, names)]


def _also_holds(file: Path, names: Sequence[str]) -> bool:
    with opened(file) as (contents, _):
        arrays = [short_name(name) for name, stored in contents.items() if stored.rank >= 2]
    return len(arrays) > 1 and not set(arrays).isdisjoint(names)


def _is_readable(entry: Path) -> bool:
    return entry.suffix.lower() in OPENERS and entry.is_file()


def _cubes_in(file: Path, variable: str | None) -> list[Path]:
    """None in the image of one band, and several in a stack."""
    suffix = file.suffix.lower()
    if suffix in images.PICTURE_SUFFIXES:
        return []
    if suffix in OPENERS and suffix != ".hdr":
        with (
            suppress(ValueError, OSError, MemoryError),
            opened(file) as (contents, _),
        ):  # reading will tell why
            if suffix in images.TIFF_SUFFIXES and contents["image"].rank == 2:
                return []
            counts = {stack.shape[0] for stack in stacks_in(contents, variable).values()}
            if len(counts) == 1 and (count := counts.pop()) <= stacks.MOST_CUBES:
                return [_naming(file, f"{variable or ''}@{number + 1}") for number in range(count)]
    return [_naming(file, variable)]
