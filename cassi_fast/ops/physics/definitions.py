"""The camera's operations in plain PyTorch: what every kernel has to compute.

Cubes and masks are (B, L, H, ·), where a mask may have 1 for B or L, and detector images are (B, H, ·). Band l moves by
``offsets[l]`` along the last axis, or along the one before it if ``vertical``. A cube or a mask is as long there as the
scene or, if it is sheared, as the detector. At most one of the two is sheared: two sheared ones need no offsets.
"""

import math
from collections.abc import Sequence

import torch
from torch import Tensor
from torch.nn.functional import pad

# The kernels have the same two constants.
# Below this, ΦΦᵀ + penalty counts as zero: dividing by it could overflow float32.
DARK = 1e-30
# Eigenvalues of a tridiagonal ΦΦᵀ below this share of its largest entry count as zero.
SINGULAR = 1e-10


def extent(offsets: Sequence[float]) -> int:
    """How much longer the detector is than the scene."""
    return math.ceil(max(offsets))


def grown(shape: Sequence[int], by: int, vertical: bool) -> tuple[int, int]:
    """The last two sizes of ``shape``, longer along the dispersion."""
    return (shape[-2] + by, shape[-1]) if vertical else (shape[-2], shape[-1] + by)


def is_whole(offsets: Sequence[float]) -> bool:
    return not any([offset % 1 for offset in offsets])  # noqa: C419 (a generator takes twice as long, on every call)


def working_dtype(tensor: Tensor) -> torch.dtype:
    """The precision of sums and divisions."""
    return torch.float64 if tensor.dtype == torch.float64 else torch.float32


def shear(cube: Tensor, offsets: Sequence[float], vertical: bool) -> Tensor:
    if vertical:
        return shear(cube.mT, offsets, False).mT.contiguous()
    return _place(cube, [int(offset) for offset in offsets], extent(offsets))


def unshear(cube: Tensor, offsets: Sequence[float], vertical: bool) -> Tensor:
    if vertical:
        return unshear(cube.mT, offsets, False).mT.contiguous()
    return _windows(cube, [int(offset) for offset in offsets], cube.shape[-1] - extent(offsets))


def roll(cube: Tensor, offsets: Sequence[float], vertical: bool) -> Tensor:
    """Here the offsets may be negative, or longer than the cube."""
    bands = zip(cube.unbind(1), offsets, strict=True)
    return torch.stack([band.roll(int(offset), -2 if vertical else -1) for band, offset in bands], 1)


def measure(cube: Tensor, mask: Tensor, offsets: Sequence[float], vertical: bool, power: int = 1) -> Tensor:
    """Φx. The weights that share a band between two detector pixels are raised to ``power``."""
    if vertical:
        return measure(cube.mT, mask.mT, offsets, False, power).mT.contiguous()
    width = min(cube.shape[-1], mask.shape[-1])
    light = unsheared(cube, offsets, width).to(working_dtype(cube)) * unsheared(mask, offsets, width)
    planes = [_place(light * weights**power, starts, extent(offsets)) for starts, weights in _taps(offsets, light)]
    return sum(planes[1:], planes[0]).sum(1).to(cube.dtype)


def adjoint(image: Tensor, mask: Tensor, offsets: Sequence[float], vertical: bool, power: int = 1) -> Tensor:
    """Φᵀy, with ``power`` as in `measure`."""
    if vertical:
        return adjoint(image.mT, mask.mT, offsets, False, power).mT.contiguous()
    width = image.shape[-1] - extent(offsets)
    y = image.to(working_dtype(image))[:, None]
    cubes = [_windows(y, starts, width) * weights**power for starts, weights in _taps(offsets, y)]
    return (sum(cubes[1:], cubes[0]) * unsheared(mask, offsets, width)).to(image.dtype)


def project(
    cube: Tensor,
    image: Tensor,
    mask: Tensor,
    penalty: Tensor | float,
    gram: Tensor | None,
    offsets: Sequence[float],
    vertical: bool,
) -> Tensor:
    """v + Φᵀ (ΦΦᵀ + penalty)⁺ (y − Φv). A tensor penalty is (B or 1, 1, 1); a diagonal ``gram`` replaces ΦΦᵀ."""
    if vertical:
        turned = None if gram is None else gram.mT
        return project(cube.mT, image.mT, mask.mT, penalty, turned, offsets, False).mT.contiguous()
    v = cube.to(working_dtype(cube))
    mask = unsheared(mask, offsets, image.shape[-1] - extent(offsets)).to(v.dtype)
    residual = image - measure(v, mask, offsets, False)
    if gram is not None:
        dual = divide(residual, gram + penalty)
    elif is_whole(offsets):
        dual = divide(residual, measure(mask, mask, offsets, False) + penalty)
    else:
        dual = solve_gram(residual, mask, penalty, offsets)
    correction = adjoint(dual, mask, offsets, False)
    if correction.shape[-1] != v.shape[-1]:
        correction = shear(correction, offsets, False)
    return (v + correction).to(cube.dtype)


