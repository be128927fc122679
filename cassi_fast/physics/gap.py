"""The data step of generalised alternating projection, ADMM and half-quadratic splitting."""

from collections.abc import Iterable, Sequence
from numbers import Real
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.functional import pad

from cassi_fast.ops import physics as ops
from cassi_fast.ops.fused import eagerly
from cassi_fast.ops.physics.definitions import divide, extent, grown, working_dtype
from cassi_fast.physics.camera import CASSI
from cassi_fast.physics.checks import (
    batched,
    beside,
    check_mask,
    check_mask_bands,
    check_shearable,
    four_axes,
    mask_for,
)
from cassi_fast.physics.dispersion import Axis, band_offsets, is_vertical, normalised

LISTS = (list, tuple, nn.ModuleList)
Mask = Tensor | CASSI
# As the operations take it: the batched image, the mask with four axes, the offsets, and whether they are vertical.
Shot = tuple[Tensor, Tensor, tuple[float, ...], bool]


class GAPStep(nn.Module):
    """x = v + Φᵀ (ΦΦᵀ + penalty)⁻¹ (y − Φv), which minimises ‖y − Φx‖² + penalty · ‖x − v‖².

    Without a penalty, x is the cube nearest to v that explains y. Detector pixels that no light reaches contribute 0.
    A camera without ``has_exact_step``, such as one with blur, is refused unless ``gram`` is given.

    ``step`` (2 by default), ``offsets`` and ``axis`` are as in `CASSI`, and describe the dispersion for a mask that is
    a tensor. A `CASSI` brings its own, which any that are given here have to match.

    >>> v, y, mask = torch.rand(4, 8, 32, 32), torch.rand(4, 32, 46), torch.rand(32, 32)
    >>> GAPStep(step=2)(v, y, mask).shape
    torch.Size([4, 8, 32, 32])
    >>> GAPStep(step=2)(v, [y, y], [mask, 1 - mask]).shape
    torch.Size([4, 8, 32, 32])
    """

    def __init__(
        self, step: float | None = None, *, offsets: Iterable[float] | None = None, axis: Axis | None = None
    ) -> None:
        super().__init__()
        self.step = step
        self.offsets = None if offsets is None else normalised(offsets)
        self.axis = axis
        self._vertical = axis is not None and is_vertical(axis)
        band_offsets(len(self.offsets) if self.offsets else 1, step, self.offsets)  # a bad step is refused here

    @eagerly
    def forward(
        self,
        v: Tensor,
        y: Tensor | Sequence[Tensor],
        mask: Mask | Sequence[Mask],
        penalty: Tensor | float = 0.0,
        *,
        gram: Tensor | None = None,
    ) -> Tensor:
        """The projection of ``v``, in its layout and dtype.

        Args:
            v: (B, L, H, W), or sheared (B, L, H, W'). The batch may be left out.
            y: the measurement, (B, H, W'), or a list of them for several shots with the same whole offsets.
            mask: a `CASSI`, or a tensor in any of its mask forms; or a list with one for each shot. The margins of a
                sheared mask count only if ``v`` is sheared too.
            penalty: a number, or a tensor with one value or one for each sample.
            gram: (H, W') or (B, H, W'), to divide by in place of one shot's ΦΦᵀ.
        """
        cube = batched(v, "v", 4)
        if isinstance(penalty, Tensor):
            penalty = _per_sample(penalty, cube)
        elif not isinstance(penalty, float | Real):
            raise TypeError(f"expected the penalty to be a number or a tensor, got {type(penalty).__name__}")
        if not isinstance(y, LISTS) and not isinstance(mask, LISTS):
            x = self._onto_one(cube, y, mask, penalty, gram)
        elif len(pairs := _paired(y, mask)) == 1:
            x = self._onto_one(cube, *pairs[0], penalty, gram)
        elif gram is None:
            x = _onto_several(cube, [self._shot(cube, *pair) for pair in pairs], penalty)
        else:
            raise ValueError(f"expected gram only with one shot, got it with {len(pairs)}")
        return x if v.ndim == 4 else x[0]

    def _onto_one(self, cube: Tensor, y: Any, mask: Any, penalty: Tensor | float, gram: Tensor | None) -> Tensor:
        if gram is not None:
            image = _checked_image(cube, y)
            gram = beside(cube, batched(gram, "gram", 3), "v", "gram").to(working_dtype(cube))
            if gram.shape[1:] != image.shape[1:] or gram.shape[0] not in (1, image.shape[0]):
                raise ValueError(f"expected gram to have y's shape {tuple(image.shape)}, got {tuple(gram.shape)}")
            if isinstance(mask, CASSI) and mask.optics:
                self._check_camera(mask, int(cube.shape[1]), image)
                v = cube.to(gram.dtype)
                return (v + mask.adjoint(divide(image - mask(v), gram + penalty))).to(cube.dtype)
        image, mask, offsets, vertical = self._shot(cube, y, mask)
        along = -2 if vertical else -1
        if cube.shape[along] == image.shape[along] == mask.shape[along]:
            offsets = (0.0,) * len(offsets)  # both are where the detector sees them, margins included
        return ops.project(cube, image, mask, penalty, gram, offsets, vertical)

    def _shot(self, cube: Tensor, y: Tensor, mask: Mask) -> Shot:
        image, bands = _checked_image(cube, y), int(cube.shape[1])  # under torch.jit.trace, sizes are tensors
        if isinstance(mask, CASSI):
            self._check_camera(mask, bands, image)
            offsets, vertical = mask.offsets, mask.axis == "height"
            image, mask = _without_optics(image, mask) if mask.optics else (image, mask.mask)
        else:
            check_mask(mask)
            check_mask_bands(mask, bands)
            offsets, vertical = band_offsets(bands, self.step, self.offsets), self._vertical
        scene = grown(image.shape, -extent(offsets), vertical)
        if cube.shape[2:] != scene or mask.shape[-2:] != scene:
            _check_sheared(cube, mask, image, offsets, scene)
        return image, mask_for(cube, mask, "v"), offsets, vertical

    def extra_repr(self) -> str:
        given = {"step": self.step, "offsets": self.offsets, "axis": self.axis}
        return ", ".join(f"{name}={value!r}" for name, value in given.items() if value is not None)

    def _check_camera(self, camera: CASSI, bands: int, image: Tensor) -> None:
        if bands != camera.bands:
            raise ValueError(f"expected v to have the camera's {camera.bands} bands, got {bands}")
        if image.shape[1:] != camera.detector_shape:
            raise ValueError(f"expected y of the detector's shape {camera.detector_shape}, got {tuple(image.shape)}")
        explicit = self.step is not None or self.offsets is not None
        if self.axis not in (None, camera.axis) or (
            explicit and band_offsets(bands, self.step, self.offsets) != camera.offsets
        ):
            raise ValueError(
                f"expected a camera with this GAPStep's {self.extra_repr()}, "
                f"got one with offsets {list(camera.offsets)} along the {camera.axis}"
            )


