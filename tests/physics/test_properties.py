"""Laws that hold for any shape, stride and dispersion, and the extremes of size."""

import math

import pytest
import torch
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

import cassi_fast as cf
from tests.physics.dense import FORMS, Rig, assert_close


@st.composite
def rigs(draw):
    offset = draw(st.sampled_from([st.integers(0, 20), st.integers(0, 60).map(lambda tenths: tenths / 10)]))
    offsets = tuple(draw(st.permutations([0, *draw(st.lists(offset, max_size=5))])))
    forms = [form for form in FORMS if "sheared" not in form or all(offset % 1 == 0 for offset in offsets)]
    scene = draw(st.integers(1, 10)), draw(st.integers(1, 150))
    axis = draw(st.sampled_from(["width", "height"]))
    return Rig(offsets, axis, scene, draw(st.sampled_from(forms)), draw(st.integers(1, 3)))


def scattered(tensor, random):
    """The same values with the axes in any order in memory, and with gaps that hold NaN."""
    order = random.sample(range(tensor.ndim), tensor.ndim)
    steps = [random.randint(1, 2) for _ in order]
    sizes = [size * step + 1 for size, step in zip(tensor.shape, steps, strict=True)]
    memory = torch.empty_permuted(sizes, order, dtype=tensor.dtype, device=tensor.device).fill_(torch.nan)
    return memory[tuple(slice(1, None, step) for step in steps)].copy_(tensor)


@settings(max_examples=25, derandomize=True, database=None, deadline=None, suppress_health_check=list(HealthCheck))
@given(rigs(), st.sampled_from([torch.float32, torch.float16, torch.bfloat16]), st.randoms(use_true_random=True))
def test_laws_hold_for_any_layout(device, rig, dtype, random):
    x, v, y, mask = (scattered(t.to(device), random) for t in (rig.cube(), rig.cube(), rig.image(), rig.mask()))
    camera, gap = rig.camera(mask), cf.GAPStep()
    measured = camera(x)
    products = measured.double() * y
    assert abs(products.sum() - (x.double() * camera.adjoint(y)).sum()) <= 1e-6 * products.abs().sum()
    assert_close(camera(gap(v, measured, camera)), measured)

    def results(v, y, mask):
        inputs = [tensor.detach().requires_grad_() for tensor in (v, y, mask)]
        out = gap(inputs[0], inputs[1], rig.camera(inputs[2]), 0.5)
        return out, *torch.autograd.grad(out, inputs, scattered(x.to(dtype).to(out), random))

    inputs = scattered(v.to(dtype), random), y, mask
    for actual, expected in zip(results(*inputs), results(*(t.double() for t in inputs)), strict=True):
        assert_close(actual, expected, max(1e-5, torch.finfo(actual.dtype).eps))


def assert_as_in_float64(function, inputs, probe):
    def results(*inputs):
        inputs = [tensor.detach().requires_grad_() for tensor in inputs]
        out = function(*inputs)
        return out, *torch.autograd.grad(out, inputs, probe.to(out))

    for actual, expected in zip(results(*inputs), results(*(t.double() for t in inputs)), strict=True):
        assert_close(actual, expected, max(1e-5, 2 * torch.finfo(inputs[0].dtype).eps))


@settings(max_examples=15, derandomize=True, database=None, deadline=None, suppress_health_check=list(HealthCheck))
@given(rigs(), st.sampled_from([torch.float32, torch.float16, torch.bfloat16]), st.randoms(use_true_random=True))
def test_optics_and_shots_in_any_layout(device, rig, dtype, random):
    optics = {
        "blur": (random.uniform(0, 1), random.uniform(0, 1)),
        "tilt": random.uniform(-20, 20),
        "band_width": [random.uniform(0, 3) for _ in rig.offsets],
        "response": [random.uniform(0.1, 2) for _ in rig.offsets],
        "cut": random.randint(0, math.ceil(max(rig.offsets))),
    }
    camera = rig.camera(rig.mask()).replaced(**dict(random.sample(list(optics.items()), random.randint(1, 5))))

    def made(tensor, dtype=dtype):
        return scattered(tensor.to(device, dtype), random)

    x, y, mask = made(rig.cube()), made(torch.randn(rig.batch, *camera.detector_shape)), made(rig.mask(), torch.float32)
    assert_as_in_float64(lambda x, mask: camera.with_mask(mask)(x), [x, mask], y)
    assert_as_in_float64(lambda y, mask: camera.with_mask(mask).adjoint(y), [y, mask], x)
    if not any(offset % 1 for offset in rig.offsets):
        count, gap = random.randint(2, 9), cf.GAPStep(offsets=rig.offsets, axis=rig.axis)
        frames, masks = (
            made(torch.stack([new() for _ in range(count)]), torch.float32) for new in (rig.image, rig.mask)
        )
        assert_as_in_float64(lambda v, y, m: gap(v, list(y), list(m), 0.5), [x, frames, masks], made(rig.cube()))


