"""The operations under PyTorch's other machinery."""

import copy
import pickle

import pytest
import torch
from torch.autograd import forward_ad, gradcheck, gradgradcheck

import cassi_fast as cf
from cassi_fast.ops import physics
from tests.physics.dense import RIGS, Rig, assert_close, compare
from tests.physics.dense_optics import RealRig
from tests.physics.test_shots import projected

SMALL = {
    "whole": Rig((0, 2), scene=(2, 3)),
    "prism": Rig((1.3, 0), "height", (3, 2), "per band"),
    "optics": RealRig((0, 2), scene=(2, 3), optics={"blur": 0.5, "tilt": 10, "cut": 1}),
    "two shots": Rig((0, 1, 2), scene=(2, 3)),
}
each_rig = pytest.mark.parametrize("rig", SMALL.values(), ids=SMALL)


def inputs_of(rig, dtype=torch.float32):
    return [t.to(dtype).requires_grad_() for t in (rig.cube(), rig.image(), rig.mask(), 0.1 + torch.rand(rig.batch))]


def everything(rig):
    """A function of every operation in which the inputs depend on each other, and its truth."""
    gap = cf.GAPStep()

    def ours(v, y, mask, penalty):
        camera = rig.camera(mask)
        v, frame = v + camera.adjoint(y), camera(v * v) + camera.gram()
        if rig is SMALL["two shots"]:
            return gap(v, [frame, y], [camera, camera.with_mask(1 - mask)], penalty)
        return gap(v, frame, camera, penalty, gram=None if camera.has_exact_step else camera.gram_bound())

    def truth(v, y, mask, penalty):
        v, frame = v + rig.adjoint(y, mask), rig.measure(v * v, mask) + rig.gram(mask)
        if rig is SMALL["two shots"]:
            return projected([rig, rig], v, [frame, y], [mask, 1 - mask], penalty)
        bound = rig.measure(rig.adjoint(torch.ones_like(y), mask), mask) if rig is SMALL["optics"] else None
        return rig.project(v, frame, mask, penalty, bound)

    return ours, truth


@each_rig
def test_gradcheck_in_float64(rig):
    ours, _ = everything(rig)
    assert gradcheck(ours, inputs_of(rig, torch.float64), fast_mode=True, check_forward_ad=True)
    assert gradgradcheck(ours, inputs_of(rig, torch.float64), fast_mode=True)


@each_rig
@pytest.mark.parametrize("learned", [4, 2], ids=["everything", "cube and measurement"])
def test_double_backward(rig, learned, device):
    inputs = inputs_of(rig)

    def gradient_of(function):
        def gradient(*variables):
            out = function(*variables, *(fixed.detach().to(variables[0]) for fixed in inputs[learned:]))
            first = torch.autograd.grad(out.square().sum(), variables, create_graph=True)
            return torch.cat([tensor.flatten() for tensor in first])

        return gradient

    compare(*map(gradient_of, everything(rig)), [tensor.detach() for tensor in inputs[:learned]], device, 5e-5)


@each_rig
def test_function_transforms_and_forward_mode(rig):
    ours, truth = everything(rig)
    inputs = tuple(tensor.detach() for tensor in inputs_of(rig))
    tangents = tuple(map(torch.randn_like, inputs))
    expected = torch.autograd.functional.jvp(truth, inputs, tangents)[1]
    assert_close(torch.func.jvp(ours, inputs, tangents)[1], expected)
    with forward_ad.dual_level():
        assert_close(forward_ad.unpack_dual(ours(*map(forward_ad.make_dual, inputs, tangents))).tangent, expected)
    jacobian = torch.autograd.functional.jacobian(truth, inputs)[2]
    assert_close(torch.func.jacrev(ours, 2)(*inputs), jacobian)
    assert_close(torch.autograd.functional.jacobian(ours, inputs, vectorize=True)[2], jacobian)
    stacked = torch.func.vmap(ours, (0, None, None, None))(torch.stack([inputs[0], tangents[0]]), *inputs[1:])
    assert_close(stacked[1], truth(tangents[0], *inputs[1:]))


@each_rig
def test_compiles_as_one_graph(rig):
    ours, truth = everything(rig)
    torch._dynamo.reset()
    compiled = torch.compile(ours, fullgraph=True, backend="aot_eager")
    compare(compiled, truth, [tensor.detach() for tensor in inputs_of(rig)], "cpu")


def test_a_changing_penalty_or_size_does_not_compile_for_ever():
    torch._dynamo.reset()
    gap = cf.GAPStep(2)
    compiled = torch.compile(lambda v, *rest: cf.unshear(gap(cf.shear(v), *rest)), fullgraph=True, backend="aot_eager")
    for size in range(2, 4 + torch._dynamo.config.recompile_limit):
        v, y, mask = torch.rand(2, 3, 2, size), torch.rand(2, 2, size + 4), torch.rand(2, size)
        assert_close(compiled(v, y, mask, size / 10), gap(v, y, mask, size / 10))


