"""What a recipe's files become: the series of samples and the validation cases."""

from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import torch
from rich import get_console
from rich.progress import track
from torch import Tensor

from cassi_fast import io
from cassi_fast.io.cameras import read_camera
from cassi_fast.models.config import ModelConfig
from cassi_fast.physics.camera import CASSI
from cassi_fast.reconstruction.checks import scaled_masks
from cassi_fast.reconstruction.runners import Learned
from cassi_fast.training.recipe import Recipe
from cassi_fast.training.samples import Samples, batch_camera
from cassi_fast.training.scenes import (
    Scene,
    digest,
    list_cubes,
    list_photos,
    natural_wavelengths,
    prepare_photo,
    prepare_scene,
)
from cassi_fast.training.synthetic import aperture
from cassi_fast.training.varied.batches import VariedBatches
from cassi_fast.training.varied.scenes import Scenes

RANDOM_VALIDATION_SIZE = (256, 256)


class Data:
    """Reads and checks every file of ``recipe`` for a model with ``config``. Converted cubes are kept in ``folder``."""

    def __init__(self, recipe: Recipe, config: ModelConfig, folder: Path) -> None:
        if recipe.any_camera and not config.ANY_CAMERA:
            raise ValueError("expected a network for any camera, such as anycam, to go with any_camera, got another")
        self._recipe, wavelengths = recipe, config.wavelengths
        self._geometry: dict[str, Any] = {"offsets": config.offsets, "axis": config.axis}
        if recipe.camera:
            config.check(own := read_camera(recipe.camera))
            self._geometry = {"offsets": own.offsets, "axis": own.axis, **vars(own.optics)}
            wavelengths = own.wavelengths or (None if config.ANY_CAMERA else wavelengths)
            rigs = [(recipe.camera, own)]
        else:
            masks = [(path, io.read_mask(path, bands=config.bands)) for path in recipe.masks]
            rigs = [(path, CASSI(mask, sheared=recipe.sheared, **self._geometry)) for path, mask in masks]
        self._rigs = [self._scaled(*rig) for rig in rigs]

        data, validation, textures = map(list_cubes, (recipe.data, recipe.validation, recipe.textures))
        if both := set(validation) & {*data, *textures}:
            raise ValueError(f"expected validation cubes that are not trained on, got {min(both)} for both")
        bands = len(self._geometry["offsets"])
        self.wavelengths = wavelengths or (natural_wavelengths(data[0], bands) if data else None)

        def prepared(paths: Sequence[Path], *, fitted: bool) -> list[Scene]:
            fit = (bands, self.wavelengths) if fitted else (None, None)
            return [prepare_scene(path, folder, recipe.peak, *fit) for path in _tracked(paths)]

        scenes = prepared(data, fitted=recipe.camera is not None or not recipe.any_camera)
        patterns = prepared(textures, fitted=False)
        patterns += [prepare_photo(path, folder) for path in _tracked(list_photos(recipe.photos))]
        self._held_out = prepared(validation, fitted=True)
        for scene in scenes + patterns:
            self._check_size(scene.source, scene.array().shape[1:])
        # What the samples are made of, by which a resumed run notices other files or other values.
        self.digests = {str(scene.source): scene.digest() for scene in patterns + scenes}
        for (path, _), rig in zip(rigs, self._rigs, strict=True):
            self.digests[str(path)] = digest(rig.mask.numpy()) + (repr(self._geometry) if recipe.camera else "")

        self.camera: CASSI | None = None  # unless every sample has its geometry
        self.samples: Samples | VariedBatches
        if recipe.any_camera:
            self.samples = VariedBatches(recipe, Scenes(scenes, patterns), self._rigs)
        else:
            self.camera = batch_camera(self._rigs, recipe.crop, **self._geometry)
            self.samples = Samples(recipe, self.camera, scenes, patterns, self._rigs)

    def validation_cases(self) -> Iterator[tuple[CASSI, Tensor]]:
        """The middle of each validation cube, with the first mask or else a random one that is always the same."""
        return map(self._case, self._held_out)

    def _check_size(self, path: Path, size: Sequence[int]) -> None:
        crop = self._recipe.crop
        if not self._recipe.any_camera and (size[0] < crop[0] or size[1] < crop[1]):
            raise ValueError(
                f"{path}: expected at least the crop's {crop[0]} × {crop[1]} pixels, got {size[0]} × {size[1]}; "
                "choose a smaller --crop"
            )

    def _scaled(self, path: Path, rig: CASSI) -> CASSI:
        """The mask is scaled as `reconstruct` will scale it for the trained model."""
        self._check_size(path, rig.scene_shape)
        return rig.with_mask(scaled_masks(rig, 1, Learned.mask_peaks, rig.mask.device)[0])

    def _case(self, scene: Scene) -> tuple[CASSI, Tensor]:
        cube = scene.array()
        if self._rigs:
            camera = self._rigs[0].with_mask(self._rigs[0].mask)
        else:
            camera = CASSI(aperture(RANDOM_VALIDATION_SIZE, np.random.default_rng(0)), **self._geometry)
        size = tuple(map(min, cube.shape[1:], camera.scene_shape))
        if size != camera.scene_shape:
            camera = CASSI(_middle(camera.window_mask(), size), sheared=False, **self._geometry)
        return camera, torch.from_numpy(_middle(cube, size).astype(np.float32))[None]


def _tracked(paths: Sequence[Path]) -> Iterable[Path]:
    return track(paths, "reading cubes", transient=True, disable=not get_console().is_terminal)


def _middle(array: Any, size: Sequence[int]) -> Any:
    row, column = ((whole - part) // 2 for whole, part in zip(array.shape[-2:], size, strict=True))
    return array[..., row : row + size[0], column : column + size[1]]
