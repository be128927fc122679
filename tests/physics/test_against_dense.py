"""Every implementation's values and gradients against an explicit Φ."""

import pytest
import torch

import cassi_fast as cf
from tests.physics.dense import FRACTIONAL, RIGS, WHOLE, Rig, assert_close, compare

HALVES = {torch.float16: 2**-10, torch.bfloat16: 2**-7}  # two roundings


def each(rigs):
    return pytest.mark.parametrize("rig", rigs.values(), ids=rigs)


@each(RIGS)
def test_forward_adjoint_and_gram(rig, device):
    mask = rig.mask()
    compare(lambda x, m: rig.camera(m)(x), rig.measure, [rig.cube(), mask], device)
    compare(lambda y, m: rig.camera(m).adjoint(y), rig.adjoint, [rig.image(), mask], device)
    compare(lambda m: rig.camera(m).gram().expand(rig.batch, -1, -1), rig.gram, [mask], device)


@pytest.mark.parametrize(
    ("rig", "sheared"),
    [pytest.param(rig, False, id=name) for name, rig in RIGS.items()]
    + [pytest.param(rig, True, id=f"{name}, sheared cube") for name, rig in WHOLE.items()],
)
def test_gap_step(rig, sheared, device):
    inputs = [rig.cube(sheared), rig.image(), rig.mask(), 0.1 + torch.rand(rig.batch)]
    compare(cf.GAPStep(offsets=rig.offsets, axis=rig.axis), rig.project, inputs, device)


@pytest.mark.parametrize("name", ["sheared", "upwards", "prism"])
def test_gap_step_with_the_callers_gram(name, device):
    rig, gap = RIGS[name], cf.GAPStep()
    compare(
        lambda v, y, mask, gram: gap(v, y, rig.camera(mask), 0.25, gram=gram),
        lambda v, y, mask, gram: rig.project(v, y, mask, 0.25, gram),
        [rig.cube(), rig.image(), rig.mask(), 1 + torch.rand(rig.detector)],
        device,
    )


@pytest.mark.parametrize("name", ["shared", "upwards", "irregular, with gaps"])
def test_shear_and_unshear(name, device):
    rig = Rig(RIGS[name].offsets, RIGS[name].axis, RIGS[name].scene)
    camera, bands = rig.camera(rig.mask()), torch.eye(rig.bands)[..., None, None].expand(-1, -1, *rig.scene)
    compare(camera.shear, lambda x: torch.stack([rig.measure(x, band) for band in bands], 1), [rig.cube()], device, 0)
    compare(
        camera.unshear,
        lambda x: sum(rig.adjoint(image, band) for image, band in zip(x.unbind(1), bands, strict=True)),
        [rig.cube(sheared=True)],
        device,
        0,
    )


@pytest.mark.parametrize("name", ["sheared", "prism"])
@pytest.mark.parametrize("half_mask", [False, True])
@pytest.mark.parametrize("dtype", HALVES, ids=str)
def test_half_precision_rounds_only_its_results(dtype, half_mask, name, device):
    rig, tolerance = RIGS[name], HALVES[dtype]
    x, y, mask = rig.cube().to(dtype), rig.image().to(dtype), rig.mask().to(dtype if half_mask else torch.float32)
    results = [
        compare(lambda x, m: rig.camera(m)(x), rig.measure, [x, mask], device, tolerance),
        compare(lambda y, m: rig.camera(m).adjoint(y), rig.adjoint, [y, mask], device, tolerance),
        compare(cf.GAPStep(offsets=rig.offsets), rig.project, [x, y, mask, torch.tensor(0.1)], device, tolerance),
    ]
    assert [result.dtype for result in results] == [dtype] * 3


def test_dim_pixels_survive_float16(device):
    rig = Rig((0, 2, 4))
    v, mask = rig.cube().half(), (rig.mask() * 1e-4).half()  # its squares are 0 in float16
    y = rig.measure(rig.cube(), mask).float()
    assert_close(cf.GAPStep(2)(v.to(device), y.to(device), mask.to(device)), rig.project(v, y, mask), 2**-10)


@pytest.mark.parametrize("name", ["shared", "sheared for each sample", "irregular, with gaps", *FRACTIONAL])
def test_dark_pixels_contribute_nothing(name, device):
    rig = RIGS[name]
    v, y, mask = rig.cube(), rig.image(), (rig.mask() > 0.7).float()
    assert (rig.gram(mask) == 0).any()
    inputs = [tensor.to(device, copy=True).requires_grad_() for tensor in (v, y, mask, torch.zeros(()))]
    x = cf.GAPStep(offsets=rig.offsets, axis=rig.axis)(*inputs)
    assert_close(x, rig.project(v, y, mask))  # no cube explains this y, so this is the least-squares answer
    assert all(gradient.isfinite().all() for gradient in torch.autograd.grad(x.square().sum(), inputs))


@pytest.mark.parametrize("offsets", [(0, 0.9), (0, 0.5, 1.5), (0, 2.1, 4.9, 7.3), (0, 0.01, 1.99)], ids=str)
@pytest.mark.parametrize("transmittance", [0.2, 0.6, 1.0])
def test_singular_prisms_still_explain_the_measurement(offsets, transmittance, device):
    rig = Rig(offsets, scene=(4, 30), form="per band", batch=1)
    mask = cf.random_mask(rig.mask().shape, transmittance=transmittance)
    y = rig.measure(rig.cube(), mask).float()
    x = cf.GAPStep()(rig.cube().to(device), y.to(device), rig.camera(mask.to(device)))
    assert_close(rig.measure(x, mask), y)
