"""The views of a scene, and what a solver needs of them: one data term for each."""

from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from cassi_fast.physics.camera import CASSI, as_seen, flat_field
from cassi_fast.physics.side_camera import SideCamera

from .exposure import usual_peak

Camera = CASSI | SideCamera


class View(NamedTuple):
    """A batch of measurements: frames (B, H, W') through a mask with four axes, or side images (B, C, H, W)."""

    camera: Camera
    y: Tensor
    valid: Tensor  # of the shape of y

    @property
    def shot(self) -> CASSI:
        """The camera of a view that is known to be coded, as a scene's first is."""
        assert isinstance(self.camera, CASSI)
        return self.camera


def tensor_of(camera: Camera) -> Tensor:
    """The mask or the response."""
    tensor = camera.mask if isinstance(camera, CASSI) else camera.response
    assert tensor is not None
    return tensor


def with_tensor(camera: Camera, tensor: Tensor) -> Camera:
    """The same optics with another mask or response."""
    return camera.with_mask(tensor) if isinstance(camera, CASSI) else SideCamera(tensor)


def geometry_of(camera: Camera) -> dict[str, object]:
    """All that `with_tensor` hands on."""
    return {name: value for name, value in vars(camera).items() if not name.startswith("_")}


class Term(NamedTuple):
    """One frame (H, W') or side image (C, H, W) to explain."""

    camera: Camera
    y: Tensor
    gram: Tensor  # ΦΦᵀ, or a diagonal bound on it
    inverse: Tensor  # (ΦΦᵀ + penalty)⁻¹, limited at dim pixels and 0 at those left out

    def excess(self, cube: Tensor) -> Tensor:
        """Φcube − y."""
        return self.camera(cube).sub_(self.y)

    def back_project(self, cube: Tensor, image: Tensor, *, out: Tensor) -> Tensor:
        """cube + Φᵀimage."""
        camera = self.camera
        if isinstance(camera, SideCamera):
            return torch.add(cube, camera.adjoint(image), out=out)
        return camera.back_project(cube[None], image[None], out=out[None])[0]


class Problem(NamedTuple):
    """All the terms of one scene. Several need a ``spare`` cube."""

    terms: Sequence[Term]
    spare: Tensor | None = None

    def back_project(self, cube: Tensor, images: Sequence[Tensor], *, out: Tensor) -> Tensor:
        """cube + Σ Φᵀimage over the terms."""
        for left, (term, image) in enumerate(zip(self.terms, images, strict=True), 1 - len(images)):
            cube = term.back_project(cube, image, out=self.spare if left % 2 and self.spare is not None else out)
        return cube


def terms_of(views: Sequence[View], penalty: float, dim: float) -> list[Term]:
    """For views of one sample. Pixels with less than the share ``dim`` of the largest ΦΦᵀ count for less."""
    # The row sums of |Φ||Φ|ᵀ: ΦΦᵀ itself for one shot with whole offsets, and a safe bound on it for anything else.
    magnitudes = [with_tensor(view.camera, tensor_of(view.camera).abs()) for view in views]
    seen = sum(magnitude.adjoint(torch.ones_like(view.y[0])) for magnitude, view in zip(magnitudes, views, strict=True))
    terms = []
    for magnitude, (camera, y, valid) in zip(magnitudes, views, strict=True):
        gram = magnitude(seen)
        terms.append(Term(camera, y[0], gram, valid[0] / (gram + penalty).clamp_min(_dim_level(gram, dim))))
    return terms


def first_guess(view: View, dim: float) -> Tensor:
    """Each voxel takes the grey level that its detector pixel reports. Unlike Φᵀy, this shows no mask pattern."""
    camera = view.shot
    flat = flat_field(camera)[0]
    return as_seen(camera, view.y[0] / flat.clamp_min(_dim_level(flat, dim)))


def _dim_level(light: Tensor, share: float) -> Tensor:
    return share * usual_peak(light[None])[0]
