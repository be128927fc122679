import numpy as np
import pytest
import torch

import cassi_fast as cf


def test_a_side_camera_mixes_the_bands_of_each_pixel():
    rng = np.random.default_rng(0)
    response, cube, image = rng.random((3, 7)), rng.random((2, 7, 5, 6)), rng.random((2, 3, 5, 6))
    side = cf.SideCamera(torch.from_numpy(response))
    assert (side.channels, side.bands) == (3, 7)
    np.testing.assert_allclose(side(torch.from_numpy(cube)), np.einsum("cl,blhw->bchw", response, cube))
    np.testing.assert_allclose(side.adjoint(torch.from_numpy(image)), np.einsum("cl,bchw->blhw", response, image))


@pytest.mark.parametrize("dtype", [torch.float32, torch.float16, torch.bfloat16])
def test_a_grey_camera_keeps_the_dtype_and_needs_no_batch(dtype):
    image = cf.SideCamera(np.array([1, 2, 3]))(torch.ones(3, 4, 5, dtype=dtype))
    torch.testing.assert_close(image, torch.full((1, 4, 5), 6, dtype=dtype))


def test_the_response_can_be_learned():
    side, cube = cf.SideCamera(torch.nn.Parameter(torch.rand(2, 3))), torch.rand(3, 4, 5, requires_grad=True)
    side(cube).sum().backward()
    torch.testing.assert_close(side.response.grad, cube.sum((1, 2)).expand(2, 3))
    torch.testing.assert_close(cube.grad, side.response.sum(0)[:, None, None].expand(3, 4, 5))


def test_bad_input_is_named():
    with pytest.raises(ValueError, match="a cube with 3 bands"):
        cf.SideCamera(torch.rand(2, 3))(torch.rand(4, 5, 3))
    with pytest.raises(ValueError, match=r"shape \(C, L\)"):
        cf.SideCamera(torch.rand(2, 3, 4))
    with pytest.raises(ValueError, match="with a response"):
        cf.SideCamera()(torch.rand(3, 4, 5))
