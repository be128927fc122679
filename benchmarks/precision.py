"""``python -m benchmarks.precision DATA [WEIGHTS]``: what narrower arithmetic costs a network in dB.

DATA is that of `benchmarks.quality`; without WEIGHTS the default runs. A GPU is emulated in plain PyTorch, which rounds
more often than the kernels: it cuts every convolution's float32 operands to TF32, and stores each layer's result.
"""

import argparse
from contextlib import ExitStack
from pathlib import Path
from typing import Any

import torch
from torch import Tensor
from torch.utils._pytree import tree_leaves, tree_map_only

import cassi_fast as cf
from benchmarks.quality import psnrs, validation_scenes
from tests.triton_kernels.tensor_cores import TensorCores

MOST_LOSS = 0.1  # dB


class EmulatedGPU(TensorCores):
    """Half-precision products are summed in float32, and rounded once. TF32 holds their operands as they are."""

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if not self.is_product(func):
            return func(*args, **(kwargs or {}))
        dtype = next(leaf.dtype for leaf in tree_leaves(args) if isinstance(leaf, Tensor))
        return super().__torch_dispatch__(func, types, tree_map_only(Tensor, Tensor.float, args), kwargs).to(dtype)


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.precision", description=__doc__)
    parser.add_argument("data", type=Path)
    parser.add_argument("weights", type=Path, nargs="?")
    options = parser.parse_args()
    camera, cubes = validation_scenes(options.data)

    def scores(precision: str, is_emulated: bool) -> Tensor:
        method = cf.Reconstructor(camera, weights=options.weights, precision=precision, device="cpu", check=False)

        def reconstruct(y: Tensor) -> Any:
            with ExitStack() as stack:
                for context in (cf.backend("torch"), EmulatedGPU(torch.float32)) if is_emulated else ():
                    stack.enter_context(context)
                return method(y)

        return torch.tensor(psnrs(reconstruct, camera, cubes))

    exact = scores("float32", False)
    print("float32:", " ".join(f"{psnr:.2f}" for psnr in exact), "dB")
    for name, precision, is_emulated in (
        ("CPU, bfloat16", "bfloat16", False),
        ("CPU, float16", "float16", False),
        ("emulated GPU, TF32", "float32", True),
        ("emulated GPU, float16", "float16", True),
        ("emulated GPU, bfloat16", "bfloat16", True),
    ):
        losses = exact - scores(precision, is_emulated)
        verdict = "met" if losses.max() < MOST_LOSS else "MISSED"
        print(f"{name:24}loses {losses.mean():.3f} dB, at most {losses.max():.3f}: {MOST_LOSS} {verdict}", flush=True)


if __name__ == "__main__":
    main()
