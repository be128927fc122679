import io
import struct
import zipfile

import h5py
import numpy as np
import pytest
import scipy.interpolate
import scipy.io
import scipy.sparse
import tifffile
from PIL import Image

from cassi_fast.io import (
    BENCHMARK_WAVELENGTHS,
    Cube,
    find_cubes,
    read_cube,
    read_frame,
    read_mask,
    read_numbers,
    write_cube,
)
from tests.files import savers


@pytest.fixture
def counts(rng):
    return rng.integers(0, 65536, (14, 17, 12), np.uint16)


@pytest.mark.parametrize("name", savers.CUBES)
def test_every_container_gives_the_same_cube(folder, counts, name):
    savers.CUBES[name](folder / name, counts)
    cube = read_cube(name)
    np.testing.assert_array_equal(cube.data, counts.transpose(2, 0, 1), strict=True)
    np.testing.assert_allclose(cube.normalised().data, cube.data / 65535, rtol=1e-6)
    assert cube.wavelengths is None


@pytest.mark.parametrize("dtype", ["uint8", "uint16"])
@pytest.mark.parametrize("name", savers.FRAMES)
def test_every_container_gives_the_same_frame_and_mask(folder, counts, name, dtype):
    frame = (counts[..., 0] // 16).astype(dtype)
    savers.FRAMES[name](folder / name, frame)
    np.testing.assert_array_equal(read_frame(name), frame.astype("f4"), strict=True)
    np.testing.assert_allclose(read_mask(name), frame / frame.max(), rtol=1e-6)


@pytest.mark.parametrize("share", [0.02, 0.3, 0.7])
@pytest.mark.parametrize("name", [name for name in savers.CUBES if "." in name] + ["grey.PNG"])
def test_a_truncated_file_is_refused(folder, counts, name, share):
    is_cube = name in savers.CUBES
    (savers.CUBES | savers.FRAMES)[name](folder / name, counts if is_cube else counts[..., 0])
    largest = max(folder.iterdir(), key=lambda file: file.stat().st_size)
    largest.write_bytes(largest.read_bytes()[: int(share * largest.stat().st_size)])
    with pytest.raises(ValueError, match=name):
        (read_cube if is_cube else read_frame)(name)


def test_binary_masks_agree_however_they_were_saved(folder, rng):
    mask = rng.random((9, 11)) < 0.5
    savers.matlab(folder / "logical.mat", mask)
    savers.matlab(folder / "double.mat", mask * 255.0)
    savers.matlab(folder / "sparse.mat", scipy.sparse.csc_array(mask * 1.0))
    savers.matlab_73(folder / "logical73.mat", mask)
    tifffile.imwrite("bits.tif", mask)
    for name in ("bits.png", "bits.bmp", "pillow.tif"):
        Image.fromarray(mask).save(name)
    Image.fromarray(mask).save("fax.tif", compression="group4", tiffinfo={262: 0})  # zero is white
    indexed = Image.fromarray((~mask).astype("u1"))
    indexed.putpalette([255, 255, 255, 0, 0, 0])
    for name in ("indexed.tif", "indexed.png", "indexed.bmp"):
        indexed.save(name)
    savers.matlab(folder / "rgb.mat", np.dstack([mask * np.uint8(255)] * 3))
    for mode in ("P", "LA", "RGBA"):
        Image.fromarray(mask).convert("L").convert(mode).save(f"{mode}.png")
    for file in folder.iterdir():
        np.testing.assert_array_equal(read_mask(file), mask.astype("f4"), strict=True, err_msg=file.name)


def test_tiffs_whose_zero_is_white_read_as_viewers_show_them(rng):
    masks = rng.random((4, 9, 11)) < 0.5
    for mode in ("1", "L"):
        first, *rest = (Image.fromarray(mask).convert(mode) for mask in masks)
        first.save("one.tif", tiffinfo={262: 0})
        first.save("stack.tif", tiffinfo={262: 0}, save_all=True, append_images=rest)
        np.testing.assert_array_equal(read_mask("one.tif"), masks[0])
        np.testing.assert_array_equal(read_mask("stack.tif"), masks)


def test_a_grey_mask_keeps_its_transmittance(rng):
    mask = 0.8 * rng.random((9, 11), "f4")
    np.save("mask.npy", mask)
    np.testing.assert_array_equal(read_mask("mask.npy"), mask)


def test_doubles_that_matlab_packed_into_bytes_are_not_an_8_bit_image(folder):
    scipy.io.savemat("cube.mat", {"img": np.ones((6, 7, 3), "u1")})
    packed = bytearray((folder / "cube.mat").read_bytes())
    assert packed[144] == 9  # the array's class, uint8
    packed[144] = 6  # double, whose values are still stored as bytes
    (folder / "cube.mat").write_bytes(packed)
    assert read_cube("cube.mat").normalised().data.max() == 1


@pytest.mark.parametrize("save", [savers.matlab, savers.matlab_73])
def test_the_fields_names_pick_the_variable(folder, rng, save):
    arrays = {"mask": rng.random((8, 9)), "meas_real": rng.random((8, 13)), "truth": rng.random((8, 9, 3))}
    save(folder / "all.mat", rng.random((8, 9)), "other", **arrays, wavelengths=[0.45, 0.55, 0.65])
    np.testing.assert_allclose(read_mask("all.mat"), arrays["mask"], rtol=1e-6)
    np.testing.assert_allclose(read_frame("all.mat"), arrays["meas_real"], rtol=1e-6)
    assert read_cube("all.mat").wavelengths == (450, 550, 650)


def test_unknown_names_are_listed_with_the_way_to_choose(rng):
    np.savez("two.npz", a=rng.random((4, 5)), b=np.ones((6, 7)))
    with pytest.raises(ValueError, match=r"a \(4 × 5\), b \(6 × 7\).*FILE:a"):
        read_frame("two.npz")
    assert read_frame("two.npz:b").shape == (6, 7)
    savers.hdf5("groups.h5", np.ones((6, 7)))
    assert read_frame("groups.h5:/entry/values").shape == (6, 7)
    with pytest.raises(ValueError, match=r"named 'c', found a"):
        read_frame("two.npz:c")


@pytest.mark.parametrize("shape", [(5, 20, 30), (20, 5, 30), (40, 20, 20), (20, 30, 25)])
def test_an_unclear_band_axis_is_never_guessed(shape):
    np.save("cube.npy", np.zeros(shape))
    with pytest.raises(ValueError, match="--band-axis"):
        read_cube("cube.npy")
    assert read_cube("cube.npy", band_axis=0).data.shape == shape
    assert read_cube("cube.npy", bands=shape[0]).data.shape == shape
    assert read_cube("cube.npy", wavelengths=range(400, 400 + shape[0])).data.shape == shape


def test_counts_in_floating_point_need_a_peak_outside_the_training_set(folder, counts):
    (folder / "cave_1024_28").mkdir()
    for name in ("scene.mat", "cave_1024_28/scene1.mat"):
        savers.matlab(folder / name, counts.astype("f4"), "img")
    with pytest.raises(ValueError, match="--peak"):
        read_cube("scene.mat").normalised()
    expected = read_cube("scene.mat").normalised(65535).data
    np.testing.assert_array_equal(read_cube("cave_1024_28/scene1.mat").normalised().data, expected)


def test_cave_as_downloaded(folder, rng):
    cube = rng.integers(0, 256, (6, 7, 31), np.uint8)
    for scene in ("beads_ms", "watercolors_ms"):
        inner = folder / "cave" / scene / scene
        inner.mkdir(parents=True)
        for band in range(31):
            image = Image.fromarray(cube[..., band] * np.uint16(257) if scene == "beads_ms" else cube[..., band])
            (image if scene == "beads_ms" else image.convert("RGBA")).save(inner / f"{scene}_{band + 1:02}.png")
        Image.fromarray(cube[..., :3]).save(inner / f"{scene[:-3]}_RGB.bmp")
        for litter in ("Thumbs.db", f"._{scene}_01.png"):
            (inner / litter).write_bytes(b"litter")
    scenes = find_cubes("cave")
    assert [scene.name for scene in scenes] == ["beads_ms", "watercolors_ms"]
    for scene in scenes:
        assert find_cubes(scene) == [scene]
        assert read_cube(scene).wavelengths == tuple(range(400, 701, 10))
        np.testing.assert_allclose(read_cube(scene).normalised().data, cube.transpose(2, 0, 1) / 255, rtol=1e-6)


@pytest.mark.parametrize("name", ["{}nm.png", "leaf2_{}.png"])
def test_band_names_give_wavelengths(folder, name):
    (folder / "bands").mkdir()
    for value, wavelength in enumerate((453.5, 460, 1000)):
        Image.new("L", (5, 4), value).save(folder / "bands" / name.format(wavelength))
    cube = read_cube("bands")
    assert cube.wavelengths == (453.5, 460, 1000) and cube.data[:, 0, 0].tolist() == [0, 1, 2]


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda bands: (bands / "band5.png").unlink(), "number 5 is missing"),
        (lambda bands: Image.new("I;16", (17, 14)).save(bands / "dark.png"), "dark.png"),
        (lambda bands: Image.new("I;16", (17, 14)).save(bands / "band05.png"), "number 5 .*twice"),
        (lambda bands: Image.new("L", (17, 14)).save(bands / "band5.png"), "uint8 in band5.png"),
        (lambda bands: Image.new("RGB", (17, 14), "red").save(bands / "band5.png"), "band5.png: .*colour"),
    ],
)
def test_a_folder_with_a_wrong_band_is_refused(folder, counts, change, message):
    savers.band_folder(folder / "bands", counts)
    change(folder / "bands")
    with pytest.raises(ValueError, match=message):
        read_cube("bands")


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "cp1252"])
def test_envi_gives_wavelengths_and_scale_through_either_file(folder, encoding):
    extra = "Wavelength Units = µm\nreflectance scale factor = 10000\nwavelength = {\n 0.45, 0.55,\n 0.65}\n"
    savers.envi(folder / "scene.hdr", np.full((2, 2, 3), 5000, "i2"), extra=extra, encoding=encoding)
    for name in ("scene.hdr", "scene.raw"):
        assert read_cube(name).wavelengths == (450, 550, 650)
        assert (read_cube(name).normalised().data == 0.5).all()


