import os
import subprocess
import sys

import pytest
import torch
from skimage.restoration import denoise_tv_chambolle

import cassi_fast as cf
from cassi_fast.ops.total_variation import MAX_STEPS, definition, denoise

SHAPES = [(1, 1, 1), (2, 1, 19), (3, 7, 1), (2, 5, 16), (2, 3, 17), (5, 37, 49), (1, 70, 33)]
SIZES = (0.13, 0.17, 0.3, 1.0, 0.2)
TRITON_DEVICE = "cuda" if torch.cuda.is_available() else "cpu"


def denoised(planes, weights, sizes):
    return denoise(planes, weights, sizes, out=torch.full_like(planes, torch.nan))


def check(shape, sizes, device="cpu"):
    planes, weights = torch.randn(shape, device=device), 0.02 + torch.rand(shape[0], device=device)
    expected = definition(planes.double(), weights.double(), sizes).float()
    torch.testing.assert_close(denoised(planes, weights, sizes), expected)


@pytest.mark.parametrize("backend", ["torch", "native"])
def test_matches_scikit_image(backend):
    planes, weights = torch.rand(3, 21, 34), torch.tensor([0.02, 0.3, 2.0])
    with cf.backend(backend):
        results = denoised(planes, weights, [0.25] * 4)
    for plane, weight, result in zip(planes.numpy(), weights.tolist(), results, strict=True):
        expected = denoise_tv_chambolle(plane, weight, eps=0, max_num_iter=5)
        torch.testing.assert_close(result, torch.from_numpy(expected))


@pytest.mark.parametrize("shape", SHAPES)
def test_native_matches_the_definition(instruction_set, shape):
    for sizes in (SIZES[:1], SIZES, [0.25] * MAX_STEPS):
        check(shape, sizes)


def test_strips_do_not_change_a_bit(monkeypatch):
    planes, weights = torch.randn(2, 131, 20), torch.tensor([0.1, 0.5])
    results = []
    for threads in (1, 3):
        monkeypatch.setattr(torch, "get_num_threads", lambda threads=threads: threads)
        results.append(denoised(planes, weights, SIZES))
    assert torch.equal(*results)


@pytest.mark.parametrize(("shape", "steps"), [((1, 1, 1), 1), ((5, 3, 29), 2), ((2, 35, 23), 5)])
def test_triton_matches_the_definition(shape, steps):
    pytest.importorskip("triton")
    with cf.backend("triton"):
        check(shape, SIZES[:steps], TRITON_DEVICE)


@pytest.mark.gpu
@pytest.mark.parametrize("shape", [*SHAPES, (28, 256, 256)])
def test_gpu_matches_the_definition(shape):
    for sizes in (SIZES, [0.25] * MAX_STEPS):
        check(shape, sizes, "cuda")


COMPILE = """
import triton
from triton.backends.compiler import GPUTarget
from cassi_fast_kernels import total_variation as module

constants = dict(SIZES=(0.25,) * 6, PLANES=module.PLANES, ROWS=module.ROWS, COLUMNS=module.COLUMNS)
signature = dict(planes="*fp32", weights="*fp32", out="*fp32", count="i32", height="i32", width="i32")
signature |= dict.fromkeys(constants, "constexpr")
source = triton.compiler.ASTSource(module.total_variation_kernel, signature, constants)
kernel = triton.compile(source, target=GPUTarget("cuda", 90, 32), options=dict(num_warps=module.PLANES))
print(kernel.metadata.shared)
"""


def test_triton_compiles_for_a_gpu_without_shared_memory():
    pytest.importorskip("triton")
    environment = os.environ | {"TRITON_INTERPRET": "0"}
    output = subprocess.run([sys.executable, "-c", COMPILE], env=environment, stdout=subprocess.PIPE, check=True)
    assert int(output.stdout) == 0


def test_is_registered_properly():
    arguments = torch.rand(2, 4, 5), torch.ones(2), [0.25], torch.zeros(2, 4, 5), "native"
    torch.library.opcheck(
        torch.ops.cassi_fast.total_variation.default, arguments, test_utils=("test_schema", "test_faketensor")
    )


def test_refuses_arguments_that_do_not_fit():
    planes, weights = torch.rand(2, 4, 4), torch.ones(2)
    with pytest.raises(ValueError, match="weights"):
        denoised(planes, torch.ones(3), SIZES)
    with pytest.raises(ValueError, match="step sizes"):
        denoised(planes, weights, [])
    with pytest.raises(ValueError, match="another contiguous"):
        denoise(planes, weights, SIZES, out=planes)
