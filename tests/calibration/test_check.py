"""The default against a rig that differs from its camera, and against right cameras in trying conditions."""

import copy

import numpy as np
import pytest
import torch
from scipy import ndimage

import cassi_fast as cf
from cassi_fast.calibration import check_camera, checking
from cassi_fast.solvers.exposure import eased_divisor
from tests.calibration.rig import capture
from tests.tools import patchwork

BANDS, HEIGHT, WIDTH = 12, 72, 96
OFFSETS = 2 * np.arange(BANDS)
SCENE = patchwork(BANDS, HEIGHT, WIDTH)
MASK = (np.random.default_rng(0).random((HEIGHT, WIDTH)) < 0.5).astype("f4")
CAMERA = cf.CASSI(MASK, BANDS)


def shot(scene=SCENE, mask=MASK, offsets=OFFSETS, **faults):
    return torch.from_numpy(capture(scene, mask, offsets, **faults))


def found(y, camera=CAMERA):
    finding = check_camera(y, torch.ones_like(y, dtype=torch.bool), camera)
    return finding.correction if finding else cf.Correction()


def psnr(cube):
    return float(cf.metrics.psnr(cube, SCENE))


def test_the_rig_without_faults_is_the_camera():
    torch.testing.assert_close(shot(), CAMERA(SCENE))


@pytest.mark.parametrize(
    ("faults", "expected"),
    [
        ({"down": 0.7, "right": -0.6}, {"across": 0.7, "along": -0.6}),
        ({"down": -3}, {"across": -3}),
        ({"turn": 1}, {"turn": 1}),
        ({"scale": 0.012}, {"scale": 0.012}),
        ({"tilt": -1}, {"tilt": -1}),
        ({"pedestal": 0.05}, {"pedestal": 0.05}),
        ({"pedestal": -0.03}, {"pedestal": -0.03}),
    ],
)
def test_the_default_finds_a_fault_and_wins_back_its_loss(caplog, faults, expected):
    y, reconstructor = 4095 * shot(**faults), cf.Reconstructor(CAMERA)
    cube = reconstructor(y) / 4095
    correction = vars(reconstructor.reports[0].correction).copy()
    assert correction.pop("mix_up") is None
    assert correction.pop("pedestal") / 4095 / shot().max() == pytest.approx(expected.get("pedestal", 0), abs=0.005)
    assert correction["scale"] == pytest.approx(expected.get("scale", 0), abs=0.002)
    assert correction == pytest.approx({name: expected.get(name, 0) for name in correction}, abs=0.12)
    assert "the camera was corrected" in caplog.text
    # A displaced mask is another random mask, with its own luck.
    moved = capture(
        np.ones((1, HEIGHT, WIDTH)), MASK, [0], **{k: faults[k] for k in faults.keys() - {"tilt", "pedestal"}}
    )
    ideal = cf.CASSI(moved, BANDS)
    assert psnr(cube) > psnr(cf.reconstruct(ideal(SCENE), ideal, check=False)) - 1


@pytest.mark.parametrize(
    ("faults", "expected"),
    [
        ({"down": 0.7, "right": -0.6}, {"across": 0.7, "along": -0.6}),
        ({"turn": 1}, {"turn": 1}),
        ({"tilt": -1, "scale": 0.012}, {"tilt": -1, "scale": 0.012}),
    ],
)
def test_the_faults_of_a_soft_mask_are_found_from_its_slopes(faults, expected):
    mask = ndimage.gaussian_filter(MASK[::2, ::2].repeat(2, 0).repeat(2, 1), 0.5)
    correction = found(shot(mask=mask, **faults), cf.CASSI(mask, BANDS))
    assert correction.scale == pytest.approx(expected.get("scale", 0), abs=0.002)
    for name in "across", "along", "turn", "tilt":
        assert getattr(correction, name) == pytest.approx(expected.get(name, 0), abs=0.12)


def test_everything_at_once_with_noise():
    y = shot(down=1.4, right=0.4, turn=-0.5, blur=0.5, width=2, pedestal=0.03, photons=4000)
    assert psnr(cf.reconstruct(y, CAMERA)) > psnr(cf.reconstruct(y, CAMERA, check=False)) + 4


@pytest.mark.parametrize("form", ["height", "sheared", "own patterns"])
def test_other_forms_of_camera_are_corrected(form):
    masks = np.stack([np.roll(MASK, 7 * band * (form == "own patterns"), 0) for band in range(BANDS)])
    y = sum(shot(SCENE * (torch.arange(BANDS) == band)[:, None, None], masks[band], down=0.6) for band in range(BANDS))
    if form == "height":
        y, camera = y.T, cf.CASSI(MASK.T, BANDS, axis="height")
    else:
        camera = cf.CASSI(cf.shear(torch.from_numpy(masks)) if form == "sheared" else masks, sheared=form == "sheared")
    reconstructor = cf.Reconstructor(camera)
    cube, (report,) = reconstructor(y), reconstructor.reports
    assert report.correction.across == pytest.approx(0.6, abs=0.08)
    assert psnr(cube.mT if form == "height" else cube) > psnr(cf.reconstruct(shot(), CAMERA)) - 1.5
    corrected = report.correction.applied_to(camera)
    seen = ~corrected.blind
    residual = (y - report.correction.pedestal - corrected(cube)) * seen
    torch.testing.assert_close(report.residual, residual, atol=1e-4, rtol=0)
    assert report.misfit == pytest.approx(float(residual.norm() / (y * seen).norm()), rel=0.01)


