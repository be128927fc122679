"""Several shots and side cameras, each at its own exposure, noise and place."""

import numpy as np
import pytest
import torch
from scipy import ndimage

import cassi_fast as cf
from cassi_fast.solvers import View
from cassi_fast.solvers.problem import terms_of
from cassi_fast.workflows.still_life import still_life
from tests.solvers.scenes import error
from tests.tools import patchwork, validation_case

BANDS, SIZE, MARGIN = 12, 64, 16
WAVELENGTHS = np.linspace(450, 650, BANDS)
WORLD = torch.from_numpy(still_life(SIZE + 2 * MARGIN, WAVELENGTHS.tolist()))
TRUTH = WORLD[:, MARGIN:-MARGIN, MARGIN:-MARGIN].contiguous()
TV = {"method": "spectral-tv", "iterations": 50}


def colours(wavelengths):
    return np.exp(-0.5 * ((np.asarray(wavelengths) - np.array([[610], [540], [465]])) / 35) ** 2)


SIDE = cf.SideCamera(colours(WAVELENGTHS))


def shot(seed, **optics):
    return cf.CASSI(cf.random_mask((SIZE, SIZE), generator=torch.Generator().manual_seed(seed)), BANDS, **optics)


def noisy(y, photons, seed=0):
    return cf.add_noise(y, photons=photons, full_scale=y.max(), generator=torch.Generator().manual_seed(seed))


def psnr(cube, truth=TRUTH):
    return float(cf.metrics.psnr(cube, truth))


def photographed(size, scale, shift):
    """By a side camera in whose image the scene's middle lies at ``shift``."""
    corner = (len(WORLD[0]) - 1) / 2 - ((size - 1) / 2 + np.array(shift)) / scale
    planes = [ndimage.affine_transform(plane, [1 / scale] * 2, corner, (size, size)) for plane in SIDE(WORLD).numpy()]
    return torch.from_numpy(np.stack(planes))


def with_side(image, side=SIDE, **options):
    reconstructor = cf.Reconstructor([shot(0), side], **TV, **options)
    cube = reconstructor([noisy(shot(0)(TRUTH), 2000), image])
    return psnr(cube), reconstructor.reports[0].others[0].alignment


@pytest.fixture(scope="module")
def registered():
    return with_side(noisy(SIDE(TRUTH), 2000, 1))[0]


def test_the_steps_of_all_the_terms_together_never_overshoot():
    masks = torch.rand(3, 1, 1, 5, 6, generator=torch.Generator().manual_seed(0))
    cameras = [cf.CASSI(masks[0], 4), cf.CASSI(masks[0], 4), cf.CASSI(masks[1], 4, 0.7, axis="height", blur=0.5)]
    cameras += [cf.CASSI(masks[2] - 0.3, 4, 1), cf.SideCamera(torch.tensor([[1.0, 1, 0, 0], [1, 0.9, 0.2, 0]]))]
    ys = [camera(torch.ones(1, 4, 5, 6)) for camera in cameras]
    terms = terms_of([View(camera, y, y == y) for camera, y in zip(cameras, ys, strict=True)], 0, 1e-6)
    voxels = torch.eye(120).view(-1, 4, 5, 6)
    dense = torch.cat([(term.camera(voxels) * term.inverse.sqrt()).flatten(1) for term in terms], 1)
    assert 0.5 < torch.linalg.matrix_norm(dense, 2) <= 1 + 1e-5


def box_blur(cube, weight):
    return torch.lerp(cube, torch.nn.functional.avg_pool2d(cube, 3, 1, 1, count_include_pad=False), weight)


@pytest.mark.parametrize("method", [None, "spectral-tv", "gap-tv", "admm-tv", "twist", "pnp"])
def test_every_method_gains_from_further_views_at_any_exposure(method):
    options = {"method": method} | ({"denoiser": box_blur} if method == "pnp" else {})
    first, second = shot(0), shot(1).with_mask(255 * shot(1).mask)
    one = psnr(cf.reconstruct(first(TRUTH), first, **options))
    reconstructor = cf.Reconstructor([first, second], **options)
    assert psnr(reconstructor([first(TRUTH), 0.01 * second(TRUTH)])) > one + 1
    assert reconstructor.reports[0].others[0].alignment.gain == pytest.approx(0.01, rel=0.02)
    assert psnr(cf.reconstruct([first(TRUTH), 900 * SIDE(TRUTH)], [first, SIDE], **options)) > one + 5


