"""TIFF, with its dialects: ImageJ, OME and Zeiss LSM."""

import logging
import os
import re
import struct
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import BinaryIO

import numpy as np
import tifffile

from .pictures import grey, nanometres_in
from .stored import Contents, Stored, smaller_end

VALUE_BYTES = {code: struct.calcsize(f"<{form}") for code, form in tifffile.TIFF.DATA_FORMATS.items()}

tifffile.logger().addHandler(logging.NullHandler())  # what matters of its complaints is checked here


@contextmanager
def whole_tiff(path: Path) -> Iterator[tifffile.TiffFile]:
    """Open a TIFF file that lacks nothing. tifffile only logs that one is cut short, and goes on with fewer bands."""
    with tifffile.TiffFile(path) as file:
        with path.open("rb") as stream:
            _check_directories(stream, file.tiff)
        series = file.series[0]
        if file.is_imagej and not file.is_ome and not file.is_shaped and series.kind != "imagej":
            raise ValueError("the file is cut short: it holds fewer images than ImageJ's description says")
        if file.is_ome and any(page is None for page in series):  # which would be read as zeros
            raise ValueError("some planes that its OME description lists are missing, or their files are")
        yield file


def _check_directories(stream: BinaryIO, form: tifffile.TiffFormat) -> None:
    """Every page's directory and the values that it points to are in the file, and the last one says that it is."""
    size, pointer = os.fstat(stream.fileno()).st_size, form.offsetformat
    seen: set[int] = set()

    def read(length: int) -> bytes:
        if stream.tell() + length > size:
            raise ValueError(f"the file is cut short or damaged at page {max(len(seen), 1)}")
        return stream.read(length)

    stream.seek(form.offsetsize)
    while offset := struct.unpack(pointer, read(form.offsetsize))[0]:
        if offset in seen:
            raise ValueError(f"the file is damaged: page {len(seen)} leads back to an earlier one")
        seen.add(offset)
        stream.seek(min(offset, size))
        (tags,) = struct.unpack(form.tagnoformat, read(form.tagnosize))
        for _, kind, count, value in struct.iter_unpack(form.tagheaderformat, read(tags * form.tagsize)):
            length = count * VALUE_BYTES.get(kind, 0)
            if length > form.offsetsize and struct.unpack(pointer, value)[0] + length > size:
                read(size)


def open_tiff(path: Path) -> Contents:
    with whole_tiff(path) as file:
        first, page = file.series[0], file.series[0].keyframe
        # Pages that were appended one by one are each a series.
        count = len(file.series) if first.ndim == 2 and all(s.shape == first.shape for s in file.series) else 1
        shape, axes = ((count, *first.shape), "IYX") if count > 1 else (first.shape, first.axes)
        is_picture = axes.endswith("YXS") and page.photometric == tifffile.PHOTOMETRIC.RGB and shape[-1] <= 4
        labels = (file.imagej_metadata or (file.shaped_metadata or [{}])[0]).get("Labels", [])
        channels = _lsm_channels(file.lsm_metadata or {}) if axes[-3:] == "CYX" else {}
        full_scale = _full_scale(page)
        is_paged = len(file.pages) == shape[0] and page.shape == shape[1:]
        run = first.dataoffset, first.dtype.newbyteorder(file.byteorder), first.shape
    if is_picture:
        shape, axes = shape[:-1], axes[:-1]
    channels_first = len(axes) == 4 and axes[0] == "C"

    def fetch() -> np.ndarray:
        with tifffile.TiffFile(path) as file:
            array = np.stack([series.asarray() for series in file.series]) if count > 1 else file.asarray()
            array = _as_shown(array, file)
        array = grey(array) if is_picture else array
        array = array[..., list(channels), :, :] if channels else array
        return array.swapaxes(0, 1) if channels_first else array

    def pages(start: int) -> Iterator[np.ndarray]:
        with tifffile.TiffFile(path) as file:
            for number in range(start, len(file.pages)):
                array = _as_shown(file.pages[number].asarray(), file)
                yield grey(array) if is_picture else array

    def parts(axis: int, start: int) -> Iterator[np.ndarray] | None:
        if axis or channels or channels_first:
            return None
        if is_paged:
            return pages(start)
        offset, dtype, whole = run  # ImageJ gives a long stack only its first page
        if offset is None or whole != shape:
            return None
        return (np.memmap(path, dtype, "r", offset, whole)[number] for number in range(start, whole[0]))

    shape = (*shape[:-3], len(channels), *shape[-2:]) if channels else shape
    shape = (shape[1], shape[0], *shape[2:]) if channels_first else shape
    if "Q" in axes:  # an array saved as it was, whose pages need not be images
        contents = {"image": Stored(shape, fetch, smaller_end(shape[-3:]), False, full_scale, parts)}
    else:
        contents = {"image": Stored(shape, fetch, -1 if axes[-1] == "S" else 0, True, full_scale, parts)}
    if wavelengths := list(channels.values()) or nanometres_in(labels):
        contents["wavelengths"] = Stored.of(wavelengths)
    return contents


def _full_scale(page: tifffile.TiffPage) -> float | None:
    """That of the 9 to 15 bits that a camera packs its values into, or says that it uses."""
    highest = page.tags.valueof("MaxSampleValue") if page.bitspersample == 16 else 2**page.bitspersample - 1
    is_counts = page.dtype == np.uint16 and highest in [2**bits - 1 for bits in range(9, 16)]
    return float(highest) if is_counts else None


def _lsm_channels(metadata: dict) -> dict[int, float]:
    """The wavelength of each channel of a lambda scan that has one, as the transmitted light's does not."""
    if any(metadata.get(f"Offset{part}") and part not in metadata for part in ("ChannelColors", "ChannelWavelength")):
        raise ValueError("the file is cut short or damaged in its list of channels")
    names = metadata.get("ChannelColors", {}).get("ColorNames", [])
    named = {index: float(name) for index, name in enumerate(names) if re.fullmatch(r"\d{3,4}(\.\d+)?", name.strip())}
    ranges = enumerate(metadata.get("ChannelWavelength", []))  # in metres
    centres = {index: 1e9 * np.mean(ends) for index, ends in ranges if 1e-7 < min(ends) <= max(ends) < 1e-5}
    channels = centres if len(centres) >= len(named) else named
    return channels if len(set(channels.values())) == len(channels) > 1 else {}


def _as_shown(array: np.ndarray, file: tifffile.TiffFile) -> np.ndarray:
    """The greys that a viewer shows, where zero is white or there is a grey palette."""
    page = file.series[0].keyframe
    if file.is_shaped or file.is_imagej or file.is_lsm or page.bitspersample > 8:  # measurements, stored as they are
        return array
    if page.photometric == tifffile.PHOTOMETRIC.MINISWHITE:
        return (2**page.bitspersample - 1 - array).astype(array.dtype)
    palette = page.colormap if page.photometric == tifffile.PHOTOMETRIC.PALETTE else None
    if palette is not None and (palette == palette[0]).all():
        return (palette[0] >> 8).astype(np.uint8).take(array)
    return array
