"""Each family of kernels passes its check when it is right, and fails it when it is not."""

import pytest
import torch
from torch.utils._pytree import tree_leaves

import cassi_fast as cf
from cassi_fast.ops import backends, total_variation
from cassi_fast.ops.fused.plain import evaluate
from cassi_fast.ops.gpu import programs
from tests.guard.work import arguments, rectified
from tests.operations import examples
from tests.physics.dense import RIGS
from tests.tools import relative_error
from tests.triton_kernels.tensor_cores import TensorCores
from tests.triton_kernels.test_small_operations import EXAMPLES


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=["tf32", "bfloat16"])
@pytest.mark.parametrize("name", ["a kink", "feed_forward", "exchange/gated"])
def test_rounding_is_no_fault(name, dtype, compiler, monkeypatch):
    def run(program, tensors, results, dtype, tiling):
        with TensorCores(dtype):
            values = evaluate(program, tensors)
        torch._foreach_copy_(list(results), values)

    monkeypatch.setattr(backends.kernels("fused"), "run", run)
    monkeypatch.setattr(programs, "WIDTH", 21)
    example = None if name == "a kink" else examples(1, 4, 4, 6)[name]()
    with torch.autocast("cpu", enabled=dtype is torch.bfloat16):
        results = example() if example else [rectified(*arguments(requires_grad=True))]
    sum(result.float().sum() for result in results).backward()
    assert len(compiler.jobs) >= 2  # and a warning would be an error


def results_and_gradients(function, tensors):
    results = tree_leaves(function(*tensors))
    leaves = [tensor for tensor in tensors if tensor.requires_grad]
    return [*results, *(torch.autograd.grad(sum(r.square().sum() for r in results), leaves) if leaves else ())]


def assert_guarded(function, tensors, plant, name):
    """Right kernels run without a warning. After ``plant()``, the definition serves with one that has the ``name``."""
    with cf.backend("torch"):
        expected = results_and_gradients(function, tensors)
    assert relative_error(results_and_gradients(function, tensors), expected) < 1e-4
    plant()
    with pytest.warns(cf.KernelWarning, match=name):
        assert relative_error(results_and_gradients(function, tensors), expected) < 1e-4


@pytest.fixture
def planting(compiler, monkeypatch, restart, tmp_path):
    """Gives a function that spoils the first tensor that a module's function returns or writes to."""

    def plant(module, name, written=None):
        def wrong(*given):
            results = right(*given)
            (tree_leaves(results)[0] if written is None else given[written]).mul_(1.05)
            return results

        right = getattr(module, name)
        monkeypatch.setattr(module, name, wrong)
        monkeypatch.setenv("CASSI_FAST_CACHE_DIR", str(tmp_path / "another version"))
        restart()

    return lambda *place: lambda: plant(*place)


interpreted = pytest.mark.skipif(torch.cuda.is_available(), reason="Triton interprets only where there is no GPU")


@interpreted
@pytest.mark.parametrize(
    ("example", "module", "kernel"),
    [
        ("narrow channel attention", "folds", "channel_attention"),
        ("compose", "folds", "compose_backward"),
        ("narrow diffusion", "diffusion", "diffusion_steps_backward"),
    ],
)
def test_hand_written_kernels(example, module, kernel, planting):
    example = EXAMPLES[example]()
    plant = planting(backends.kernels(module), kernel)
    assert_guarded(example.function, example.tensors, plant, example.function.__name__)


def test_total_variation(planting, monkeypatch):
    def denoise(planes, weights):
        return total_variation.denoise(planes, weights, [0.25, 0.2], out=torch.empty_like(planes))

    module = backends.kernels("total_variation")
    monkeypatch.setattr(module, "total_variation", lambda *call: backends.cpu_kernels().total_variation(*call, 1))
    assert_guarded(denoise, [torch.rand(3, 5, 6), torch.rand(3)], planting(module, "total_variation", 3), "variation")


@pytest.mark.parametrize(
    ("rig", "job"),
    [
        ("shared", "measure"),
        ("shared", "roll"),
        ("irregular, with gaps", "project"),
        ("irregular, with gaps", "spread"),
        ("prism, upwards", "solve"),
    ],
)
def test_the_camera(rig, job, planting, camera_kernels):
    def step(v, mask, penalty):
        camera = rig.camera(mask)
        return cf.roll_bands(cf.GAPStep()(camera.adjoint(camera(v)), camera(v.flip(1)), camera, penalty), -2)

    rig = RIGS[rig]
    tensors = [tensor.float().requires_grad_() for tensor in (rig.cube(), rig.mask(), 0.1 + torch.rand(rig.batch))]

    assert_guarded(step, tensors, planting(camera_kernels, job, 0), f"the camera's {job}")


@pytest.mark.parametrize("job", ["scatter", "gather", "project_shots"])
def test_optics_and_shots(job, planting, camera_kernels):
    def step(v, mask):
        camera, other = cf.CASSI(mask, 3), cf.CASSI(1 - mask, 3)
        if job == "project_shots":
            return cf.GAPStep()(v, [camera(v.flip(1)), other(v)], [camera, other])
        blurred = camera.replaced(blur=0.4, tilt=2)
        return blurred.adjoint(blurred(v))

    tensors = [tensor.requires_grad_() for tensor in (RIGS["shared"].cube(), RIGS["shared"].mask())]
    assert_guarded(step, tensors, planting(camera_kernels, job, 0), f"the camera's {job}")
