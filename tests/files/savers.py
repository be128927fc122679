"""Files written by other libraries, laid out as the programs of the field save them. Cubes come in as (H, W, L)."""

import struct

import h5py
import imagecodecs
import numpy as np
import OpenEXR
import scipy.io
import tifffile
from PIL import Image

MATLAB_CLASSES = {"float64": "double", "float32": "single", "bool": "logical"}
ENVI_TYPES = {"uint8": 1, "int16": 2, "float32": 4, "float64": 5, "uint16": 12}


def matlab(path, array, name="data", **others):
    scipy.io.savemat(path, {name: array, **others}, do_compression=True, appendmat=False)


def matlab_struct(path, array):
    scipy.io.savemat(path, {"capture": {"values": array, "exposure": 0.1, "note": "bench 2"}})


def matlab_73(path, array, name="data", **others):
    with h5py.File(path, "w", userblock_size=512) as file:
        for key, value in {name: array, **others}.items():
            stored = np.atleast_2d(value).T
            dataset = file.create_dataset(key, data=stored.astype("u1") if stored.dtype == bool else stored)
            dataset.attrs["MATLAB_class"] = np.bytes_(MATLAB_CLASSES.get(stored.dtype.name, stored.dtype.name))
        file.create_dataset("note", data=np.ones((5, 3), "u2")).attrs["MATLAB_class"] = np.bytes_("char")
    with path.open("r+b") as stream:
        stream.write(b"MATLAB 7.3 MAT-file".ljust(124) + b"\x00\x02IM")


def hdf5(path, array):
    with h5py.File(path, "w") as file:
        file.create_dataset("entry/values", data=array, compression="gzip")


def npy(path, array):
    with path.open("wb") as stream:
        np.save(stream, array)


def bands_first(array):
    return np.moveaxis(array, -1, 0) if array.ndim == 3 else array


def envi(path, array, interleave="bil", order=0, suffix=".raw", newline="\n", extra="", encoding="utf-8"):
    array = np.atleast_3d(array)
    layout = {"bsq": (2, 0, 1), "bil": (0, 2, 1), "bip": (0, 1, 2)}[interleave]
    values = array.transpose(layout).astype(array.dtype.newbyteorder("<>"[order]))
    path.with_suffix(suffix).write_bytes(bytes(16) + values.tobytes())
    header = (
        f"ENVI\ndescription = {{\n  A capture}}\nsamples = {array.shape[1]}\nlines   = {array.shape[0]}\n"
        f"bands   = {array.shape[2]}\nheader offset = 16\nfile type = ENVI Standard\n"
        f"data type = {ENVI_TYPES[array.dtype.name]}\ninterleave = {interleave}\nbyte order = {order}\n{extra}"
    )
    path.write_text(header, newline=newline, encoding=encoding)


def appended_tiff(path, array):
    for band in bands_first(np.atleast_3d(array)):
        tifffile.imwrite(path, band, append=True)


def pillow_tiff(path, array):
    first, *rest = (Image.fromarray(band.copy()) for band in bands_first(np.atleast_3d(array)))
    first.save(path, save_all=True, append_images=rest, compression="tiff_lzw")


def exr(path, channels):
    planes = {name: np.ascontiguousarray(plane) for name, plane in channels.items()}
    OpenEXR.File({"compression": OpenEXR.ZIP_COMPRESSION, "type": OpenEXR.scanlineimage}, planes).write(str(path))


def lsm(path, array, wavelengths):
    """A Zeiss lambda scan: its channels as the planes of one page, a thumbnail, and their ranges in metres."""
    info = np.zeros((), tifffile.TIFF.CZ_LSMINFO)
    info["MagicNumber"], info["StructureSize"] = 67127628, info.nbytes
    info["DimensionY"], info["DimensionX"], info["DimensionChannels"] = array.shape
    info["DimensionZ"] = info["DimensionTime"] = info["SpectralScan"] = 1
    ranges = np.array([(nm - 4, nm + 4) if nm else (0, 0) for nm in wavelengths]) * 1e-9
    for _ in range(2):  # the first tells where the ranges go
        with tifffile.TiffWriter(path) as file:
            tags, layout = [(34412, "B", info.nbytes, info.tobytes(), True)], {"planarconfig": "separate"}
            file.write(bands_first(array), photometric="minisblack", extratags=tags, metadata=None, **layout)
            file.write(np.zeros((3, 4, 4), "u1"), photometric="rgb", subfiletype=1, metadata=None, **layout)
        info["OffsetChannelWavelength"] = path.stat().st_size
    with path.open("ab") as stream:
        stream.write(struct.pack("<i", len(ranges)) + ranges.tobytes())


def band_folder(path, array, name="band{}.png"):
    path.mkdir(parents=True)
    for number, band in enumerate(bands_first(array), 1):
        Image.fromarray(band.copy()).save(path / name.format(number))


ANY_ARRAY = {
    "v5.mat": matlab,
    "UPPER.MAT": matlab,
    "struct.mat": matlab_struct,
    "v73.mat": matlab_73,
    "Ünï cödé.npy": npy,
    "fortran.npy": lambda path, array: npy(path, np.asfortranarray(array).astype(array.dtype.newbyteorder(">"))),
    "arrays.npz": lambda path, array: np.savez_compressed(path, array, exposure=0.1),
    "plain.h5": hdf5,
    "imagej.tif": lambda path, array: tifffile.imwrite(path, bands_first(array), imagej=True, byteorder=">"),
    "ome.ome.tif": lambda path, array: tifffile.imwrite(path, bands_first(array), photometric="minisblack"),
    "as-is.TIFF": lambda path, array: tifffile.imwrite(path, array, photometric="minisblack"),
    "appended.tif": appended_tiff,
    "lzw.tif": pillow_tiff,
    "bil.hdr": envi,
    "WINDOWS.HDR": lambda path, array: envi(path, array, "bsq", 1, ".DAT", "\r\n"),
    "bare.hdr": lambda path, array: envi(path, array, "bip", suffix=""),
}
CUBES = ANY_ARRAY | {
    "bands": band_folder,
    "tiff bands": lambda path, array: band_folder(path, array, "Scène {}.TIF"),
    "bands-first.h5": lambda path, array: hdf5(path, bands_first(array)),
    "gdal.tif": lambda path, array: tifffile.imwrite(
        path, array, photometric="minisblack", planarconfig="contig", metadata=None, compression="zlib"
    ),
}
FRAMES = ANY_ARRAY | {
    "grey.PNG": lambda path, array: Image.fromarray(array).save(path),
    "rgb.png": lambda path, array: path.write_bytes(imagecodecs.png_encode(np.dstack([array] * 3))),
    "rgb.tif": lambda path, array: tifffile.imwrite(path, np.dstack([array] * 3), photometric="rgb"),
    "camera.pgm": lambda path, array: Image.fromarray(array).save(path),
}