@pytest.mark.parametrize("mistake", [np.flipud, np.fliplr, np.transpose, np.rot90, lambda mask: 1 - mask])
def test_a_mixed_up_mask_is_put_right(mistake):
    mask = MASK[:64, :64]
    camera = cf.CASSI(mistake(mask), BANDS)
    correction = found(shot(SCENE[:, :64, :64], mask, photons=3000), camera)
    assert np.array_equal(correction.applied_to(camera).mask, mask)
    assert correction.mix_up in str(correction)


@pytest.mark.parametrize(
    ("camera", "cause"),
    [
        (cf.CASSI(np.random.default_rng(1).random(MASK.shape) < 0.5, BANDS), "another camera's"),
        (cf.CASSI(np.roll(MASK, 20, 0), BANDS), "20 off across the dispersion"),
        (cf.CASSI(MASK, 23, step=1), "12 bands at step 2"),
    ],
)
def test_a_camera_that_does_not_belong_to_the_frame_is_refused(camera, cause):
    with pytest.raises(cf.CameraMismatch, match=f"{cause}.*check=False"):
        cf.reconstruct(shot(), camera)
    assert cf.reconstruct(shot(), camera, check=False, iterations=2).isfinite().all()


@pytest.mark.parametrize(("bands", "step"), [(23, 1), (8, 22 / 7)])
def test_a_wrong_step_is_refused_through_a_coarse_mask_too(bands, step):
    mask = ndimage.gaussian_filter(MASK, 0.6)
    with pytest.raises(cf.CameraMismatch, match="12 bands at step 2"):
        found(shot(mask=mask), cf.CASSI(mask, bands, step))


def test_too_small_a_step_is_refused_with_a_continuous_spectrum():
    with pytest.raises(cf.CameraMismatch, match=r"dispersed by 0 to 11 pixels.*\+2[0-3]"):
        found(shot(width=2)[:, :-11], cf.CASSI(MASK, BANDS, step=1))


def test_a_mask_that_repeats_itself_shows_no_light_beyond_the_bands():
    mask = np.tile(MASK[:, :16], 6)
    assert found(shot(mask=mask, down=0.5), cf.CASSI(mask, BANDS)).across == pytest.approx(0.5, abs=0.1)


def test_no_frame_can_show_a_reversed_dispersion():
    torch.testing.assert_close(cf.CASSI(MASK, BANDS, step=-2)(SCENE.flip(0)), CAMERA(SCENE))


@pytest.mark.parametrize("cut", [False, True])
def test_a_camera_replaced_is_checked(cut):
    camera, faults = CAMERA.replaced(blur=0.5, tilt=1, band_width=2, cut=cut), {"blur": 0.5, "tilt": 1, "width": 2}
    right, moved = (
        shot(down=down, **faults)[:, 11 : 11 + WIDTH] if cut else shot(down=down, **faults) for down in (0, 2)
    )
    assert not found(right, camera)
    assert found(moved, camera).across == pytest.approx(2, abs=0.1)


def test_a_lenss_blur_is_taken_out_of_the_cube_too():
    y = shot(blur=0.8)
    correction = found(y)
    assert correction.applied_to(CAMERA).optics.blur == pytest.approx((0.8, 0.8), abs=0.15)
    true, folded = (
        cf.reconstruct(y, form(CAMERA), method="spectral-tv")
        for form in (correction.applied_to, correction.folded_into)
    )
    assert psnr(true) > psnr(folded) + 0.5


@pytest.mark.parametrize("softness", [0, 0.7])
def test_a_continuous_spectrum_is_found_and_not_taken_for_a_wrong_step(softness):
    mask = ndimage.gaussian_filter(MASK, softness)
    assert found(shot(mask=mask, width=2), cf.CASSI(mask, BANDS)).spread_along > 0.3


