"""From a rig's frames to a camera file, and from that to cubes."""

import json

import numpy as np
import pytest
import safetensors.torch
import torch

import cassi_fast as cf
from cassi_fast.cli import main
from tests.calibration.rig import capture
from tests.calibration.test_check import BANDS, CAMERA, HEIGHT, MASK, SCENE, WIDTH, psnr, shot

FAULTS = {"down": -2.4, "right": 0.3, "turn": 0.6}
TRUE_MASK = torch.from_numpy(capture(np.ones((1, HEIGHT, WIDTH)), MASK, [0], **FAULTS))


@pytest.fixture(autouse=True)
def in_a_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def test_frames_at_any_exposure_and_pedestal_give_the_true_mask():
    frames = [4095 * shot(SCENE.flip(1), pedestal=0.04, **FAULTS), shot(SCENE.flip(2), photons=2000, **FAULTS)]
    rig = cf.calibrate(torch.stack([*frames, torch.randn_like(frames[0])]), CAMERA)
    assert (rig.mask - TRUE_MASK)[4:-4, 2:-2].abs().mean() < 0.03
    ideal = psnr(cf.reconstruct(shot(**FAULTS), CAMERA.with_mask(TRUE_MASK), check=False))
    assert psnr(cf.reconstruct(shot(**FAULTS), rig, check=False)) > ideal - 1
    assert rig.blind[-1].all() and not rig.blind[5:-5, 2 * BANDS : -2 * BANDS].any()


def test_a_right_camera_comes_back_and_useless_frames_are_refused():
    assert torch.equal(cf.calibrate(shot(photons=2000).numpy(), CAMERA).mask, CAMERA.mask)
    for frames in (0 * shot(), torch.randn_like(shot()), shot()[None][:0]):
        with pytest.raises(ValueError, match="shows the mask's pattern"):
            cf.calibrate(frames, CAMERA)


@pytest.mark.parametrize(
    "camera",
    [
        cf.CASSI(torch.rand(5, 6), offsets=[3, 1.5, 0], axis="height", wavelengths=[450, 500, 600]),
        cf.CASSI(torch.nn.Parameter(torch.rand(3, 5, 10)), sheared=True, blind=torch.eye(5, 10)),
        cf.CASSI(torch.rand(5, 6), 3, sensor=cf.Sensor((7, 9), (1, -2), torch.rand(7, 9), torch.eye(7, 9))),
    ],
)
def test_a_camera_comes_back_from_its_file(camera):
    cf.save(camera, "rig.safetensors")
    loaded, x = cf.load("rig.safetensors"), torch.rand(3, 5, 6)
    assert torch.equal(loaded(x), camera(x)) and loaded.wavelengths == camera.wavelengths
    torch.testing.assert_close(loaded.state_dict(), camera.state_dict())
    torch.testing.assert_close(loaded.sensor and vars(loaded.sensor), camera.sensor and vars(camera.sensor))
    with pytest.raises(ValueError, match="got a camera"):
        cf.load("rig.safetensors", stages=3)
    with pytest.raises(TypeError, match="got CASSI"):
        cf.reconstruct(camera(x), camera, weights="rig.safetensors")


@pytest.mark.parametrize(("header", "message"), [({"format_version": 9}, "its format is 9"), ({}, "format_version")])
def test_a_camera_file_that_cannot_be_read_says_why(header, message):
    safetensors.torch.save_file(
        {"mask": torch.ones(2, 2)}, "rig.safetensors", {"cassi_fast_camera": json.dumps(header)}
    )
    with pytest.raises(ValueError, match=message):
        cf.load("rig.safetensors")


def test_from_raw_files_through_the_commands(capsys, tmp_path):
    def run(line, status=0):
        with pytest.raises(SystemExit) as stopped:
            main(line.split())
        said = capsys.readouterr()
        assert stopped.value.code == status, said.err
        return said.out + said.err

    np.save("mask.npy", MASK)
    np.save("truth.npy", SCENE.permute(1, 2, 0))
    for name, scene in (("first", SCENE.flip(1)), ("second", SCENE)):
        np.save(name, (500 * shot(scene, pedestal=0.03, photons=20000, **FAULTS)).numpy().astype("u2"))
    said = run("calibrate first.npy --mask mask.npy --step 2 --out rig.safetensors")
    assert float(said.split("the mask lies ")[1].split()[0]) == pytest.approx(FAULTS["down"], abs=0.05)
    assert (tmp_path / "rig.png").exists()
    said = run("reconstruct second.npy --camera rig.safetensors --out cube.npy --no-picture")
    assert "check: the frame has a pedestal" in said
    ideal = cf.reconstruct(shot(photons=20000, **FAULTS), CAMERA.with_mask(TRUE_MASK), check=False)
    assert psnr(torch.from_numpy(cf.io.read_cube("cube.npy").data) / 500) > psnr(ideal) - 1

    run("simulate truth.npy --camera rig.safetensors --out y.mat")
    rig = cf.load("rig.safetensors")
    np.testing.assert_allclose(cf.io.read_frame("y.mat"), rig(SCENE), atol=1e-5)
    assert cf.evaluate("truth.npy", measurement="y.mat", camera="rig.safetensors").mean["residual"] < 1e-6
    scores = cf.evaluate("truth.npy", camera="rig.safetensors").mean
    assert scores["PSNR"] == pytest.approx(psnr(cf.reconstruct(rig(SCENE), rig, check=False)), abs=1e-3)

    for line, message in {
        "reconstruct second.npy": "--mask or --camera",
        "reconstruct second.npy --camera rig.safetensors --step 2": "either --camera or --step",
        "reconstruct second.npy --camera mask.npy": "expected a camera file",
        "reconstruct mask.npy --camera rig.safetensors": "72 × 118 frame for this camera",
        "simulate truth.npy --camera rig.safetensors --crop :9,:": "12 × 72 × 96 scene",
        "calibrate first.npy --mask mask.npy --step 2": ".safetensors",
    }.items():
        assert message in run(f"{line} --out new.mat", status=1)
