"""Folds the lamp into the camera, so that its cubes are reflectances."""

import logging
from typing import NamedTuple

import numpy as np
import torch
from scipy.linalg import solve_triangular
from scipy.optimize import nnls
from torch import Tensor

from cassi_fast.io.cube import in_nanometres
from cassi_fast.physics.camera import CASSI, flat_field

from .pattern import local_mean
from .searching import CameraMismatch

ROUNDS, STEPS = 2, 4  # of fitting the spectrum, and after each, of evening out the light
EVEN = 15  # pixels across, over which the light's unevenness is averaged
SMOOTH = 0.003  # the weight of the spectrum's curvature. Neighbouring bands print a coarse mask nearly alike
DIM = 0.02  # of the strongest band's response
UNEXPLAINED = 0.75  # of the white frame's detail, beyond which it is not this camera's

log = logging.getLogger(__name__)


class White(NamedTuple):
    """A ``camera`` that takes a cube of ones to the white ``frame``, but for the ``residual``."""

    camera: CASSI
    frame: Tensor
    residual: Tensor

    @property
    def misfit(self) -> float:
        return float(self.residual.norm() / self.frame.norm())


def white_of(y: Tensor, valid: Tensor, camera: CASSI) -> White:
    """From the frame of a white target, which is one spectrum times a smooth shading."""
    camera, weights = camera.replaced(response=None), valid.float()
    around = local_mean(weights).clamp_min(1e-3)

    def detail(image: Tensor) -> Tensor:
        return ((image - local_mean(image * weights) / around) * weights).flatten()

    def seen(image: Tensor, response: Tensor) -> Tensor:
        return local_mean(local_mean((camera.adjoint(image * weights) * response).sum(0), EVEN), EVEN)

    shading, cube = torch.ones(camera.scene_shape), torch.zeros(camera.bands, *camera.scene_shape)
    for _ in range(ROUNDS):
        prints = torch.empty(camera.bands, y.numel())
        for band, plane in enumerate(cube):
            plane.copy_(shading)
            prints[band] = detail(camera(cube))
            plane.zero_()
        response = _spectrum(prints, detail(y))[:, None, None]
        if not response.any():
            raise CameraMismatch("expected the mask's pattern in the white frame, got no trace of it")
        measured = seen(y, response)
        for _ in range(STEPS):  # Richardson and Lucy's iteration
            expected = seen(camera(response * shading), response)
            little = expected.max() / 100
            shading *= (measured.clamp_min(0) + little) / (expected + little)
    gain = camera.shear(shading.expand_as(cube)) if camera.sheared else shading
    camera = camera.replaced(mask=camera.mask * gain * response.max(), response=(response / response.max()).flatten())
    residual = (y - flat_field(camera)[0]) * weights
    if (share := float(detail(residual).norm() / detail(y).norm())) > UNEXPLAINED:
        raise CameraMismatch(
            f"expected a white frame that is the mask's pattern in one spectrum, got one with {share:.0%} of other "
            "detail: it is too noisy or no plain target, or has light beyond the bands"
        )
    _warn_of_dim_bands(camera)
    return White(camera, y, residual)


def _spectrum(prints: Tensor, detail: Tensor) -> Tensor:
    """The non-negative gains with which the bands' ``prints`` add up to the frame's ``detail``."""
    normal, target = (prints @ prints.T).double().numpy(), (prints @ detail).double().numpy()
    curvature, size = np.diff(np.eye(len(normal)), 2, axis=0), normal.diagonal().mean() + 1e-20
    lower = np.linalg.cholesky(normal + size * (SMOOTH * curvature.T @ curvature + 1e-5 * np.eye(len(normal))))
    return torch.from_numpy(nnls(lower.T, solve_triangular(lower, target, lower=True))[0]).float()


def under_lamp(camera: CASSI, lamp: np.ndarray) -> CASSI:
    """With the response times a lamp's: a gain for each band, or rows of a wavelength and the power per nm there."""
    if lamp.ndim == 2 and 2 in lamp.shape and lamp.size > 2:
        lamp = _in_bands(lamp if lamp.shape[1] == 2 else lamp.T, camera)
    if lamp.shape != (camera.bands,) or not np.isfinite(lamp).all() or lamp.max() <= 0:
        raise ValueError(
            f"expected a lamp's spectrum as a finite power for each of {camera.bands} bands, or as rows of a "
            f"wavelength and a power, got an array of shape {lamp.shape}"
        )
    response = lamp.clip(0) * (camera.optics.response or 1)  # a spectrometer's noise goes below zero
    camera = camera.replaced(response=response / response.max())
    _warn_of_dim_bands(camera)
    return camera


def _in_bands(table: np.ndarray, camera: CASSI) -> np.ndarray:
    """Each band gets the light up to half way to its neighbours, so a narrow peak between two of them is not lost."""
    if camera.wavelengths is None or camera.bands < 2:
        raise ValueError("expected a camera with known wavelengths to go with a lamp's spectrum, got none")
    if (np.diff(table[:, 0]) < 0).any() and (np.diff(table[:, 0]) > 0).any():
        raise ValueError("expected a lamp's wavelengths in order in its first column, got numbers that rise and fall")
    table = table[table[:, 0].argsort()]
    known, power, centres = np.array(in_nanometres(table[:, 0])), table[:, 1], np.sort(camera.wavelengths)
    if centres[0] < known[0] - 1 or centres[-1] > known[-1] + 1:
        raise ValueError(
            f"expected a lamp's spectrum that covers the bands from {centres[0]:g} to {centres[-1]:g} nm, "
            f"got {known[0]:g} to {known[-1]:g}"
        )
    extended = np.r_[2 * centres[0] - centres[1], centres, 2 * centres[-1] - centres[-2]]
    edges = (extended[1:] + extended[:-1]) / 2
    grid = np.union1d(known, edges)
    values = np.interp(grid, known, power)
    below = np.r_[0, (np.diff(grid) * (values[1:] + values[:-1]) / 2).cumsum()]
    return np.diff(np.interp(edges, grid, below))[np.argsort(np.argsort(camera.wavelengths))]


def _warn_of_dim_bands(camera: CASSI) -> None:
    if dim := [band for band, gain in enumerate(camera.optics.response or ()) if gain < DIM]:
        names = [f"{camera.wavelengths[band]:g} nm" if camera.wavelengths else f"band {band}" for band in dim]
        log.warning("the lamp gives hardly any light at %s, where cubes are guesswork", ", ".join(names))
