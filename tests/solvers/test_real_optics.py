"""Methods and networks either go through a camera's optics, or refuse them."""

import pytest
import torch

import cassi_fast as cf
from benchmarks.optics import CASES, frame
from cassi_fast.ops.replay import EAGER_CALLS
from tests.tools import patchwork, relative_error, validation_case

OPTICS = {"blur": 0.6, "tilt": 3, "band_width": 2, "response": torch.linspace(3, 1, 8), "cut": True}
ONE_STAGE = {"stages": 1, "bands": 8}
NETWORKS = {
    **{
        kind: lambda kind=kind: cf.LDMDUN(**ONE_STAGE, projection=kind, prior="none")
        for kind in ("gap", "hqs", "pgd", "corrected-gap")
    },
    "tep-net": lambda: cf.TEPNet(**ONE_STAGE),
    "lrdun": lambda: cf.LRDUN(**ONE_STAGE, rank=4),
    "warm start": lambda: cf.WarmStarted(cf.TEPNet(**ONE_STAGE), iterations=3),
}


@pytest.mark.parametrize("method", [None, "spectral-tv", "gap-tv", "admm-tv", "twist"])
def test_methods_explain_the_frame_and_find_the_scene(method):
    scene, camera = patchwork(8, 40, 64), cf.CASSI(cf.random_mask((40, 64)), 8, **OPTICS)
    cube = cf.reconstruct(y := camera(scene), camera, method=method)
    assert relative_error(camera(cube), y) < 0.06
    unaware = cf.reconstruct(y, cf.CASSI(camera.mask, 8, cut=True), method=method or "spectral-tv")
    assert relative_error(cube, scene) < relative_error(unaware, scene) / 2


@pytest.mark.parametrize("name", ["blur", "tilt", "band_width", "response", "cut"])
@pytest.mark.parametrize("network", NETWORKS.values(), ids=NETWORKS)
def test_networks_heed_each_setting(network, name):
    model, camera = network(), cf.CASSI(torch.rand(16, 16), 8, **OPTICS)
    other, y = camera.replaced(**{name: 0 if name == "cut" else None}), camera(torch.rand(1, 8, 16, 16))
    with torch.no_grad():
        assert relative_error(model(y, other), model(y, camera)) > 1e-4


def test_the_learned_projection_refuses():
    camera = cf.CASSI(torch.rand(16, 16), 8, tilt=1)
    with pytest.raises(ValueError, match="with tilt, which LDM-DUN's learned projection would ignore"):
        cf.reconstruct(camera(torch.rand(8, 16, 16)), camera, weights=cf.LDMDUN(**ONE_STAGE, prior="none"))


def test_a_replay_does_not_serve_other_optics(replaying_device):
    model, camera = NETWORKS["pgd"]().to(replaying_device).eval(), cf.CASSI(torch.rand(16, 16), 8, blur=0.5)
    y = camera(torch.rand(8, 16, 16))
    for _ in range(EAGER_CALLS + 2):
        first = cf.reconstruct(y, camera, weights=model)
    other = camera.replaced(blur=1)
    second = cf.reconstruct(y, other, weights=model)
    assert relative_error(second, cf.Reconstructor(other, weights=model)(y)) < 1e-5 < relative_error(second, first)


def test_what_known_optics_cost_on_a_real_scene(real_data):
    scene, mask = (part[..., 64:192, 64:192].contiguous().numpy() for part in validation_case(real_data))

    def score(faults, optics):
        cube = cf.reconstruct(frame(scene, mask, **faults), cf.CASSI(mask, **optics), method="spectral-tv")
        return cf.metrics.psnr(cube, scene, band_axis=0)

    ideal = score(*CASES["ideal"])
    for name, most in (("tilt of 1°", 0.5), ("blur of σ = 0.8", 2.5), ("continuous spectrum", 3)):
        assert ideal - score(*CASES[name]) < most
