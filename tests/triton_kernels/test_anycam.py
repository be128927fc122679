import pytest
import torch

import cassi_fast as cf
from tests.tools import patchwork, relative_error, small_anycam

from .test_golden import tiles_like_the_image


@pytest.mark.slow
def test_values_and_gradients_agree_with_plain_pytorch(device, tiling):
    tiling(tiles_like_the_image)
    model = small_anycam(
        stages=2, depth=1, denoisers=1, components=4, iterations=2, thin=4, width=8, coarse_width=8
    ).to(device)
    cameras = [cf.CASSI(torch.rand(8, 13), 6).to(device), cf.SideCamera(torch.rand(2, 6)).to(device)]
    truth = patchwork(6, 8, 13)[None].to(device)

    def run():
        loss = model.loss([camera(truth) for camera in cameras], cameras, truth)
        return loss, torch.autograd.grad(loss, list(model.parameters()), materialize_grads=True)

    loss, gradients = run()
    with cf.backend("torch"):
        expected, expected_gradients = run()
    assert relative_error(loss, expected) < 1e-4
    assert relative_error(gradients, expected_gradients) < 1e-3


def test_inference_agrees_with_plain_pytorch(device, tiling):
    tiling(tiles_like_the_image)
    model = small_anycam(
        stages=1, depth=1, denoisers=1, components=4, iterations=1, thin=4, width=8, coarse_width=8
    ).to(device)
    camera = cf.CASSI(torch.rand(8, 13), 6).to(device)
    with torch.no_grad():
        cube = model(y := camera(patchwork(6, 8, 13).to(device)), camera)
        with cf.backend("torch"):
            assert relative_error(cube, model(y, camera)) < 1e-4
