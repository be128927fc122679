import math

import numpy as np
import pytest
import scipy.ndimage
import torch
from numpy.lib.stride_tricks import sliding_window_view
from skimage import metrics as skimage
from torchmetrics.functional import image as torchmetrics

from cassi_fast import metrics


@pytest.fixture
def pair(rng):
    truth = scipy.ndimage.gaussian_filter(rng.random((3, 61, 29)), (0, 1, 1))
    return truth + rng.normal(0, 0.02, truth.shape) * [[[1]], [[2]], [[4]]], truth


@pytest.fixture(params=[metrics.STRIP_PIXELS, 64], autouse=True)
def whole_or_in_strips(request, monkeypatch):
    monkeypatch.setattr(metrics, "STRIP_PIXELS", request.param)


@pytest.mark.parametrize(("dtype", "tolerance"), [("float64", 1e-9), ("float32", 1e-5)])
@pytest.mark.parametrize("peak", [1, 4095])
def test_against_scikit_image(pair, peak, dtype, tolerance):
    x, truth = (peak * cube for cube in pair)
    ours = metrics.scores(x.astype(dtype), truth.astype(dtype), peak=peak, band_axis=0)
    psnr = np.mean([skimage.peak_signal_noise_ratio(t, b, data_range=peak) for b, t in zip(x, truth, strict=True)])
    ssim = skimage.structural_similarity(
        x, truth, data_range=peak, channel_axis=0, gaussian_weights=True, use_sample_covariance=False
    )
    expected = [skimage.mean_squared_error(x, truth) ** 0.5, psnr, ssim]
    assert [ours["RMSE"], ours["PSNR"], ours["SSIM"]] == pytest.approx(expected, rel=tolerance)


@pytest.mark.parametrize(("dtype", "tolerance"), [(torch.float64, 1e-9), (torch.float32, 1e-5)])
def test_against_torchmetrics(pair, dtype, tolerance):
    x, truth = (torch.from_numpy(cube)[None] for cube in pair)
    ergas = torchmetrics.error_relative_global_dimensionless_synthesis(x, truth, ratio=2)
    sam = torchmetrics.spectral_angle_mapper(x, truth).rad2deg()
    x, truth = x.to(dtype), truth.to(dtype)
    assert metrics.ergas(x, truth, ratio=2).item() == pytest.approx(ergas.item(), rel=tolerance)
    assert metrics.sam(x, truth).item() == pytest.approx(sam.item(), rel=tolerance)


def test_uiqi_against_its_formula(pair):
    a, b = (sliding_window_view(cube, (8, 8), (1, 2)).reshape(-1, 64) for cube in pair)
    covariance = (a * b).mean(1) - a.mean(1) * b.mean(1)
    quality = 4 * covariance * a.mean(1) * b.mean(1) / (a.var(1) + b.var(1)) / (a.mean(1) ** 2 + b.mean(1) ** 2)
    assert metrics.uiqi(*pair, band_axis=0) == pytest.approx(quality.mean(), rel=1e-9)


def test_benchmark_variant_against_its_definition(pair):
    x, truth = 2.5 * pair[0], 2 * pair[1]  # beyond 1, where clamping would show
    errors = ((np.round(256 * x) - np.round(256 * truth)) ** 2).mean((1, 2))
    assert metrics.psnr(x, truth, variant="benchmark", band_axis=0) == pytest.approx(
        np.mean(10 * np.log10(255**2 / errors))
    )

    a, b, aa, bb, ab = (
        scipy.ndimage.gaussian_filter(image, 1.5, mode="constant", radius=5, axes=(1, 2))
        for image in (x, truth, x * x, truth * truth, x * truth)
    )
    ssim = (2 * a * b + 1e-4) * (2 * (ab - a * b) + 9e-4) / (a * a + b * b + 1e-4) / (aa + bb - a * a - b * b + 9e-4)
    assert metrics.ssim(x, truth, variant="benchmark", band_axis=0) == pytest.approx(ssim.mean())


def test_flat_cubes_worked_out_on_paper():
    truth, x = (torch.tensor(values).view(2, 1, 1).expand(2, 12, 12) for values in ([0.5, 0.5], [0.6, 0.3]))
    ours = metrics.scores(x, truth)
    assert ours["RMSE"] == pytest.approx(0.025**0.5)
    assert ours["PSNR"] == pytest.approx((20 + 13.9794) / 2)
    assert ours["ERGAS"] == pytest.approx(100 * ((0.2**2 + 0.4**2) / 2) ** 0.5)
    assert ours["SAM"] == pytest.approx(45 - math.degrees(math.atan(0.5)))
    assert ours["UIQI"] == pytest.approx((0.6 / 0.61 + 0.3 / 0.34) / 2)
    assert metrics.ergas(x, truth, ratio=4) == pytest.approx(ours["ERGAS"] / 4)


@pytest.mark.parametrize("black", [(), np.s_[0], np.s_[:, :20], np.s_[:0]])
def test_identical_cubes_score_perfectly(pair, black):
    cube = torch.from_numpy(pair[1]).float()
    cube[black] = 0
    expected = {"RMSE": 0, "PSNR": math.inf, "SSIM": 1, "ERGAS": 0, "SAM": 0, "UIQI": 1}
    assert {name: float(value) for name, value in metrics.scores(cube, cube).items()} == pytest.approx(
        expected, abs=1e-5
    )


def test_black_pixels_and_bands(pair):
    x, truth = map(torch.from_numpy, pair)
    for score, black, rest in (
        (metrics.sam, np.s_[:, :9], np.s_[:, 9:]),
        (metrics.ergas, np.s_[0], np.s_[1:]),
        (metrics.psnr, np.s_[0], np.s_[1:]),
    ):
        darkened = x.clone(), truth.clone()
        darkened[0][black] = darkened[1][black] = 0
        assert score(*darkened) == pytest.approx(score(x[rest], truth[rest]))
    assert metrics.sam(0 * x, truth) == pytest.approx(90)
    assert not any(value.isnan() for value in metrics.scores(x, 0 * truth).values())


def test_a_broken_reconstruction_gets_no_score(pair):
    pair[0][1, 30, 15] = math.nan
    assert all(math.isnan(value) for value in metrics.scores(*pair, band_axis=0).values())


def test_batches_and_layouts_agree(pair):
    x, truth = np.stack([pair[0], pair[1] / 2]), np.stack([pair[1]] * 2)
    batched = metrics.scores(torch.from_numpy(x), torch.from_numpy(truth))
    for name, values in metrics.scores(x.transpose(0, 2, 3, 1), truth.transpose(0, 2, 3, 1), band_axis=-1).items():
        assert values == pytest.approx(batched[name].numpy())
        assert values[1] == pytest.approx(metrics.scores(x[1], truth[1], band_axis=0)[name])


def test_integers_do_not_wrap():
    assert metrics.rmse(np.zeros((2, 3, 3), "u1"), np.full((2, 3, 3), 200, "u1"), band_axis=0) == 200


def test_bad_input(pair):
    with pytest.raises(TypeError, match="band_axis"):
        metrics.psnr(*pair)
    with pytest.raises(ValueError, match=r"\(2, 61, 29\) and \(3, 61, 29\)"):
        metrics.psnr(pair[0][:2], pair[1], band_axis=0)
    with pytest.raises(ValueError, match="at least 11 × 11"):
        metrics.ssim(*pair, band_axis=-1)
