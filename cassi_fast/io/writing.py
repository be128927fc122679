"""Cubes and frames as MATLAB, NumPy, TIFF and ENVI files."""

import os
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import tifffile
from numpy.lib import format as npy

from .atomic import atomic_write, check_free, check_suffix
from .cube import Cube
from .envi import check_shadows_nothing, write_envi
from .lists import FromFile
from .reading import FORMAT_VERSION, VERSION_NAME, Source, files_of
from .stored import describe

SUFFIXES = (".mat", ".npy", ".npz", ".tif", ".tiff", ".hdr")
MATLAB_LIMIT = 2**31  # bytes in one variable


def check_outputs(outputs: Iterable[Path], inputs: Iterable[Source | Sequence[float] | None], overwrite: bool) -> None:
    """Refuse, before any work is done, outputs that would replace an input, each other or an existing file.

    Lists of numbers count among the ``inputs`` if they were read from a file.
    """

    def identity(path: Path) -> tuple[int, int]:  # links and letter case give one file many names
        return path.stat().st_dev, path.stat().st_ino

    given = (source.source if isinstance(source, FromFile) else source for source in inputs)
    sources = [source for source in given if isinstance(source, str | os.PathLike) and source]
    protected = {identity(file) for source in sources for file in files_of(source) if file.exists()}
    planned = set()
    for output in outputs:
        for path in (output, output.with_suffix(".img")) if output.suffix.lower() == ".hdr" else (output,):
            real = path.resolve()  # "new/../input" names an input as soon as the folder is made
            if real.exists() and identity(real) in protected:
                raise ValueError(f"{path} is an input, and inputs are never replaced; choose another output")
            if str(real).lower() in planned:
                raise ValueError(f"two outputs would both be written to {path}; rename an input or run them apart")
            planned.add(str(real).lower())
            check_free(path, overwrite)
        if output.suffix.lower() == ".hdr":
            check_shadows_nothing(output)


def write_cube(path: Source, cube: Cube, *, overwrite: bool = False) -> None:
    """Write a cube in the format that the suffix names, with its wavelengths in all but ``.npy``.

    Files record no full scale, so a cube whose type does not show its own is divided by it first.
    """
    if not isinstance(cube, Cube):
        raise TypeError(f"expected a Cube, as in Cube(array, wavelengths), got {type(cube).__name__}")
    cube = cube if cube.type_shows_scale else cube.scaled()
    _write(Path(path), "img", cube.data, cube.wavelengths, {}, overwrite)


def write_frame(
    path: Source,
    frame: np.ndarray,
    *,
    variables: Mapping[str, Any] | None = None,
    overwrite: bool = False,
) -> None:
    """Write a frame (H, W) in the format that the suffix names, with further ``variables`` in ``.mat`` and ``.npz``."""
    if np.ndim(frame) != 2:
        raise ValueError(f"expected a frame (H, W), got shape {tuple(np.shape(frame))}")
    _write(Path(path), "meas", np.asarray(frame), None, variables or {}, overwrite)


def _write(
    path: Path,
    name: str,
    data: np.ndarray,
    wavelengths: Sequence[float] | None,
    variables: Mapping[str, Any],
    overwrite: bool,
) -> None:
    suffix = check_suffix(path, SUFFIXES)
    if data.dtype.name in ("bool", "int8", "float16"):  # types that MATLAB or ENVI lack
        data = data.astype(np.float32)
    if suffix == ".mat" and data.nbytes >= MATLAB_LIMIT:
        raise ValueError(f"a .mat file holds under 2 GiB, too little for {describe(data.shape)}; write .hdr or .npy")
    bands_last = np.moveaxis(data, 0, -1) if data.ndim == 3 else data
    if suffix == ".hdr":
        check_shadows_nothing(path)
    named: dict[str, Any] = {VERSION_NAME: FORMAT_VERSION, **variables}
    named |= {"wavelengths": np.asarray(wavelengths)} if wavelengths else {}
    # A .mat file that is cut between two variables looks whole, so the one that it cannot do without comes last.
    named = named | {name: bands_last} if suffix == ".mat" else {name: bands_last} | named

    with atomic_write(path, overwrite=overwrite) as temporary:
        if suffix == ".mat":
            import scipy.io

            scipy.io.savemat(temporary, named, appendmat=False)
        elif suffix == ".npy":
            write_npy(temporary, bands_last)
        elif suffix == ".npz":
            with temporary.open("wb") as stream:
                np.savez(stream, **named)
        elif suffix == ".hdr":
            write_envi(temporary, data, wavelengths)
        else:
            _write_tiff(temporary, data, wavelengths)


def write_npy(path: Path, array: np.ndarray) -> None:
    """``np.save`` would not notice a disk that fills up within the last few kilobytes."""
    array = np.ascontiguousarray(array)
    with path.open("wb") as stream:
        npy.write_array_header_1_0(stream, npy.header_data_from_array_1_0(array))
        stream.write(array.data)


def _write_tiff(path: Path, data: np.ndarray, wavelengths: Sequence[float] | None) -> None:
    """One page per band, labelled with its wavelength; as an ImageJ stack where ImageJ knows the type."""
    metadata: dict[str, Any] = {"axes": "ZYX"[-data.ndim :]}
    if wavelengths:
        metadata["Labels"] = [f"{wavelength:.10g} nm" for wavelength in wavelengths]
    imagej = data.dtype.name in ("uint8", "uint16", "float32") and data.nbytes < 2**32 - 2**25
    dtype = data.dtype.newbyteorder("=")
    # As bytes, since arrays would go through NumPy's writer: see write_npy.
    pages = (page.astype(dtype, copy=False).tobytes() for page in (data if data.ndim == 3 else [data]))
    tifffile.imwrite(
        path, pages, shape=data.shape, dtype=dtype, imagej=imagej, photometric="minisblack", metadata=metadata
    )
