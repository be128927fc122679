"""Files as cameras, microscopes, MATLAB and the field's data sets write them."""

import json
import struct
import zlib
from pathlib import Path

import h5py
import numpy as np
import pytest
import scipy.io
import spectral
import tifffile

from cassi_fast.io import find_cubes, read_cube, read_frame, stacks
from tests.files import savers

WAVELENGTHS = (420.0, 430.5, 550.0, 700.0, 1000.0)


@pytest.fixture
def counts(rng):
    return rng.integers(0, 65536, (14, 17, 5), np.uint16)


def assert_gives(source, array, wavelengths=None):
    cube = read_cube(source)
    np.testing.assert_array_equal(cube.data, savers.bands_first(array), strict=True)
    assert cube.wavelengths == wavelengths


def edit(file, old, new):
    assert old in file.read_text()
    file.write_text(file.read_text().replace(old, new))


@pytest.mark.parametrize("order", [0, 1])
@pytest.mark.parametrize("interleave", ["Bsq", "Bil", "bIP"])
def test_envi_in_mixed_case(folder, counts, interleave, order):
    spectral.envi.save_image("cube.hdr", counts, interleave=interleave.lower(), byteorder=order)
    edit(folder / "cube.hdr", f"interleave = {interleave.lower()}", f"Interleave = {interleave}")
    assert_gives("cube.hdr", counts)


@pytest.mark.parametrize("dtype", ["uint16", "int16", "float32", "float64"])
@pytest.mark.parametrize("gain", [1, 16, 256])
def test_envi_without_a_byte_order_is_little_endian_unless_it_looks_otherwise(folder, rng, dtype, gain):
    ramp = np.linspace(0, 3000 if gain == 1 else 100, 60)[:, None] + rng.normal(20, 2 if gain > 1 else 40, (40, 60, 5))
    scene = (ramp.clip(0).round() * gain).astype(dtype)
    for order in (0, 1):
        savers.envi(folder / f"{order}.hdr", scene, order=order)
        edit(folder / f"{order}.hdr", f"byte order = {order}\n", "")
    assert_gives("0.hdr", scene)
    if gain == 1 and "int" in dtype:
        with pytest.raises(ValueError, match="look big-endian"):
            read_cube("1.hdr")


@pytest.mark.parametrize(
    "text",
    [
        "Wavelength =\n{420, 430.5, 550, 700, 1000}\n",
        "wavelength = {\n420,\n430.5,\n; red\n550,\n700,\n1000,\n}",
        "wavelength = {4.2E2, 430.5, 550, 700, 1000} ; nm\nfwhm = {1, 1, 1, 1, 1}\nsensor type =\n",
    ],
)
def test_envi_wavelengths_as_makers_lay_them_out(folder, counts, text):
    savers.envi(folder / "cube.hdr", counts, extra=text)
    assert_gives("cube.hdr", counts, WAVELENGTHS)


def test_envi_data_with_the_makers_own_suffix(folder, counts, monkeypatch, refused):
    listings, listing = [], Path.iterdir
    for number in range(20):
        savers.envi(folder / f"{number}.hdr", counts, suffix=".hyspex" if number % 2 else ".raw")
        (folder / f"{number}.log").write_bytes(bytes(5000))
    monkeypatch.setattr(Path, "iterdir", lambda path: listings.append(path) or listing(path))
    for number in range(20):
        assert_gives(f"{number}.hdr", counts)
    assert len(listings) == 1
    savers.envi(folder / "twice.hdr", counts, suffix=".one")
    savers.envi(folder / "twice.hdr", counts, suffix=".two")
    assert "twice.one or twice.two" in refused("convert twice.hdr --out c.mat")
    assert_gives("twice.two", counts)
    savers.envi(folder / "Mixed.Hdr", counts, suffix=".Raw")
    for name in ("Mixed.Hdr", "Mixed.Raw"):
        assert_gives(name, counts)


def element(kind, contents):
    return struct.pack("<2I", kind, len(contents)) + contents + bytes(-len(contents) % 8)


def matlab_array(matlab_class, name, shape, contents):
    flags, dimensions = element(6, struct.pack("<2I", matlab_class, 0)), element(5, struct.pack("<2i", *shape))
    return element(14, flags + dimensions + element(1, name) + contents)


