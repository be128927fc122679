"""The camera: a coded aperture, a disperser and a detector that sums the bands."""

from collections.abc import Iterable
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from cassi_fast.ops import physics as ops
from cassi_fast.ops.fused import eagerly
from cassi_fast.ops.physics.back_projection import back_project
from cassi_fast.ops.physics.definitions import extent, grown, is_whole, working_dtype
from cassi_fast.physics import shearing
from cassi_fast.physics.checks import batched, check_mask, check_mask_bands, check_shearable, four_axes, mask_for
from cassi_fast.physics.dispersion import DEFAULT_BANDS, Axis, band_offsets, finite_numbers, is_vertical, normalised
from cassi_fast.physics.light_path import LightPath
from cassi_fast.physics.optics import Optics
from cassi_fast.physics.sensor import Sensor


class CASSI(nn.Module):
    """The linear map Φ from a cube (B, L, H, W) to its measurement, the sum of the masked and shifted bands.

    Args:
        mask: (H, W), per band (L, H, W), sheared (L, H, W'), or per sample (B, 1 or L, H, ·). A ``Parameter`` is
            learned. Arrays, integers and booleans become float32.
        bands: L. By default it comes from ``offsets``, ``wavelengths`` or the mask, and otherwise is 28.
        step: pixels between neighbouring bands (2 by default). It may be negative or fractional; 0 with a per-band
            mask is a dual disperser.
        offsets: each band's shift in pixels, instead of ``step``. A fractional one shares the light between two pixels.
        axis: the direction of the dispersion.
        sheared: whether a mask with several bands is in the detector's layout. Such a mask has to say.
        wavelengths: the bands' centres in nm.
        blind: true at detector pixels that this mask does not describe. `cassi_fast.reconstruct` leaves them out.
        sensor: where the detector lies in a raw frame, with the dark frame and the bad pixels. With it
            `cassi_fast.reconstruct` takes frames of the sensor's shape as raw.
        blur: the σ of a Gaussian blur between the mask and the detector, in pixels: one number, or one across the
            dispersion and one along it.
        tilt: the dispersion's angle in degrees, about its middle. If it is positive, larger offsets land further down,
            or further right if the axis is the height.
        band_width: over how many pixels the disperser smears a band: one number, or one for each band. For a
            continuous spectrum it is the distance between the bands.
        response: a gain for each band, such as the detector's sensitivity times a lamp's spectrum.
        cut: for a frame that is only as long as the scene: the pixel of the whole frame at which it starts, or True
            for the middle.

    Attributes:
        optics: the last five arguments as an `Optics`, which is false if none has any effect.

    Results have the dtype of the cube or measurement that was passed in; sums are taken in float32 or better.

    >>> camera = CASSI(torch.rand(32, 32), bands=8, step=2)
    >>> camera(torch.rand(4, 8, 32, 32)).shape
    torch.Size([4, 32, 46])
    """

    mask: Tensor
    blind: Tensor | None
    sensor: Sensor | None = None
    optics = Optics()
    _path: LightPath | None = None

    def __init__(
        self,
        mask: Tensor | np.ndarray,
        bands: int | None = None,
        step: float | None = None,
        *,
        offsets: Iterable[float] | None = None,
        axis: Axis = "width",
        sheared: bool | None = None,
        wavelengths: Iterable[float] | None = None,
        blind: Tensor | None = None,
        sensor: Sensor | None = None,
        blur: float | Iterable[float] | None = None,
        tilt: float | None = None,
        band_width: float | Iterable[float] | None = None,
        response: Iterable[float] | None = None,
        cut: bool | int | None = None,
    ) -> None:
        super().__init__()
        if isinstance(mask, np.ndarray):
            mask = torch.from_numpy(mask.astype(np.float32, order="C", casting="same_kind"))
        check_mask(mask)
        self.wavelengths = None if wavelengths is None else finite_numbers(wavelengths, "wavelengths")
        listed = None if offsets is None else normalised(offsets)
        per_band = mask.ndim > 2 and mask.shape[-3] != 1
        if bands is None:
            known = listed or self.wavelengths
            bands = len(known) if known else mask.shape[-3] if per_band or mask.ndim == 3 else DEFAULT_BANDS
        self.offsets = band_offsets(bands, step, listed)
        self.bands = int(bands)
        self.axis = axis
        self.sheared = bool(sheared)
        if sensor is not None:  # a module's attributes are slow to set, and solvers make many cameras
            self.sensor = sensor
        self._vertical = is_vertical(axis)
        self._extent = extent(self.offsets)
        if not (blur is tilt is band_width is response is cut is None):
            optics = Optics.checked(self.offsets, blur, tilt, band_width, response, cut)
            if optics:
                self.optics, self._path = optics, LightPath(optics, self.offsets, self._vertical)

        check_mask_bands(mask, bands)
        if self.wavelengths is not None and len(self.wavelengths) != bands:
            raise ValueError(f"expected one wavelength for each of {bands} bands, got {len(self.wavelengths)}")
        if sheared is None and per_band and self._extent:
            raise ValueError(
                f"expected sheared=True (the detector's layout) or sheared=False (the scene's) with a mask of shape "
                f"{tuple(mask.shape)}, got neither"
            )
        if sheared:
            check_shearable(self.offsets, "a sheared mask")
            if mask.ndim == 2 or mask.shape[-2 if self._vertical else -1] <= self._extent:
                raise ValueError(
                    f"expected a sheared mask with {bands} bands and a {axis} above {self._extent}, "
                    f"got {tuple(mask.shape)}"
                )
        if isinstance(mask, nn.Parameter):
            self.mask = mask
        else:
            self.register_buffer("mask", mask if mask.is_floating_point() else mask.float())
        if blind is not None and not (isinstance(blind, Tensor) and blind.shape == self.detector_shape):
            raise ValueError(
                f"expected blind to be a tensor of the detector's shape {self.detector_shape}, "
                f"got {tuple(blind.shape) if isinstance(blind, Tensor) else type(blind).__name__}"
            )
        self.register_buffer("blind", None if blind is None else blind != 0)

    @property
    def scene_shape(self) -> tuple[int, int]:
        """(H, W)."""
        return grown(self.mask.shape, -self._extent if self.sheared else 0, self._vertical)

    @property
    def detector_shape(self) -> tuple[int, int]:
        """(H, W'), or (H', W) if the dispersion is along the height. A cut frame is (H, W)."""
        if self.optics.cut is not None:
            return self.scene_shape
        return grown(self.mask.shape, 0 if self.sheared else self._extent, self._vertical)

    @property
    def has_exact_step(self) -> bool:
        """Whether `GAPStep` can invert ΦΦᵀ: unless light is spread, or a frame with fractional offsets is cut."""
        return not self.optics.spreads and (self.optics.cut is None or is_whole(self.offsets))

    @eagerly
    def forward(self, x: Tensor) -> Tensor:
        """Φx: (B, L, H, W) becomes (B, H, W'). The batch may be left out."""
        cube = self._checked(x, "a cube", (self.bands, *self.scene_shape))
        if self._path is None:
            y = ops.measure(cube, mask_for(cube, self.mask, "the cube"), self.offsets, self._vertical)
        else:
            y = self._path.measure(cube, mask_for(cube, self.window_mask(), "the cube"), self.detector_shape)
        return y if x.ndim == 4 else y[0]

    @eagerly
    def adjoint(self, y: Tensor) -> Tensor:
        """Φᵀy: (B, H, W') becomes (B, L, H, W). The batch may be left out."""
        image = self._checked(y, "a measurement", self.detector_shape)
        if self._path is None:
            x = ops.adjoint(image, mask_for(image, self.mask, "the measurement"), self.offsets, self._vertical)
        else:
            x = self._path.adjoint(image, mask_for(image, self.window_mask(), "the measurement"))
        return x if y.ndim == 3 else x[0]

    def back_project(self, base: Tensor, image: Tensor, *, out: Tensor) -> Tensor:
        """base + Φᵀimage in one pass, for solvers: nothing is checked, and there are no gradients.

        The operands and the mask are float32, and have a batch. ``out`` is contiguous and apart from ``base``.
        """
        if self._path is None:
            return back_project(base, image, four_axes(self.mask), self.offsets, self._vertical, out=out)
        return self._path.back_project(base, image, self.window_mask(), out=out)

    def gram(self) -> Tensor:
        """The diagonal of ΦΦᵀ in float32 or better: (H, W'), or (B, H, W') for per-sample masks."""
        mask = self.window_mask().to(working_dtype(self.mask))
        cube = mask.expand(-1, self.bands, -1, -1)
        if self._path is None:
            diagonal = ops.measure(cube, mask, self.offsets, self._vertical, 2)
        else:
            diagonal = ops.scatter(cube, mask, self._path.squared, self.detector_shape)
        return diagonal if self.mask.ndim == 4 else diagonal[0]

    def gram_bound(self) -> Tensor:
        """The row sums of |Φ||Φ|ᵀ, in the form of `gram`: a diagonal that is at least ΦΦᵀ, and equal if that is one.

        Where pixels share light, steps that divide by this converge, and those that divide by `gram` overshoot.
        """
        magnitude = self.with_mask(self.mask.abs().to(working_dtype(self.mask)))
        return magnitude(magnitude.adjoint(magnitude.mask.new_ones(*self.mask.shape[:-3], *self.detector_shape)))

    @eagerly
    def shear(self, x: Tensor) -> Tensor:
        """`cassi_fast.shear` with this camera's dispersion."""
        return shearing.shear(x, offsets=self.offsets, axis=self.axis)

    @eagerly
    def unshear(self, x: Tensor) -> Tensor:
        """`cassi_fast.unshear` with this camera's dispersion."""
        return shearing.unshear(x, offsets=self.offsets, axis=self.axis)

    def sheared_mask(self) -> Tensor:
        """The mask in the detector's layout, (B or 1, L, H, W'), with its margins if it was given with them."""
        mask = four_axes(self.mask).expand(-1, self.bands, -1, -1)
        return mask if self.sheared else self.shear(mask)

    def window_mask(self) -> Tensor:
        """The mask in the scene's layout, (B or 1, 1 or L, H, W)."""
        return self.unshear(self.sheared_mask()) if self.sheared else four_axes(self.mask)

    def with_mask(self, mask: Tensor | np.ndarray) -> "CASSI":
        """A camera with this one's dispersion, wavelengths, optics and sensor, and another mask in the same layout."""
        camera = CASSI(mask, offsets=self.offsets, axis=self.axis, sheared=self.sheared, wavelengths=self.wavelengths)
        if self.sensor is not None:
            camera.sensor = self.sensor
        if self._path is not None:
            camera.optics, camera._path = self.optics, self._path
        return camera

    def replaced(self, **changes: Any) -> "CASSI":
        """This camera with other values of any of its arguments. None removes one of its optics."""
        held: dict[str, Any] = {"mask": self.mask, "blind": self.blind, "sensor": self.sensor}
        return CASSI(**self.settings() | held | changes)

    def settings(self) -> dict[str, Any]:
        """The keywords that make this camera from its mask, but for ``blind`` and ``sensor``. They are plain values."""
        geometry = {"offsets": self.offsets, "axis": self.axis, "sheared": self.sheared}
        return geometry | {"wavelengths": self.wavelengths} | vars(self.optics)

    def extra_repr(self) -> str:
        sizes = f"bands={self.bands}, scene={self.scene_shape}, detector={self.detector_shape}, axis={self.axis!r}"
        return f"{sizes}, with {self.optics}" if self.optics else sizes

    def _checked(self, tensor: Tensor, name: str, shape: tuple[int, ...]) -> Tensor:
        result = batched(tensor, name, len(shape) + 1)
        if result.shape[1:] != shape:
            raise ValueError(f"expected {name} of shape {shape}, with or without a batch, got {tuple(tensor.shape)}")
        return result


def flat_field(camera: CASSI) -> Tensor:
    """The measurement of a scene of ones through each mask, in float32 or better: (B or 1, H, W')."""
    ones = camera.mask.new_ones(camera.scene_shape, dtype=working_dtype(camera.mask))
    return camera(ones.expand(len(four_axes(camera.mask)), camera.bands, -1, -1))


def as_seen(camera: CASSI, image: Tensor) -> Tensor:
    """The cube in which each voxel has the mean of ``image`` over the detector pixels that it would light.

    A voxel whose light misses the frame takes the mean of its other bands.
    """
    unmasked = camera.with_mask(torch.ones_like(camera.mask))
    cube = unmasked.adjoint(image)
    if not camera.optics:
        return cube
    caught, tiny = unmasked.adjoint(torch.ones_like(image)), torch.finfo(cube.dtype).tiny
    grey = cube.sum(-3, keepdim=True) / caught.sum(-3, keepdim=True).clamp_min(tiny)
    return torch.where(caught > 0, cube / caught.clamp_min(tiny), grey)
