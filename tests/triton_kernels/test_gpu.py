"""What the interpreter cannot show: tensor cores, races, streams and graphs."""

import pytest
import torch

import cassi_fast as cf
from cassi_fast.models.ldm_dun.published import from_published
from cassi_fast.ops import backends
from cassi_fast.ops.fused.plain import evaluate
from cassi_fast.ops.gpu import guard
from cassi_fast.ops.gpu.tuning import tune
from cassi_fast.ops.replay import Replay
from tests.golden import CASES
from tests.network.test_operations import NAMES, check_against_definition, results_and_gradients
from tests.operations import convolution, examples
from tests.tools import relative_error, scene
from tests.triton_kernels.tensor_cores import TensorCores

pytestmark = pytest.mark.gpu


@pytest.fixture(autouse=True)
def triton_backend():
    """The defaults, as a user has them."""


class Problem:
    def __init__(self, batch=2, height=64, width=96, device="cuda"):
        self.camera, self.y, self.truth, self.noise = scene(batch, height, width, torch.device(device))
        self.model = cf.LDMDUN(stages=2).to(device)
        guard.prepare(self.gradients)  # all at once, and not one after another

    @torch.no_grad()
    def infer(self, y=None):
        return self.model(self.y if y is None else y, self.camera)

    def gradients(self, y=None):
        loss = self.model.loss(self.y if y is None else y, self.camera, self.truth, noise=self.noise)
        found = torch.autograd.grad(loss, [weight for weight in self.model.parameters() if weight.requires_grad])
        return torch.cat([gradient.flatten() for gradient in found])


@pytest.fixture(params=["infer", "gradients"])
def work(request):
    return request.param


@pytest.mark.parametrize("dtype", [torch.float32, torch.float16, torch.bfloat16], ids=["tf32", "float16", "bfloat16"])
@pytest.mark.parametrize("name", NAMES)
def test_operations_on_the_tensor_cores(name, dtype):
    eps = torch.finfo(torch.float16 if dtype is torch.float32 else dtype).eps  # TF32 has float16's precision
    with cf.backend("triton"):
        check_against_definition(examples(2, 36, 44, 28)[name]().to("cuda", dtype), tolerance=16 * eps)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=["tf32", "bfloat16"])
@pytest.mark.parametrize("name", ["sim3-phase2", "sim5-phase1", "real3-phase2"])
def test_the_golden_operations_on_the_tensor_cores(name, dtype, monkeypatch):
    """These weights amplify rounding, so each operation is judged alone, and hands on the true results."""
    kernels, judged = backends.kernels("fused"), []
    run, eps = kernels.run, torch.finfo(torch.float16 if dtype is torch.float32 else dtype).eps

    def run_and_judge(program, tensors, results, *options):
        run(program, tensors, results, *options)
        with TensorCores(dtype):
            rounded = evaluate(program, tensors)
        for index, truth in enumerate(evaluate(program, tensors, torch.float64)):
            # Where a sum cancels, rounding costs more than the precision says, in PyTorch's own steps too.
            bound = 16 * eps * truth.norm() + 4 * (rounded[index] - truth).norm()
            judged.append((program.name, index, bool((results[index] - truth).norm() <= bound)))
            results[index].copy_(truth)

    monkeypatch.setattr(kernels, "run", run_and_judge)
    case = next(case for case in CASES if case.name == name)
    model, inputs = from_published(case.checkpoint(), case.stages).to("cuda"), case.inputs()
    y, truth, noise = (tensor.to("cuda") for tensor in (inputs.y, inputs.truth, inputs.noise))
    with cf.backend("triton"), torch.autocast(y.device.type, torch.bfloat16, enabled=dtype is torch.bfloat16):
        loss = model.loss(y, cf.CASSI(inputs.mask, bands=28, sheared=inputs.sheared).to("cuda"), truth, noise=noise)
    loss.backward()
    assert judged
    assert [(program, index) for program, index, is_right in judged if not is_right] == []


