"""The sensor that a camera's detector is a window of."""

from dataclasses import dataclass, field

import torch
from torch import Tensor
from torch.nn.functional import pad


@dataclass(frozen=True, eq=False)
class Sensor:
    """What turns a raw frame into a measurement.

    Attributes:
        shape: the rows and columns of a raw frame.
        origin: the raw frame's row and column at which the detector starts. It may reach beyond the sensor.
        dark: the raw frame without light.
        bad: true at the raw pixels to leave out.
    """

    shape: tuple[int, int]
    origin: tuple[int, int] = (0, 0)
    dark: Tensor | None = field(default=None, repr=False)
    bad: Tensor | None = field(default=None, repr=False)

    def __post_init__(self) -> None:
        for name in ("shape", "origin"):
            pair = tuple(getattr(self, name))
            if len(pair) != 2 or not all(isinstance(number, int) for number in pair):
                raise ValueError(f"expected the sensor's {name} to be two whole numbers, got {pair}")
            object.__setattr__(self, name, pair)
        for name, dtype in (("dark", torch.float32), ("bad", torch.bool)):
            if (image := getattr(self, name)) is not None:
                if tuple(image.shape) != self.shape:
                    raise ValueError(f"expected {name} in the sensor's shape {self.shape}, got {tuple(image.shape)}")
                object.__setattr__(self, name, torch.as_tensor(image, dtype=dtype))

    def cleaned(self, raw: Tensor) -> tuple[Tensor, Tensor]:
        """Raw frames less the dark one and 0 at the bad pixels, and the map of the others."""
        light = raw if self.dark is None else raw - self.dark.to(raw.device)
        valid = raw.new_ones(self.shape, dtype=torch.bool) if self.bad is None else ~self.bad.to(raw.device)
        return light.masked_fill(~valid, 0), valid

    def window(self, images: Tensor, detector: tuple[int, int]) -> Tensor:
        """The detector's part of images of the sensor's shape, with 0 or false beyond the sensor."""
        (top, left), (height, width) = self.origin, self.shape
        return pad(images, (-left, left + detector[1] - width, -top, top + detector[0] - height))
