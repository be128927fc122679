"""The jobs of csrc/physics/jobs.h in plain PyTorch, with the arguments of the compiled modules but for the last."""

from collections.abc import Sequence

import torch
from torch import Tensor

from cassi_fast.ops.physics import definitions, shots, stencil

Offsets = Sequence[float]


def _turned(*tensors: Tensor | None) -> list[Tensor | None]:
    return [tensor if tensor is None else tensor.mT for tensor in tensors]


def _in_scene(cube: Tensor, offsets: Offsets, length: int) -> Tensor:
    """The bands' windows on a detector of that length, in working precision."""
    return definitions.unsheared(cube, offsets, length - definitions.extent(offsets)).to(
        definitions.working_dtype(cube)
    )


def measure(out: Tensor, cube: Tensor, mask: Tensor, power: int, offsets: Offsets, vertical: bool) -> None:
    out.copy_(definitions.measure(cube.to(out.dtype), mask, offsets, vertical, power))


def roll(out: Tensor, cube: Tensor, offsets: Offsets, vertical: bool) -> None:
    out.copy_(definitions.roll(cube, offsets, vertical))


def spread(
    out: Tensor,
    cube: Tensor,
    image: Tensor | None,
    base: Tensor | None,
    other_cube: Tensor | None,
    other_image: Tensor | None,
    mask: Tensor | None,
    power: int,
    offsets: Offsets,
    vertical: bool,
) -> None:
    if vertical:
        return spread(*_turned(out, cube, image, base, other_cube, other_image, mask), power, offsets, False)  # type: ignore[call-arg, arg-type]
    length = max(out.shape[-1], cube.shape[-1]) if image is None else image.shape[-1]
    total = _in_scene(cube, offsets, length).expand(-1, len(offsets), -1, -1)
    if image is not None:
        ones = total.new_ones(total.shape[-1])
        gathered = definitions.adjoint(image, ones, offsets, False, power)
        total = total * gathered
        if other_cube is not None and other_image is not None:
            factor = _in_scene(other_cube, offsets, length)
            if mask is not None:
                factor = factor + 2 * _in_scene(mask, offsets, length) * gathered
            total = total - factor * definitions.adjoint(other_image, ones, offsets, False, power)
    if out.shape[-1] != total.shape[-1]:
        total = definitions.shear(total, offsets, False)
    total = total.expand(torch.broadcast_shapes(total.shape, out.shape)).sum_to_size(out.shape)
    out.copy_(total if base is None else base + total)


def project(
    out: Tensor,
    dual: Tensor,
    cube: Tensor,
    image: Tensor | None,
    mask: Tensor,
    gram: Tensor | None,
    penalty: Tensor | None,
    constant: float,
    offsets: Offsets,
    vertical: bool,
) -> None:
    if vertical:
        return project(*_turned(out, dual, cube, image, mask, gram), penalty, constant, offsets, False)  # type: ignore[call-arg, arg-type]
    windows = _in_scene(mask, offsets, dual.shape[-1])
    light = definitions.measure(cube.to(dual.dtype), windows, offsets, False)
    gram = definitions.measure(windows, windows, offsets, False) if gram is None else gram
    total = gram + constant if penalty is None else gram + (penalty + constant)
    dual.copy_(definitions.divide(light if image is None else image - light, total))
    spread(out, windows, -dual if image is None else dual, cube, None, None, None, 1, offsets, False)


def solve(
    dual: Tensor,
    mask: Tensor,
    scratch: Tensor,
    penalty: Tensor | None,
    constant: float,
    offsets: Offsets,
    vertical: bool,
) -> None:
    if vertical:
        return solve(dual.mT, mask.mT, scratch, penalty, constant, offsets, False)
    total = constant if penalty is None else penalty + constant
    dual.copy_(definitions.solve_gram(dual, _in_scene(mask, offsets, dual.shape[-1]), total, offsets))


def project_shots(
    out: Tensor,
    dual: Tensor,
    cube: Tensor,
    image: Tensor | None,
    penalty: Tensor | None,
    constant: float,
    masks: Sequence[Tensor],
    offsets: Offsets,
    vertical: bool,
) -> None:
    total = constant if penalty is None else penalty + constant
    for result, values in zip((out, dual), shots.project(cube, image, masks, total, offsets, vertical), strict=True):
        result.copy_(values)


def scatter(out: Tensor, cube: Tensor, mask: Tensor | None, table: Tensor, height: int) -> None:
    out.copy_(stencil.scatter(cube, mask, table, height, out.shape[1:]))


def gather(out: Tensor, cube: Tensor | None, image: Tensor, base: Tensor | None, table: Tensor, height: int) -> None:
    total = stencil.gather(image, cube, table, height, out.shape[2:]).sum_to_size(out.shape)
    out.copy_(total if base is None else base + total)
