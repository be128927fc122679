"""The model that a recipe asks for: fresh, from a checkpoint, or as a stopped run left it."""

import random
from dataclasses import replace
from typing import Any

import numpy as np
import torch
from torch import nn

from cassi_fast.io.cameras import read_camera
from cassi_fast.models import checkpoints
from cassi_fast.models.config import ModelConfig
from cassi_fast.models.description import Description
from cassi_fast.models.interface import GEOMETRY, Network, config_of, phase_of
from cassi_fast.models.registry import GEOMETRY_KEYWORDS, NETWORKS, build, find_network, keywords_of, takes
from cassi_fast.models.warm_start import WarmStarted
from cassi_fast.training.recipe import Recipe
from cassi_fast.training.scenes import list_cubes, natural_wavelengths


def seed_generators(seed: int, device: torch.device | None = None) -> None:
    """All that a model may draw from, for its first weights, its dropout or its noise."""
    random.seed(seed)
    np.random.seed(seed % 2**32)
    torch.default_generator.manual_seed(seed)
    if device and device.type == "cuda":
        torch.cuda.default_generators[device.index].manual_seed(seed)


def first_model(recipe: Recipe) -> nn.Module:
    network, settings = find_network(recipe.network), dict(recipe.model)
    iterations = settings.pop("warm_start", None) if issubclass(network, Network) else None
    geometry = _camera_geometry(recipe)
    seed_generators(recipe.seed)
    if recipe.start_from:
        model = checkpoints.load(recipe.start_from, into=_own_class(recipe), **settings)
        if iterations not in (None, saved := model.solver.iterations if isinstance(model, WarmStarted) else 0):
            raise ValueError(f"expected a warm_start that agrees with the checkpoint's {saved}, got {iterations}")
    elif issubclass(network, Network):
        model = _fresh_network(network, settings | geometry, recipe)
        model = WarmStarted(model.begin_nearly_linear(), iterations=iterations) if iterations else model
    else:
        bands = {"bands": _geometry(network, recipe).bands} if takes(network, "bands") else {}
        model = build(network, bands | settings | geometry)
    if config_of(model) is None:
        vars(model)[GEOMETRY] = _geometry(network, recipe)
    return model


def resumed_model(recipe: Recipe, state: dict[str, Any]) -> nn.Module:
    """Only the recipe may name a class to import."""
    network = _own_class(recipe)
    seed_generators(recipe.seed)  # for what a constructor draws but does not save
    return Description.from_header(state["model"]).assemble(state["stepper"]["weights"], network)


def _own_class(recipe: Recipe) -> type[nn.Module] | None:
    return None if recipe.network in NETWORKS else find_network(recipe.network)


def _fresh_network(network: type[Network], settings: dict[str, Any], recipe: Recipe) -> Any:
    trial: Any = build(network, settings)
    if phase_of(trial):
        settings = {"phase": 1} | settings
    if trial.config.wavelengths is None:
        settings = settings | {"wavelengths": _wavelengths(trial.config, recipe)}
    seed_generators(recipe.seed)
    return build(network, settings)


def _geometry(network: type[nn.Module], recipe: Recipe) -> ModelConfig:
    """The camera to train a plain module for."""
    given = {name: value for name, value in recipe.model.items() if name in GEOMETRY_KEYWORDS}
    given |= _camera_geometry(recipe)
    if isinstance(bands := keywords_of(network).get("bands"), int) and not given.keys() & {"offsets", "wavelengths"}:
        given.setdefault("bands", bands)
    geometry = ModelConfig.create(scaling="none", **given)
    return replace(geometry, wavelengths=_wavelengths(geometry, recipe))


def _camera_geometry(recipe: Recipe) -> dict[str, Any]:
    if recipe.camera is None:
        return {}
    if given := [*sorted(recipe.model.keys() & GEOMETRY_KEYWORDS), *["masks"] * bool(recipe.masks)]:
        raise ValueError(f"expected either a camera file or {given[0]}, got both")
    settings = read_camera(recipe.camera).settings()
    return {name: value for name, value in settings.items() if name in GEOMETRY_KEYWORDS and value is not None}


def _wavelengths(config: ModelConfig, recipe: Recipe) -> tuple[float, ...] | None:
    return config.wavelengths or (
        natural_wavelengths(list_cubes(recipe.data)[0], config.bands) if recipe.data else None
    )
