from types import SimpleNamespace

import pytest
import torch

import cassi_fast as cf
from cassi_fast.ops import backends
from cassi_fast.ops.physics import guarded, launch, plain_jobs

ON_GPU = [pytest.param(name, marks=pytest.mark.gpu) for name in ("cuda", "triton on cuda")]
# test_triton.py adds "triton".
ENGINES = [
    "torch",
    *backends.instruction_sets(),
    "cuda on the host",
    "plain jobs",
    *ON_GPU,
]


@pytest.fixture(params=ENGINES)
def device(request, monkeypatch):
    """Runs a test on every implementation, with fresh buffers full of NaN, and gives the device for its tensors."""
    engine = request.param
    if engine.startswith("cuda"):
        module = pytest.importorskip("cassi_fast_kernels._cuda", reason="the CUDA module is built only with nvcc")
        # Given CPU tensors, the CUDA module runs its threads one after another on the host.
        monkeypatch.setattr(backends, "cpu_kernels", lambda: module)
        assert engine != "cuda" or launch.cuda_module_problem() is None
    elif engine == "plain jobs":  # what serves on a GPU whose kernels are set aside
        jobs = {job: lambda *call, job=job: getattr(plain_jobs, job)(*call[:-1]) for job in guarded.PARAMETERS}
        monkeypatch.setattr(backends, "cpu_kernels", lambda: SimpleNamespace(**jobs))
    elif engine.startswith("triton"):
        pytest.importorskip("triton")
        if engine == "triton" and torch.cuda.is_available():
            pytest.skip("Triton interprets only where there is no GPU")
    name = "torch" if engine == "torch" else "triton" if engine.startswith("triton") else "native"
    instruction_set = engine if engine in backends.instruction_sets() else backends.instruction_sets()[0]
    # Its flag fills empty tensors with NaN; torch.use_deterministic_algorithms would import the compiler too.
    torch._C._set_deterministic_algorithms(True, warn_only=True)
    with cf.backend(name), backends.instruction_set(instruction_set):
        yield "cuda" if engine.endswith("cuda") else "cpu"
    torch._C._set_deterministic_algorithms(False)


@pytest.fixture
def two_threads():
    before = torch.get_num_threads()
    torch.set_num_threads(2)
    yield
    torch.set_num_threads(before)
