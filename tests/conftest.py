import os
from importlib import metadata
from pathlib import Path

import pytest
import torch

from cassi_fast.ops import backends, replay
from tests.graphs import RecordedGraph

if not torch.cuda.is_available():
    os.environ["TRITON_INTERPRET"] = "1"  # read when Triton is imported
if "PYTEST_XDIST_WORKER" in os.environ:  # the workers already fill the cores
    os.environ["OMP_NUM_THREADS"] = "1"
    torch.set_num_threads(1)


def pytest_runtest_setup(item):
    if item.get_closest_marker("gpu") and not torch.cuda.is_available():
        pytest.skip("needs an NVIDIA GPU")


@pytest.hookimpl(wrapper=True)
def pytest_runtest_call():
    try:
        return (yield)
    except Exception as error:
        if "only 0-dimensional arrays" in str(error) and metadata.version("triton").startswith("3.6."):
            pytest.skip("Triton 3.6's interpreter cannot run loops of a run-time length with NumPy 2.4 or newer")
        raise


@pytest.fixture(autouse=True, scope="session")
def untuned(tmp_path_factory):
    """Tuning may have chosen plain PyTorch over kernels that are to be tested."""
    os.environ["CASSI_FAST_CACHE_DIR"] = str(tmp_path_factory.mktemp("cache"))


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)


@pytest.fixture(params=backends.instruction_sets())
def instruction_set(request):
    with backends.instruction_set(request.param):
        yield request.param


@pytest.fixture(scope="session")
def real_data():
    folder = Path(__file__).parents[2] / "shared" / "data"
    if not folder.is_dir():
        pytest.skip("needs real captures and scenes, which may not be redistributed")
    return folder


@pytest.fixture
def recorded_graphs(monkeypatch):
    """Makes ``Replay`` record on the CPU, and lists the graphs that it captures."""
    monkeypatch.setattr(RecordedGraph, "captured", [], raising=False)
    monkeypatch.setattr(replay, "CudaGraph", RecordedGraph)
    return RecordedGraph.captured


@pytest.fixture(params=["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def replaying_device(request):
    if request.param == "cpu":
        request.getfixturevalue("recorded_graphs")
    return request.param
