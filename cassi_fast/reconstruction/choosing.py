"""The method that `reconstruct`'s arguments ask for."""

import copy
import dataclasses
import os
from pathlib import Path
from typing import Any

import torch
from torch import nn

from cassi_fast import solvers
from cassi_fast.models.interface import check_model, config_of, phase_of, serves_any_camera, uncompiled
from cassi_fast.models.registry import NETWORKS
from cassi_fast.ops.replay import tensors_of
from cassi_fast.physics.camera import CASSI

from .default import Default
from .inference import Fresh
from .runners import AnyCamera, Learned, Runner, TrainingFree, method_name

Weights = str | os.PathLike[str] | nn.Module

BUILT_IN_WEIGHTS = Path(__file__).parents[1] / "weights" / "anycam.safetensors"
METHODS = (*NETWORKS, *solvers.METHODS)


def choose_runner(
    camera: CASSI,
    method: str | None,
    weights: Weights | None,
    stages: int | None,
    options: dict[str, Any],
    device: torch.device,
    store: Fresh,
) -> Runner:
    if method is not None and method not in METHODS:
        raise ValueError(f"expected one of the methods {', '.join(METHODS)}, got {method!r}")
    if weights is None and stages is not None:
        raise ValueError(f"expected weights to go with stages={stages}, got none")
    if weights is not None and method in solvers.METHODS:
        raise ValueError(f"expected no weights for {method}, which is training-free, but got some")
    if options and (weights is not None or method in NETWORKS):
        raise TypeError(f"expected no options of training-free methods for a network, got {', '.join(options)}")

    if weights is None and not options and method in (None, "anycam"):
        weights = BUILT_IN_WEIGHTS
    if weights is None:
        if method in NETWORKS:
            raise ValueError(f"expected weights for {method}, got none; only those of anycam are built in")
        settings = _settings(method or solvers.DEFAULT_METHOD, options)
        if method is None and "components" not in options:
            shared = {name: getattr(settings, name) for name in ("iterations", "tolerance", "penalty")}
            return Default(TrainingFree(settings), solvers.GAPTV(**shared))
        return TrainingFree(settings)

    model = store.model(weights, stages, device) if isinstance(weights, str | os.PathLike) else weights
    _check_serves(model, method, stages, camera)
    if any(tensor.device != device for tensor in tensors_of(model)):
        model = copy.deepcopy(model).to(device)  # the caller's stays where it is
    if not serves_any_camera(model):
        return Learned(model, camera, store.inference(model))
    runner = AnyCamera(model, store.inference(model))
    return runner if method else Default(runner, solvers.GAPTV())


def _settings(method: str, options: dict[str, Any]) -> solvers.Method:
    known = [field.name for field in dataclasses.fields(solvers.METHODS[method]) if field.repr]
    if unknown := sorted(options.keys() - known):
        raise TypeError(f"expected options of {method} ({', '.join(known)}), got {', '.join(unknown)}")
    return solvers.METHODS[method](**options)


def _check_serves(model: nn.Module, method: str | None, stages: int | None, camera: CASSI) -> None:
    check_model(model)
    if method not in (None, found := method_name(model)):
        raise ValueError(f"expected weights for {method}, got weights for {found}")
    if phase_of(uncompiled(model)) == 1:
        raise ValueError("expected phase-2 weights, got a phase-1 model, which takes its prior from the true cube")
    if config := config_of(model):
        if stages not in (None, own_stages := getattr(config, "stages", stages)):
            raise ValueError(f"expected a model with {stages} stages, got one with {own_stages}")
        config.check(camera)
