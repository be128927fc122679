"""Attention within an image's windows, or across them. It has a kernel for the CPU; GPUs run PyTorch's own."""

import functools
from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from . import backends
from .memory import new_result

_WIDEST_VECTOR = 16


# A fused function sees this as one call.
@torch.overrides.wrap_torch_function(lambda qkv, position, *, window=8, shuffled=False: (qkv, position))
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
    if not (qkv.is_floating_point() and position.is_floating_point()) or qkv.device != position.device:
        kinds = [f"{tensor.dtype} on {tensor.device}" for tensor in (qkv, position)]
        raise TypeError(f"expected qkv and position as floats on one device, got {kinds[0]} and {kinds[1]}")
    if qkv.ndim != 4 or window < 1 or qkv.shape[2] % window or qkv.shape[3] % window:
        raise ValueError(f"expected qkv (B, 3C, H, W) with whole windows of {window}, got {tuple(qkv.shape)}")
    tokens = qkv.shape[2] * qkv.shape[3] // window**2 if shuffled else window**2
    if position.shape[1:] != (tokens, tokens) or not len(position) or qkv.shape[1] % (3 * len(position)):
        raise ValueError(
            f"expected a position (heads, {tokens}, {tokens}) with heads that divide a third of {qkv.shape[1]} "
            f"channels, got {tuple(position.shape)}"
        )
    if backends.is_transformed():
        return _plain(qkv, position, window, shuffled, _written_out)
    if not qkv.numel() or backends.choose(qkv, on_gpu="torch") != "native":
        return _plain(qkv, position, window, shuffled, F.scaled_dot_product_attention)
    return torch.ops.cassi_fast.window_attention.default(qkv.float(), position.float(), window, shuffled).to(qkv.dtype)


def _written_out(q: Tensor, k: Tensor, v: Tensor, position: Tensor) -> Tensor:
    """PyTorch's own kernels have no forward or second derivatives, and on a CPU their work is not counted."""
    return (q * q.shape[-1] ** -0.5 @ k.mT + position).softmax(-1) @ v


def _plain(qkv: Tensor, position: Tensor, window: int, shuffled: bool, attend: Callable[..., Tensor]) -> Tensor:
    order = (0, 3, 5, 2, 4, 1) if shuffled else (0, 2, 4, 3, 5, 1)  # the sample, the group, the token and the channel
    pixels = qkv.unflatten(3, (qkv.shape[3] // window, window)).unflatten(2, (qkv.shape[2] // window, window))
    pixels = pixels.permute(order)
    q, k, v = pixels.flatten(3, 4).flatten(0, 2).unflatten(2, (3, len(position), -1)).permute(2, 0, 3, 1, 4)
    mixed = attend(q, k, v, position[None].to(q.dtype)).transpose(1, 2)
    mixed = mixed.reshape(*pixels.shape[:5], qkv.shape[1] // 3).permute([order.index(axis) for axis in range(6)])
    return mixed.flatten(4, 5).flatten(2, 3)


def _by_key(position: Tensor) -> Tensor:
    return F.pad(position.mT, (0, -position.shape[1] % _WIDEST_VECTOR)).contiguous()


def _result_shape(qkv: Tensor) -> tuple[int, ...]:
    return qkv.shape[0], qkv.shape[1] // 3, *qkv.shape[2:]


def _forward(qkv: Tensor, position: Tensor, *options: Any) -> Tensor:
    out, threads = new_result(qkv, _result_shape(qkv), qkv.dtype), torch.get_num_threads()
    backends.cpu_kernels().window_attention(qkv.contiguous(), _by_key(position), out, None, None, *options, threads)
    return out


def _backward(gradient: Tensor, qkv: Tensor, position: Tensor, *options: Any) -> tuple[Tensor, Tensor]:
    by_key, threads = _by_key(position), torch.get_num_threads()
    of_qkv, parts = new_result(qkv, qkv.shape, qkv.dtype), by_key.new_zeros(threads, *by_key.shape)
    kernels = backends.cpu_kernels()
    kernels.window_attention(qkv.contiguous(), by_key, of_qkv, gradient.contiguous(), parts, *options, threads)
    return of_qkv, parts.sum(0)[..., : position.shape[1]].mT.contiguous()


def _save(ctx: Any, inputs: tuple[Any, ...], output: Tensor) -> None:
    ctx.save_for_backward(*inputs[:2])
    ctx.options = inputs[2:]


def _gradients(ctx: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
    is_batched = torch._C._functorch.is_legacy_batchedtensor(gradient)
    if torch.is_grad_enabled() or is_batched or backends.is_transformed():
        plain = functools.partial(_plain, window=ctx.options[0], shuffled=ctx.options[1], attend=_written_out)
        return *torch.func.vjp(plain, *ctx.saved_tensors)[1](gradient), None, None
    return *torch.ops.cassi_fast.window_attention_backward(gradient, *ctx.saved_tensors, *ctx.options), None, None


def _define(name: str, signature: str, kernel: Callable[..., Any], fake: Callable[..., Any]) -> None:
    backends.LIBRARY.define(name + signature)
    backends.LIBRARY.impl(name, kernel, "CPU")
    torch.library.register_fake(f"cassi_fast::{name}", fake, lib=backends.LIBRARY)


_OPERANDS = "Tensor qkv, Tensor position, int window, bool shuffled"
_define("window_attention", f"({_OPERANDS}) -> Tensor", _forward, lambda qkv, *_: qkv.new_empty(_result_shape(qkv)))
_define(
    "window_attention_backward",
    f"(Tensor gradient, {_OPERANDS}) -> (Tensor, Tensor)",
    _backward,
    lambda _, qkv, position, *options: (qkv.new_empty(qkv.shape), position.new_empty(position.shape)),
)
torch.library.register_autograd("cassi_fast::window_attention", _gradients, setup_context=_save, lib=backends.LIBRARY)
