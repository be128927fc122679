from pathlib import Path

import numpy as np
import pytest
import torch

import cassi_fast as cf
from cassi_fast.reconstruction.starter import STARTER_WEIGHTS
from cassi_fast.solvers import Solver
from cassi_fast.solvers.exposure import TYPICAL_BRIGHTNESS, brightness
from cassi_fast.training.recipe import read_recipe
from cassi_fast.training.samples import shot_noise
from cassi_fast.training.trainer import first_model
from tests.tools import patchwork, relative_error, validation_case


def gain(y, camera, truth):
    """The default method's PSNR above the training-free one's."""
    learned, free = (cf.reconstruct(y, camera, method=method) for method in (None, "spectral-tv"))
    return float(cf.metrics.psnr(learned, truth) - cf.metrics.psnr(free, truth))


@pytest.fixture
def scene():
    truth, camera = patchwork(28, 64, 128), cf.CASSI(cf.random_mask((64, 128)))
    return camera(truth), camera, truth


def test_the_version_1_file_still_gives_the_output_that_it_was_saved_with():
    with np.load(Path(__file__).with_name("starter_output.npz")) as stored:
        y, mask, expected = (torch.from_numpy(stored[name]) for name in ("y", "mask", "output"))
    assert relative_error(cf.load(STARTER_WEIGHTS)(y, cf.CASSI(mask)), expected) < 1e-3


def test_the_recipe_makes_this_network():
    fresh = first_model(read_recipe(STARTER_WEIGHTS.with_suffix(".toml"), synthetic=1, recoloured=0))
    config = cf.load(STARTER_WEIGHTS).config
    assert vars(fresh.config) | {"wavelengths": cf.io.BENCHMARK_WAVELENGTHS} == vars(config)
    assert fresh.solver == cf.load(STARTER_WEIGHTS).solver
    assert STARTER_WEIGHTS.stat().st_size < 8e6


def test_it_is_the_default_and_beats_the_training_free_method(scene):
    y, camera, truth = scene
    assert cf.Reconstructor(camera).method == "ldm-dun"
    assert gain(y, camera, truth) > 0.5
    assert gain(shot_noise(y, 11, np.random.default_rng(0)), camera, truth) > 0.5


def test_it_beats_the_training_free_method_on_a_real_scene_and_mask(real_data):
    truth, mask = validation_case(real_data)
    camera = cf.CASSI(mask)
    assert gain(camera(truth), camera, truth) > 1


def test_it_is_not_the_default_where_each_band_has_its_own_pattern():
    shared, independent = cf.random_mask((16, 16)), cf.random_mask((28, 16, 16))
    calibrated = cf.shear(0.8 * shared + 0.2 * independent)
    assert cf.Reconstructor(cf.CASSI(calibrated, sheared=True)).method == "ldm-dun"
    assert cf.Reconstructor(cf.CASSI(independent, sheared=False)).method == "spectral-tv"


@pytest.mark.parametrize(("share", "height"), [(0, 0), (0.005, 1.2), (3e-4, 1e4)])
def test_hot_and_dead_pixels_cost_no_quality_and_no_second_solve(scene, monkeypatch, share, height):
    y, camera, truth = scene
    clean, draw = cf.metrics.psnr(cf.reconstruct(y, camera), truth), torch.rand_like(y)
    damaged = y.masked_fill(draw < share, height * y.max()).masked_fill(draw > 1 - share, 0)
    solve, calls = Solver.__call__, []
    monkeypatch.setattr(Solver, "__call__", lambda *arguments: calls.append(1) or solve(*arguments))
    assert cf.metrics.psnr(cf.reconstruct(damaged, camera, check=False), truth) > clean - 0.5
    assert len(calls) == 1
    assert cf.metrics.psnr(cf.reconstruct(damaged, camera), truth) > clean - 0.5


def test_an_ordinary_frame_gives_what_the_model_gives(scene):
    y, camera, _ = scene
    y = y * TYPICAL_BRIGHTNESS / brightness(y[None], camera, torch.ones_like(y))[0]
    assert relative_error(cf.reconstruct(y, camera), cf.load(STARTER_WEIGHTS)(y, camera)) < 1e-4


def test_a_laser_line_goes_to_the_solver_and_says_so(scene, caplog):
    y, camera, truth = scene
    line = truth * (torch.arange(28) == 12)[:, None, None]
    reconstructor = cf.Reconstructor(camera)
    cubes = reconstructor(torch.stack([y, camera(line)]))
    assert reconstructor.methods_used == ["ldm-dun", "gap-tv"]
    assert caplog.text.count("spectral lines") == 1
    torch.testing.assert_close(cubes[0], cf.reconstruct(y, camera))
    torch.testing.assert_close(cubes[1], cf.reconstruct(camera(line), camera, method="gap-tv"))
