import numpy as np
import pytest

from cassi_fast.io import BENCHMARK_WAVELENGTHS
from cassi_fast.io.geometry import Geometry, camera_for_frame, camera_for_scene, likely_wavelengths
from tests import golden

MASK = np.ones((20, 24), "f4")


def sheared(mask, offsets):
    return np.stack([np.pad(mask, ((0, 0), (offset, max(offsets) - offset))) for offset in offsets])


@pytest.mark.parametrize(
    ("frame", "asked", "offsets"),
    [
        ((20, 78), {}, range(0, 55, 2)),
        ((20, 70), {}, range(0, 47, 2)),
        ((20, 54), {"bands": 31}, range(31)),
        ((20, 54), {"step": 2}, range(0, 31, 2)),
        ((20, 30), {"wavelengths": [450, 500, 550]}, [0, 3, 6]),
        ((23, 24), {"step": -1, "axis": "height"}, [3, 2, 1, 0]),
        ((20, 29), {"step": 1.5}, [0, 1.5, 3, 4.5]),
        ((20, 28), {"offsets": [0, 1.7, 3.2]}, [0, 1.7, 3.2]),
    ],
)
def test_geometry_that_follows(frame, asked, offsets):
    camera, _ = camera_for_frame(MASK, frame, Geometry(**asked))
    assert camera.offsets == tuple(offsets) and camera.detector_shape == frame


@pytest.mark.parametrize(
    ("frame", "asked", "message"),
    [
        ((20, 54), {}, "31 bands at step 1 or 16 bands at step 2.*--bands or --step"),
        ((20, 24), {}, "--bands or --step"),
        ((74, 24), {}, "--axis height"),
        ((21, 78), {}, "20 × 24 mask does not fit a 21 × 78 frame"),
        ((20, 54), {"bands": 28}, "no whole step"),
        ((20, 54), {"bands": 28, "step": 2}, "add 54 pixels, not 30"),
        ((20, 55), {"step": 2}, "add 30 pixels, not 31"),
        ((20, 54), {"bands": 16, "wavelengths": [450, 500]}, r"\[2, 16\]"),
    ],
)
def test_geometry_that_could_mislead_is_refused(frame, asked, message):
    with pytest.raises(ValueError, match=message):
        camera_for_frame(MASK, frame, Geometry(**asked))


def test_wavelengths_are_assumed_only_for_the_benchmark_camera():
    camera, conclusion = camera_for_frame(MASK, (20, 78), Geometry())
    assert likely_wavelengths(camera) == BENCHMARK_WAVELENGTHS and "assumed" in conclusion
    assert camera.wavelengths is None
    assert likely_wavelengths(camera_for_frame(MASK, (20, 70), Geometry())[0]) is None
    assert likely_wavelengths(camera_for_frame(MASK, (20, 78), Geometry(step=-2))[0]) is None


@pytest.mark.parametrize("axis", ["width", "height"])
@pytest.mark.parametrize("offsets", [(0, 2, 4, 6), (3, 2, 1, 0), (0, 1, 3, 7)])
def test_a_sheared_mask_shows_its_offsets(rng, offsets, axis):
    mask = sheared(rng.random((20, 24), "f4").round(), offsets)
    mask = mask.swapaxes(1, 2) if axis == "height" else mask
    camera, _ = camera_for_frame(mask, mask.shape[1:], Geometry(axis=axis))
    assert camera.offsets == offsets and camera.sheared
    assert camera_for_scene(mask, (4, *camera.scene_shape), Geometry(axis=axis))[0].offsets == offsets
    with pytest.raises(ValueError, match="mask's own offsets"):
        camera_for_frame(mask, mask.shape[1:], Geometry(step=1, axis=axis))


def test_a_calibrated_mask_with_lit_margins():
    mask = np.load(golden.HERE / "inputs.npz")["calibrated"]
    camera, _ = camera_for_frame(mask, (20, 82), Geometry())
    assert camera.offsets == tuple(range(0, 55, 2))
    np.testing.assert_allclose(camera.sheared_mask()[0], mask, rtol=1e-6)


def test_a_per_band_mask_is_not_taken_for_a_sheared_one(rng):
    mask = rng.random((28, 20, 70), "f4")
    assert not camera_for_frame(mask, (20, 97), Geometry())[0].sheared
    assert set(camera_for_frame(mask, (20, 70), Geometry(step=0))[0].offsets) == {0}
    with pytest.raises(ValueError, match="--step"):
        camera_for_frame(mask, (20, 70), Geometry())
