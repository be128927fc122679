import math

import numpy as np
import pytest
import torch
from skimage.metrics import structural_similarity
from torchmetrics.functional.image import spectral_angle_mapper

import cassi_fast as cf

LOSSES = pytest.mark.parametrize("loss", [cf.nn.SSIMLoss(), cf.nn.SAMLoss()], ids=["ssim", "sam"])


@pytest.fixture
def pair():
    truth = torch.rand(2, 3, 13, 16, dtype=torch.float64)
    return (truth + 0.1 * torch.randn_like(truth)).requires_grad_(), truth


def test_ssim_is_scikit_images(pair):
    x, truth = (255 * cube.detach() for cube in pair)
    options = {"data_range": 255, "gaussian_weights": True, "use_sample_covariance": False, "channel_axis": 0}
    expected = np.mean([structural_similarity(a.numpy(), b.numpy(), **options) for a, b in zip(x, truth, strict=True)])
    assert float(cf.nn.SSIMLoss(peak=255)(x, truth)) == pytest.approx(1 - expected, abs=1e-12)


def test_sam_and_its_gradient_are_torchmetrics(pair):
    ours, theirs = cf.nn.SAMLoss()(*pair), spectral_angle_mapper(*pair)
    torch.testing.assert_close(ours, theirs)
    torch.testing.assert_close(*(torch.autograd.grad(loss, pair[0]) for loss in (ours, theirs)))


@LOSSES
def test_gradients_match_finite_differences(loss, pair):
    cubes = pair[0], pair[1].requires_grad_()
    assert torch.autograd.gradcheck(loss, cubes, fast_mode=True)
    assert torch.autograd.gradgradcheck(loss, cubes, fast_mode=True)


@LOSSES
@pytest.mark.parametrize(("ours", "theirs"), [(1, 1), (0, 1), (1, 0), (0, 0), (1e-20, 1), (1e-20, 1e-20), (-1, 1)])
def test_equal_black_and_opposite_spectra_have_small_gradients(loss, ours, theirs):
    cube = torch.rand(3, 12, 12)
    x, truth = ((factor * cube).requires_grad_() for factor in (ours, theirs))
    value = loss(x, truth)
    assert all(gradient.abs().max() < 1 for gradient in torch.autograd.grad(value, (x, truth)))
    if ours == theirs:
        assert value.item() == pytest.approx(0, abs=1e-6)


def test_black_spectra_count_as_in_the_score(pair):
    x, truth = (cube.detach() for cube in pair)
    x[0, :, :3], truth[0, :, 2:5], truth[1] = 0, 0, 0
    torch.testing.assert_close(cf.nn.SAMLoss()(x, truth).rad2deg(), cf.metrics.sam(x, truth).mean())
    assert float(cf.nn.SAMLoss()(0 * x[0], truth[0])) == pytest.approx(math.pi / 2)


@LOSSES
def test_half_precision_is_widened_and_nan_is_not_hidden(loss, pair):
    x, truth = (cube.detach().bfloat16() for cube in pair)
    with torch.autocast("cpu"):
        assert float(loss(x, truth)) == pytest.approx(float(loss(x.double(), truth.double())), abs=1e-5)
    x[0, 0, 6, 6] = math.nan
    assert loss(x, truth).isnan()


def test_bad_input_is_named():
    with pytest.raises(ValueError, match="of one shape"):
        cf.nn.SAMLoss()(torch.ones(2, 3, 4, 4), torch.ones(3, 4, 4))
    with pytest.raises(ValueError, match="at least 11 × 11"):
        cf.nn.SSIMLoss()(torch.ones(3, 10, 20), torch.ones(3, 10, 20))
    with pytest.raises(ValueError, match="positive peak"):
        cf.nn.SSIMLoss(peak=0)
