"""Cubes, masks and frames from any format: which array is meant, where its bands are, and its scale."""

import os
import posixpath
import re
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import replace
from pathlib import Path

import numpy as np

from . import envi, exr, images, stacks, tiff, variables
from .cube import FULL_SCALES, Cube, in_nanometres, in_unit_range
from .stored import Contents, Stored, check_memory, contiguous, describe

Source = str | os.PathLike[str]

OPENERS: dict[str, Callable[[Path], Contents]] = {
    ".mat": variables.open_matlab,
    ".npy": variables.open_npy,
    ".npz": variables.open_npz,
    **dict.fromkeys((".h5", ".hdf5", ".he5"), variables.open_hdf5),
    **dict.fromkeys(images.TIFF_SUFFIXES + images.PICTURE_SUFFIXES, images.open_image),
    ".lsm": tiff.open_tiff,
    ".exr": exr.open_exr,
    ".hdr": envi.open_envi,
}
VERSION_NAME, FORMAT_VERSION = "cassi_format", 1  # in the .mat and .npz files that we write
CUBE_NAMES = ("img", "img_expand", "truth", "cube", "data_slice", "hsi", "rad")
ESTIMATE_NAMES = ("pred", "recon", "res", "img", "cube")
MASK_NAMES = ("mask", "mask_3d_shift")
FRAME_NAMES = ("meas", "meas_real", "y")
WAVELENGTH_NAMES = ("wavelengths", "wavelength", "lambda", "bands", "wl")
COUNT_NAMES = ("img_expand", "data_slice")  # the field's training sets keep 16-bit counts in floating point

NO_MEMORY = re.compile("memory allocation failed|out of memory|(can't|cannot) allocate|bad_alloc", re.IGNORECASE)


class UnknownBandAxis(ValueError):
    """A cube's shape leaves open where its bands are."""


def split_source(source: Source) -> tuple[Path, str | None]:
    """The path and the variable in ``PATH`` or ``PATH:VARIABLE``."""
    file, _, variable = os.fspath(source).rpartition(":")
    if file and not Path(source).exists() and Path(file).exists():
        return Path(file), variable.lstrip("/")
    return Path(source), None


def _opener(path: Path) -> Callable[[Path], Contents] | None:
    """ENVI's data files have any suffix."""
    return OPENERS.get(path.suffix.lower()) or (envi.open_envi if envi.header_of(path) else None)


def files_of(source: Source) -> list[Path]:
    """Every file that reading ``source`` opens."""
    path, _ = split_source(source)
    if path.is_dir():
        return images.band_files(path)
    is_envi = path.exists() and _opener(path) is envi.open_envi
    return envi.envi_files(path) if is_envi else [path]


@contextmanager
def opened(source: Source) -> Iterator[tuple[Contents, str | None]]:
    """A file's arrays and the variable asked for. Whatever fails in the block is reported under the file's name."""
    path, variable = split_source(source)
    if not path.exists():
        raise FileNotFoundError(f"{path}: no such file or folder")
    try:
        if path.is_dir():
            yield images.open_folder(path), variable
        elif path.stat().st_size == 0:
            raise ValueError("the file is empty")
        elif opener := _opener(path):
            yield opener(path), variable
        else:
            raise ValueError(f"expected one of {' '.join(OPENERS)}, a folder of bands, or data beside an ENVI header")
    except (PermissionError, ImportError):
        raise
    except ValueError as error:
        raise ValueError(f"{path}: {error}") from error
    except Exception as error:  # each library has errors of its own for a damaged file
        if isinstance(error, MemoryError) or NO_MEMORY.search(str(error)):
            raise MemoryError(f"{path}: there is too little memory to read it. {error}") from error
        raise ValueError(f"{path}: the file is damaged, cut short or of another format ({error})") from error


def short_name(variable: str) -> str:
    """A variable's name in lower case, without the structs or groups that hold it."""
    return re.split(r"[./]", variable)[-1].lower()