def matlab_object(name, kind):
    """As MATLAB stores a string, datetime or table: no shape, and a reference into an unnamed last variable."""
    reference = matlab_array(13, b"", (6, 1), element(6, struct.pack("<6I", 0xDD000000, 2, 1, 1, 1, 1)))
    names = element(1, name) + element(1, b"MCOS") + element(1, kind)
    return element(14, element(6, struct.pack("<2I", 17, 0)) + names + reference)


@pytest.mark.parametrize("compressed", [False, True])
def test_a_mat_file_with_strings_dates_and_tables(folder, counts, compressed):
    scipy.io.savemat("plain.mat", {"cube": counts, "lambda": WAVELENGTHS}, do_compression=compressed)
    fields = element(5, struct.pack("<i", 8)) + element(1, b"when".ljust(8, b"\0")) + matlab_object(b"", b"datetime")
    others = [
        matlab_object(b"note", b"string"),
        matlab_array(2, b"meta", (1, 1), fields),
        matlab_object(b"t", b"table"),
    ]
    others.append(matlab_array(9, b"", (1, 8), element(2, bytes(8))))
    if compressed:
        others = [struct.pack("<2I", 15, len(packed)) + packed for packed in map(zlib.compress, others)]
    plain = (folder / "plain.mat").read_bytes()
    (folder / "all.mat").write_bytes(plain[:128] + others[0] + plain[128:] + b"".join(others[1:]))
    assert (scipy.io.loadmat("all.mat", variable_names=["cube"])["cube"] == counts).all()
    assert_gives("all.mat", counts, WAVELENGTHS)


def test_icvl(folder, counts):
    savers.matlab_73(folder / "4cam.mat", counts * 1.0, "rad", rgb=counts[..., :3] / 65535, bands=WAVELENGTHS)
    assert_gives("4cam.mat", counts * 1.0, WAVELENGTHS)


def test_each_group_has_its_own_wavelengths(counts):
    with h5py.File("two.h5", "w") as file:
        for group, gain in ("swir", 2), ("vnir", 1):
            file[f"{group}/cube"], file[f"{group}/wavelengths"] = counts, np.multiply(WAVELENGTHS, gain)
    assert_gives("two.h5:vnir/cube", counts, WAVELENGTHS)
    assert read_cube("two.h5:swir/cube").wavelengths[0] == 840


@pytest.mark.parametrize("pair", ["r.mat --truth r.mat", "r.mat:pred --truth r.mat:truth", "r.mat --truth Truth"])
def test_the_mst_toolboxs_results_are_scored_scene_by_scene(folder, rng, run, monkeypatch, pair):
    truth = rng.random((3, 16, 16, 4), "f4")
    errors = np.float32([0.1, 0.01, 0.001])
    scipy.io.savemat("r.mat", {"truth": truth, "pred": truth + errors[:, None, None, None]})
    (folder / "Truth").mkdir()
    for number, cube in enumerate(truth, 1):
        scipy.io.savemat(f"Truth/scene{number:02}.mat", {"img": cube})
    loads, load = [], scipy.io.loadmat
    monkeypatch.setattr(scipy.io, "loadmat", lambda path, **more: loads.append(path.name) or load(path, **more))
    scores = json.loads(run(f"evaluate {pair} --format json").out)
    assert [scene["PSNR"] for scene in scores["scenes"].values()] == pytest.approx([20, 40, 60], abs=0.01)
    assert loads.count("r.mat") <= 2 and not stacks._held


def test_one_cube_of_a_stack_is_named_by_its_number(rng):
    stack = rng.random((3, 8, 9, 4))
    np.savez("stack.npz", pred=stack, last=stack.transpose(1, 2, 3, 0))
    assert_gives("stack.npz:pred@2", stack[1])
    for variable, message in ("pred", "3 cubes.*FILE:pred@1"), ("pred@4", "1 to 3"), ("last@1", "first axis"):
        with pytest.raises(ValueError, match=message):
            read_cube(f"stack.npz:{variable}")