@pytest.mark.parametrize("dtype", [torch.float32, torch.float16, torch.bfloat16], ids=["tf32", "float16", "bfloat16"])
def test_every_operation_passes_its_check(dtype):
    problem = Problem()
    with torch.autocast("cuda", dtype, enabled=dtype is not torch.float32):
        guards = guard.prepare(problem.gradients)
    assert {one.choice for one in guards} == {"default"}


def test_tuning_changes_no_result(monkeypatch, tmp_path):
    monkeypatch.setenv("CASSI_FAST_CACHE_DIR", str(tmp_path))
    example = examples(2, 64, 64, 12)["feed_forward"]().to("cuda")
    before, found = results_and_gradients(example), list(tune(lambda: results_and_gradients(example)))
    assert found
    assert not any(tuned.problems for tuned in found)
    assert relative_error(results_and_gradients(example), before) < 5e-3


@pytest.mark.parametrize(("dtype", "tolerance"), [(torch.float32, 5e-3), (torch.bfloat16, 5e-2)], ids=str)
def test_the_model_in_reduced_precision(work, dtype, tolerance):
    problem = Problem(height=67, width=93)
    with torch.autocast("cuda", dtype, enabled=dtype is not torch.float32):
        actual = getattr(problem, work)()
    with cf.backend("torch"), torch.backends.cudnn.flags(enabled=True, allow_tf32=False):
        assert relative_error(actual, getattr(problem, work)()) < tolerance


def test_the_model_repeats_bit_for_bit(work):
    run = getattr(Problem(2, 256, 256), work)
    first = run()
    assert all(torch.equal(run(), first) for _ in range(20))


def test_sums_over_many_programs_repeat_bit_for_bit():
    example = examples(3, 512, 384, 28)["cross_spectral_flow"]().to("cuda")
    first = results_and_gradients(example)
    assert all(all(map(torch.equal, results_and_gradients(example), first)) for _ in range(10))


def test_a_side_stream(work):
    problem, stream = Problem(), torch.cuda.Stream()
    run = getattr(problem, work)
    expected, late = run(), torch.zeros_like(problem.y)
    torch.cuda.synchronize()
    with torch.cuda.stream(stream):
        torch.cuda._sleep(2_000_000_000)  # a kernel on another stream would run ahead of the copy
        actual = run(late.copy_(problem.y))
    stream.synchronize()
    assert torch.equal(actual, expected)


def test_graph_replay(work):
    problem = Problem()
    run = getattr(problem, work)
    replay = Replay(run)
    for call in range(6):
        y = problem.y * (1 + call / 10)
        assert relative_error(replay(y), run(y)) < 1e-6


def test_the_host_never_waits(work):
    run = getattr(Problem(), work)
    expected = run()
    torch.cuda.set_sync_debug_mode("error")
    try:
        actual = run()
    finally:
        torch.cuda.set_sync_debug_mode("default")
    assert torch.equal(actual, expected)


@pytest.mark.skipif(torch.cuda.device_count() < 2, reason="needs two GPUs")
def test_tensors_on_another_gpu(work):
    problem = Problem(device="cuda:1")
    actual = getattr(problem, work)()
    with torch.cuda.device(1):
        assert torch.equal(actual, getattr(problem, work)())


def test_the_model_compiles_as_one_graph():
    problem = Problem()
    with torch.no_grad():
        actual = torch.compile(problem.model, fullgraph=True)(problem.y, problem.camera)
    assert relative_error(actual, problem.infer()) < 5e-3


def test_offsets_beyond_32_bits():
    if torch.cuda.mem_get_info()[0] < 12e9:
        pytest.skip("needs 12 GB of free memory")
    x = torch.zeros(1, 32, 8200, 8200, device="cuda", dtype=torch.float16)
    corner, weight = x[..., -8:, -8:].normal_(), torch.randn(32, 1, 3, 3, device="cuda", dtype=torch.float16)
    assert relative_error(convolution(x, weight)[..., -8:, -8:], convolution(corner.double(), weight.double())) < 1e-3
