"""``python -m benchmarks.gpu_compile`` compiles the networks' Triton kernels without a GPU, and lists what each needs.

It fails if a kernel does not compile, or needs more shared memory than a consumer card has.
"""

import argparse
import itertools
import re
import sys
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from typing import Any, NamedTuple

import torch
import triton
from triton.backends.compiler import GPUTarget

from benchmarks.launches import Launch, recorded
from benchmarks.machine_code import resources
from benchmarks.suites.network import scene
from cassi_fast.models.ldm_dun import LDMDUN
from cassi_fast.models.registry import NETWORKS

SHARED_MEMORY = 99 * 1024
PRECISIONS = ("tf32", "float32", "bfloat16", "float16")
MODELS: dict[str, Callable[[], Any]] = {
    **NETWORKS,
    "ldm-dun": lambda: LDMDUN(2),
    "variants": lambda: LDMDUN(2, prior="last", merge="two-step-gelu", encoder="plain", projection="corrected-gap"),
}


class Needs(NamedTuple):
    registers: int
    spilled_bytes: int
    shared_bytes: int


class AbsentGPU:
    """As much of a Triton driver as compiling asks for."""

    def __init__(self, capability: int) -> None:
        self.capability = capability

    def get_current_target(self) -> GPUTarget:
        return GPUTarget("cuda", self.capability, 32)

    def get_current_device(self) -> int:
        return self.capability  # Triton keeps each device's kernels apart

    def get_current_stream(self, device: int) -> int:
        return 0


def triton_launches(model_name: str, precision: str) -> Iterator[Launch]:
    """Those of a training step. Kernels do not depend on the image's size, so it is small."""
    model, (camera, y, truth, _) = MODELS[model_name](), scene(2, 16, 16, torch.device("cpu"))
    dtype = getattr(torch, precision, torch.float32)
    torch.backends.cudnn.allow_tf32 = torch.backends.cuda.matmul.allow_tf32 = precision == "tf32"
    with recorded() as launches:
        with torch.autocast("cpu", dtype, enabled=dtype is not torch.float32):
            loss = model.loss(y, camera, truth)
        loss.backward()
    return (launch for launch in launches if launch.kernel is not None)


def compile_kernel(launch: Launch) -> Any:
    """The result also lands in Triton's cache, where a GPU of that kind finds it."""
    return launch.kernel.warmup(*launch.arguments, grid=(1,), **launch.options)


def cubin_of(compiled: Any) -> str:
    return next(path for name, path in compiled.metadata_group.items() if name.endswith(".cubin"))


def needs(compiled: Any) -> Needs:
    return Needs(*resources(cubin_of(compiled)), compiled.metadata.shared)


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.gpu_compile", description=__doc__)
    parser.add_argument("--sm", type=int, nargs="+", default=[80, 90], help="compute capabilities")
    parser.add_argument("--precision", nargs="+", choices=PRECISIONS, default=PRECISIONS[:3])
    parser.add_argument("--model", nargs="+", choices=MODELS, default=list(MODELS))
    parser.add_argument("--only", default="", metavar="REGEX", help="only the kernels whose name matches")
    parser.add_argument("--largest", action="store_true", help="of the kernels of one name, only that with most data")
    parser.add_argument("--jobs", type=int, default=1, help="how many to compile at once")
    options = parser.parse_args()

    print(f"{'sm':>4}{'precision':>10}{'registers':>10}{'spilled':>9}{'shared':>8}  kernel")
    found: dict[str, Needs] = {}
    for precision, model in itertools.product(options.precision, options.model):
        launches = [launch for launch in triton_launches(model, precision) if re.search(options.only, launch.name)]
        if options.largest:
            launches.sort(key=lambda launch: launch.traffic)
            launches = list({launch.name: launch for launch in launches}.values())
        for capability in options.sm:
            triton.runtime.driver.set_active(AbsentGPU(capability))
            with ThreadPoolExecutor(options.jobs) as pool:
                for launch, compiled in zip(launches, pool.map(compile_kernel, launches), strict=True):
                    if compiled.hash not in found:
                        registers, spilled, shared = found[compiled.hash] = needs(compiled)
                        figures = f"{capability:4}{precision:>10}{registers:10}{spilled:9}{shared:8}"
                        print(f"{figures}  {launch.name}", flush=True)

    spilling = sum(need.spilled_bytes > 0 for need in found.values())
    most = max(need.shared_bytes for need in found.values())
    print(f"{len(found)} kernels, of which {spilling} spill; at most {most} bytes of shared memory")
    if most > SHARED_MEMORY:
        sys.exit(f"expected at most {SHARED_MEMORY} bytes of shared memory")


if __name__ == "__main__":
    main()
