"""Files that version 0.1.0 wrote, which every later version has to open whole. They are never written anew."""

from pathlib import Path

import numpy as np
import pytest

from cassi_fast.io import read_cube, read_frame
from cassi_fast.io.geometry import recorded_geometry

RELEASED = Path(__file__).parent / "released"
CUBE = np.arange(30, dtype="f4").reshape(3, 2, 5) / 32
WAVELENGTHS, OFFSETS = (453.5, 550.25, 648.0), [3, 1, 0]
FORMATS = ["mat", "npy", "npz", "tif", "hdr"]


@pytest.mark.parametrize("suffix", FORMATS)
def test_cubes(suffix):
    is_bare = suffix == "npy"
    cube = read_cube(RELEASED / f"cube.{suffix}", band_axis=2 if is_bare else None)
    np.testing.assert_array_equal(cube.data, CUBE, strict=True)
    assert cube.wavelengths == (None if is_bare else WAVELENGTHS)


@pytest.mark.parametrize("suffix", ["mat", "hdr"])
def test_cubes_of_one_band(suffix):
    cube = read_cube(RELEASED / f"band.{suffix}")
    np.testing.assert_array_equal(cube.data, CUBE[1:2], strict=True)
    assert cube.wavelengths == WAVELENGTHS[1:2]


@pytest.mark.parametrize("suffix", FORMATS)
def test_simulated_frames(suffix):
    expected = sum(np.pad(band, ((offset, 3 - offset), (0, 0))) for band, offset in zip(CUBE, OFFSETS, strict=True))
    np.testing.assert_array_equal(read_frame(RELEASED / f"frame.{suffix}"), expected, strict=True)


@pytest.mark.parametrize("suffix", ["mat", "npz"])
def test_the_camera_that_a_frame_records(suffix):
    camera = recorded_geometry(RELEASED / f"frame.{suffix}")
    assert (camera.offsets, camera.axis, camera.wavelengths) == (OFFSETS, "height", WAVELENGTHS)


def test_a_later_format_is_refused():
    np.savez("later.npz", img=CUBE, cassi_format=2)
    with pytest.raises(ValueError, match="update cassi-fast"):
        read_cube("later.npz")