def test_operators_are_registered_properly():
    rig, operators = SMALL["whole"], torch.ops.cassi_fast
    v, y, mask, penalty = inputs_of(rig)
    mask, penalty = (tensor.detach().requires_grad_() for tensor in (mask[None, None], penalty[:, None, None]))
    optics = [0.0, 2.0], False, "native"
    torch.library.opcheck(operators.measure.default, (v, mask, 1, *optics))
    torch.library.opcheck(operators.spread.default, (mask, y, v.shape, v.dtype, 1, *optics))
    torch.library.opcheck(operators.project.default, (v, y, mask, None, penalty, 0.0, *optics))
    fixed = [tensor.detach() for tensor in (v, y, v, y, mask)]
    torch.library.opcheck(operators.project_mask_gradient.default, (*fixed, True, *optics))
    frames, masks = torch.stack([y, y], 1).detach().requires_grad_(), [mask, torch.rand_like(mask)]
    torch.library.opcheck(operators.project_shots.default, (v, frames, penalty, 0.0, masks, *optics))
    stencil = torch.rand(2, 7), 2, "native"
    torch.library.opcheck(operators.scatter.default, (v, mask, y.shape, *stencil))
    torch.library.opcheck(operators.gather.default, (mask, y, v.shape, v.dtype, *stencil))


@each_rig
def test_autocast_changes_nothing(rig, device):
    ours, truth = everything(rig)
    inputs = [tensor.detach() for tensor in inputs_of(rig)]
    assert compare(torch.autocast(device, torch.bfloat16)(ours), truth, inputs, device).dtype == torch.float32


def test_kernels_are_the_default(monkeypatch):
    for name in ("measure", "adjoint", "project", "shear", "unshear"):
        monkeypatch.delattr(physics.definitions, name)
    for name in ("stencil.scatter", "stencil.gather", "shots.project"):
        monkeypatch.delattr(f"cassi_fast.ops.physics.{name}")
    for rig in (RIGS["sheared"], RIGS["prism"], SMALL["optics"], SMALL["two shots"]):
        inputs = inputs_of(rig)
        assert all(g.abs().sum() > 0 for g in torch.autograd.grad(everything(rig)[0](*inputs).sum(), inputs))


def test_the_result_may_be_changed_in_place():
    rig = SMALL["whole"]
    inputs = [tensor.detach() for tensor in inputs_of(rig)]
    compare(lambda *x: cf.GAPStep(2)(*x).relu_(), lambda *x: rig.project(*x).relu(), inputs, "cpu")
    ours, truth = everything(SMALL["two shots"])
    inputs = [tensor.detach() for tensor in inputs_of(SMALL["two shots"])]
    compare(lambda *x: ours(*x).relu_(), lambda *x: truth(*x).relu(), inputs, "cpu")


@pytest.mark.parametrize("duplicate", [copy.deepcopy, lambda modules: pickle.loads(pickle.dumps(modules))])
def test_modules_can_be_copied(duplicate):
    rig = RIGS["prism, upwards"]
    camera, v, y = rig.camera(torch.nn.Parameter(rig.mask())), rig.cube(), rig.image()
    twin, gap = duplicate((camera, cf.GAPStep(offsets=rig.offsets, axis=rig.axis)))
    assert [name for name, _ in twin.named_parameters()] == ["mask"]
    assert twin.mask.data_ptr() != camera.mask.data_ptr()
    assert torch.equal(gap(v, y, twin), cf.GAPStep()(v, y, camera))
    blurred = camera.replaced(blur=0.7, tilt=3)
    assert torch.equal(blurred(v), duplicate(blurred)(v))


@pytest.mark.filterwarnings("ignore:.*fork.*:DeprecationWarning")
def test_forked_workers_measure_after_the_parent_has_used_threads(two_threads):
    camera, cubes = cf.CASSI(torch.rand(64, 64)), torch.rand(2, 28, 64, 64)
    expected = camera(cubes)
    loader = torch.utils.data.DataLoader(
        cubes, None, collate_fn=camera, num_workers=1, multiprocessing_context="fork", timeout=60
    )
    assert torch.equal(torch.stack(list(loader)), expected)


@pytest.mark.filterwarnings("ignore::torch.jit.TracerWarning", "ignore:.*torch.jit")
def test_a_traced_model_serves_other_inputs():
    """TensorBoard's graph view and several profilers trace the model."""
    camera, gap = cf.CASSI(torch.rand(6, 7), bands=4), cf.GAPStep()

    def model(v, y):
        sheared = gap(cf.shear(gap(v, y, camera.mask).relu()), y, camera.sheared_mask())
        return camera.adjoint(camera(cf.unshear(sheared)))

    first, second = ((torch.rand(2, 4, 6, 7), torch.rand(2, 6, 13)) for _ in range(2))
    torch.testing.assert_close(torch.jit.trace(model, first)(*second), model(*second))
