"""Hot and dead pixels are found, and nothing that came from the scene is taken for one."""

import pytest
import torch

import cassi_fast as cf
from cassi_fast.calibration.bad_pixels import bad_pixels
from tests.tools import patchwork

SIZE = 80


def open_at(share, *shape):
    return (torch.rand(*shape) < share).float()


CAMERAS = {
    "fine": lambda: cf.CASSI(open_at(0.5, SIZE, SIZE)),
    "grey": lambda: cf.CASSI(torch.rand(SIZE, SIZE), 11, step=1, axis="height"),
    "coarse": lambda: cf.CASSI(torch.kron(open_at(0.5, SIZE // 4, SIZE // 4), torch.ones(4, 4)), step=1),
    "sparse": lambda: cf.CASSI(open_at(0.05, SIZE, SIZE)),
    "per band": lambda: cf.CASSI(open_at(0.5, 16, SIZE, SIZE), sheared=False),
    "prism": lambda: cf.CASSI(open_at(0.5, SIZE, SIZE), offsets=30 * torch.linspace(0, 1, 16) ** 0.7),
    "optics": lambda: cf.CASSI(open_at(0.5, SIZE, SIZE), 16, blur=0.6, tilt=1, cut=True),
    "undispersed": lambda: cf.CASSI(open_at(0.5, 8, SIZE, SIZE), step=0),
}


def found(y, camera):
    return bad_pixels(y, torch.ones_like(y, dtype=torch.bool), camera)


def one_point(camera):
    cube = torch.zeros(camera.bands, SIZE, SIZE)
    row, column = (camera.window_mask()[0].mean(0)[30:, 30:] > 0.3).nonzero()[0] + 30
    cube[:, row, column] = 1
    return cube


@pytest.mark.parametrize("kind", CAMERAS)
def test_nothing_that_came_from_the_scene_is_flagged(kind):
    camera = CAMERAS[kind]()
    scene, line = patchwork(camera.bands, SIZE, SIZE), (torch.arange(camera.bands) == 4)[:, None, None]
    disc = (torch.arange(SIZE)[:, None] - 40) ** 2 + (torch.arange(SIZE) - 40) ** 2 < 150
    stars = open_at(0.003, SIZE, SIZE) * torch.rand(SIZE, SIZE) * (0.5 + torch.rand(camera.bands, 1, 1))
    for cube in (scene, scene * line, scene + 5 * line * disc, stars, scene + 8 * stars, one_point(camera), 0 * scene):
        y = camera(cube)
        for frame in (y, cf.add_noise(y, photons=2000), cf.add_noise(y, photons=2, read_noise=0.005)):
            assert not found(frame, camera).any()


@pytest.mark.parametrize("kind", list(CAMERAS)[:-1])
@pytest.mark.parametrize(("share", "height"), [(0.005, 1.5), (0.001, 1e4), (0.02, 3)])
def test_hot_pixels_are_found(kind, share, height):
    camera = CAMERAS[kind]()
    y = cf.add_noise(camera(patchwork(camera.bands, SIZE, SIZE)), photons=2000)
    hot = torch.rand_like(y) < share
    flagged = found(y + hot * height * y.max(), camera)
    assert not (flagged & ~hot).any() and flagged.sum() >= 0.85 * hot.sum()


def test_dead_pixels_are_found_where_they_are_missed_most():
    camera = CAMERAS["fine"]()
    y = camera(torch.ones(28, SIZE, SIZE) * torch.linspace(0.5, 1, 28)[:, None, None])
    dead = (torch.rand_like(y) < 0.005) & (y > y.max() / 4)
    flagged = found(y * ~dead, camera)
    assert not (flagged & ~dead).any() and flagged.sum() >= 0.9 * dead.sum()


@pytest.mark.parametrize("method", [None, "gap-tv", "twist"])
@pytest.mark.parametrize("kind", ["fine", "undispersed"])
def test_they_do_no_harm_to_any_method(method, kind):
    camera = CAMERAS[kind]()
    scene = patchwork(camera.bands, SIZE, SIZE)
    y = camera(scene)
    clean = cf.metrics.psnr(cf.reconstruct(y, camera, method=method, check=False), scene)
    y[[5, 20, 30, 40], [1, 4, 70, -2]] = 1e4
    assert cf.metrics.psnr(cf.reconstruct(y, camera, method=method, check=False), scene) > clean - 0.3


def test_a_star_stays_when_hot_pixels_go():
    camera = CAMERAS["fine"]()
    y = camera(one_point(camera))
    hot = torch.zeros_like(y, dtype=torch.bool).index_put_(
        (torch.tensor([7, 60]), torch.tensor([9, 50])), y.new_ones(1) > 0
    )
    assert torch.equal(found(y + 5 * hot, camera), hot)


def test_a_point_of_one_band_is_kept_on_request():
    camera = CAMERAS["fine"]()
    y = camera(patchwork(28, SIZE, SIZE) + 30 * one_point(camera) * (torch.arange(28) == 9)[:, None, None])
    for despike in (True, False):
        cube = cf.reconstruct(y, camera, method="gap-tv", iterations=30, despike=despike)
        assert (camera(cube).max() < y.max() / 2) == despike
