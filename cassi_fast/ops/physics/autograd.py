"""Registers the physics kernels as PyTorch operators, with their derivatives.

``measure`` and ``spread`` are each other's derivatives, so they can be differentiated any number of times.
"""

from typing import Any

import torch
from torch import Tensor
from torch.autograd import Function

from cassi_fast.ops.physics import definitions, launch
from cassi_fast.ops.physics.registration import DISPERSION, Gradients, define, differentiable, plain_gradients

_measure = define(
    "measure",
    f"(Tensor cube, Tensor mask, int power, {DISPERSION}) -> Tensor",
    launch.measure,
    lambda cube, mask, power, offsets, vertical, backend: launch.new_image(cube, mask, offsets, vertical),
)
_spread = define(
    "spread",
    f"(Tensor cube, Tensor? image, SymInt[] shape, ScalarType dtype, int power, {DISPERSION}) -> Tensor",
    launch.spread,
    lambda cube, image, shape, dtype, *_: cube.new_empty(shape, dtype=dtype),
)
_roll = define(
    "roll", f"(Tensor cube, {DISPERSION}) -> Tensor", launch.roll, lambda cube, *_: cube.new_empty(cube.shape)
)
_project = define(
    "project",
    f"(Tensor cube, Tensor? image, Tensor mask, Tensor? gram, Tensor? penalty, float constant, {DISPERSION})"
    " -> (Tensor, Tensor)",
    launch.project,
    lambda cube, image, mask, *rest: (cube.new_empty(cube.shape), launch.new_image(cube, mask, *rest[-3:-1])),
)
project_mask_gradient = define(
    "project_mask_gradient",
    f"(Tensor gradient, Tensor dual, Tensor cube, Tensor image_gradient, Tensor mask, bool through_gram, {DISPERSION})"
    " -> Tensor",
    launch.project_mask_gradient,
    lambda gradient, dual, cube, image_gradient, mask, *_: mask.new_empty(mask.shape),
)


class _Measure(Function):
    @staticmethod
    def forward(ctx: Any, cube: Tensor, mask: Tensor, *options: Any) -> Tensor:
        needs_cube, needs_mask = ctx.needs_input_grad[:2]
        ctx.save_for_backward(mask if needs_cube else None, cube if needs_mask else None)
        ctx.forms, ctx.options = ((cube.shape, cube.dtype), (mask.shape, mask.dtype)), options
        return _measure(cube, mask, *options)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> Gradients:
        gradients = [
            None if other is None else spread(other, gradient, *form, *ctx.options)
            for other, form in zip(ctx.saved_tensors, ctx.forms, strict=True)
        ]
        return *gradients, *[None] * len(ctx.options)


class _Spread(Function):
    @staticmethod
    def forward(ctx: Any, cube: Tensor, image: Tensor | None, shape: Any, dtype: torch.dtype, *options: Any) -> Tensor:
        needs_cube, needs_image = ctx.needs_input_grad[:2]
        ctx.save_for_backward(cube if needs_image else None, image if needs_cube else None)
        ctx.form, ctx.options = (cube.shape, cube.dtype), options
        return _spread(cube, image, shape, dtype, *options)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> Gradients:
        (cube, image), (needs_cube, needs_image) = ctx.saved_tensors, ctx.needs_input_grad[:2]
        return (
            spread(gradient, image, *ctx.form, *ctx.options) if needs_cube else None,
            measure(gradient, cube, *ctx.options) if needs_image else None,
            *[None] * (2 + len(ctx.options)),
        )


class _Roll(Function):
    @staticmethod
    def forward(ctx: Any, cube: Tensor, *options: Any) -> Tensor:
        ctx.options = options
        return _roll(cube, *options)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> Gradients:
        offsets, *rest = ctx.options
        return roll(gradient, [-offset for offset in offsets], *rest), None, None, None


class _Project(Function):
    """With r the dual variable, the gradient g of the output gives s = (ΦΦᵀ + penalty)⁺ Φg for y and g − Φᵀs for v."""

    @staticmethod
    def forward(ctx: Any, *arguments: Any) -> tuple[Tensor, Tensor]:
        cube, image, mask, gram, penalty, *ctx.options = arguments
        out, dual = _project(*arguments)
        # The cube and the image enter linearly, so only the other gradients, and their derivatives, need them.
        nonlinear = (cube, image, dual) if any(ctx.needs_input_grad[2:5]) else (None, None, None)
        ctx.save_for_backward(mask, gram, penalty, *nonlinear)
        ctx.mark_non_differentiable(dual)
        ctx.set_materialize_grads(False)
        ctx.image_shape = dual.shape
        return out, dual

    @staticmethod
    def backward(ctx: Any, gradient: Tensor | None, _: None) -> Gradients:
        if gradient is None:
            return (None,) * len(ctx.needs_input_grad)
        gradients = _Project.differentiable if torch.is_grad_enabled() else _Project.fused
        return *gradients(ctx, gradient), *[None] * len(ctx.options)

    @staticmethod
    def fused(ctx: Any, gradient: Tensor) -> Gradients:
        mask, gram, penalty, cube, _, dual = ctx.saved_tensors
        _, needs_image, needs_mask, needs_gram, needs_penalty = ctx.needs_input_grad[:5]
        of_cube, of_image = _project(gradient, None, mask, gram, penalty, *ctx.options)
        of_mask = None
        if needs_mask:
            of_mask = project_mask_gradient(gradient, dual, cube, of_image, mask, gram is None, *ctx.options[1:])
        product = of_image * dual if needs_gram or needs_penalty else of_image
        return (
            of_cube,
            of_image if needs_image else None,
            of_mask,
            -product.sum_to_size(gram.shape) if needs_gram else None,
            -product.sum_to_size(penalty.shape) if needs_penalty else None,
        )

    @staticmethod
    def differentiable(ctx: Any, gradient: Tensor) -> Gradients:
        """The same gradients from the plain definition, for a second backward pass."""
        mask, gram, penalty, cube, image, dual = ctx.saved_tensors
        if dual is None:
            cube = torch.zeros_like(gradient, requires_grad=True)
            image = gradient.new_zeros(ctx.image_shape, dtype=torch.float32, requires_grad=True)
        constant, offsets, vertical, _ = ctx.options

        def definition(
            cube: Tensor, image: Tensor, mask: Tensor, gram: Tensor | None, penalty: Tensor | None
        ) -> Tensor:
            total = constant if penalty is None else penalty + constant
            return definitions.project(cube, image, mask, total, gram, offsets, vertical)

        return plain_gradients(definition, (cube, image, mask, gram, penalty), ctx.needs_input_grad[:5], gradient)


measure = differentiable("measure", _Measure.apply, _measure)
spread = differentiable("spread", _Spread.apply, _spread)
roll = differentiable("roll", _Roll.apply, _roll)
project = differentiable("project", _Project.apply, _project)
