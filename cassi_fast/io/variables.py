"""Formats that hold named arrays: MATLAB, NumPy and HDF5."""

import io
import struct
import warnings
import zipfile
from collections.abc import Iterator
from contextlib import suppress
from functools import partial
from pathlib import Path
from typing import IO, Any

import h5py
import numpy as np
from numpy.lib import format as npy

from .stored import Contents, Stored, smaller_end

MATLAB_TYPES = {"double": "float64", "single": "float32", "logical": "bool"} | {
    f"{sign}int{bits}": f"{sign}int{bits}" for sign in ("", "u") for bits in (8, 16, 32, 64)
}
MATLAB_HEADER, MATLAB_MATRIX, MATLAB_COMPRESSED = 128, 14, 15
ENOUGH_FOR_A_NAME = 2048  # bytes at the start of a variable


def _npy_shape(stream: IO[bytes]) -> tuple[int, ...]:
    is_first_version = npy.read_magic(stream) == (1, 0)
    return (npy.read_array_header_1_0 if is_first_version else npy.read_array_header_2_0)(stream)[0]


def open_npy(path: Path) -> Contents:
    def parts(axis: int, first: int) -> Iterator[np.ndarray]:
        # A map that stayed open would keep all that it has read in memory.
        return (np.moveaxis(np.load(path, "r"), axis, 0)[index] for index in range(first, shape[axis]))

    with path.open("rb") as stream:
        shape = _npy_shape(stream)
    return {"array": Stored(shape, partial(np.load, path, allow_pickle=False), parts=parts)}


def open_npz(path: Path) -> Contents:
    def fetch(name: str) -> np.ndarray:
        with np.load(path, allow_pickle=False) as arrays:
            return arrays[name]

    contents = {}
    with zipfile.ZipFile(path) as archive:
        for member in archive.namelist():
            with archive.open(member) as stream:
                contents[member.removesuffix(".npy")] = Stored(_npy_shape(stream), partial(fetch, member))
    return contents


def open_hdf5(path: Path) -> Contents:
    def fetch(name: str, from_matlab: bool) -> np.ndarray:
        with h5py.File(path) as file:
            array = np.asarray(file[name][()])
        return array.T if from_matlab else array

    def parts(name: str, from_matlab: bool, axis: int, first: int) -> Iterator[np.ndarray]:
        with h5py.File(path) as file:
            array = file[name]
            axis = array.ndim - 1 - axis if from_matlab else axis
            for index in range(first, array.shape[axis]):
                part = array[(slice(None),) * axis + (index,)]
                yield part.T if from_matlab else part

    def add(name: str, item: Any) -> None:
        if not isinstance(item, h5py.Dataset) or not item.shape or name.startswith("#"):  # "#refs#" holds cells
            return
        matlab_class = np.asarray(item.attrs.get("MATLAB_class", "")).astype(str).item()
        if not matlab_class:
            contents[name] = Stored(
                item.shape, partial(fetch, name, False), smaller_end(item.shape[-3:]), parts=partial(parts, name, False)
            )
        elif matlab_class in MATLAB_TYPES and "MATLAB_empty" not in item.attrs:
            contents[name.replace("/", ".")] = Stored(
                item.shape[::-1], partial(fetch, name, True), parts=partial(parts, name, True)
            )

    contents: Contents = {}
    with h5py.File(path) as file:
        file.visititems(add)
    return contents


def open_matlab(path: Path) -> Contents:
    if h5py.is_hdf5(path):  # version 7.3
        return open_hdf5(path)
    import scipy.io
    import scipy.sparse

    def fetch(name: str, matlab_class: str) -> np.ndarray:
        array = scipy.io.loadmat(path, variable_names=[name])[name]
        if scipy.sparse.issparse(array):
            return array.toarray()
        # MATLAB stores whole-numbered doubles as small integers, which would pass for an 8- or 16-bit image.
        return array.astype(MATLAB_TYPES[matlab_class], copy=False) if array.dtype.kind in "ui" else array

    contents: Contents = {}
    for name, shape, matlab_class in _matlab_variables(path):
        if matlab_class == "struct":
            contents |= _struct(path, name)
        elif matlab_class in MATLAB_TYPES or matlab_class == "sparse":
            contents[name] = Stored(shape, partial(fetch, name, matlab_class))
    return contents


def _matlab_variables(path: Path) -> Iterator[tuple[str, tuple[int, ...], str]]:
    """``whosmat`` on each variable by itself, since it fails on MATLAB's objects, and overlooks a file's lost end."""
    import scipy.io

    size = path.stat().st_size
    with path.open("rb") as stream:
        if scipy.io.matlab.matfile_version(stream)[0] == 0:  # version 4 has neither objects nor lengths
            yield from scipy.io.whosmat(stream)
            return
        header = stream.read(MATLAB_HEADER)
        tag = struct.Struct("<2I" if header.endswith(b"IM") else ">2I")
        while (start := stream.tell()) < size:
            first = stream.read(ENOUGH_FOR_A_NAME)
            kind, length = tag.unpack_from(first.ljust(tag.size))
            if kind not in (MATLAB_MATRIX, MATLAB_COMPRESSED) or stream.seek(start + tag.size + length) > size:
                raise ValueError(f"the file is cut short or damaged in the variable at byte {start}")
            with suppress(TypeError):  # a string, datetime, table or the like has no shape
                found = scipy.io.whosmat(io.BytesIO(header + first[: tag.size + length]))
                yield from (variable for variable in found if not variable[0].startswith("__"))


def _struct(path: Path, name: str) -> Contents:
    """A struct's numeric fields, as STRUCT.FIELD."""
    import scipy.io

    def fields(name: str, value: Any) -> Iterator[tuple[str, np.ndarray]]:
        if isinstance(value, dict):
            for field, inner in value.items():
                yield from fields(f"{name}.{field}", inner)
        elif isinstance(value, np.ndarray) and value.dtype.kind in "buifc":
            yield name, value

    def load(as_class: bool) -> dict[str, np.ndarray]:
        loaded = scipy.io.loadmat(path, variable_names=[name], simplify_cells=True, mat_dtype=as_class)[name]
        return dict(fields(name, loaded))

    arrays = load(as_class=False)
    if integers := [field for field, array in arrays.items() if array.dtype.kind in "ui"]:
        with warnings.catch_warnings(action="ignore"):  # that complex fields, which are not used, become real
            typed = load(as_class=True)
        arrays |= {field: typed[field] for field in integers}
    return {field: Stored.of(array) for field, array in arrays.items()}