@pytest.mark.parametrize(
    ("scene", "optics"),
    [
        ((350, 260), {"bands": 26, "step": -1, "axis": "height"}),  # large enough to be written past the cache
        ((33, 47), {"bands": 24}),
        ((33, 47), {"bands": 31, "step": 1}),
        ((33, 47), {"bands": 32, "step": 1.37}),
        ((150, 260), {"bands": 28, "step": 1.37, "blur": 0.3, "tilt": 2}),
        ((150, 70), {"bands": 9, "blur": 0.8, "axis": "height", "cut": True}),
    ],
    ids=str,
)
def test_real_rigs_on_several_threads(scene, optics, instruction_set, two_threads):
    camera = cf.CASSI(torch.rand(scene), **optics)
    v, y = torch.rand(camera.bands, *scene), torch.rand(camera.detector_shape)

    def results():
        cubes = [] if camera.optics else [v] if camera.offsets[1] % 1 else [v, camera.shear(v)]
        return camera(v), camera.adjoint(y), *(cf.GAPStep()(cube, y, camera, 0.1) for cube in cubes)

    with cf.backend("torch"):
        expected = results()
    for actual, again, wanted in zip(results(), results(), expected, strict=True):
        assert torch.equal(actual, again)
        assert (actual - wanted).abs().max() < 1e-5 * wanted.abs().max()


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
@pytest.mark.parametrize("axis", ["width", "height"])
def test_dense_sheared_planes_give_the_same_in_aligned_rows(axis, dtype, instruction_set):
    v, mask = torch.rand(2, 2, 3, 32, 34).to(dtype)  # a plane is four rows of 272
    y, gram = 1 + torch.rand(2, 2, 32, 34)
    for given_gram in (None, gram):
        expected = cf.GAPStep(axis=axis)(v.double(), y, mask, 0.1, gram=given_gram)
        assert_close(
            cf.GAPStep(axis=axis)(v, y, mask, 0.1, gram=given_gram), expected, max(1e-5, torch.finfo(dtype).eps)
        )


@pytest.mark.parametrize("step", [2, 1.5])
@pytest.mark.parametrize("shape", [(0, 3, 4, 5), (2, 3, 0, 5), (2, 3, 4, 0)], ids=str)
def test_empty_inputs(shape, step, device):
    v, mask = (torch.rand(size, device=device, requires_grad=True) for size in (shape, shape[2:]))
    camera = cf.CASSI(mask, 3, step)
    y = camera(v)
    assert torch.equal(y, torch.zeros(shape[0], *camera.detector_shape, device=device))
    x = cf.GAPStep(step)(v, y, mask) + camera.adjoint(y) + cf.unshear(cf.shear(v))
    blurred = camera.replaced(blur=1, tilt=5)
    x = x + blurred.adjoint(blurred(v)) + (0 if step % 1 else cf.GAPStep()(v, [y, y], [camera, camera]))
    assert x.shape == shape
    assert torch.equal(torch.autograd.grad(x.sum(), mask)[0], torch.zeros_like(mask))


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16], ids=str)
def test_half_precision_is_converted_as_pytorch_does(dtype, device):
    exactly = {"rtol": 0, "atol": 0, "equal_nan": True}
    every = torch.arange(-(2**15), 2**15, device=device).to(torch.int16).view(dtype).view(256, 256)
    ones = torch.ones(1, 256, 256, device=device)
    torch.testing.assert_close(cf.CASSI(every, 1)(ones), every.float(), **exactly)
    for factor in (1 + torch.finfo(dtype).eps / 2, 1.5, 0.3):
        rounded = cf.CASSI(factor * ones[0], 1).adjoint(every)[0]
        torch.testing.assert_close(rounded, (every.float() * factor).to(dtype), **exactly)


def test_a_bad_value_stays_in_its_own_detector_pixel(device):
    v, y, mask = (torch.rand(size, device=device) + 0.1 for size in ((3, 2, 9), (2, 9), (2, 5)))
    v[0, 0, 8] = y[1, 1] = torch.nan  # the first is in a margin
    assert cf.GAPStep(2)(v, y, mask).isnan().nonzero().tolist() == [[0, 0, 8], [0, 1, 1]]
