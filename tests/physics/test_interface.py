"""The conventions of the public classes, and their refusals."""

import numpy as np
import pytest
import torch
from torch import ones

import cassi_fast as cf
from cassi_fast.ops import backends
from tests.physics.dense import RIGS, assert_close

V, Y, MASK = torch.rand(2, 3, 4, 5), torch.rand(2, 4, 9), torch.rand(4, 5)
CAMERA, GAP = cf.CASSI(MASK, 3), cf.GAPStep(2)


def test_offsets():
    assert cf.CASSI(MASK).offsets == tuple(range(0, 56, 2))
    assert cf.CASSI(MASK, 3, step=-1).offsets == (2, 1, 0)
    assert cf.CASSI(MASK, offsets=np.array([-1, 0.5, 2.25])).offsets == (0, 1.5, 3.25)
    assert cf.CASSI(MASK, offsets=[0.1 * 3, 0.3 + 3 * 1.1 - 0.3]).detector_shape == (4, 8)
    assert cf.CASSI(MASK, wavelengths=[450, 500], axis="height").detector_shape == (6, 5)


def test_offsets_from_a_prisms_curve():
    def position(wavelength):  # Cauchy's equation
        return 2e7 / wavelength**2

    sampled, wanted = np.linspace(700, 400, 16), np.linspace(453.5, 648, 28)
    offsets = cf.offsets_from_curve(wanted, sampled, position(sampled))
    np.testing.assert_allclose(offsets, position(wanted) - position(wanted).min(), atol=0.01)


def test_the_batch_may_be_left_out():
    assert torch.equal(CAMERA(V[1]), CAMERA(V)[1])
    assert torch.equal(CAMERA.adjoint(Y[1]), CAMERA.adjoint(Y)[1])
    assert torch.equal(GAP(V[1], Y[1], MASK), GAP(V, Y, CAMERA)[1])
    assert torch.equal(cf.unshear(cf.shear(V[1], -3), -3), V[1])


@pytest.mark.parametrize("shape", [(), (1,), (2,), (2, 1, 1), (2, 1, 1, 1)], ids=str)
def test_penalty_shapes(shape):
    penalty = torch.rand(shape)
    expected = [GAP(v, y, MASK, p) for v, y, p in zip(V, Y, penalty.flatten().expand(2).tolist(), strict=True)]
    assert torch.equal(GAP(V, Y, MASK, penalty), torch.stack(expected))


@pytest.mark.parametrize("form", [torch.Tensor.clone, torch.Tensor.double, torch.Tensor.byte, torch.Tensor.numpy])
def test_a_masks_type_does_not_change_the_result(form):
    y = cf.CASSI(form(MASK > 0.5), 3)(V)
    assert y.dtype == torch.float32
    assert torch.equal(y, cf.CASSI((MASK > 0.5).float(), 3)(V))


def test_a_calibrated_mask_keeps_its_margins():
    rig = RIGS["sheared"]
    mask, x = rig.mask(), rig.cube()
    camera = rig.camera(mask)
    assert torch.equal(camera.sheared_mask()[0], mask)
    assert torch.equal(cf.CASSI(camera.window_mask(), sheared=False)(x), camera(x))
    assert_close(camera.with_mask(2 * mask)(x), 2 * camera(x))


REFUSED = {
    "sheared=True": lambda: cf.CASSI(ones(3, 4, 5)),
    "bands first": lambda: cf.CASSI(ones(4, 5, 3), 3, sheared=False),
    r"got \(5,\)": lambda: cf.CASSI(ones(5)),
    "real torch.Tensor": lambda: cf.CASSI([[1.0]]),
    "width above 4": lambda: cf.CASSI(ones(3, 4, 4), sheared=True),
    "whole offsets for a sheared mask, got 1.5": lambda: cf.CASSI(ones(3, 4, 9), step=1.5, sheared=True),
    "either step or offsets": lambda: cf.CASSI(MASK, step=1, offsets=[0, 1]),
    "each of 3 bands, got 2": lambda: cf.CASSI(MASK, 3, offsets=[0, 1]),
    "one wavelength": lambda: cf.CASSI(MASK, 3, wavelengths=[500]),
    "finite": lambda: cf.CASSI(MASK, offsets=[0, float("nan")]),
    "number of bands, got 0": lambda: cf.CASSI(MASK, 0),
    "got 'x'": lambda: cf.GAPStep(axis="x"),
    r"\(3, 4, 5\).*got \(2, 3, 5, 4\)": lambda: CAMERA(V.mT),
    r"\(4, 9\).*got \(2, 4, 8\)": lambda: CAMERA.adjoint(Y[..., 1:]),
    "got ndarray": lambda: CAMERA(V.numpy()),
    "got torch.int64": lambda: GAP(V, Y.long(), MASK),
    "meta and cpu": lambda: CAMERA(V.to("meta")),
    "each of 3 masks, got 2": lambda: GAP(V, Y, ones(3, 1, 4, 5)),
    "each of v's 2": lambda: GAP(V, Y[0], MASK),
    r"v to end in \(4, 7\)": lambda: cf.GAPStep(1)(V, Y, MASK),
    r"mask to end in \(4, 5\)": lambda: GAP(V, Y, ones(4, 9)),
    "step=1": lambda: cf.GAPStep(1)(V, Y, CAMERA),
    "axis='height'": lambda: cf.GAPStep(axis="height")(V, Y, CAMERA),
    "camera's 3 bands": lambda: GAP(V[:, :2], Y, CAMERA),
    "whole offsets for a sheared cube or": lambda: cf.GAPStep(1.9)(cf.shear(V), Y, MASK),
    r"penalty.*got \(1, 2\)": lambda: GAP(V, Y, MASK, ones(1, 2)),
    "penalty.*got NoneType": lambda: GAP(V, Y, MASK, None),
    "gram": lambda: GAP(V, Y, MASK, gram=MASK),
    "width of 8 or more": lambda: cf.unshear(V, 4),
    "from 450 to 650": lambda: cf.offsets_from_curve([400], [450, 650], [0, 40]),
}


@pytest.mark.parametrize("message", REFUSED)
def test_bad_input_is_named(message):
    with pytest.raises((ValueError, TypeError), match=f"^expected .*{message}"):
        REFUSED[message]()


@pytest.mark.parametrize(
    "change",
    [
        {"out": ones(1, 3, 4, 5)},
        {"out": ones(2, 3, 5, 4).mT},
        {"out": ones(2, 3, 4, 5).half()},
        {"cube": ones(2, 2, 4, 5)},
        {"image": ones(2, 4, 8)},
        {"image": Y.half()},
        {"mask": ones(3, 1, 4, 5)},
        {"mask": MASK},
        {"penalty": ones(3, 1, 1)},
        {"offsets": [0, 2, 5]},
        {"offsets": [-1, 2, 4]},
        {"offsets": [0, 0.5, 4]},
        {"offsets": []},
    ],
    ids=lambda change: next(iter(change)),
)
def test_the_compiled_module_checks_for_itself(change):
    fitting = {"out": V.clone(), "dual": Y.clone(), "cube": V, "image": Y, "mask": MASK[None, None], "gram": None}
    fitting |= {"penalty": None, "constant": 0.0, "offsets": [0, 2, 4], "vertical": False, "threads": 1}
    backends.cpu_kernels().project(*fitting.values())
    with pytest.raises(ValueError, match="expected"):
        backends.cpu_kernels().project(*(fitting | change).values())
