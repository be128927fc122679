"""Compiles the Triton kernels for sm_90 as real calls specialise them, and prints each one's shared memory."""

import json
from types import SimpleNamespace

import torch
import triton
from triton.backends.compiler import GPUTarget

import cassi_fast as cf
from cassi_fast.ops import backends

shared_memory = {}
run = triton.JITFunction.run


def compile_only(kernel, *arguments, warmup, **options):
    name, used = (
        kernel.__name__.removesuffix("_kernel"),
        run(kernel, *arguments, warmup=True, **options).metadata.shared,
    )
    shared_memory[name] = max(used, shared_memory.get(name, 0))


def main():
    target = GPUTarget("cuda", 90, 32)
    triton.runtime.driver.set_active(
        SimpleNamespace(get_current_device=lambda: 0, get_current_stream=lambda _: 0, get_current_target=lambda: target)
    )
    triton.JITFunction.run = compile_only
    backends.choose = lambda *_, **__: "triton"

    v = torch.rand(2, 40, 3, 70, dtype=torch.bfloat16, requires_grad=True)
    mask = torch.rand(3, 70, requires_grad=True)
    for camera in (cf.CASSI(mask, 40), cf.CASSI(mask, 40, step=-0.7, axis="height")):
        cf.GAPStep()(v, torch.rand(2, *camera.detector_shape), camera, torch.ones(2)).sum().backward()
    camera = cf.CASSI(mask, 40, blur=1, tilt=1)
    camera(v).sum().backward()
    cameras = [cf.CASSI(mask.detach(), 40), cf.CASSI(torch.rand(40, 3, 70), sheared=False)]
    for shots in (cameras, cameras * 8):
        cf.GAPStep()(v, [torch.rand(2, *camera.detector_shape)] * len(shots), shots, torch.ones(2))
    cf.roll_bands(cf.roll_bands(v), axis="height")
    print(json.dumps(shared_memory))


if __name__ == "__main__":
    main()
