"""Blur, tilt, bands of finite width, a response and a cut frame, against an explicit Φ and an oversampled rig."""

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
    assert relative_error(camera.with_optics(**ours)(scene), frame) < error
    turned = cf.CASSI(mask.T, offsets=offsets, axis="height", cut=5, **ours)
    assert relative_error(turned(scene.mT).T, frame[:, 5:29]) < error
