"""The built-in weights, and the frames on which a learned default is most easily wrong."""

import numpy as np
import pytest
import torch

import cassi_fast as cf
from cassi_fast.reconstruction.choosing import BUILT_IN_WEIGHTS
from cassi_fast.training.models import first_model
from cassi_fast.training.recipe import read_recipe
from cassi_fast.training.trainer import train
from tests.tools import patchwork, relative_error, validation_case

SIZE = 64, 96
ROWS, COLUMNS = torch.meshgrid(torch.arange(64.0), torch.arange(96.0), indexing="ij")
DISC = torch.hypot(ROWS - 30, COLUMNS - 50) < 14


def psnr(cube, truth):
    return float(cf.metrics.psnr(cube, truth))


def gain(y, camera, truth, over):
    return psnr(cf.reconstruct(y, camera), truth) - psnr(cf.reconstruct(y, camera, method=over), truth)


@pytest.fixture
def scene():
    truth, camera = patchwork(28, *SIZE), cf.CASSI(cf.random_mask(SIZE))
    return camera(truth), camera, truth


def test_the_recipe_makes_this_network():
    fresh = first_model(read_recipe("anycam", synthetic=1))
    assert vars(fresh.config) | {"wavelengths": None} == vars(cf.load(BUILT_IN_WEIGHTS).config) | {"wavelengths": None}
    assert BUILT_IN_WEIGHTS.stat().st_size < 8e6


def test_every_block_of_the_u_nets_responds_to_the_scene(scene):
    """Training can switch a block off for good, and the data step hides that but for a few dB."""
    model, shares = cf.load(BUILT_IN_WEIGHTS), []

    def note(block, given, result):
        shares.append(float((result - given[0]).std((2, 3)).mean() / given[0].std((2, 3)).mean()))

    for denoiser in model.denoisers:
        for block in denoiser.unet.blocks:
            block.register_forward_hook(note)
    with torch.no_grad():
        model(*scene[:2])
    assert min(shares) > 0.05


def test_an_ordinary_frame_gives_what_the_model_gives(scene):
    y, camera, _ = scene
    reconstructor = cf.Reconstructor(camera)
    assert relative_error(reconstructor(4095 * y) / 4095, cf.load(BUILT_IN_WEIGHTS)(y, camera)) < 1e-3
    assert reconstructor.methods_used == ["anycam"]


CAMERAS = {
    "benchmark": lambda: cf.CASSI(cf.random_mask(SIZE)),
    "11 bands": lambda: cf.CASSI(cf.random_mask(SIZE), 11, 1),
    "100 bands": lambda: cf.CASSI(cf.random_mask(SIZE), 100, 1),
    "reversed prism": lambda: cf.CASSI(cf.random_mask(SIZE), offsets=-(np.arange(31) ** 1.15)),
    "vertical": lambda: cf.CASSI(cf.random_mask(SIZE), 16, 3, axis="height"),
    "grey": lambda: cf.CASSI(cf.random_mask(SIZE, binary=False)),
    "sparse": lambda: cf.CASSI(cf.random_mask(SIZE, transmittance=0.05)),
    "coarse": lambda: cf.CASSI(cf.random_mask((16, 24)).repeat_interleave(4, 0).repeat_interleave(4, 1)),
    "per band": lambda: cf.CASSI(cf.random_mask((28, *SIZE)), step=0),
    "optics": lambda: cf.CASSI(cf.random_mask(SIZE), blur=0.5, tilt=1, response=np.linspace(0.3, 1, 28), cut=True),
}


@pytest.mark.parametrize("kind", CAMERAS)
def test_it_beats_gap_tv_with_any_camera(kind):
    camera = CAMERAS[kind]()
    truth = patchwork(camera.bands, *SIZE)
    assert gain(camera(truth), camera, truth, "gap-tv") > 1


def test_the_validation_case(real_data):
    truth, mask = validation_case(real_data)
    camera = cf.CASSI(mask)
    assert gain(camera(truth), camera, truth, "spectral-tv") > 7


@pytest.mark.parametrize("fault", [2000, 30, "dark frame"])
def test_noise_needs_no_setting_and_is_not_taken_for_lines(scene, fault):
    y, camera, truth = scene
    y = y - 0.02 * y.max() if fault == "dark frame" else cf.add_noise(y, photons=fault)
    reconstructor = cf.Reconstructor(camera)
    cube = reconstructor(y)
    assert reconstructor.methods_used == ["anycam"]
    assert psnr(cube, truth) > max(psnr(cf.reconstruct(y, camera, method=m), truth) for m in ("gap-tv", "spectral-tv"))


def test_a_frame_of_single_photons_stays_with_the_network(scene):
    y, camera, truth = scene
    assert gain(cf.add_noise(y, photons=2), camera, truth, "gap-tv") > 3


def test_a_smooth_scene_of_few_bands_is_as_exact_as_with_gap_tv():
    spectrum = torch.tensor([0.1, 0.06, 0.2, 0.4, 0.35, 0.4, 0.3, 0.3, 0.45, 0.5, 0.3])[:, None, None]
    truth, camera = spectrum * (0.6 + 0.4 * (ROWS / 30).sin() * (COLUMNS / 25).cos()), CAMERAS["11 bands"]()
    assert gain(camera(truth), camera, truth, "gap-tv") >= 0