@pytest.mark.parametrize("axes", ["ZCYX", "CZYX"])
def test_a_z_stack_is_a_cube_for_each_plane(counts, axes):
    stack = np.stack([savers.bands_first(counts), savers.bands_first(counts // 2)], axes.index("Z"))
    tifffile.imwrite("z.ome.tif", stack, metadata={"axes": axes})
    for source, expected in zip(find_cubes("z.ome.tif"), (counts, counts // 2), strict=True):
        assert_gives(source, expected)


@pytest.mark.parametrize("dtype", ["float16", "float32"])
@pytest.mark.parametrize(
    "name",
    [
        "w{:g}nm".format,
        lambda nm: "S0." + f"{nm:f}nm".replace(".", ","),
        lambda nm: "T." + f"{nm / 1e3:g}um".replace(".", ","),
        lambda nm: f"{nm - 5:.2f}-{nm + 5:.2f}nm",
    ],
    ids=["KAIST", "emissive", "reflective", "ranges"],
)
def test_spectral_openexr(folder, counts, name, dtype):
    cube = (counts / 65535).astype(dtype)
    savers.exr("cube.exr", {name(nm): cube[..., band] for band, nm in enumerate(WAVELENGTHS)} | {"R": cube[..., 0]})
    assert_gives("cube.exr", cube, WAVELENGTHS)
    (folder / "cube.exr").write_bytes((folder / "cube.exr").read_bytes()[:-20])
    with pytest.raises(ValueError, match="cut short"):
        read_cube("cube.exr")


def test_an_openexr_of_one_channel_is_a_frame(rng):
    frame = rng.random((6, 7), "f4")
    savers.exr("frame.exr", {"Y": frame})
    np.testing.assert_array_equal(read_frame("frame.exr"), frame)


def test_a_zeiss_lambda_scan_without_its_transmitted_light(folder, counts):
    savers.lsm(folder / "scan.lsm", counts, WAVELENGTHS)
    assert_gives("scan.lsm", counts, WAVELENGTHS)
    savers.lsm(folder / "scan.lsm", counts, (*WAVELENGTHS[:4], 0))
    assert_gives("scan.lsm", counts[..., :4], WAVELENGTHS[:4])


@pytest.mark.parametrize("highest", [1023, 4095, 16383, 32767])
def test_fewer_bits_in_a_16_bit_file_are_not_taken_for_16(counts, refused, run, highest):
    truth = (counts / counts.max() * highest).round().astype("u2")
    np.save("truth.npy", truth)
    np.save("result.npy", truth + highest / 100)
    assert "--peak" in refused("evaluate result.npy --truth truth.npy")
    assert "40.00" in run(f"evaluate result.npy --truth truth.npy --peak {highest}").out


def test_a_tiff_that_states_its_bits_has_their_full_scale(counts):
    tifffile.imwrite("a.tif", savers.bands_first(counts // 4), extratags=[(281, "H", 1, 16383, False)], metadata=None)
    assert read_cube("a.tif").full_scale == 16383


@pytest.mark.parametrize("highest", [100, 4095])
@pytest.mark.parametrize("plain", [False, True])
def test_a_pgm_keeps_its_counts(folder, counts, highest, plain):
    counts = (counts % highest).astype("u2" if highest > 255 else "u1")
    (folder / "bands").mkdir()
    for number, band in enumerate(savers.bands_first(counts)):
        values = (
            " ".join(map(str, band.flat)).encode() if plain else band.astype(band.dtype.newbyteorder(">")).tobytes()
        )
        (folder / f"bands/{number}.pgm").write_bytes(b"P%d\n# rig\n17 14\n%d\n" % (2 if plain else 5, highest) + values)
    np.testing.assert_array_equal(read_frame("bands/0.pgm"), counts[..., 0])
    assert_gives("bands", counts)
    assert read_cube("bands").full_scale == highest
    (folder / "bands/0.pgm").write_bytes((folder / "bands/0.pgm").read_bytes()[:-9])
    with pytest.raises(ValueError, match=r"0\.pgm"):
        read_frame("bands/0.pgm")


def test_caves_dark_scenes_have_16_bits(folder):
    savers.band_folder(folder / "dark_ms", np.full((4, 4, 31), 9000, "u2"), "dark_ms_{:02}.png")
    assert read_cube("dark_ms").full_scale == 65535


def test_one_peak_scores_a_mixed_set(folder, counts, run):
    for name in ("truth", "result"):
        (folder / name).mkdir()
    for name, scale in ("counts", 65535), ("fractions", 1):
        np.save(f"truth/{name}.npy", counts / 65535 * scale)
        np.save(f"result/{name}.npy", counts / 65535 + 0.01)
    scores = json.loads(run("evaluate result --truth truth --peak 65535 --format json").out)
    assert [scene["PSNR"] for scene in scores["scenes"].values()] == pytest.approx([40, 40], abs=0.01)