def divide(numerator: Tensor, denominator: Tensor) -> Tensor:
    """The quotient, with 0 and no gradient where no light arrives."""
    dark = denominator.abs() < DARK
    return numerator.masked_fill(dark, 0) / denominator.masked_fill(dark, 1)


def _taps(offsets: Sequence[float], like: Tensor) -> list[tuple[list[int], Tensor | float]]:
    """For each of the one or two detector pixels that a scene pixel lights: every band's shift and weight."""
    floors = [math.floor(offset) for offset in offsets]
    if is_whole(offsets):
        return [(floors, 1.0)]
    # Filled on the device, since a CUDA graph cannot capture a copy from the host.
    fractions = torch.stack([like.new_full((1, 1), offset % 1) for offset in offsets])
    return [(floors, 1 - fractions), ([math.ceil(offset) for offset in offsets], fractions)]


def _place(cube: Tensor, starts: list[int], margin: int) -> Tensor:
    bands = cube.expand(-1, len(starts), -1, -1).unbind(1)
    return torch.stack([pad(band, (start, margin - start)) for band, start in zip(bands, starts, strict=True)], 1)


def _windows(cube: Tensor, starts: list[int], width: int) -> Tensor:
    bands = cube.expand(-1, len(starts), -1, -1).unbind(1)
    return torch.stack([band[..., start : start + width] for band, start in zip(bands, starts, strict=True)], 1)


def unsheared(cube: Tensor, offsets: Sequence[float], width: int) -> Tensor:
    return cube if cube.shape[-1] == width else unshear(cube, offsets, False)


def solve_gram(residual: Tensor, mask: Tensor, penalty: Tensor | float, offsets: Sequence[float]) -> Tensor:
    """A⁺ residual for the tridiagonal A = ΦΦᵀ + penalty of fractional offsets, which binary masks make singular.

    (A + δ)⁻¹ A (A + δ)⁻¹ tends to A⁺ as δ → 0 and has no vanishing pivot. Unlike dropping the rows of vanishing
    pivots, it also gives the least-squares answer for a noisy measurement that the camera cannot produce.
    """
    device = torch.device("cpu") if residual.is_mps else residual.device  # Apple GPUs have no float64
    rhs, mask = residual.to(device).double(), mask.to(device).double()
    (starts, near), (_, far) = _taps(offsets, mask)
    beside = _place(mask * mask * near * far, starts, extent(offsets)).sum(1)
    diagonal = measure(mask, mask, offsets, False, power=2)
    diagonal = diagonal + (penalty.to(device) if isinstance(penalty, Tensor) else penalty)
    damping = (SINGULAR * diagonal.detach().abs().amax(-1, keepdim=True)).clamp_min(DARK)
    once = _solve_tridiagonal(diagonal + damping, beside, rhs)
    dual = once - damping * _solve_tridiagonal(diagonal + damping, beside, once)
    return dual.masked_fill(diagonal.abs() < DARK, 0).to(residual.dtype).to(residual.device)


def _solve_tridiagonal(diagonal: Tensor, beside: Tensor, rhs: Tensor) -> Tensor:
    """Cyclic reduction. ``beside[j]`` couples unknowns j and j + 1, and its last entry is 0."""
    length = rhs.shape[-1]
    if length <= 1:
        return rhs / diagonal
    if length % 2:
        diagonal, beside, rhs = pad(diagonal, (0, 1), value=1.0), pad(beside, (0, 1)), pad(rhs, (0, 1))
    pivot, left, right = diagonal[..., 1::2], beside[..., ::2], beside[..., 1::2]
    alone = rhs[..., 1::2] / pivot
    even = _solve_tridiagonal(
        diagonal[..., ::2] - left * left / pivot - pad((right * right / pivot)[..., :-1], (1, 0)),
        -left * right / pivot,
        rhs[..., ::2] - left * alone - pad((right * alone)[..., :-1], (1, 0)),
    )
    odd = alone - (left * even + right * pad(even[..., 1:], (0, 1))) / pivot
    return torch.stack([even, odd], -1).flatten(-2)[..., :length]
