"""What every model records about the camera that it is made for."""

from dataclasses import dataclass, fields
from typing import Any, ClassVar, Literal, Self, get_args, get_origin

import torch
from torch import Tensor

from cassi_fast.physics.camera import CASSI
from cassi_fast.physics.dispersion import DEFAULT_BANDS, Axis, band_offsets, finite_numbers, normalised

Scaling = Literal["mean", "peak", "none"]
WAVELENGTH_TOLERANCE = 1.0  # nm; published lists for one camera differ by rounding
LARGEST_SETTING = 10_000  # of bands, stages, channels and the like


@dataclass(frozen=True, kw_only=True)
class ModelConfig:
    """The geometry, and how the band sum Y is scaled: by 2 / L ("mean"), to a maximum of `PEAK` ("peak"), or not."""

    PEAK: ClassVar[float] = 0.9
    ANY_CAMERA: ClassVar[bool] = False  # whether it serves other geometries too

    bands: int
    offsets: tuple[float, ...]
    axis: Axis = "width"
    wavelengths: tuple[float, ...] | None = None
    scaling: Scaling = "mean"

    @classmethod
    def create(
        cls,
        *,
        bands: int | None = None,
        step: float | None = None,
        offsets: Any = None,
        wavelengths: Any = None,
        **settings: Any,
    ) -> Self:
        """Takes the geometry as `CASSI` does."""
        for name, value in {"bands": bands, **settings}.items():
            if isinstance(value, int) and value > LARGEST_SETTING:
                raise ValueError(f"expected {name} to be at most {LARGEST_SETTING}, got {value}")
        offsets = None if offsets is None else normalised(offsets)
        wavelengths = None if wavelengths is None else finite_numbers(wavelengths, "wavelengths")
        if bands is None:
            bands = len(offsets or wavelengths or range(DEFAULT_BANDS))
        return cls(bands=bands, offsets=band_offsets(bands, step, offsets), wavelengths=wavelengths, **settings)

    def __post_init__(self) -> None:
        for field in fields(self):
            value = getattr(self, field.name)
            if get_origin(field.type) is Literal and value not in get_args(field.type):
                raise ValueError(f"expected {field.name} to be one of {get_args(field.type)}, got {value!r}")
        if self.wavelengths is not None and len(self.wavelengths) != self.bands:
            raise ValueError(f"expected one wavelength for each of {self.bands} bands, got {len(self.wavelengths)}")

    def _require_counts(self, *names: str) -> None:
        for name in names:
            if not isinstance(value := getattr(self, name), int) or value < 1:
                raise ValueError(f"expected {name} to be a positive integer, got {value!r}")

    def check(self, camera: CASSI) -> None:
        """Raise unless ``camera`` has this geometry. Wavelengths count where both sides know theirs."""
        if not isinstance(camera, CASSI):
            raise TypeError(f"expected a CASSI camera, got {type(camera).__name__}")
        if self.ANY_CAMERA:
            return
        if (camera.offsets, camera.axis) != (self.offsets, self.axis):
            raise ValueError(
                f"the model is made for {_geometry(self.offsets, self.axis)}, "
                f"but the camera has {_geometry(camera.offsets, camera.axis)}"
            )
        for ours, theirs in zip(self.wavelengths or (), camera.wavelengths or (), strict=False):
            if abs(ours - theirs) > WAVELENGTH_TOLERANCE:
                raise ValueError(f"the model is made for a band at {ours:g} nm, where the camera has {theirs:g} nm")

    def gain(self, y: Tensor) -> Tensor | float:
        """What a batch of band sums (B, H, W') is multiplied by: a number, or (B, 1, 1)."""
        if self.scaling == "peak":
            return self.PEAK / (torch.amax(y, (1, 2), keepdim=True) + 1e-7)
        return 2 / self.bands if self.scaling == "mean" else 1.0


def _geometry(offsets: tuple[float, ...], axis: str) -> str:
    listed = ", ".join(f"{offset:g}" for offset in offsets)
    return f"{len(offsets)} bands at offsets [{listed}] along the {axis}"