def choose(contents: Contents, variable: str | None, names: Sequence[str], ranks: Sequence[int], what: str) -> str:
    listing = ", ".join(f"{name} ({describe(stored.shape)})" for name, stored in contents.items()) or "no arrays"
    fitting = [name for name, stored in contents.items() if stored.rank in ranks]
    if not fitting and 3 in ranks:  # a cube of one band, row or column
        fitting = [name for name, stored in contents.items() if len(stored.shape) == 3]
    if variable is not None:
        if variable not in fitting:
            raise ValueError(f"expected {what} named {variable!r}, found {listing}")
        return variable
    for wanted in names:
        named = [name for name in fitting if short_name(name) == wanted]
        if len(named) == 1:
            return named[0]
    if len(fitting) > 1:
        raise ValueError(f"found {listing}; name the one you mean, as in FILE:{fitting[0]}")
    if not fitting:
        raise ValueError(f"expected {what}, found {listing}")
    return fitting[0]


def is_ours(contents: Contents) -> bool:
    """Whether this package wrote the file."""
    if VERSION_NAME not in contents:
        return False
    if (version := contents[VERSION_NAME].load().item()) > FORMAT_VERSION:
        raise ValueError(f"expected format version {FORMAT_VERSION}, got {version}; update cassi-fast")
    return True


def stored_wavelengths(contents: Contents, beside: str = "") -> tuple[float, ...] | None:
    """Where groups or structs hold several lists, the one nearest to the variable ``beside``."""

    def shared_levels(name: str) -> int:
        return len(posixpath.commonpath([variable.replace(".", "/").lstrip("/") for variable in (name, beside)]))

    for name in sorted(contents, key=shared_levels, reverse=True):
        stored = contents[name]
        # A single number under another of the names is more likely a count of bands or a solver's weight.
        if (short_name(name) in WAVELENGTH_NAMES and stored.rank == 1) or (name == "wavelengths" and stored.rank == 0):
            check_memory(stored.shape, "its header promises")
            listed = stored.fetch().ravel()
            with suppress(ValueError, TypeError):  # names of bands, perhaps
                values = in_nanometres(listed)
                if min(values) >= 100:  # and not band numbers
                    return tuple(round(value, 4) for value in values)
    return None


def _bands_first(stored: Stored, band_axis: int | None, bands: int | None, listed: bool = False) -> np.ndarray:
    """The array as (L, H, W). The number of ``bands`` outranks ``band_axis``, which may be meant for another file.

    Only where they are ``listed`` as wavelengths may they be the middle axis: otherwise that is a width by chance.
    """
    if band_axis is not None and not -3 <= band_axis < 3:
        raise ValueError(f"expected a band axis of 0, 1 or 2, got {band_axis}")
    shape = stored.shape if len(stored.shape) == 3 else tuple(size for size in stored.shape if size > 1)
    if band_axis is None and stored.labelled:
        band_axis = stored.band_axis
    elif bands and shape.count(bands) == 1 and (shape[1] != bands or listed):
        band_axis = shape.index(bands)
    elif band_axis is None:
        band_axis = stored.band_axis
        height, width = np.delete(shape, band_axis)
        if shape[band_axis] != bands and shape[band_axis] >= min(height, width) and height != width:
            raise UnknownBandAxis(
                f"cannot tell which axis of {describe(shape)} holds the bands; set --band-axis to 0, 1 or 2"
            )
    return contiguous(np.moveaxis(stored.load().reshape(shape), band_axis, 0))


def _check_finite(array: np.ndarray) -> None:
    if array.dtype.kind == "f" and not np.isfinite(array).all():
        raise ValueError(f"expected finite values, got {np.count_nonzero(~np.isfinite(array))} that are NaN or inf")


def stacks_in(contents: Contents, variable: str | None) -> Contents:
    """The stack of cubes that is named, or all of them in a file that has no single cube."""
    if variable is None and any(stored.rank == 3 for stored in contents.values()):
        return {}
    return {name: stored for name, stored in contents.items() if stacks.is_stack(stored) and variable in (None, name)}