def test_an_envi_header_finds_its_own_data_among_namesakes(folder):
    ones = np.ones((2, 2, 3), "f4")
    savers.envi(folder / "scene.hdr", ones)
    savers.envi(folder / "scene.dat.hdr", 2 * ones, suffix="")
    assert [read_cube(name).data.max() for name in ("scene.hdr", "scene.dat.hdr")] == [1, 2]
    savers.envi(folder / "old.hdr", ones, suffix="")
    write_cube("old.hdr", Cube(np.full((3, 2, 2), 3, "f4")), overwrite=True)
    assert (read_cube("old.hdr").data == 3).all()


def test_headers_that_promise_too_much_are_refused(folder):
    shape = (200_000, 200_000, 28)
    with h5py.File("huge.h5", "w") as file:
        file.create_dataset("img", shape, "f4", chunks=(8, 8, 28))
    header = io.BytesIO()
    np.lib.format.write_array_header_1_0(header, {"descr": "<f4", "fortran_order": False, "shape": shape})
    (folder / "huge.npy").write_bytes(header.getvalue())
    with zipfile.ZipFile("huge.npz", "w") as archive:
        archive.writestr("img.npy", header.getvalue())
    scipy.io.savemat("huge.mat", {"img": np.ones((6, 7, 3))})
    small = (folder / "huge.mat").read_bytes()
    (folder / "huge.mat").write_bytes(small.replace(struct.pack("<3i", 6, 7, 3), struct.pack("<3i", *shape)))
    savers.envi(folder / "huge.hdr", np.ones((6, 7, 3), "f4"), extra="lines = 2000000000\n")
    for name in ("huge.h5", "huge.npy", "huge.npz", "huge.mat", "huge.hdr"):
        with pytest.raises(ValueError, match="header promises"):
            read_cube(name)


