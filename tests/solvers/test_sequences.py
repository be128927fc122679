"""Frames that are one recording."""

import numpy as np
import pytest
import torch

import cassi_fast as cf
from cassi_fast.reconstruction import checking
from cassi_fast.workflows.still_life import still_life
from tests.solvers.scenes import error
from tests.tools import patchwork

BANDS, SIZE = 12, 64
WORLD = torch.from_numpy(still_life(SIZE + 16, np.linspace(450, 650, BANDS).tolist()))
PAN = torch.stack([WORLD[:, 8 : 8 + SIZE, left : left + SIZE] for left in range(6)])
CAMERA = cf.CASSI(cf.random_mask((SIZE, SIZE), generator=torch.Generator().manual_seed(0)), BANDS)


def followed(reconstructor):
    return [report.followed for report in reconstructor.reports]


@pytest.mark.parametrize("method", [None, "spectral-tv", "gap-tv"])
def test_a_slow_pan_gains_at_any_exposure(method):
    exposures = torch.tensor([1, 1.1, 3, 0.5, 1, 2])[:, None, None]
    frames, reconstructor = CAMERA(PAN) * exposures, cf.Reconstructor(CAMERA, method=method, temporal=True)
    last, alone = reconstructor(frames)[-1] / 2, cf.reconstruct(frames[-1], CAMERA, method=method) / 2
    assert followed(reconstructor) == [False] + [True] * 5
    assert cf.metrics.psnr(last, PAN[-1]) > cf.metrics.psnr(alone, PAN[-1]) + 1


def test_a_still_scene_does_not_wear_down():
    cubes = cf.reconstruct(CAMERA(PAN[0]).expand(40, -1, -1), CAMERA, temporal=True)
    scores = cf.metrics.psnr(cubes, PAN[0].expand_as(cubes))
    assert scores.min() > scores[0] - 0.5


def with_a_small_object(cube):
    cube = cube.clone()
    cube[:, 20:25, 30:35] = torch.linspace(0.9, 0.1, BANDS)[:, None, None]
    return cube


@pytest.mark.parametrize(
    "before", [patchwork(BANDS, SIZE, SIZE), PAN[0].flip(0), with_a_small_object(PAN[0]), 0 * PAN[0]]
)
def test_nothing_is_left_of_what_is_gone(before):
    frames = CAMERA(torch.stack([before, before, PAN[0]]))
    cubes = cf.reconstruct(frames, CAMERA, method="spectral-tv", temporal=True)
    assert torch.equal(cubes[2], cf.reconstruct(frames[2], CAMERA, method="spectral-tv"))


def test_calls_go_on_with_the_sequence_until_it_is_restarted():
    reconstructor, calls = cf.Reconstructor(CAMERA, iterations=20, temporal=True), []
    batch = reconstructor(CAMERA(PAN[:3]), progress=lambda *call: calls.append(call))
    assert calls[-1] == (60, 60)
    reconstructor.restart()
    for cube, frame in zip(batch, CAMERA(PAN[:3]), strict=True):
        assert error(reconstructor(frame), cube) < 1e-5


def test_further_views_follow_too():
    cameras = [CAMERA, CAMERA.with_mask(CAMERA.mask.T), cf.SideCamera(torch.eye(3).repeat_interleave(4, 1))]
    reconstructor = cf.Reconstructor(cameras, method="spectral-tv", temporal=True)
    cubes = reconstructor([camera(PAN[:4]) for camera in cameras])
    assert followed(reconstructor) == [False, True, True, True]
    alone = cf.reconstruct([camera(PAN[3]) for camera in cameras], cameras, method="spectral-tv")
    known = np.s_[..., :-2]  # a column takes a few frames to settle after it has come in
    assert error(cubes[-1][known], PAN[3][known]) < error(alone[known], PAN[3][known])


def test_the_camera_is_checked_once_and_stays_corrected(monkeypatch):
    check, calls = checking.check_camera, []
    monkeypatch.setattr(checking, "check_camera", lambda *arguments: calls.append(1) or check(*arguments))
    reconstructor = cf.Reconstructor(CAMERA.with_mask(CAMERA.mask.flip(0)), iterations=20, sequence=True)
    cubes = reconstructor(CAMERA(PAN[:3]))
    assert len(calls) == 1 and not any(followed(reconstructor))
    assert error(cubes[2], cf.reconstruct(CAMERA(PAN[2]), CAMERA, iterations=20)) < 1e-3
