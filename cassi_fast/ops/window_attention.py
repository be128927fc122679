"""Attention within an image's windows, or across them. It has a kernel for the CPU; GPUs run PyTorch's own."""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.nn.attention import SDPBackend, sdpa_kernel

from . import backends
from .memory import new_result

_WIDEST_VECTOR = 16


@torch.overrides.wrap_torch_function(lambda qkv, position, **_: (qkv, position))  # one call to a fused function
def window_attention(qkv: Tensor, position: Tensor, *, window: int = 8, shuffled: bool = False) -> Tensor:
    """softmax(q kᵀ / √depth + position) v for each head, among the pixels of each ``window`` × ``window`` square.

    Args:
        qkv: (B, 3C, H, W), the channels of q, k and v, each head after head. The result is (B, C, H, W).
        position: (heads, T, T), by query and key. The T pixels that attend to each other are numbered row by row.
        window: it has to divide H and W.
        shuffled: attend among the pixels at the same place in all windows instead, so that T = H W / window².

    >>> window_attention(torch.rand(1, 18, 8, 12), torch.zeros(2, 16, 16), window=4).shape
    torch.Size([1, 6, 8, 12])
    """
    if qkv.ndim != 4 or window < 1 or qkv.shape[2] % window or qkv.shape[3] % window:
        raise ValueError(f"expected qkv (B, 3C, H, W) with whole windows of {window}, got {tuple(qkv.shape)}")
    tokens = qkv.shape[2] * qkv.shape[3] // window**2 if shuffled else window**2
    if position.shape[1:] != (tokens, tokens) or not len(position) or qkv.shape[1] % (3 * len(position)):
        raise ValueError(
            f"expected a position (heads, {tokens}, {tokens}) with heads that divide a third of {qkv.shape[1]} "
            f"channels, got {tuple(position.shape)}"
        )
    if backends.is_transformed() or not qkv.numel() or backends.choose(qkv, on_gpu="torch") != "native":
        return _plain(qkv, position, window, shuffled)
    return _Differentiable.apply(qkv.float(), position.float(), window, shuffled).to(qkv.dtype)


def _plain(qkv: Tensor, position: Tensor, window: int, shuffled: bool) -> Tensor:
    order = (0, 3, 5, 2, 4, 1) if shuffled else (0, 2, 4, 3, 5, 1)  # the sample, the group, the token and the channel
    pixels = qkv.unflatten(3, (qkv.shape[3] // window, window)).unflatten(2, (qkv.shape[2] // window, window))
    pixels = pixels.permute(order)
    q, k, v = pixels.flatten(3, 4).flatten(0, 2).unflatten(2, (3, len(position), -1)).permute(2, 0, 3, 1, 4)
    mixed = F.scaled_dot_product_attention(q, k, v, position[None].to(q.dtype)).transpose(1, 2)
    mixed = mixed.reshape(*pixels.shape[:5], qkv.shape[1] // 3).permute([order.index(axis) for axis in range(6)])
    return mixed.flatten(4, 5).flatten(2, 3)


def _shape(qkv: Tensor, gradient: Tensor | None) -> tuple[int, ...]:
    batch, channels, *size = qkv.shape
    return batch, channels // 3 if gradient is None else channels, *size


def _launch(qkv: Tensor, position: Tensor, gradient: Tensor | None, window: int, shuffled: bool) -> list[Tensor]:
    """The result; or, from its gradient, those of ``qkv`` and ``position``."""
    threads, tokens = torch.get_num_threads(), position.shape[1]
    by_key = F.pad(position.mT, (0, -tokens % _WIDEST_VECTOR)).contiguous()
    out, parts = new_result(qkv, _shape(qkv, gradient), qkv.dtype), None
    if gradient is not None:
        gradient, parts = gradient.contiguous(), by_key.new_zeros(threads, *by_key.shape)
    backends.cpu_kernels().window_attention(qkv.contiguous(), by_key, out, gradient, parts, window, shuffled, threads)
    return [out] if parts is None else [out, parts.sum(0)[..., :tokens].mT.contiguous()]


def _fake(qkv: Tensor, position: Tensor, gradient: Tensor | None, *_: Any) -> list[Tensor]:
    return [qkv.new_empty(_shape(qkv, gradient)), *([] if gradient is None else [position.new_empty(position.shape)])]


backends.LIBRARY.define(
    "window_attention(Tensor qkv, Tensor position, Tensor? gradient, int window, bool shuffled) -> Tensor[]"
)
backends.LIBRARY.impl("window_attention", _launch, "CPU")
torch.library.register_fake("cassi_fast::window_attention", _fake, lib=backends.LIBRARY)
_operator = torch.ops.cassi_fast.window_attention.default


class _Differentiable(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, qkv: Tensor, position: Tensor, *options: Any) -> Tensor:
        ctx.save_for_backward(qkv, position)
        ctx.options = options
        return _operator(qkv, position, None, *options)[0]

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
        if not torch.is_grad_enabled():
            return *_operator(*ctx.saved_tensors, gradient, *ctx.options), None, None
        with sdpa_kernel(SDPBackend.MATH):  # the only one with second derivatives
            pull_back = torch.func.vjp(lambda *tensors: _plain(*tensors, *ctx.options), *ctx.saved_tensors)[1]
        return *pull_back(gradient), None, None
