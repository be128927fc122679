"""Formats that hold named arrays: MATLAB, NumPy and HDF5."""

import zipfile
from collections.abc import Iterator
from functools import partial
from pathlib import Path
from typing import Any

import h5py
import numpy as np

from .stored import Contents, Stored, smaller_end

MATLAB_TYPES = {"double": "float64", "single": "float32", "logical": "bool"} | {
    f"{sign}int{bits}": f"{sign}int{bits}" for sign in ("", "u") for bits in (8, 16, 32, 64)
}


def open_npy(path: Path) -> Contents:
    mapped = np.load(path, mmap_mode="r", allow_pickle=False)
    return {"array": Stored(mapped.shape, lambda: np.array(mapped))}


def open_npz(path: Path) -> Contents:
    def fetch(name: str) -> np.ndarray:
        with np.load(path, allow_pickle=False) as arrays:
            return arrays[name]

    contents = {}
    with zipfile.ZipFile(path) as archive:
        for member in archive.namelist():
            with archive.open(member) as stream:
                old = np.lib.format.read_magic(stream) == (1, 0)
                shape, _, _ = (np.lib.format.read_array_header_1_0 if old else np.lib.format.read_array_header_2_0)(
                    stream
                )
            contents[member.removesuffix(".npy")] = Stored(shape, partial(fetch, member))
    return contents


def open_hdf5(path: Path) -> Contents:
    def fetch(name: str, from_matlab: bool) -> np.ndarray:
        with h5py.File(path) as file:
            array = np.asarray(file[name][()])
        return array.T if from_matlab else array

    def add(name: str, item: Any) -> None:
        if not isinstance(item, h5py.Dataset) or not item.shape or name.startswith("#"):  # "#refs#" holds cells
            return
        matlab_class = np.asarray(item.attrs.get("MATLAB_class", "")).astype(str).item()
        if not matlab_class:
            contents[name] = Stored(item.shape, partial(fetch, name, False), smaller_end(item.shape))
        elif matlab_class in MATLAB_TYPES and "MATLAB_empty" not in item.attrs:
            contents[name.replace("/", ".")] = Stored(item.shape[::-1], partial(fetch, name, True))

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

    contents = {}
    for name, shape, matlab_class in scipy.io.whosmat(path):
        if matlab_class == "struct":
            struct = scipy.io.loadmat(path, variable_names=[name], simplify_cells=True, mat_dtype=True)[name]
            contents.update(_fields(name, struct))
        elif matlab_class in MATLAB_TYPES or matlab_class == "sparse":
            contents[name] = Stored(shape, partial(fetch, name, matlab_class))
    return contents


def _fields(name: str, value: Any) -> Iterator[tuple[str, Stored]]:
    if isinstance(value, dict):
        for field, inner in value.items():
            yield from _fields(f"{name}.{field}", inner)
    elif isinstance(value, np.ndarray) and value.dtype.kind in "buif":
        yield name, Stored.of(value)