@pytest.mark.parametrize("method", ["spectral-tv", "gap-tv", "twist"])
def test_a_noisy_shot_does_not_spoil_a_clean_one(method):
    cameras = [shot(0), shot(1)]
    clean, poor = cameras[0](TRUTH), noisy(cameras[1](TRUTH), 30)
    alone = psnr(cf.reconstruct(clean, cameras[0], method=method))
    assert psnr(cf.reconstruct([clean, poor], cameras, method=method)) > alone - 0.5
    assert psnr(cf.reconstruct([poor, clean], cameras[::-1], method=method)) > alone - 0.5


@pytest.mark.parametrize(
    ("second", "gain"),
    [
        (shot(0).with_mask(1 - shot(0).mask), 1),
        (shot(0), -0.7),
        (shot(1, axis="height"), 3),
        (shot(1, step=-1.3, blur=0.5, tilt=1, band_width=1, response=np.linspace(1, 0.4, BANDS), cut=True), 1),
    ],
    ids=["complementary", "repeated", "crossed", "optics"],
)
def test_any_second_shot(second, gain):
    first = shot(0)
    one, two = (
        psnr(cf.reconstruct([camera(TRUTH) for camera in cameras], cameras, method="spectral-tv"))
        for cameras in ([first], [first, second])
    )
    assert two > one + gain


def test_a_short_exposure_fills_in_what_a_long_one_clips():
    cameras = [shot(0), shot(1)]
    long, short = 4 * cameras[0](TRUTH), cameras[1](TRUTH)
    limit = long.quantile(0.85)
    cube = cf.reconstruct([long.clamp_max(limit), short], cameras, valid=[long < limit, None], **TV)
    assert psnr(cube / 4) > psnr(cf.reconstruct(short, cameras[1], **TV))


def test_views_come_in_any_order_and_units_and_replay(replaying_device):
    cameras = [shot(0), shot(1), SIDE]
    first, second, image = (camera(TRUTH) for camera in cameras)
    expected = cf.reconstruct([first, second, image], cameras, **TV, device="cpu")
    mixed = cf.reconstruct(
        [1e20 * first, 1e-12 * image, 1e-9 * second], [shot(0), SIDE, shot(1)], **TV, device=replaying_device
    )
    assert error(mixed / 1e20, expected) < 2e-3


def test_batches_of_numpy_views_with_the_channels_last():
    truths, cameras = torch.stack([TRUTH, 0 * TRUTH, 5 * TRUTH.flip(1)]), [shot(0), SIDE]
    frames, images = (camera(truths) for camera in cameras)
    cubes = cf.reconstruct([frames.numpy(), images.permute(0, 2, 3, 1).numpy()], cameras, iterations=10)
    assert isinstance(cubes, np.ndarray) and not cubes[1].any()
    assert error(cubes[2], cf.reconstruct([frames[2], images[2]], cameras, iterations=10)) < 1e-4


def test_a_side_image_of_another_size_and_place_is_registered(registered):
    score, found = with_side(300 * noisy(photographed(80, 1.2, (3.3, -2.6)), 2000, 1))
    assert score > registered - 3
    assert found.shift == pytest.approx((3.3, -2.6), abs=0.15)
    assert abs(found.scale - 1.2) * SIZE / 2 < 0.5  # pixels at the edge
    assert found.gain == pytest.approx(300, rel=0.02) and not found.mirrored


def test_a_mirrored_image_with_a_wider_view_is_found(registered):
    score, found = with_side(noisy(photographed(120, 1.3, (5, -9)), 2000, 1).flip(2))
    assert score > registered - 3 and found.mirrored
    assert found.shift == pytest.approx((5, 9), abs=0.2)


