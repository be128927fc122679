"""The projection onto several shots as a PyTorch operator, with its derivative."""

from typing import Any

import torch
from torch import Tensor
from torch.autograd import Function

from cassi_fast.ops.physics import launch, shots
from cassi_fast.ops.physics.autograd import project_mask_gradient
from cassi_fast.ops.physics.registration import DISPERSION, Gradients, define, differentiable, plain_gradients

_project = define(
    "project_shots",
    f"(Tensor cube, Tensor? image, Tensor? penalty, float constant, Tensor[] masks, {DISPERSION}) -> (Tensor, Tensor)",
    launch.project_shots,
    lambda cube, image, penalty, constant, *rest: (cube.new_empty(cube.shape), launch.new_shots(cube, *rest[:-1])),
)


class _ProjectShots(Function):
    """With x the result and r the dual variable, x's gradient g gives s = (ΦΦᵀ + penalty)⁺ Φg for y, u = g − Φᵀs for
    v, and u ⊙ Sᵀr − x ⊙ Sᵀs for a shot's mask, where Sᵀ takes that shot's image back to the bands."""

    @staticmethod
    def forward(
        ctx: Any, options: Any, cube: Tensor, image: Tensor, penalty: Tensor | None, *masks: Tensor
    ) -> tuple[Tensor, Tensor]:
        ctx.constant, *ctx.dispersion = options
        out, dual = _project(cube, image, penalty, ctx.constant, masks, *ctx.dispersion)
        # The cube and the image enter linearly, so only the other gradients, and their derivatives, need them.
        ctx.save_for_backward(*((cube, image) if any(ctx.needs_input_grad[3:]) else (None, None)), penalty, *masks)
        ctx.mark_non_differentiable(dual)
        ctx.set_materialize_grads(False)
        ctx.image_shape = dual.shape
        return out, dual

    @staticmethod
    def backward(ctx: Any, gradient: Tensor | None, _: None) -> Gradients:
        if gradient is None:
            return (None,) * len(ctx.needs_input_grad)
        return None, *(_ProjectShots.differentiable if torch.is_grad_enabled() else _ProjectShots.fused)(ctx, gradient)

    @staticmethod
    def fused(ctx: Any, gradient: Tensor) -> Gradients:
        cube, image, penalty, *masks = ctx.saved_tensors
        needs_image, needs_penalty, *needs_masks = ctx.needs_input_grad[2:]
        if torch._C._functorch.is_legacy_batchedtensor(gradient):  # vectorised Jacobians take no operator with a list
            total = ctx.constant if penalty is None else penalty + ctx.constant
            of_cube, of_image = shots.project(gradient, None, masks, total, *ctx.dispersion[:2])
            of_image = of_image.float()
        else:
            of_cube, of_image = _project(gradient, None, penalty, ctx.constant, masks, *ctx.dispersion)
        if cube is None:
            return of_cube, of_image if needs_image else None, None, *[None] * len(masks)
        # Once more, since the caller may have changed the result in place.
        out, dual = _project(cube, image, penalty, ctx.constant, masks, *ctx.dispersion)
        of_masks = [
            project_mask_gradient(of_cube, own_dual, out, own, mask, False, *ctx.dispersion) if needed else None
            for own_dual, own, mask, needed in zip(dual.unbind(1), of_image.unbind(1), masks, needs_masks, strict=True)
        ]
        of_penalty = -(of_image * dual).sum(1).sum_to_size(penalty.shape) if needs_penalty else None
        return of_cube, of_image if needs_image else None, of_penalty, *of_masks

    @staticmethod
    def differentiable(ctx: Any, gradient: Tensor) -> Gradients:
        cube, image, *others = ctx.saved_tensors
        if cube is None:
            cube = torch.zeros_like(gradient, requires_grad=True)
            image = gradient.new_zeros(ctx.image_shape, dtype=torch.float32, requires_grad=True)

        def definition(cube: Tensor, image: Tensor, penalty: Tensor | None, *masks: Tensor) -> Tensor:
            total = ctx.constant if penalty is None else penalty + ctx.constant
            return shots.project(cube, image, masks, total, *ctx.dispersion[:2])[0]

        return plain_gradients(definition, (cube, image, *others), ctx.needs_input_grad[1:], gradient)


def _apply(cube: Tensor, image: Tensor, penalty: Tensor | None, constant: float, masks: Any, *dispersion: Any) -> Any:
    return _ProjectShots.apply((constant, *dispersion), cube, image, penalty, *masks)  # autograd looks into no list


project = differentiable("project_shots", _apply, _project)
