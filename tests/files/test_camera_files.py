"""Camera files. Those under released/ were written by earlier versions, and are never written anew."""

import json
from pathlib import Path

import numpy as np
import pytest
import safetensors.torch
import torch

import cassi_fast as cf
from cassi_fast.io.cameras import HEADER, read_camera
from tests.calibration.rig import capture
from tests.files.test_released_files import CUBE, OFFSETS, RELEASED, WAVELENGTHS
from tests.tools import patchwork, relative_error

OPTICS = {"blur": (0.5, 0.75), "tilt": -1.5, "band_width": (2, 1.5, 1), "response": (0.5, 1, 2), "cut": 0}


def first_camera():
    blind = torch.zeros(5, 5)
    blind[1, 2] = 1
    return cf.CASSI(CUBE, offsets=OFFSETS, axis="height", sheared=False, wavelengths=WAVELENGTHS, blind=blind)


def views():
    return [first_camera(), cf.CASSI(CUBE[0], 3, **OPTICS), cf.SideCamera(CUBE[0, :, :3]), cf.SideCamera()]


def assert_same(actual, expected):
    assert type(actual) is type(expected)
    torch.testing.assert_close(actual.state_dict(), expected.state_dict(), rtol=0, atol=0)
    if isinstance(expected, cf.CASSI):
        assert actual.settings() == expected.settings()
        assert torch.equal(actual(torch.tensor(CUBE)), expected(torch.tensor(CUBE)))


def test_a_file_of_format_1():
    assert_same(cf.load(RELEASED / "camera-1.safetensors"), first_camera())


def test_a_file_of_format_2():
    for actual, expected in zip(cf.load(RELEASED / "camera-2.safetensors"), views(), strict=True):
        assert_same(actual, expected)


def test_a_camera_comes_back_as_a_camera_and_a_list_as_a_list():
    for view in views():
        cf.save(view, "one.safetensors")
        assert_same(cf.load("one.safetensors"), view)
    for listed in (views()[:1], views() * 3, [first_camera()] * 2):
        cf.save(listed, "list.safetensors")
        for actual, expected in zip(cf.load("list.safetensors"), listed, strict=True):
            assert_same(actual, expected)


def test_where_one_coded_camera_is_needed_no_view_is_dropped():
    for content, found in ((views(), "4 views"), (cf.SideCamera(), "a side camera")):
        cf.save(content, "rig.safetensors")
        with pytest.raises(ValueError, match=f"rig.safetensors: expected one coded camera, got {found}"):
            read_camera("rig.safetensors")


@pytest.mark.parametrize(("content", "error"), [([], ValueError), ([torch.nn.Linear(1, 1)], TypeError)])
def test_other_lists_write_nothing(content, error):
    with pytest.raises(error, match="expected"):
        cf.save(content, "rig.safetensors")
    assert not Path("rig.safetensors").exists()


@pytest.mark.parametrize(
    ("header", "cause"),
    [
        ({"format_version": 3}, "its format is 3"),
        ({"format_version": 2, "as_list": True, "views": []}, "no view"),
        ({"format_version": 2, "as_list": False, "views": [{"kind": "other"}]}, "other"),
        ({"format_version": 2, "as_list": False, "views": [{"kind": "coded", "blur": 1e9}]}, "blur"),
        ({"format_version": 2, "as_list": False, "views": [{"kind": "coded", "vignetting": 1}]}, "vignetting"),
        ([2], "another"),
    ],
)
def test_what_cannot_be_read_whole_is_refused(header, cause):
    safetensors.torch.save_file({"0.mask": torch.ones(2, 2)}, "rig.safetensors", {HEADER: json.dumps(header)})
    with pytest.raises(ValueError, match=f"rig.safetensors: .*{cause}"):
        cf.load("rig.safetensors")


def test_simulate_and_reconstruct_go_through_a_files_optics(run, refused):
    scene, mask = patchwork(6, 24, 40), cf.random_mask((24, 40))
    cf.save(cf.CASSI(mask, 6, blur=0.5, tilt=4, band_width=2, response=[1, 2, 3, 3, 2, 1], cut=3), "rig.safetensors")
    cf.io.write_cube("scene.mat", cf.io.Cube(scene.numpy()))
    run("simulate scene.mat --camera rig.safetensors --out frame.mat")
    lit = scene * torch.tensor([1, 2, 3, 3, 2, 1])[:, None, None]
    expected = capture(lit, mask, range(0, 12, 2), blur=0.5, tilt=4, width=2)[:, 3:43]
    assert relative_error(cf.io.read_frame("frame.mat"), expected) < 3e-3
    run("reconstruct frame.mat --camera rig.safetensors --method spectral-tv --no-picture --out cube.mat")
    assert relative_error(cf.io.read_cube("cube.mat").data, scene) < 0.2
    np.save("mask.npy", mask)
    assert "does not fit" in refused("reconstruct frame.mat --mask mask.npy --out other.mat")