def test_response_white_balance_display_curve_and_black_level_are_estimated(registered):
    image = noisy(SIDE(TRUTH), 2000, 1)
    score, found = with_side(image, cf.SideCamera())
    assert score > registered - 1.5 and error(cf.SideCamera(found.response)(TRUTH), SIDE(TRUTH)) < 0.05
    assert with_side(image * torch.tensor([2, 1, 1.5])[:, None, None])[0] > registered - 0.7
    score, found = with_side(image + 0.05 * image.max())
    assert score > registered - 1.5 and found.pedestal == pytest.approx(0.05 * float(image.max()), rel=0.3)
    light = image / image.max()
    encoded = torch.where(light > 0.0031308, 1.055 * light ** (1 / 2.4) - 0.055, 12.92 * light)
    score, found = with_side((254 * encoded).round())
    assert score > registered - 1 and found.srgb


@pytest.mark.parametrize("response", [SIDE.response[1], None], ids=["given", "unknown"])
def test_a_grey_side_camera_helps(response):
    alone = psnr(cf.reconstruct(noisy(shot(0)(TRUTH), 2000), shot(0), **TV))
    assert with_side(noisy(SIDE(TRUTH)[1], 2000, 1), cf.SideCamera(response))[0] > alone + 2


OTHER = patchwork(BANDS, SIZE, SIZE)


@pytest.mark.parametrize(
    ("camera", "y"),
    [
        (SIDE, SIDE(OTHER)),
        (cf.SideCamera(), SIDE(OTHER)[0]),
        (SIDE, torch.ones(3, 50, 50)),
        (SIDE, torch.zeros(3, SIZE, SIZE)),
        (shot(1), shot(1)(OTHER * torch.linspace(0, 1, SIZE)[:, None])),
        (shot(1), 0 * shot(1)(OTHER)),
    ],
)
def test_a_view_of_something_else_is_refused(camera, y):
    with pytest.raises(cf.CameraMismatch, match="view 2: expected"):
        cf.reconstruct([shot(0)(TRUTH), y], [shot(0), camera], **TV)


Y, RGB = shot(0)(TRUTH), SIDE(TRUTH)


@pytest.mark.parametrize(
    ("y", "cameras", "options", "message"),
    [
        ([Y], [shot(0), SIDE], {}, "list of 2 measurements"),
        (torch.stack([Y, Y]), [shot(0), shot(1)], {}, "list of 2 measurements"),
        ([], [], {}, "1 to 64 cameras"),
        ([RGB, Y], [SIDE, shot(0)], {}, "CASSI as the first"),
        ([Y, Y], [shot(0), cf.CASSI(shot(0).mask, 5)], {}, "cameras for one cube"),
        ([Y, RGB], [shot(0), cf.SideCamera(SIDE.response.T)], {}, r"response of shape \(C, 12\)"),
        ([Y, RGB], [shot(0), cf.SideCamera(0 * SIDE.response)], {}, "response to light"),
        ([Y, RGB[:2]], [shot(0), SIDE], {}, r"view 2: expected a side image of shape \(3, h, w\)"),
        ([Y, RGB * torch.nan], [shot(0), SIDE], {}, "finite side image"),
        ([Y[None], torch.stack([Y, Y])], [shot(0), shot(1)], {}, "batch of 1"),
        ([Y, Y], [shot(0), shot(1)], {"valid": Y > 0}, "list of 2 valid maps"),
        ([Y, Y], [shot(0), shot(1)], {"weights": cf.TEPNet(1, bands=BANDS)}, "one view for tep-net"),
        (Y, shot(0), {"weights": cf.TEPNet(1, bands=BANDS), "temporal": True}, "build on the last frame"),
    ],
)
def test_bad_views_are_named(y, cameras, options, message):
    with pytest.raises(ValueError, match=message):
        cf.reconstruct(y, cameras, **options)


def test_the_validation_case(real_data):
    truth, mask = validation_case(real_data)
    cameras = [cf.CASSI(mask), cf.SideCamera(colours(cf.io.BENCHMARK_WAVELENGTHS))]
    ys = [cf.add_noise(camera(truth), photons=2000, generator=torch.Generator().manual_seed(0)) for camera in cameras]
    assert psnr(cf.reconstruct(ys, cameras, method="spectral-tv"), truth) >= 42
