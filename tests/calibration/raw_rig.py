"""A whole rig in NumPy and SciPy, from a scene's reflectance to a sensor's counts. It shares no code with the package.

The spectrum is continuous, the optics work on a grid four times finer than the pixels, and nothing is aligned to those.
"""

from dataclasses import dataclass
from functools import cached_property

import numpy as np
from scipy import ndimage

FINE = 4
BLUE, RED = 450.0, 650.0  # the band-pass filter in front of the lens


@dataclass
class RawRig:
    """Lengths are in pixels and angles in degrees. The field's top left lands at ``corner`` in the bluest light."""

    field: tuple[int, int] = (72, 88)
    sensor: tuple[int, int] = (100, 150)
    corner: tuple[float, float] = (13.4, 41.7)
    extent: float = -26.0  # from the bluest light to the reddest
    cell: float = 1.9
    transmittance: float = 0.5
    turn: float = 0.8
    tilt: float = -0.9
    blur: tuple[float, float] = (0.6, 0.7)
    black: float = 200.0
    seed: int = 0

    def __post_init__(self):
        self.random = random = np.random.default_rng(self.seed)
        self.dark = self.black + 2 * random.normal(size=self.sensor) + 3 * random.normal(size=self.sensor[1])
        draw = random.random(self.sensor)
        self.hot, self.dead = draw < 0.002, draw > 0.999
        self.dark += self.hot * random.uniform(300, 5000, self.sensor)

    @cached_property
    def _grid(self):
        return np.meshgrid(*((np.arange(FINE * size) + 0.5) / FINE for size in self.field), indexing="ij")

    @cached_property
    def aperture(self):
        """The turned mask, which leaks a little, times the lens's vignetting."""
        down, right = (axis - size / 2 for axis, size in zip(self._grid, self.field, strict=True))
        cosine, sine = np.cos(np.radians(self.turn)), np.sin(np.radians(self.turn))
        cells = np.random.default_rng(self.seed + 1).random((1024, 1024)) < self.transmittance
        rows, columns = (
            (at // self.cell).astype(int) for at in (cosine * down - sine * right, cosine * right + sine * down)
        )
        vignetting = 1 - 0.25 * (down**2 + right**2) / (down**2 + right**2).max()
        return ((0.02 + 0.98 * cells[rows, columns]) * vignetting).astype("f4")

    def position(self, wavelength):
        """A prism of glass that follows Cauchy's law."""
        index = lambda nm: (550 / nm) ** 2 + 0.15 * (550 / nm) ** 4  # noqa: E731
        return self.extent * (index(BLUE) - index(np.asarray(wavelength))) / (index(BLUE) - index(RED))

    def place(self, wavelength):
        """The sensor's row and column of the field's top left."""
        along = self.position(wavelength)
        return self.corner[0] + np.tan(np.radians(self.tilt)) * along, self.corner[1] + along

    def lamp(self, wavelength):
        """A white LED, times the sensor's efficiency."""
        led = 0.8 * np.exp(-(((wavelength - 460) / 18) ** 2)) + np.exp(-(((wavelength - 580) / 85) ** 2))
        return led * (1 - ((wavelength - 530) / 260) ** 2)

    def light(self, wavelengths, powers, scene):
        """On the sensor, from ``scene(wavelength)`` on the fine grid."""
        margin = FINE * max(self.field)
        fine = np.zeros([FINE * size + 2 * margin for size in self.sensor], "f4")
        height, width = self.aperture.shape
        for wavelength, power in zip(wavelengths, powers, strict=True):
            coded = self.aperture * scene(wavelength)
            (top, down), (left, right) = (divmod(margin + FINE * at, 1) for at in self.place(wavelength))
            for row, share in ((int(top), 1 - down), (int(top) + 1, down)):
                for column, part in ((int(left), 1 - right), (int(left) + 1, right)):
                    fine[row : row + height, column : column + width] += np.float32(power * share * part) * coded
        near = slice(margin - 8 * FINE, 8 * FINE - margin)
        fine = ndimage.gaussian_filter(fine[near, near], FINE * np.array(self.blur))
        return fine.reshape(len(fine) // FINE, FINE, -1, FINE).mean((1, 3))[8:-8, 8:-8]

    def counts(self, light, frames=None):
        """12 bits, with 4 electrons a count and a read noise of 6."""
        shape = self.sensor if frames is None else (frames, *self.sensor)
        electrons = self.random.poisson(4 * light * ~self.dead, shape) + 6 * self.random.normal(size=shape)
        return (electrons / 4 + self.dark).round().clip(0, 4095).astype("u2")

    def darks(self, frames=8):
        return self.counts(0, frames)

    def line(self, wavelength, width=0, level=2500):
        """Under a laser or a filter of that ``width`` in nm, whose beam is uneven in a way of its own."""
        down, right = (axis / size for axis, size in zip(self._grid, self.field, strict=True))
        beam = np.exp(-0.5 * ((down - self.random.random()) ** 2 + (right - self.random.random()) ** 2))
        wavelengths = wavelength + width * np.linspace(-0.47, 0.47, 17 if width else 1)
        return self.counts(self.light(wavelengths, np.full(len(wavelengths), level / len(wavelengths)), lambda _: beam))

    @cached_property
    def spectrum(self):
        """Wavelengths that lie a third of a pixel apart, and the counts that a white scene gives at each."""
        dense = np.linspace(BLUE, RED, 2001)
        edges = np.interp(np.linspace(0, 1, int(3 * abs(self.extent)) + 1), self.position(dense) / self.extent, dense)
        wavelengths = (edges[1:] + edges[:-1]) / 2
        powers = self.lamp(wavelengths) * np.diff(edges)
        return wavelengths, powers * min(2000 / self.transmittance, 8000) / powers.sum()

    def white(self, frames=4):
        return self.counts(self.light(*self.spectrum, lambda _: 1), frames)

    def capture(self, scene):
        return self.counts(self.light(*self.spectrum, scene))


class Scene:
    """The reflectance on the fine grid at any wavelength, from a cube (L, H, W) that covers the field."""

    def __init__(self, cube, wavelengths):
        self._cube = np.stack([ndimage.zoom(band, FINE, order=1, mode="nearest", grid_mode=True) for band in cube])
        self._wavelengths = wavelengths

    def __call__(self, wavelength):
        below, share = divmod(np.interp(wavelength, self._wavelengths, np.arange(len(self._cube))), 1)
        return (1 - share) * self._cube[int(below)] + share * self._cube[min(int(below) + 1, len(self._cube) - 1)]


def on_pixels(fine, corner, shape):
    """The means of a fine image over pixels whose grid starts at ``corner`` of the field; 0 beyond it."""
    moved = ndimage.affine_transform(
        fine, [1, 1], FINE * np.array(corner), tuple(FINE * size for size in shape), order=1, mode="grid-constant"
    )
    return moved.reshape(shape[0], FINE, -1, FINE).mean((1, 3)).astype("f4")