SCENES = {
    "ordinary": lambda scene: scene,
    "flat": torch.ones_like,
    "black": torch.zeros_like,
    "mostly black": lambda scene: scene * (torch.arange(scene.shape[2]) < 12),
    "line": lambda scene: scene * (torch.arange(len(scene)) == len(scene) // 2)[:, None, None],
    "stars": lambda scene: scene * (torch.rand(scene.shape[1:]) < 0.01),
    "random": torch.rand_like,
}
CAMERAS = {
    "binary": lambda: cf.CASSI(cf.random_mask((48, 64)), 28),
    "three bands": lambda: cf.CASSI(cf.random_mask((48, 64), binary=False), 3, step=1),
    "per band": lambda: cf.CASSI(cf.random_mask((8, 48, 64)), step=0),
    "prism": lambda: cf.CASSI(cf.random_mask((48, 64)), offsets=30 * torch.linspace(0, 1, 16) ** 0.7),
    "open": lambda: cf.CASSI(torch.ones(48, 64), 8),
    "tiny": lambda: cf.CASSI(cf.random_mask((6, 9)), 4),
}


@pytest.mark.parametrize("kind", CAMERAS)
@pytest.mark.parametrize("scene", SCENES)
def test_a_right_camera_is_left_alone(kind, scene):
    camera = CAMERAS[kind]()
    y = camera(SCENES[scene](patchwork(camera.bands, *camera.scene_shape)))
    assert not found(y, camera)
    assert not found(cf.add_noise(y, photons=30, read_noise=0.05), camera)


@pytest.mark.parametrize("level", [0, 3, 100])
def test_a_dark_frame_is_not_refused(level):
    assert not found(level + torch.randn(CAMERA.detector_shape)).optics


def test_a_named_method_or_model_runs_as_asked_unless_the_check_is_asked_for():
    y = shot(tilt=1.5)
    for choice in ({"method": "gap-tv", "iterations": 2}, {"weights": cf.TEPNet(1, bands=BANDS)}):
        plain, checked = (cf.Reconstructor(CAMERA, check=check, **choice) for check in (None, True))
        assert not torch.equal(plain(y), checked(y))
        assert plain.reports[0].finding is None and checked.reports[0].correction.tilt
    with pytest.raises(ValueError, match="'once', got 'twice'"):
        cf.Reconstructor(CAMERA, check="twice")


def test_once_keeps_the_optics_while_they_fit_and_follows_the_pedestal(monkeypatch):
    fit, fits = checking.fitted, []
    monkeypatch.setattr(checking, "fitted", lambda *arguments: fits.append(1) or fit(*arguments))
    reconstructor = cf.Reconstructor(CAMERA, check="once", iterations=2)
    reconstructor(torch.stack([shot(down=0.5), 0 * shot(), shot(SCENE.flip(1), down=0.5, pedestal=0.04)]))
    first, _, third = (report.correction for report in reconstructor.reports)
    assert len(fits) == 1 and third.optics == first
    assert third.pedestal == pytest.approx(0.04 * shot(SCENE.flip(1), down=0.5).max().item(), rel=0.15)
    for faults in ({"down": -2}, {}):  # the rig was knocked, and then put back
        reconstructor(shot(**faults))
        assert reconstructor.reports[0].correction.across == pytest.approx(faults.get("down", 0), abs=0.05)
    assert not copy.deepcopy(reconstructor).reports


def test_a_networks_exposure_has_no_jump_at_the_ends_of_its_range():
    levels = torch.logspace(-3, 2, 2000)
    shown = levels / eased_divisor(levels, 0.5, (0.08, 1.1))
    assert shown.log().diff().abs().max() < 0.03
    assert torch.equal(shown[(levels > 0.08) & (levels < 1.1)], levels[(levels > 0.08) & (levels < 1.1)])
    assert shown[[0, -1]].tolist() == pytest.approx([0.5, 0.5])


def test_a_real_capture_shows_its_shift_and_pedestal(real_data):
    mask = cf.io.read_mask(real_data / "tsa/mask660.mat")
    correction = found(torch.from_numpy(cf.io.read_frame(real_data / "tsa/scene2.mat")), cf.CASSI(mask / mask.max()))
    assert 0.2 < correction.across < 0.7 and -1.1 < correction.along < -0.5 and 0.01 < correction.pedestal < 0.016


def test_a_real_capture_shows_its_continuous_spectrum(real_data):
    y, mask = cf.io.read_frame(real_data / "smem" / "fern_root.mat"), cf.io.read_mask(real_data / "smem" / "mask.mat")
    correction = found(torch.from_numpy(y), cf.CASSI(mask, 24))
    assert abs(correction.along) + correction.spread_along > 0.3


def test_stars_in_two_bands_are_not_taken_for_another_cameras_pattern():
    camera = cf.CASSI(cf.random_mask((64, 96), binary=False).repeat_interleave(2, 0).repeat_interleave(2, 1), 2, step=1)
    assert not found(camera(torch.rand(2, 128, 192) * (torch.rand(128, 192) < 0.01)), camera)


def test_a_mostly_saturated_object_does_not_hide_the_pattern():
    y = CAMERA(SCENE + 100 * (torch.arange(HEIGHT) > 20)[:, None])
    assert not found(y.clamp_max(10))
