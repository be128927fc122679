"""Φ for a camera with optics, as a matrix whose entries are integrals that are taken numerically."""

import functools
import math
from dataclasses import dataclass, field

import numpy as np
import torch
from scipy.special import ndtr

import cassi_fast as cf
from tests.physics.dense import PRISM, Rig


@functools.cache
def caught(distance, blur, width):
    """The share of a pixel's light that lands in a pixel at this distance."""
    if abs(distance) >= 1 + width / 2 + 3 * blur:
        return 0.0
    middles = (np.arange(400) + 0.5) / 400 - 0.5
    at = distance + middles * width
    if not blur:
        return float(np.maximum(1 - np.abs(at), 0).mean())
    at = (at if width else at[:1])[:, None] + middles
    return float((ndtr((at + 0.5) / blur) - ndtr((at - 0.5) / blur)).mean())


def transfer(outputs, inputs, shift, blur, width):
    """(outputs, inputs) along one axis. The light that is cut off with the Gaussian's tails is made up for."""
    total = sum(caught(pixel - shift % 1, blur, width) for pixel in range(-99, 100))
    rows = [[caught(to - at - shift // 1 - shift % 1, blur, width) for at in range(inputs)] for to in range(outputs)]
    return torch.tensor(rows, dtype=torch.float64) / total


@dataclass(frozen=True)
class RealRig(Rig):
    optics: dict = field(default_factory=dict, hash=False)

    @property
    def whole_detector(self):
        return super().detector

    @property
    def detector(self):
        return self.scene if "cut" in self.optics else self.whole_detector

    def mask(self):
        return Rig(self.offsets, self.axis, self.scene, self.form, self.batch).mask()

    def camera(self, mask):
        return cf.CASSI(mask, offsets=self.offsets, axis=self.axis, sheared=self.sheared, **self.optics)

    @functools.cached_property
    def unmasked(self):
        """(detector pixels, L, scene pixels)."""
        vertical, get = self.axis == "height", self.optics.get
        (rows, columns), (height, width) = (size[::-1] if vertical else size for size in (self.detector, self.scene))
        blurs, widths = np.broadcast_to(get("blur", 0), 2), np.broadcast_to(get("band_width", 0), self.bands)
        blocks = []
        for offset, band_width, gain in zip(self.offsets, widths, get("response", [1] * self.bands), strict=True):
            drop = math.tan(math.radians(get("tilt", 0))) * (offset - max(self.offsets) / 2)
            across = transfer(rows, height, drop, blurs[0], 0)
            along = transfer(columns, width, offset - get("cut", 0), blurs[1], band_width)
            blocks.append(gain * (torch.kron(along, across) if vertical else torch.kron(across, along)))
        return torch.stack(blocks, 1)

    def matrix(self, mask, sheared_cube=False):
        mask = mask.cpu().double().expand(self.batch, self.bands, -1, -1)
        if self.sheared:
            axis = -2 if self.axis == "height" else -1
            bands = zip(mask.unbind(1), self.offsets, strict=True)
            mask = torch.stack([band.narrow(axis, offset, self.scene[axis]) for band, offset in bands], 1)
        return (self.unmasked * mask.flatten(2)[:, None]).flatten(2)


EVERYTHING = {"blur": (0.5, 0.7), "tilt": -9, "band_width": (1.7, 1.6, 1.1, 0, 0.5), "response": (1, 0.5, 2, 0, 3)}
EXACT = {
    "response": RealRig((0, 2, 4), optics={"response": (0.5, 0, 2)}),
    "response, prism": RealRig(PRISM, scene=(2, 7), optics={"response": EVERYTHING["response"]}),
    "cut": RealRig((0, 2, 4), form="sheared", optics={"cut": 1, "response": (1, 2, 3)}),
    "cut, upwards": RealRig((5, 2, 0), "height", (3, 18), "per sample", optics={"cut": 0}),
}
INEXACT = {
    "blur": RealRig((0, 2, 4), scene=(7, 19), optics={"blur": 0.8}),
    "tilt": RealRig((0, 3, 6, 9), scene=(5, 70), form="per band", batch=1, optics={"tilt": 20}),
    "continuous": RealRig((4, 2, 0), "height", (4, 5), "sheared for each sample", optics={"band_width": 2}),
    "blur, tilt and cut": RealRig((0, 2, 4), scene=(6, 17), optics={"blur": 0.6, "tilt": 5, "cut": 4}),
    "cut prism": RealRig(PRISM, scene=(2, 7), optics={"cut": 2}),
    "everything": RealRig(PRISM, scene=(5, 18), form="per band for each sample", optics=EVERYTHING),
    "everything, upwards": RealRig(PRISM[::-1], "height", (6, 5), "per sample", optics=EVERYTHING | {"cut": 3}),
    "smaller than its blur": RealRig((0, 9), scene=(1, 2), optics={"blur": 2, "tilt": 45}),
}
REAL_RIGS = EXACT | INEXACT
