"""What only a GPU can show. The other files' tests run on it too, through the ``device`` fixture."""

import functools
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch

import cassi_fast as cf
from cassi_fast.ops import backends
from tests.physics.dense import RIGS, Rig, assert_close

pytestmark = [pytest.mark.gpu, pytest.mark.parametrize("device", ["cuda", "triton on cuda"], indirect=True)]
each_rig = pytest.mark.parametrize("name", ["shared", "irregular, with gaps", "prism, upwards"])


def inputs_of(rig, device, dtype=torch.float32):
    return [rig.cube().to(device, dtype), rig.mask().to(device), 0.1 + torch.rand(rig.batch, device=device)]


@functools.cache
def replaced(rig):
    """Its first call on a card copies its stencils there, and `with_mask` hands them on."""
    return rig.camera(rig.mask()).replaced(blur=0.5, tilt=2)


def step(rig, *inputs):
    """Every kernel, forward and backward."""
    v, mask, penalty = inputs = [tensor.detach().requires_grad_() for tensor in inputs]
    camera = rig.camera(mask)
    x = cf.GAPStep()(camera.adjoint(camera(v)), camera.gram().expand(len(v), -1, -1), camera, penalty)
    blurred = replaced(rig).with_mask(mask)
    x = blurred.adjoint(blurred(x))
    if not any(offset % 1 for offset in rig.offsets):
        x = cf.GAPStep()(x, [camera(v)] * 2, [camera, camera.with_mask(1 - mask)], penalty)
    return [x.detach(), *torch.autograd.grad(cf.shear(x).square().sum(), inputs)]


@each_rig
@pytest.mark.parametrize("dtype", [torch.float32, torch.float16, torch.bfloat16], ids=str)
def test_a_graph_replays_with_new_values(name, dtype, device):
    rig, graph = RIGS[name], torch.cuda.CUDAGraph()
    static, fresh = inputs_of(rig, device, dtype), inputs_of(rig, device, dtype)
    expected = step(rig, *fresh)
    with torch.cuda.graph(graph):
        results = step(rig, *static)
    torch._foreach_copy_(static, fresh)
    graph.replay()
    torch.testing.assert_close(results, expected, rtol=0, atol=0)


@each_rig
def test_kernels_queue_on_the_current_stream_and_the_host_never_waits(name, device):
    rig, side = RIGS[name], torch.cuda.Stream()
    inputs = inputs_of(rig, device)
    expected, late = step(rig, *inputs), [torch.zeros_like(tensor) for tensor in inputs]
    torch.cuda.synchronize()
    with torch.cuda.stream(side):
        step(rig, *inputs)  # fills this stream's memory pool
        torch._foreach_copy_(late, late)  # and loads this kernel
        torch.cuda._sleep(10**9)
        torch._foreach_copy_(late, inputs)
        results = step(rig, *late)
    assert not side.query()
    side.synchronize()
    torch.testing.assert_close(results, expected, rtol=0, atol=0)


def test_another_thread_and_the_last_device(device):
    rig, last = RIGS["shared"], torch.cuda.device_count() - 1
    x, mask = rig.cube(), rig.mask()
    camera, backend = rig.camera(mask.cuda(last)), backends.choose(mask.to(device), on_gpu="native")
    with ThreadPoolExecutor(1) as pool:
        y = pool.submit(cf.backend(backend)(lambda: camera(x.cuda(last))))
    assert_close(y.result(), rig.measure(x, mask))
    assert torch.cuda.current_device() == 0


@pytest.mark.filterwarnings("ignore:cassi_fast runs the camera's operations on its Triton kernels")
def test_more_bands_than_the_cuda_module_takes(device):
    rig = Rig(tuple(range(300)), scene=(2, 3))
    v, y, mask = rig.cube(), rig.image(), rig.mask()
    assert_close(cf.GAPStep(1)(v.to(device), y.to(device), mask.to(device)), rig.project(v, y, mask))