def test_pickled_arrays_are_not_loaded(folder):
    class Marker:
        def __reduce__(self):
            return open, ("unpickled", "w")

    array = np.full((2, 2), Marker())
    np.save("objects.npy", array)
    np.savez("objects.npz", array)
    for name in ("objects.npy", "objects.npz"):
        with pytest.raises(ValueError, match=name):
            read_frame(name)
    assert not (folder / "unpickled").exists()


def test_complex_values_are_refused(folder):
    for save in (savers.matlab, savers.matlab_struct):
        save(folder / "complex.mat", np.ones((3, 4)) * 1j)
        with pytest.raises(ValueError, match="real numbers"):
            read_frame("complex.mat")


@pytest.mark.parametrize("order", [1, -1])
def test_resampling_agrees_with_scipy(counts, order):
    known = np.linspace(400, 700, 12)[::order]
    cube = Cube(counts.transpose(2, 0, 1), tuple(known))
    expected = scipy.interpolate.interp1d(known, cube.data.astype(float), axis=0)([400, *BENCHMARK_WAVELENGTHS, 700])
    np.testing.assert_allclose(cube.resampled([400, *BENCHMARK_WAVELENGTHS, 700]).data, expected, rtol=1e-6)
    with pytest.raises(ValueError, match="within the cube's 400–700 nm"):
        cube.resampled([390, 500])


@pytest.mark.parametrize(
    "text",
    [
        "450\n460.5\n470\n",
        "\ufeff450,460.5,470",
        "nm\r\n450\r\n460.5\r\n470\r\n\r\n",
        "# rig 2\n450 4.605e2 470",
        "450\r\r\n460.5\r\r\n470\r\r\n",
        "[\n450,\n460.5,\n470\n]\n",
    ],
)
def test_lists_of_numbers_from_text(folder, text):
    (folder / "list.csv").write_text(text, encoding="utf-8", newline="")
    assert read_numbers("list.csv") == (450, 460.5, 470)


@pytest.mark.parametrize(
    ("text", "fault"),
    [
        ("450,5\n460,5\n", "'450,5' in line 1"),
        ("nm\nn/a\n460\n", "'n/a' in line 2"),
        ("450\n\n470", "nothing in line 2"),
        ("450,5;460,5", "'5;460' in line 1"),
        ("450,5 460,5", "'5 460' in line 1"),
        ("# band, nm\n1 450\n2 460\n", "'1 450' in line 2"),
        ("", "nothing in line 1"),
    ],
)
def test_decimal_commas_gaps_and_tables_are_refused(folder, text, fault):
    (folder / "list.csv").write_text(text)
    with pytest.raises(ValueError, match=f"one row or column.*{fault}"):
        read_numbers("list.csv")
