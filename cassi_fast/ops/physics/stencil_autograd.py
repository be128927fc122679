"""The stencil's kernels as PyTorch operators. They are each other's derivatives, to any order."""

from typing import Any

import torch
from torch import Tensor
from torch.autograd import Function

from cassi_fast.ops.physics import launch
from cassi_fast.ops.physics.registration import STENCIL, Gradients, define, differentiable

_scatter = define(
    "scatter",
    f"(Tensor cube, Tensor? mask, SymInt[] shape, {STENCIL}) -> Tensor",
    launch.scatter,
    lambda cube, mask, shape, *_: cube.new_empty(shape, dtype=torch.float32),
)
_gather = define(
    "gather",
    f"(Tensor? cube, Tensor image, SymInt[] shape, ScalarType dtype, {STENCIL}) -> Tensor",
    launch.gather,
    lambda cube, image, shape, dtype, *_: image.new_empty(shape, dtype=dtype),
)


class _Scatter(Function):
    @staticmethod
    def forward(ctx: Any, cube: Tensor, mask: Tensor | None, shape: Any, table: Tensor, *options: Any) -> Tensor:
        needs_cube, needs_mask = ctx.needs_input_grad[:2]
        ctx.save_for_backward(mask if needs_cube else None, cube if needs_mask else None, table)
        ctx.forms, ctx.options = [_form(cube), _form(mask)], options
        return _scatter(cube, mask, shape, table, *options)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> Gradients:
        *others, table = ctx.saved_tensors
        gradients = [
            gather(other, gradient, *form, table, *ctx.options) if needed else None
            for other, form, needed in zip(others, ctx.forms, ctx.needs_input_grad, strict=False)
        ]
        return *gradients, None, None, None, None


class _Gather(Function):
    @staticmethod
    def forward(
        ctx: Any, cube: Tensor | None, image: Tensor, shape: Any, dtype: torch.dtype, table: Tensor, *options: Any
    ) -> Tensor:
        needs_cube, needs_image = ctx.needs_input_grad[:2]
        ctx.save_for_backward(cube if needs_image else None, image if needs_cube else None, table)
        ctx.form, ctx.image_shape, ctx.options = _form(cube), image.shape, options
        return _gather(cube, image, shape, dtype, table, *options)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> Gradients:
        (cube, image, table), (needs_cube, needs_image) = ctx.saved_tensors, ctx.needs_input_grad[:2]
        return (
            gather(gradient, image, *ctx.form, table, *ctx.options) if needs_cube else None,
            scatter(gradient, cube, ctx.image_shape, table, *ctx.options) if needs_image else None,
            *[None] * 5,
        )


def _form(tensor: Tensor | None) -> tuple[Any, ...]:
    return () if tensor is None else (tensor.shape, tensor.dtype)


scatter = differentiable("scatter", _Scatter.apply, _scatter)
gather = differentiable("gather", _Gather.apply, _gather)
