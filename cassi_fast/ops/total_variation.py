"""Total-variation denoising of each plane of a cube, with all of its steps in one pass over memory."""

from collections.abc import Sequence
from typing import Any, Self

import torch
from torch import Tensor
from torch.nn.functional import pad

from . import backends
from .gpu import guard
from .gpu.operation import Operation, described, similar_size

MAX_STEPS = 12  # the GPU kernel's tiles of 32 columns lose two to each step


def definition(planes: Tensor, weights: Tensor, step_sizes: Sequence[float]) -> Tensor:
    """What `denoise` computes, in plain PyTorch."""
    weights = weights[:, None, None]
    across = down = torch.zeros_like(planes)
    result = planes
    for size in step_sizes:
        right, below = pad(result.diff(dim=2), (0, 1)), pad(result.diff(dim=1), (0, 0, 0, 1))
        damping = 1 + size / weights * (right * right + below * below).sqrt()
        across, down = (across + size * right) / damping, (down + size * below) / damping
        result = planes + across - pad(across[:, :, :-1], (1, 0)) + down - pad(down[:, :-1], (0, 0, 1, 0))
    return result


class _Call(Operation):
    """The guard's view of `_launch`."""

    def run(self, arguments: Sequence[Any], tiling: str) -> Sequence[Tensor]:
        backends.kernels("total_variation").total_variation(*arguments)
        return arguments[3:]

    def plain(self, arguments: Sequence[Any]) -> Sequence[Tensor]:
        return [arguments[3].copy_(definition(*arguments[:3]))]

    def reduced(self) -> Self:
        shape = tuple(map(similar_size, self.arguments[0].shape, (16, 48, 48)))
        return self.with_forms({index: form.resized(shape[: len(form.shape)]) for index, form in self.forms.items()})


def _launch(planes: Tensor, weights: Tensor, step_sizes: list[float], out: Tensor, backend: str) -> None:
    if backend == "native":
        backends.cpu_kernels().total_variation(planes, weights, step_sizes, out, torch.get_num_threads())
    elif backend == "guarded":
        arguments = planes, weights, tuple(step_sizes), out
        guard.run(_Call("total variation", described(arguments)), arguments, planes.device)
    else:
        backends.kernels("total_variation").total_variation(planes, weights, step_sizes, out)


backends.LIBRARY.define(
    "total_variation(Tensor planes, Tensor weights, float[] step_sizes, Tensor(a!) out, str backend) -> ()"
)
backends.LIBRARY.impl("total_variation", _launch, "CompositeExplicitAutograd")
torch.library.register_fake("cassi_fast::total_variation", lambda *call: None, lib=backends.LIBRARY)


def denoise(planes: Tensor, weights: Tensor, step_sizes: Sequence[float], *, out: Tensor) -> Tensor:
    """Steps of Chambolle's algorithm (2004) towards argmin ½‖u − plane‖² + weight · TV(u), for each plane.

    Args:
        planes: (L, H, W).
        weights: (L,), positive.
        step_sizes: one for each step. Steps of 1/4 are scikit-image's ``denoise_tv_chambolle``.
        out: a contiguous tensor like ``planes``, and apart from it, for the result. No gradient flows to it.
    """
    if planes.ndim != 3 or out.shape != planes.shape or weights.shape != planes.shape[:1]:
        shapes = ", ".join(str(tuple(tensor.shape)) for tensor in (planes, weights, out))
        raise ValueError(f"expected planes (L, H, W), weights (L,) and out (L, H, W), got {shapes}")
    if not 1 <= len(step_sizes) <= MAX_STEPS:
        raise ValueError(f"expected 1 to {MAX_STEPS} step sizes, got {len(step_sizes)}")
    if (out.dtype, out.device) != (planes.dtype, planes.device) or not out.is_contiguous() or out is planes:
        raise ValueError("expected out to be another contiguous tensor with the dtype and device of the planes")
    planes, weights = planes.detach().contiguous(), weights.detach().to(planes).contiguous()
    backend = backends.choose(planes)
    if backend == "torch" or planes.dtype != torch.float32 or backends.is_transformed():
        return out.copy_(definition(planes, weights, step_sizes))
    torch.ops.cassi_fast.total_variation.default(planes, weights, step_sizes, out, backend)
    return out
