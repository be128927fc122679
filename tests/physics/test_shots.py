"""GAPStep on several shots, against the pseudo-inverse of their stacked matrices."""

from dataclasses import replace

import pytest
import torch

import cassi_fast as cf
from tests.physics.dense import RIGS, Rig, assert_close, column, compare
from tests.physics.dense_optics import INEXACT, RealRig

SHARED = Rig((0, 1, 2, 3, 4, 5), scene=(2, 9))
SHOTS = {
    "two": [Rig(tuple(range(12)), scene=(1, 90), batch=1)] * 2,
    "three forms of mask": [replace(SHARED, form=form) for form in ("per sample", "per band", "sheared")],
    "four, upwards": [Rig((4, 3, 2, 1, 0), "height", (3, 18), batch=1)] * 4,
    "more shots than bands": [RIGS["irregular, with gaps"]] * 5,
    "dual disperser": [Rig((0,) * 9, scene=(1, 19), form="per band")] * 2,
    "responses and cuts": [
        RealRig((0, 2, 4), scene=(2, 7), optics=optics)
        for optics in ({"cut": 0}, {"cut": 3, "response": (1, 3, 2)}, {})
    ],
}
PATTERNS = {
    "complementary": lambda a, b: [a, 1 - a],
    "complementary, and an open one": lambda a, b: [a, 1 - a, torch.ones_like(a)],
    "repeated": lambda a, b: [a, a],
    "repeated among others": lambda a, b: [a, b, a, b, a],
    "at half the exposure": lambda a, b: [a, b, a / 2],
    "one closed": lambda a, b: [0 * a, b],
    "unrelated": lambda a, b: [a, b],
}


def projected(rigs, v, frames, masks, penalty):
    sheared = v.shape[2:] != rigs[0].scene
    matrix = torch.cat([rig.matrix(mask, sheared) for rig, mask in zip(rigs, masks, strict=True)], 1)
    residual = torch.cat([column(frame) for frame in frames], 1) - matrix @ column(v)
    if isinstance(penalty, float) and not penalty:
        return (column(v) + torch.linalg.pinv(matrix, rtol=1e-6) @ residual).view(v.shape)
    normal = matrix @ matrix.mT + torch.as_tensor(penalty).double().reshape(-1, 1, 1) * torch.eye(matrix.shape[1])
    return (column(v) + matrix.mT @ torch.linalg.solve(normal, residual)).view(v.shape)


def with_flat_inputs(rigs):
    """GAPStep and its truth as functions of v, the penalty, each frame and each mask, and such inputs."""

    def ours(v, penalty, *rest):
        cameras = [rig.camera(mask) for rig, mask in zip(rigs, rest[len(rigs) :], strict=True)]
        return cf.GAPStep()(v, list(rest[: len(rigs)]), cameras, penalty)

    def truth(v, penalty, *rest):
        return projected(rigs, v, rest[: len(rigs)], rest[len(rigs) :], penalty)

    frames, masks = [rig.image() for rig in rigs], [rig.mask() - 0.2 for rig in rigs]
    return ours, truth, [rigs[0].cube(), 0.1 + torch.rand(rigs[0].batch), *frames, *masks]


@pytest.mark.parametrize("rigs", SHOTS.values(), ids=SHOTS)
def test_values_and_gradients(rigs, device):
    compare(*with_flat_inputs(rigs), device)


def test_a_sheared_cube_and_half_precision(device):
    ours, truth, (v, *rest) = with_flat_inputs(SHOTS["three forms of mask"])
    compare(ours, truth, [SHARED.cube(sheared=True), *rest], device)
    for dtype in torch.float16, torch.bfloat16:
        assert compare(ours, truth, [v.to(dtype), *rest], device, 2 * torch.finfo(dtype).eps).dtype == dtype


@pytest.mark.parametrize("binary", [True, False], ids=["binary", "grey"])
@pytest.mark.parametrize("pattern", PATTERNS.values(), ids=PATTERNS)
def test_singular_blocks_give_the_least_squares_answer(pattern, binary, device):
    """No cube explains these frames. A tiny penalty makes the dual variable a million times the step."""
    rig = replace(SHARED, scene=(1, 30))
    masks = pattern(*(cf.random_mask((2, *rig.scene), binary=binary) * 256).round() / 256)
    rigs, inputs = [rig] * len(masks), [rig.cube(), torch.stack([rig.image() for _ in masks])]
    gap, moved = cf.GAPStep(1), [mask.to(device) for mask in masks]
    compare(lambda v, y: gap(v, list(y), moved), lambda v, y: projected(rigs, v, y, masks, 0.0), inputs, device)
    v, frames = inputs[0].to(device), list(inputs[1].to(device))
    assert_close(gap(v, frames, moved, 1e-6), projected(rigs, v, frames, masks, 1e-6))
    learned = [mask.clone().requires_grad_() for mask in moved]
    assert all(g.isfinite().all() for g in torch.autograd.grad(gap(v, frames, learned).square().sum(), learned))


@pytest.mark.parametrize("shots", [2, 4, 7, 16, 17])
def test_every_shot_is_explained_at_a_real_size(shots, two_threads):
    cameras = [cf.CASSI(mask) for mask in cf.random_mask((shots, 300 // shots, 256))]
    scene = torch.rand(28, *cameras[0].scene_shape)
    frames = [camera(scene) for camera in cameras]
    x = cf.GAPStep()(torch.zeros_like(scene), frames, torch.nn.ModuleList(cameras))
    assert_close(torch.stack([camera(x) for camera in cameras]), torch.stack(frames))
    assert abs(float((x * (scene - x)).sum() / x.square().sum())) < 1e-5  # so it is the nearest such cube


def test_a_list_of_one_is_one_shot():
    rig = RIGS["prism"]
    v, y, camera = rig.cube(), rig.image(), rig.camera(rig.mask())
    assert torch.equal(cf.GAPStep()(v, [y], [camera], 0.1), cf.GAPStep()(v, y, camera, 0.1))


def test_what_cannot_be_exact_is_refused():
    gap, rig, prism = cf.GAPStep(), INEXACT["blur"], RIGS["prism"]
    v, y, blurred = rig.cube(), rig.image(), rig.camera(rig.mask())
    camera = blurred.replaced(blur=None)
    for arguments, message in (
        ((v, [y, y], [camera, blurred]), "one with blur"),
        ((v, [y, y], [camera, cf.CASSI(camera.mask, 3, -2)]), "the same offsets"),
        ((prism.cube(), [prism.image()] * 2, [prism.camera(prism.mask())] * 2), "whole offsets"),
        ((v, [y, y], [camera]), "a list of 2 and a list of 1"),
        ((v, y, [camera, camera]), "no list and a list of 2"),
        ((v, [], []), "a list of 0"),
        ((v, [y, y[:1]], [camera, camera]), "a sample for each"),
    ):
        with pytest.raises(ValueError, match=message):
            gap(*arguments)
    with pytest.raises(ValueError, match="gram only with one shot"):
        gap(v, [y, y], [camera, camera], gram=y)
    with pytest.raises(TypeError, match="SideCamera"):
        gap(v, [y, y], [camera, cf.SideCamera(torch.ones(3))])