def test_an_emission_line_keeps_its_height_and_its_band(scene):
    _y, camera, plain = scene
    truth = plain.clone()
    truth[12] += 0.5 * DISC
    cube = cf.reconstruct(camera(truth), camera)
    line = (cube - plain)[:, DISC].mean(1) / 0.5
    assert line[12] > 0.7
    assert line[[11, 13]].abs().max() < 0.2
    assert psnr(cube, truth) > psnr(cf.reconstruct(camera(truth), camera, method="gap-tv"), truth)


def test_a_laser_at_the_spectrums_end_goes_to_gap_tv_unless_the_network_is_named(scene, caplog):
    y, camera, truth = scene
    line = camera(truth * (torch.arange(28) == 27)[:, None, None])
    reconstructor, named = cf.Reconstructor(camera), cf.Reconstructor(camera, method="anycam")
    cubes = reconstructor(torch.stack([y, line]))
    assert reconstructor.methods_used == ["anycam", "gap-tv"]
    assert caplog.text.count("takes its place") == 1
    torch.testing.assert_close(cubes[1], cf.reconstruct(line, camera, method="gap-tv"))
    named(line)
    assert named.methods_used == ["anycam"]


@pytest.mark.parametrize(("count", "photons"), [(1, None), (12, None), (12, 2000)])
def test_stars_keep_their_light_and_explain_the_frame(count, photons):
    camera, truth = cf.CASSI(cf.random_mask(SIZE)), torch.zeros(28, *SIZE)
    rows, columns = camera.mask.nonzero()[torch.randperm(2000)[:count]].T
    truth[:, rows, columns] = torch.linspace(0.5, 1, 28)[:, None]
    y = cf.add_noise(camera(truth), photons=photons)
    cube = cf.reconstruct(y, camera)
    assert relative_error(camera(cube), y) < 0.1
    assert (cube * camera.mask).sum() > 0.9 * truth.sum()
    assert relative_error(cube, truth) < 1.01 * relative_error(cf.reconstruct(y, camera, method="gap-tv"), truth)


def test_one_lit_voxel_explains_its_frame(scene):
    _, camera, truth = scene
    truth = torch.zeros_like(truth)
    truth[9, *camera.mask.nonzero()[1500]] = 1
    assert relative_error(camera(cf.reconstruct(camera(truth), camera)), camera(truth)) < 0.1


def test_small_highlights_come_out_better_than_with_spectral_tv(scene):
    _, camera, truth = scene
    truth = 0.3 * truth
    truth[:, (ROWS % 20 < 2) & (COLUMNS % 30 < 2)] = 1
    assert gain(camera(truth), camera, truth, "spectral-tv") > 0


def test_a_small_object_on_a_large_dark_ground_is_as_good_as_on_a_small_one(scene):
    _, _, lit = scene
    mask, truth = cf.random_mask((320, 384)), torch.zeros(28, 320, 384)
    truth[:, 128:192, 144:240] = lit * DISC
    window = ..., slice(128, 192), slice(144, 240)
    large, small = (
        cf.reconstruct(cf.add_noise(camera(part), photons=2000, read_noise=0.005), camera, method="anycam")
        for camera, part in ((cf.CASSI(mask), truth), (cf.CASSI(mask[window]), truth[window]))
    )
    assert relative_error(large[window], truth[window]) < 1.3 * relative_error(small, truth[window])


@pytest.mark.parametrize(("share", "height"), [(0.005, 1.2), (3e-4, 1e4)])
def test_hot_and_dead_pixels_cost_no_quality(scene, share, height):
    y, camera, truth = scene
    clean, draw = psnr(cf.reconstruct(y, camera), truth), torch.rand_like(y)
    damaged = y.masked_fill(draw < share, height * y.max()).masked_fill(draw > 1 - share, 0)
    for check in None, False:
        assert psnr(cf.reconstruct(damaged, camera, check=check), truth) > clean - 0.5


def test_fine_tuned_weights_keep_the_defaults_safeguards(scene, tmp_path):
    y, camera, truth = scene
    cf.save(camera, tmp_path / "rig.safetensors")
    np.save(tmp_path / "cube.npy", truth.permute(1, 2, 0).numpy())
    files = {"camera": tmp_path / "rig.safetensors", "data": tmp_path / "cube.npy"}
    tuned = train(read_recipe("fine-tune", **files, epochs=1, epoch_samples=2, batch_size=1), tmp_path / "run")
    assert 0 < relative_error(cf.load(tuned)(y, camera), cf.load(BUILT_IN_WEIGHTS)(y, camera)) < 0.05

    reconstructor = cf.Reconstructor(camera, weights=tuned)
    shifted, laser = camera.with_mask(camera.mask.roll(2, 0)), truth * (torch.arange(28) == 27)[:, None, None]
    reconstructor(torch.stack([shifted(truth), camera(laser)]))
    assert reconstructor.reports[0].correction.across == pytest.approx(2, abs=0.1)
    assert reconstructor.methods_used == ["anycam", "gap-tv"]