def _paired(frames: Any, masks: Any) -> list[tuple[Tensor, Mask]]:
    counts = [len(part) if isinstance(part, LISTS) else None for part in (frames, masks)]
    if counts[0] != counts[1] or not counts[0]:
        found = " and ".join("no list" if count is None else f"a list of {count}" for count in counts)
        raise ValueError(f"expected lists with a measurement and a mask for each shot, got {found}")
    return list(zip(frames, masks, strict=True))


def _onto_several(cube: Tensor, shots: Sequence[Shot], penalty: Tensor | float) -> Tensor:
    first, _, offsets, vertical = shots[0]
    check_shearable(offsets, "an exact step onto several shots")
    for image, _, *dispersion in shots:
        if dispersion != [offsets, vertical] or image.shape != first.shape:
            raise ValueError(
                "expected shots with the same offsets, axis and size, got others; a step for each in turn takes any"
            )
    masks = [shot[1] for shot in shots]
    if cube.shape[2:] == first.shape[1:]:  # a sheared cube
        masks = [
            mask if mask.shape[2:] == cube.shape[2:] else ops.shear(mask, offsets, vertical)
            for mask in [mask.expand(-1, len(offsets), -1, -1) for mask in masks]
        ]
        offsets = (0.0,) * len(offsets)
    return ops.project_shots(cube, torch.stack([shot[0] for shot in shots], 1), masks, penalty, offsets, vertical)


def _checked_image(cube: Tensor, y: Tensor) -> Tensor:
    image = beside(cube, batched(y, "y", 3), "v", "y")
    if image.shape[0] != cube.shape[0]:
        raise ValueError(f"expected y to have a sample for each of v's {cube.shape[0]}, got {tuple(y.shape)}")
    return image


def _without_optics(image: Tensor, camera: CASSI) -> tuple[Tensor, Tensor]:
    """The whole frame, and a mask that holds the response and is 0 where the light misses a cut frame."""
    if not camera.has_exact_step:
        raise ValueError(
            f"expected a camera whose ΦΦᵀ GAPStep can invert, got one with {camera.optics}, which couples its pixels; "
            "for one shot at a time, gram=camera.gram_bound() gives a shorter step towards the same cubes"
        )
    shape = four_axes(camera.mask).shape[0], *camera.detector_shape
    mask = camera.adjoint(image.new_ones(shape, dtype=working_dtype(image)))
    if (first := camera.optics.cut) is None:
        return image, mask
    margins = first, extent(camera.offsets) - first
    return pad(image, (0, 0, *margins) if camera.axis == "height" else margins), mask


def _check_sheared(v: Tensor, mask: Tensor, y: Tensor, offsets: tuple[float, ...], scene: tuple[int, int]) -> None:
    """Whichever of v and the mask does not have the scene's size has to be properly sheared."""
    detector = y.shape[-2:]
    if min(scene) < 0:
        raise ValueError(f"expected y to be longer than the dispersion of {extent(offsets)}, got {tuple(y.shape)}")
    for name, tensor in (("v", v), ("the mask", mask)):
        if tensor.shape[-2:] != scene and (tensor.shape[-2:] != detector or tensor.ndim == 2):
            raise ValueError(
                f"expected {name} to end in {scene}, or in {(len(offsets), *detector)} if sheared, for y of shape "
                f"{tuple(y.shape)} and a dispersion of {extent(offsets)} pixels, got {tuple(tensor.shape)}"
            )
    check_shearable(offsets, "a sheared cube or mask")


def _per_sample(penalty: Tensor, cube: Tensor) -> Tensor:
    """The penalty as (B or 1, 1, 1)."""
    count = penalty.numel()
    if count != 1 and not count == penalty.shape[0] == cube.shape[0]:
        raise ValueError(
            f"expected a penalty with one value, or one for each of {cube.shape[0]} samples, got {tuple(penalty.shape)}"
        )
    if penalty.ndim == 0 and penalty.is_cpu and not cube.is_cpu:  # PyTorch lets these mix with any device
        penalty = penalty.to(cube.device, non_blocking=True)
    return beside(cube, penalty, "v", "the penalty").to(working_dtype(cube)).reshape(count, 1, 1)
