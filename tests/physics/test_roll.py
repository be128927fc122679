"""`roll_bands` against a loop over the bands in NumPy."""

import numpy as np
import pytest
import torch

import cassi_fast as cf


def rolled(x, step, axis="width"):
    bands = x.detach().cpu().double().unbind(-3)
    moved = [np.roll(band.numpy(), step * index, -1 if axis == "width" else -2) for index, band in enumerate(bands)]
    return torch.from_numpy(np.stack(moved, -3)).to(x)


def check_roll(x, step, axis):
    probe, before = torch.randn_like(x), x.clone()
    result = cf.roll_bands(x.requires_grad_(), step, axis=axis)
    assert result.dtype == x.dtype
    assert torch.equal(result, rolled(before, step, axis))
    assert torch.equal(torch.autograd.grad(result, x, probe)[0], rolled(probe, -step, axis))
    assert torch.equal(x, before)


@pytest.mark.parametrize("axis", ["width", "height"])
@pytest.mark.parametrize("step", [2, -2, 0, 37])
def test_values_and_gradients(step, axis, device):
    for shape in (2, 11, 5, 35), (3, 4, 1), (1, 1, 2, 16), (0, 2, 3, 4), (1, 2, 0, 0):
        check_roll(torch.randn(shape, device=device), step, axis)


@pytest.mark.parametrize("dtype", [torch.float32, torch.float16, torch.bfloat16, torch.float64], ids=str)
def test_any_dtype_and_strides(dtype, device):
    cube = torch.randn(2, 6, 21, 5, device=device).to(dtype)
    check_roll(cube.movedim(-1, 1), 3, "width")
    check_roll(cube[:1, :1].expand(2, 4, -1, -1), -1, "height")


def test_a_cube_too_large_for_the_cache(device, two_threads):
    check_roll(torch.randn(1, 28, 128, 310, device=device), -2, "width")


def test_with_zero_margins_it_is_shear():
    x = torch.rand(2, 5, 3, 7)
    assert torch.equal(cf.roll_bands(torch.nn.functional.pad(x, (0, 8))), cf.shear(x))


def test_second_derivatives_and_compiling():
    x, probe = torch.randn(2, 2, 3, 2, 5, requires_grad=True)
    torch._dynamo.reset()
    assert torch.equal(torch.compile(cf.roll_bands, fullgraph=True, backend="aot_eager")(x, -2), rolled(x, -2))
    (slope,) = torch.autograd.grad(cf.roll_bands(x), x, probe, create_graph=True)
    assert torch.equal(torch.autograd.grad(slope, probe, x)[0], rolled(x, 2))


def test_a_fractional_step_is_refused():
    with pytest.raises(TypeError, match=r"whole number of pixels, got 1\.5"):
        cf.roll_bands(torch.rand(2, 3, 4), 1.5)
