"""The truth for these tests: Φ as an explicit float64 matrix, built one entry at a time."""

import math
from dataclasses import dataclass

import torch

import cassi_fast as cf


@dataclass(frozen=True)
class Rig:
    offsets: tuple[float, ...]
    axis: str = "width"
    scene: tuple[int, int] = (3, 19)
    form: str = "shared"  # of the mask: one of FORMS
    batch: int = 2

    @property
    def bands(self):
        return len(self.offsets)

    @property
    def detector(self):
        (height, width), extent = self.scene, math.ceil(max(self.offsets))
        return (height + extent, width) if self.axis == "height" else (height, width + extent)

    @property
    def sheared(self):
        return "sheared" in self.form

    def mask(self):
        leading = {"shared": (), "per sample": (self.batch, 1)}.get(self.form, (self.bands,))
        if self.form.endswith("for each sample"):
            leading = (self.batch, self.bands)
        return 0.2 + 0.8 * torch.rand(*leading, *(self.detector if self.sheared else self.scene))

    def cube(self, sheared=False):
        return torch.randn(self.batch, self.bands, *(self.detector if sheared else self.scene))

    def image(self):
        return torch.randn(self.batch, *self.detector)

    def camera(self, mask):
        return cf.CASSI(mask, offsets=self.offsets, axis=self.axis, sheared=self.sheared)

    def matrix(self, mask, sheared_cube=False):
        """(B, detector pixels, cube elements), differentiable in the mask."""
        entries, weights = [], []
        height, width = self.detector if sheared_cube else self.scene
        down, right = (1, 0) if self.axis == "height" else (0, 1)
        for band, offset in enumerate(self.offsets):
            whole = math.floor(offset)
            for row in range(height):
                for col in range(width):
                    lands = (row, col) if sheared_cube else (row + down * whole, col + right * whole)
                    source = (lands[0] - down * whole, lands[1] - right * whole)
                    if not self.sheared and not (0 <= source[0] < self.scene[0] and 0 <= source[1] < self.scene[1]):
                        continue
                    for tap, weight in enumerate((1 - offset % 1, offset % 1)):
                        if weight:
                            pixel = (lands[0] + down * tap) * self.detector[1] + lands[1] + right * tap
                            element = (band * height + row) * width + col
                            entries.append((pixel, element, band, *(lands if self.sheared else source)))
                            weights.append(weight)
        pixel, element, band, row, col = torch.tensor(entries).T
        values = mask.cpu().double().expand(self.batch, self.bands, -1, -1)[:, band, row, col]
        matrix = values.new_zeros(self.batch, math.prod(self.detector), self.bands * height * width)
        matrix[:, pixel, element] = values * torch.tensor(weights, dtype=torch.float64)
        return matrix

    def measure(self, x, mask):
        return (self.matrix(mask) @ column(x)).view(self.batch, *self.detector)

    def adjoint(self, y, mask):
        return (self.matrix(mask).mT @ column(y)).view(self.batch, self.bands, *self.scene)

    def gram(self, mask):
        return self.matrix(mask).square().sum(2).view(self.batch, *self.detector)

    def project(self, v, y, mask, penalty=0.0, gram=None):
        matrix = self.matrix(mask, sheared_cube=v.shape[2:] != self.scene)
        normal = matrix @ matrix.mT if gram is None else torch.diag_embed(gram.cpu().double().flatten(-2))
        penalty = torch.as_tensor(penalty, dtype=torch.float64).cpu().reshape(-1, 1, 1)
        inverse = torch.linalg.pinv(normal + penalty * torch.eye(normal.shape[-1]), rtol=1e-12, hermitian=True)
        return (column(v) + matrix.mT @ (inverse @ (column(y) - matrix @ column(v)))).view(v.shape)


FORMS = ("shared", "per band", "per sample", "per band for each sample", "sheared", "sheared for each sample")
PRISM = (0.0, 1.7, 3.2, 4.0, 4.5)
WHOLE = {
    **{form: Rig((0, 2, 4), form=form) for form in FORMS},
    "upwards": Rig((3, 2, 1, 0), "height", (5, 18)),
    "upwards, sheared": Rig((2, 1, 0), "height", (4, 5), "sheared"),
    "irregular, with gaps": Rig((5, 0, 6, 14), scene=(2, 3), form="sheared for each sample"),
    "dual disperser": Rig((0, 0, 0), form="per band"),
    "many bands": Rig(tuple(range(35)), scene=(1, 4), batch=1),
    "one pixel": Rig((0,), scene=(1, 1), batch=1),
}
FRACTIONAL = {
    "prism": Rig(PRISM, scene=(9, 7)),
    "prism, upwards": Rig(PRISM[::-1], "height", (4, 17), "per band for each sample"),
}
RIGS = WHOLE | FRACTIONAL


def column(tensor):
    return tensor.cpu().double().flatten(1)[..., None]


def assert_close(actual, expected, tolerance=1e-5):
    """No element is further off than ``tolerance`` times the largest one."""
    assert actual.shape == expected.shape
    actual, expected = actual.detach().cpu().double(), expected.detach().cpu().double()
    torch.testing.assert_close(actual, expected, rtol=0, atol=tolerance * float(expected.abs().max()))


def compare(ours, truth, inputs, device, tolerance=1e-5):
    """Compares the results, and the gradients of all inputs."""
    on_device = [tensor.detach().to(device).requires_grad_() for tensor in inputs]
    exact = [tensor.double().requires_grad_() for tensor in inputs]
    actual, expected = ours(*on_device), truth(*exact)
    assert_close(actual, expected, tolerance)
    probe = torch.randn(actual.shape).to(actual.dtype)
    gradients = torch.autograd.grad(actual, on_device, probe.to(device))
    for gradient, wanted in zip(gradients, torch.autograd.grad(expected, exact, probe.double()), strict=True):
        assert_close(gradient, wanted, tolerance)
    return actual
