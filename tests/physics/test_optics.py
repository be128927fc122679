"""Blur, tilt, bands of finite width, a response and a cut frame, against an explicit Φ and an oversampled rig."""

import math

import numpy as np
import pytest
import torch

import cassi_fast as cf
from tests.calibration.rig import capture
from tests.physics.dense import assert_close, compare
from tests.physics.dense_optics import EXACT, INEXACT, REAL_RIGS
from tests.physics.test_against_dense import each
from tests.tools import relative_error


@each(REAL_RIGS)
def test_forward_adjoint_and_gram(rig, device):
    mask = rig.mask()
    compare(lambda x, m: rig.camera(m)(x), rig.measure, [rig.cube(), mask], device)
    compare(lambda y, m: rig.camera(m).adjoint(y), rig.adjoint, [rig.image(), mask], device)
    compare(lambda m: rig.camera(m).gram().expand(rig.batch, -1, -1), rig.gram, [mask], device)
    base, y = rig.cube(), rig.image()
    operands, out = (base.to(device), y.to(device)), torch.empty_like(base, device=device)
    assert rig.camera(mask.to(device)).back_project(*operands, out=out) is out
    assert_close(out, base + rig.adjoint(y, mask))


@each(EXACT)
def test_the_gap_step_stays_exact(rig):
    inputs = [rig.cube(), rig.image(), rig.mask(), 0.1 + torch.rand(rig.batch)]
    assert rig.camera(inputs[2]).has_exact_step
    compare(lambda v, y, mask, penalty: cf.GAPStep()(v, y, rig.camera(mask), penalty), rig.project, inputs, "cpu")


@each(INEXACT)
def test_the_gap_step_says_that_it_cannot_be_exact_and_takes_a_bound(rig):
    v, y, mask = rig.cube(), rig.image(), rig.mask() - 0.4
    camera, matrix = rig.camera(mask), rig.matrix(mask)
    with pytest.raises(ValueError, match=r"GAPStep can invert.*gram_bound"):
        cf.GAPStep()(v, y, camera)
    bound = camera.gram_bound().expand_as(y)
    assert torch.linalg.eigvalsh(torch.diag_embed(bound.flatten(1)) - matrix @ matrix.mT).min() > -1e-5
    assert_close(cf.GAPStep()(v, y, camera, 0.1, gram=bound), rig.project(v, y, mask, 0.1, bound))


@pytest.mark.parametrize("offsets", [range(0, 24, 2), [0, 2.75, 5.25, 7.5, 9.5, 11.25]], ids=["whole", "prism"])
@pytest.mark.parametrize(
    ("ours", "theirs", "error"),
    [
        ({"tilt": 3}, {"tilt": 3}, 1e-6),
        # The rig's points lie a quarter of a pixel apart.
        ({"blur": 0.8}, {"blur": 0.8}, 3e-3),
        ({"band_width": 2}, {"width": 2}, 3e-3),
        ({"blur": 0.5, "tilt": -2, "band_width": 1.5}, {"blur": 0.5, "tilt": -2, "width": 1.5}, 3e-3),
    ],
    ids=str,
)
def test_agrees_with_an_oversampled_rig(offsets, ours, theirs, error):
    scene, mask = torch.rand(len(offsets), 20, 24), cf.random_mask((20, 24))
    frame, camera = capture(scene, mask, offsets, **theirs), cf.CASSI(mask, offsets=offsets)
    assert relative_error(camera(scene), frame) > 0.1
    assert relative_error(camera.replaced(**ours)(scene), frame) < error
    turned = cf.CASSI(mask.T, offsets=offsets, axis="height", cut=5, **ours)
    assert relative_error(turned(scene.mT).T, frame[:, 5:29]) < error


def test_settings_that_change_nothing_give_the_plain_camera():
    camera = cf.CASSI(torch.rand(4, 5), 3, blur=0, tilt=0.0, band_width=[0, 0, 0], response=torch.ones(3), cut=False)
    assert not camera.optics
    assert camera.has_exact_step
    assert not cf.CASSI(torch.rand(3, 4, 5), step=0, tilt=5, cut=True).optics


def test_optics_are_handed_on_changed_and_removed():
    x, mask, other = torch.rand(3, 4, 5), torch.rand(4, 5), torch.rand(4, 5)
    camera = cf.CASSI(mask, 3, blur=np.float32(0.5), tilt=np.float32(2), band_width=torch.tensor(2), cut=True)
    assert "with blur, tilt, band_width, cut" in repr(camera)
    same = cf.CASSI(other, 3, blur=(0.5, 0.5), tilt=2, band_width=[2, 2, 2], cut=2)
    assert torch.equal(camera.with_mask(other)(x), same(x))
    assert torch.equal(camera.replaced(cut=None)(x)[:, 2:7], camera(x))
    assert torch.equal(camera.replaced(blur=None, tilt=None, band_width=None, cut=None)(x), cf.CASSI(mask, 3)(x))


def test_a_first_call_in_inference_mode_does_not_spoil_training():
    camera, x = cf.CASSI(torch.rand(4, 5), 3, blur=1), torch.rand(3, 4, 5, requires_grad=True)
    with torch.inference_mode():
        camera(x)
    assert_close(torch.autograd.grad(camera(x).sum(), x)[0], camera.adjoint(torch.ones(4, 9)))


@pytest.mark.parametrize(
    "optics",
    [
        *({"blur": value} for value in (-1, 17, math.nan, (1, 1, 1), "soft")),
        *({"tilt": value} for value in (46, math.nan, (1, 2))),
        *({"band_width": value} for value in (-1, 65, (1, 2))),
        *({"response": value} for value in (2, (1, 2), (1, -1, 1), (0, 0, 0), (1, math.inf, 1))),
        *({"cut": value} for value in (-1, 5, 1.5, "middle")),
    ],
    ids=str,
)
def test_bad_optics_are_refused_by_name(optics):
    with pytest.raises((ValueError, TypeError), match=f"expected.*{next(iter(optics))}"):
        cf.CASSI(torch.rand(4, 5), 3, **optics)
