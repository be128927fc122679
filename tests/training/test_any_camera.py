"""Training for a camera file, and for any camera."""

import numpy as np
import pytest
import torch
from PIL import Image

import cassi_fast as cf
from cassi_fast.models.interface import config_of
from cassi_fast.training.data import Data
from cassi_fast.training.models import first_model
from cassi_fast.training.trainer import train
from cassi_fast.training.varied import steadying
from tests.tools import patchwork, relative_error

from .conftest import BANDS, after_steps, assert_same_weights

SMALL = {"stages": 1, "denoisers": 1, "iterations": 1, "components": 4, "thin": 4, "width": 8, "coarse_width": 8}
VARIED = {"network": "anycam", "model": SMALL, "any_camera": True}


@pytest.fixture
def rig(tmp_path):
    camera = cf.CASSI(torch.rand(20, 22), offsets=[0, 1.5, 2, 4], axis="height", blur=0.6, response=[1, 2, 1, 0.5])
    cf.save(camera, tmp_path / "rig.safetensors")
    return camera, {"camera": tmp_path / "rig.safetensors", "masks": ()}


def data_of(recipe, folder):
    return Data(recipe, config_of(first_model(recipe)), folder)


def test_batches_vary_as_users_cameras_do_and_their_frames_show_their_scenes(recipe, tmp_path):
    Image.fromarray(np.random.default_rng(0).integers(255, size=(50, 60, 3), dtype="u1")).save(tmp_path / "a.JPG")
    samples = data_of(recipe(**VARIED, photos=tmp_path), tmp_path / "scenes").samples
    batches = [samples[index] for index in range(150)]
    cameras = [batch.views[0].camera for batch in batches]
    assert min(camera.bands for camera in cameras) <= 10 and max(camera.bands for camera in cameras) >= 70
    assert any(offset % 1 for camera in cameras for offset in camera.offsets)
    assert any(camera.mask.shape[1] > 1 for camera in cameras) and any(batch.earlier for batch in batches)
    assert {type(batch.views[1].camera) for batch in batches if batch.views[1:]} == {cf.CASSI, cf.SideCamera}
    assert all(batch.truth.min() >= 0 and batch.truth.isfinite().all() for batch in batches)
    errors = [relative_error(view.camera(batch.truth), view.y) for batch in batches for view in batch.views]
    assert 0.3 < np.mean(np.array(errors) < 1e-6) < 0.7
    assert np.quantile(errors, 0.9) < 0.5


@pytest.mark.parametrize("scale", [1, 1024])
def test_only_a_steep_samples_gradient_is_limited_at_any_loss_scale(monkeypatch, scale):
    model, camera = cf.AnyCam(**SMALL), cf.CASSI(torch.rand(16, 24), 6)
    truth = patchwork(6, 16, 24)[None]

    def gradient(loss):
        return torch.autograd.grad(scale * loss, model.denoisers[0].tail.local.weight)[0] / scale

    def limited_to(steepest):
        monkeypatch.setattr(steadying, "STEEPEST", steepest)
        return gradient(steadying.steadied(model, lambda: model.loss(camera(truth), camera, truth)))

    plain = gradient(model.loss(camera(truth), camera, truth))
    assert relative_error(limited_to(100), plain) < 1e-5
    weak, weaker = limited_to(2e-3), limited_to(1e-3)
    assert relative_error(weak, 2 * weaker) < 1e-4
    assert relative_error(weak / weak.norm(), plain / plain.norm()) < 1e-4
    assert 1e-4 < weak.norm() / plain.norm() < 0.1
    assert not model.denoisers[0]._forward_hooks


def test_a_stopped_run_for_any_camera_ends_with_the_same_weights(recipe, tmp_path, monkeypatch):
    chosen = recipe(**VARIED, epochs=1, epoch_samples=6, accumulate=2, save_minutes=0)
    whole = train(chosen, tmp_path / "whole")
    with monkeypatch.context() as patch, pytest.raises(ZeroDivisionError):
        after_steps(patch, 2, lambda: 1 / 0)
        train(chosen, tmp_path / "parts")
    assert_same_weights(train(chosen, tmp_path / "parts"), whole)


def test_other_networks_cannot_be_trained_for_any_camera(recipe, tmp_path):
    with pytest.raises(ValueError, match="such as anycam"):
        train(recipe(any_camera=True), tmp_path)


@pytest.mark.parametrize("network", ["tep-net", "tests.networks:Plain"])
def test_a_camera_file_gives_the_geometry_and_the_optics(recipe, rig, tmp_path, network):
    camera, files = rig
    chosen = recipe(network=network, model={}, crop=(20, 22), **files)
    config = config_of(first_model(chosen))
    assert (config.offsets, config.axis) == (camera.offsets, "height")
    y, _, truth = data_of(chosen, tmp_path).samples[0]
    assert relative_error(y, camera(truth)) < 1e-6


def test_most_batches_go_through_the_camera_file(recipe, rig, tmp_path):
    camera, files = rig
    samples = data_of(recipe(**VARIED, **files), tmp_path).samples
    own = [
        (seen := samples[index].views[0].camera).optics == camera.optics and seen.bands == BANDS for index in range(30)
    ]
    assert 20 < sum(own) < 30


def test_a_camera_file_does_not_mix_with_another_geometry(recipe, rig, tmp_path):
    _, files = rig
    with pytest.raises(ValueError, match="either a camera file or bands"):
        train(recipe(**files), tmp_path / "a")
    cf.save(cf.TEPNet(stages=1, bands=BANDS), tmp_path / "model.safetensors")
    with pytest.raises(ValueError, match="the model is made for"):
        train(recipe(model={}, start_from=tmp_path / "model.safetensors", **files), tmp_path / "b")
