import numpy as np
import pytest
import scipy.io
import spectral
import tifffile
import torch

from cassi_fast.io import Cube, atomic_write, read_cube, read_frame, write_cube, write_frame

NAMES = ["a.mat", "a.MAT", "a.npy", "a.NPY", "a.npz", "a.tif", "é a.TIFF", "a.hdr", "a.HDR"]
WAVELENGTHS = (453.5, 550.25, 648.0)


@pytest.mark.parametrize("dtype", ["float32", "float64", "uint16"])
@pytest.mark.parametrize("name", NAMES)
def test_what_is_written_reads_back(rng, name, dtype):
    data = (1000 * rng.random((3, 5, 7))).astype(dtype)
    write_cube(name, Cube(data, WAVELENGTHS))
    cube = read_cube(name)
    np.testing.assert_array_equal(cube.data, data, strict=True)
    assert cube.wavelengths == (None if "npy" in name.lower() else WAVELENGTHS)
    write_frame(name, data[0], overwrite=True)
    np.testing.assert_array_equal(read_frame(name), data[0].astype("f4"))


@pytest.mark.parametrize("name", ["a.mat", "a.npz", "a.tif", "a.hdr"])
def test_a_cube_with_more_bands_than_rows_reads_back(rng, name):
    data = rng.random((9, 5, 7))
    write_cube(name, Cube(data))
    np.testing.assert_array_equal(read_cube(name).data, data)


@pytest.mark.parametrize("shape", [(1, 5, 7), (3, 1, 7), (3, 1, 1)])
@pytest.mark.parametrize("name", ["a.mat", "a.npz", "a.hdr"])
def test_one_band_row_or_pixel_reads_back(rng, name, shape):
    data = rng.random(shape)
    write_cube(name, Cube(data))
    np.testing.assert_array_equal(read_cube(name).data, data, strict=True)


def test_tensors_and_arrays_of_wavelengths_are_written():
    write_cube("a.mat", Cube(torch.ones(3, 5, 7), np.array(WAVELENGTHS)))
    write_frame("b.mat", torch.ones(5, 7))
    assert read_cube("a.mat").wavelengths == WAVELENGTHS and read_frame("b.mat").sum() == 35
    with pytest.raises(TypeError, match="Cube"):
        write_cube("c.mat", np.ones((3, 5, 7)))
    with pytest.raises(ValueError, match="a frame"):
        write_frame("c.mat", np.ones((3, 5, 7)))


def test_a_full_scale_that_the_type_does_not_show_is_not_lost():
    write_cube("a.mat", Cube(np.full((3, 5, 7), 5000, "u2"), full_scale=10000))
    assert (read_cube("a.mat").normalised().data == 0.5).all()


def test_other_libraries_open_the_files(rng):
    data = rng.random((3, 5, 7), "f4")
    for name in ("a.mat", "a.npy", "a.tif", "a.hdr"):
        write_cube(name, Cube(data, WAVELENGTHS))
    matlab, envi = scipy.io.loadmat("a.mat"), spectral.open_image("a.hdr")
    for opened in (matlab["img"], np.load("a.npy"), envi.open_memmap(), tifffile.imread("a.tif").transpose(1, 2, 0)):
        np.testing.assert_array_equal(opened, data.transpose(1, 2, 0))
    assert tuple(matlab["wavelengths"][0]) == tuple(envi.bands.centers) == WAVELENGTHS
    with tifffile.TiffFile("a.tif") as file:
        assert file.imagej_metadata["Labels"] == ["453.5 nm", "550.25 nm", "648 nm"]


def test_a_failed_write_leaves_the_old_file(folder):
    (folder / "a.txt").write_text("old")
    with pytest.raises(KeyboardInterrupt), atomic_write("a.txt") as temporary:
        temporary.write_text("half")
        raise KeyboardInterrupt
    assert {file.name: file.read_text() for file in folder.iterdir()} == {"a.txt": "old"}


def test_envi_data_is_not_replaced_unasked(folder):
    (folder / "a.img").write_text("old")
    with pytest.raises(FileExistsError, match="--overwrite"):
        write_cube("a.hdr", Cube(np.ones((3, 5, 7))))
    assert {file.name: file.read_text() for file in folder.iterdir()} == {"a.img": "old"}
