"""The GAP projection onto several shots with the same whole offsets, in plain PyTorch.

Only the shots' values at one detector pixel share any light, so ΦΦᵀ has a block of S × S for each pixel. Images are
(B, S, H, W'), the cube is in the scene's layout, and each mask is as in ``definitions``.
"""

from collections.abc import Sequence

import torch
from torch import Tensor

from cassi_fast.ops.physics.definitions import DARK, SINGULAR, adjoint, measure, unsheared

# The kernels have the same two constants.
MOST_FUSED = 16  # shots
PROJECTIONS = 3


def project(
    cube: Tensor,
    image: Tensor | None,
    masks: Sequence[Tensor],
    penalty: Tensor | float,
    offsets: Sequence[float],
    vertical: bool,
) -> tuple[Tensor, Tensor]:
    """v + Φᵀdual, and dual = (ΦΦᵀ + penalty)⁺ (y − Φv). Without an image, v − Φᵀdual and dual = (ΦΦᵀ + penalty)⁺ Φv."""
    if vertical:
        turned = None if image is None else image.mT
        out, dual = project(cube.mT, turned, [mask.mT for mask in masks], penalty, offsets, False)
        return out.mT.contiguous(), dual.mT.contiguous()

    def precise(tensor: Tensor) -> Tensor:
        return (tensor.cpu() if tensor.is_mps else tensor).double()  # Apple GPUs have no float64

    v, masks = precise(cube), [precise(unsheared(mask, offsets, cube.shape[-1])) for mask in masks]
    light = torch.stack([measure(v, mask, offsets, False) for mask in masks], 1)
    penalty = precise(penalty) if isinstance(penalty, Tensor) else penalty
    lower = [[measure(mask, other, offsets, False) for other in masks[: s + 1]] for s, mask in enumerate(masks)]
    for row in lower:
        row[-1] = row[-1] + penalty
    duals = solve_blocks(lower, (light if image is None else precise(image) - light).unbind(1))
    step = sum(adjoint(dual, mask, offsets, False) for dual, mask in zip(duals, masks, strict=True))
    return (v - step if image is None else v + step).to(cube), torch.stack(duals, 1)


def solve_blocks(lower: Sequence[Sequence[Tensor]], rhs: Sequence[Tensor]) -> list[Tensor]:
    """A⁺ rhs at each pixel, from A's lower triangle. It is singular for repeated masks, and wherever few bands fall.

    With a damping δ, Q = δ (A + δ)⁻¹ is nearly 1 on A's null space and nearly 0 elsewhere. So n products with 1 − Q
    remove the part of ``rhs`` that no cube explains. One with 1 + (n + 1) Q restores what they and δ took of the rest.
    """
    diagonal = torch.stack(torch.broadcast_tensors(*(row[-1] for row in lower)))
    damping = (SINGULAR * diagonal.detach().abs().amax(0)).clamp_min(DARK)
    factors, x = _factored([[*row[:-1], row[-1] + damping] for row in lower]), list(rhs)
    for share in [-1] * PROJECTIONS + [PROJECTIONS + 1]:
        x = [value + share * damping * other for value, other in zip(x, _solved(factors, x), strict=True)]
    return [value.masked_fill(own.abs() < DARK, 0) for value, own in zip(_solved(factors, x), diagonal, strict=True)]


def _factored(lower: list[list[Tensor]]) -> list[list[Tensor]]:
    """L D Lᵀ in place, with D on the diagonal. Unlike torch.linalg, this can be exported, and captured on a GPU."""
    for pivot, row in enumerate(lower):
        column = [below[pivot] for below in lower[pivot + 1 :]]
        for below in lower[pivot + 1 :]:
            below[pivot] = below[pivot] / row[pivot]
            for place in range(pivot + 1, len(below)):
                below[place] = below[place] - below[pivot] * column[place - pivot - 1]
    return lower


def _solved(factors: list[list[Tensor]], rhs: list[Tensor]) -> list[Tensor]:
    x = list(rhs)
    for s, row in enumerate(factors):
        for t in range(s):
            x[s] = x[s] - row[t] * x[t]
    for s in reversed(range(len(x))):
        x[s] = x[s] / factors[s][s]
        for t in range(s + 1, len(x)):
            x[s] = x[s] - factors[t][s] * x[t]
    return x