def _chosen_cube(path: Path, contents: Contents, variable: str | None, names: Sequence[str]) -> tuple[str, Stored]:
    """``NAME@N`` and ``@N`` are one cube of a stack."""
    numbered = None if variable in contents else re.fullmatch(r"(.*)@(\d+)", variable or "")
    if not numbered and not stacks_in(contents, variable):
        name = choose(contents, variable, names, [3], "a cube")
        return name, contents[name]
    name = choose(contents, (numbered[1] or None) if numbered else variable, names, [4], "a stack of cubes")
    status = path.stat()
    identity = status.st_dev, status.st_ino, status.st_size, status.st_mtime_ns, name
    cube = stacks.member(contents[name], int(numbered[2]) if numbered else 1, identity)
    if not numbered:
        raise ValueError(f"{name} holds {contents[name].shape[0]} cubes; name the one you mean, as in FILE:{name}@1")
    return name, cube


def _may_have_fewer_bits(data: np.ndarray) -> bool:
    """Cameras of up to 14 bits save 16-bit files, and so does the odd one of 15, which shows where it saturates."""
    return data.dtype == np.uint16 and ((highest := data.max()) < 2**14 or highest == 2**15 - 1)


def read_cube(
    source: Source,
    *,
    wavelengths: Sequence[float] | None = None,
    band_axis: int | None = None,
    bands: int | None = None,
    names: Sequence[str] = CUBE_NAMES,
) -> Cube:
    """The cube in a file or a folder of bands, with its stored values and type; see ``Cube.normalised``.

    ``wavelengths`` replace the file's own. ``band_axis`` says where the file keeps its bands if its shape leaves that
    open, and so does knowing the number of ``bands``. Variables with one of the ``names`` are preferred.
    """
    with opened(source) as (contents, variable):
        name, stored = _chosen_cube(split_source(source)[0], contents, variable, names)
        known = stored_wavelengths(contents, name) if wavelengths is None else in_nanometres(wavelengths)
        stored = replace(stored, labelled=True) if is_ours(contents) else stored
        data = _bands_first(stored, band_axis, len(known) if known else bands, listed=bool(known))
        _check_finite(data)
        full_scale = stored.full_scale or (None if _may_have_fewer_bits(data) else FULL_SCALES.get(data.dtype.name))
        if (name in COUNT_NAMES or Path(source).resolve().parent.name == "cave_1024_28") and not full_scale:
            full_scale = None if in_unit_range(data) else FULL_SCALES["uint16"]
        return Cube(data, known, full_scale)


def read_mask(source: Source, *, band_axis: int | None = None, bands: int | None = None) -> np.ndarray:
    """A float32 mask, (H, W) or (L, H, ·). A mask of whole numbers is divided by its maximum."""
    with opened(source) as (contents, variable):
        stored = contents[choose(contents, variable, MASK_NAMES, [2, 3], "a mask")]
        mask = stored.load().squeeze() if stored.rank == 2 else _bands_first(stored, band_axis, bands)
        if mask.ndim == 3 and len(mask) == 3 and (mask == mask[0]).all():  # a grey picture that was read as RGB
            mask = mask[0]
        mask = np.ascontiguousarray(mask, np.float32)
        _check_finite(mask)
        if mask.max() <= 0:
            raise ValueError("expected a mask that lets light through, got one with no value above zero")
        return mask / mask.max() if mask.max() > 1 and (mask == mask.round()).all() else mask


def read_frame(source: Source, *, names: Sequence[str] = FRAME_NAMES, finite: bool = True) -> np.ndarray:
    """One float32 detector frame (H, W) in the file's own units, preferring variables with these ``names``."""
    with opened(source) as (contents, variable):
        stored = contents[choose(contents, variable, names, [2], "one 2-D frame")]
        frame = np.ascontiguousarray(stored.load().squeeze(), np.float32)
        if finite:
            _check_finite(frame)
        return frame
