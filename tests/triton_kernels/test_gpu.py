"""What the interpreter cannot show: tensor cores, races, streams and graphs."""

import pytest
import torch

import cassi_fast as cf
from cassi_fast.ops.replay import Replay
from tests.network.test_operations import NAMES, check_against_definition, results_and_gradients
from tests.operations import convolution, examples
from tests.tools import relative_error, scene

pytestmark = pytest.mark.gpu


@pytest.fixture(autouse=True)
def triton_backend():
    """The defaults, as a user has them."""


class Problem:
    def __init__(self, batch=2, height=64, width=96, device="cuda"):
        self.camera, self.y, self.truth, self.noise = scene(batch, height, width, torch.device(device))
        self.model = cf.LDMDUN(stages=2).to(device)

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
    check_against_definition(examples(2, 36, 44, 28)[name]().to("cuda", dtype), tolerance=16 * eps)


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
