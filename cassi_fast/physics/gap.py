"""The data step of generalised alternating projection, ADMM and half-quadratic splitting."""

from collections.abc import Iterable
from numbers import Real

import torch
from torch import Tensor, nn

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


class GAPStep(nn.Module):
    """x = v + Φᵀ (ΦΦᵀ + penalty)⁻¹ (y − Φv), which minimises ‖y − Φx‖² + penalty · ‖x − v‖².

    Without a penalty, x is the cube nearest to v that explains y. Detector pixels that no light reaches contribute 0.
    A camera without ``has_exact_step``, such as one with blur, is refused unless ``gram`` is given.

    ``step`` (2 by default), ``offsets`` and ``axis`` are as in `CASSI`, and describe the dispersion for a mask that is
    a tensor. A `CASSI` brings its own, which any that are given here have to match.

    >>> v, y, mask = torch.rand(4, 8, 32, 32), torch.rand(4, 32, 46), torch.rand(32, 32)
    >>> GAPStep(step=2)(v, y, mask).shape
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
        self, v: Tensor, y: Tensor, mask: Tensor | CASSI, penalty: Tensor | float = 0.0, *, gram: Tensor | None = None
    ) -> Tensor:
        """The projection of ``v``, in its layout and dtype.

        Args:
            v: (B, L, H, W), or sheared (B, L, H, W'). The batch may be left out.
            y: the measurement, (B, H, W').
            mask: a `CASSI`, or a tensor in any of its mask forms. The margins of a sheared mask count only if ``v``
                is sheared too.
            penalty: a number, or a tensor with one value or one for each sample.
            gram: (H, W') or (B, H, W'), to divide by in place of ΦΦᵀ.
        """
        cube = batched(v, "v", 4)
        image = beside(cube, batched(y, "y", 3), "v", "y")
        batch, bands = cube.shape[0], int(cube.shape[1])  # under torch.jit.trace, sizes are tensors
        if image.shape[0] != batch:
            raise ValueError(f"expected y to have a sample for each of v's {batch}, got {tuple(y.shape)}")
        if isinstance(penalty, Tensor):
            penalty = _per_sample(penalty, cube)
        elif not isinstance(penalty, float | Real):
            raise TypeError(f"expected the penalty to be a number or a tensor, got {type(penalty).__name__}")
        detector = image.shape[1:]
        if gram is not None:
            gram = beside(cube, batched(gram, "gram", 3), "v", "gram").to(working_dtype(cube))
            if gram.shape[1:] != detector or gram.shape[0] not in (1, batch):
                raise ValueError(f"expected gram to have y's shape {tuple(image.shape)}, got {tuple(gram.shape)}")

        if isinstance(mask, CASSI):
            self._check_camera(mask, bands, image)
            if mask.optics.spreads or mask.optics.cut is not None:
                x = _by_division(cube, image, mask, penalty, gram)
                return x if v.ndim == 4 else x[0]
            offsets, vertical, mask = mask.offsets, mask.axis == "height", _mask_with_response(mask)
        else:
            check_mask(mask)
            check_mask_bands(mask, bands)
            offsets, vertical = band_offsets(bands, self.step, self.offsets), self._vertical

        scene = grown(detector, -extent(offsets), vertical)
        sheared_cube, sheared_mask = cube.shape[2:] != scene, mask.shape[-2:] != scene
        if sheared_cube or sheared_mask:
            _check_sheared(v, mask, y, offsets, scene)
            if sheared_cube and sheared_mask:
                offsets = (0.0,) * bands  # both are where the detector sees them, margins included

        x = ops.project(cube, image, mask_for(cube, mask, "v"), penalty, gram, offsets, vertical)
        return x if v.ndim == 4 else x[0]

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


def _mask_with_response(camera: CASSI) -> Tensor:
    if camera.optics.response is None:
        return camera.mask
    mask = four_axes(camera.mask).to(working_dtype(camera.mask)).expand(-1, camera.bands, -1, -1)
    return torch.stack([band * gain for band, gain in zip(mask.unbind(1), camera.optics.response, strict=True)], 1)


def _by_division(cube: Tensor, image: Tensor, camera: CASSI, penalty: Tensor | float, gram: Tensor | None) -> Tensor:
    if gram is None and not camera.has_exact_step:
        raise ValueError(
            f"expected a camera whose ΦΦᵀ GAPStep can invert, got one with {camera.optics}, which couples its pixels; "
            "gram=camera.gram_bound() gives a shorter step towards the same cubes"
        )
    v = cube.to(working_dtype(cube))
    if gram is None:
        gram = camera.with_mask(camera.mask.to(v.dtype)).gram()
    return (v + camera.adjoint(divide(image - camera(v), gram + penalty))).to(cube.dtype)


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
