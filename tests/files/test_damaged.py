"""A file that is cut short or mislabelled is refused, or gives all that the whole one gives."""

import contextlib
import logging
import resource

import h5py
import numpy as np
import psutil
import pytest
import scipy.io
import tifffile

from cassi_fast.io import Cube, memory, read_cube, stored, write_cube, write_frame
from tests.files import savers
from tests.tools import file_size_limit

WAVELENGTHS = (450.0, 500.0, 550.0, 600.0, 650.0)


@pytest.fixture
def counts(rng):
    return rng.integers(0, 65536, (6, 7, 5), np.uint16)


@pytest.fixture
def silence():
    logging.disable()
    yield
    logging.disable(logging.NOTSET)


def ours(path, array):
    write_cube(path, Cube(savers.bands_first(array), WAVELENGTHS))


def cuts_that_open(file, stride):
    whole, opening = file.read_bytes(), {}
    for size in range(1, len(whole), stride):
        file.write_bytes(whole[:size])
        with contextlib.suppress(ValueError):
            opening[size] = read_cube(file)
    return opening


CUT = {name: save for name, save in savers.CUBES.items() if name.lower().endswith((".tif", ".tiff"))}
CUT |= dict.fromkeys(("ours.tif", "ours.mat", "ours.hdr", "ours.npz"), ours)
CUT |= {"big.tif": lambda path, array: tifffile.imwrite(path, savers.bands_first(array), bigtiff=True, metadata=None)}
CUT |= {"zeiss.lsm": lambda path, array: savers.lsm(path, array, WAVELENGTHS)}


@pytest.mark.parametrize("name", CUT)
def test_no_cut_loses_bands_or_wavelengths_even_without_logging(folder, counts, silence, name):
    CUT[name](folder / name, counts)
    whole = read_cube(name)
    for size, cube in cuts_that_open(folder / name, 1 if name.endswith((".hdr", ".mat")) else 7).items():
        assert np.array_equal(cube.data, whole.data) and cube.wavelengths == whole.wavelengths, size


@pytest.mark.parametrize("compressed", [False, True])
def test_a_mat_file_cut_in_its_wavelengths_is_refused(folder, counts, compressed):
    scipy.io.savemat("alone.mat", {"img": counts}, do_compression=compressed)
    scipy.io.savemat("cube.mat", {"img": counts, "wavelengths": WAVELENGTHS}, do_compression=compressed)
    assert list(cuts_that_open(folder / "cube.mat", 1)) == [(folder / "alone.mat").stat().st_size]  # a whole file


def test_a_header_cut_in_its_wavelengths_is_refused(folder, counts):
    savers.envi(folder / "cube.hdr", counts, extra="wavelength units = nm\nwavelength = {\n450, 500,\n550, 600, 650}")
    start = (folder / "cube.hdr").read_text().index("wavelength")
    assert max(cuts_that_open(folder / "cube.hdr", 1)) == start


def test_an_ome_tiff_whose_other_file_is_missing_is_refused(counts):
    description = tifffile.OmeXml()
    description.addimage("uint16", (5, 6, 7), (5, 1, 1, 6, 7, 1), axes="CYX")
    tifffile.imwrite("a.ome.tif", savers.bands_first(counts)[:2], description=description.tostring(), metadata=None)
    with pytest.raises(ValueError, match=r"planes.*missing"):
        read_cube("a.ome.tif")


@pytest.mark.parametrize(
    "line",
    [
        *("interleave = bsl", "interleave =", "byte order = 2", "byte order = big", "data type = 6", "bands = -5"),
        *(f"reflectance scale factor = {value}" for value in ("-10000", "nan", "0", "1e999")),
        *("header offset = -4", "file compression = 1", "major frame offsets = {0, 8}", "wavelength = {a, b}"),
    ],
)
def test_a_header_with_a_senseless_field_is_refused_by_it(folder, counts, line):
    savers.envi(folder / "cube.hdr", counts, extra=f"{line}\n")
    with pytest.raises(ValueError, match=f"header's {line.partition(' =')[0]} to be"):
        read_cube("cube.hdr")


@pytest.mark.parametrize(("header", "out"), [("c.hdr", "c.img.hdr"), ("c.HDR", "c.hdr")])
def test_no_output_shadows_a_header(folder, counts, refused, header, out):
    savers.envi(folder / header, counts, suffix=".img" if header == "c.hdr" else ".raw")
    np.save("other.npy", counts)
    for source in (header, "other.npy"):
        assert "would take the place" in refused(f"convert {source} --out {out} --overwrite")


@pytest.mark.parametrize("name", ["a.mat", "a.npy", "a.npz", "a.tif", "a.hdr"])
@pytest.mark.parametrize("side", [20, 200])
def test_a_full_disk_is_named_and_leaves_nothing(folder, name, side):
    cube = np.ones((3, side, side), "f4")
    for write, values, size in (write_cube, Cube(cube), cube.nbytes), (write_frame, cube[0], cube[0].nbytes):
        for room in (size // 2, size - 1):
            with file_size_limit(room), pytest.raises(OSError, match=f"could not write {name}"):
                write(name, values)
    assert not list(folder.iterdir())


@pytest.mark.skipif(not psutil.LINUX, reason="only Linux enforces the cap")
@pytest.mark.parametrize("foreseen", [True, False])
def test_a_valid_file_past_a_memory_cap_is_not_called_damaged(monkeypatch, foreseen):
    with h5py.File("large.h5", "w") as file:
        file.create_dataset("img", (3000, 3000, 28), "f4", chunks=(64, 64, 28))
    if not foreseen:
        monkeypatch.setattr(stored, "SMALL", np.inf)
    before = resource.getrlimit(resource.RLIMIT_AS)
    resource.setrlimit(resource.RLIMIT_AS, (psutil.Process().memory_info().vms + 2**28, before[1]))
    try:
        with pytest.raises((ValueError, MemoryError), match="memory cap" if foreseen else "too little memory"):
            read_cube("large.h5")
    finally:
        resource.setrlimit(resource.RLIMIT_AS, before)


@pytest.mark.parametrize(
    ("membership", "file"),
    [("0::/jobs/7/step", "jobs/7/memory.max"), ("3:cpu:/x\n4:memory:/docker/a", "memory/memory.limit_in_bytes")],
)
def test_the_cap_of_a_job_or_container_counts(folder, monkeypatch, membership, file):
    (folder / file).parent.mkdir(parents=True)
    (folder / file).write_text("1000000\n")
    (folder / "memory.max").write_text("max\n")
    (folder / "cgroup").write_text(membership)
    monkeypatch.setattr(memory, "GROUPS", folder)
    monkeypatch.setattr(memory, "MEMBERSHIP", folder / "cgroup")
    monkeypatch.setattr(memory, "_group_limit", memory._group_limit.__wrapped__)
    with pytest.raises(ValueError, match="cap of this job or container"):
        stored.check_memory((1000, 1000, 28), "it has")


@pytest.mark.parametrize("option", ["--wavelengths", "--resample"])
def test_converting_never_replaces_the_file_of_a_list(counts, refused, option):
    scipy.io.savemat("cal.mat", {"wavelengths": WAVELENGTHS})
    ours("cube.mat", counts)
    assert "is an input" in refused(f"convert cube.mat {option} cal.mat --out cal.mat --overwrite")
