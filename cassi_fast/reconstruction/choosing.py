"""The method that `reconstruct`'s arguments ask for."""

import copy
import dataclasses
import os
from typing import Any

import torch
from torch import nn

from cassi_fast import solvers
from cassi_fast.models import checkpoints
from cassi_fast.models.checkpoints import Model
from cassi_fast.physics.camera import CASSI

from .runners import Network, Runner, TrainingFree
from .starter import bands_share_a_pattern, starter_for

Weights = str | os.PathLike[str] | nn.Module

METHODS = (*checkpoints.NETWORKS, *solvers.METHODS)


def choose_runner(
    camera: CASSI,
    method: str | None,
    weights: Weights | None,
    stages: int | None,
    options: dict[str, Any],
    device: torch.device,
) -> Runner:
    if method is not None and method not in METHODS:
        raise ValueError(f"expected one of the methods {', '.join(METHODS)}, got {method!r}")
    if weights is None and stages is not None:
        raise ValueError(f"expected weights to go with stages={stages}, got none")
    if weights is not None and method in solvers.METHODS:
        raise ValueError(f"expected no weights for {method}, which is training-free, but got some")
    if options and (weights is not None or method in checkpoints.NETWORKS):
        raise TypeError(f"expected no options of training-free methods for a network, got {', '.join(options)}")

    if weights is not None:
        return Network(_given_model(weights, method, stages, camera, device), camera)
    wants_starter = method == "ldm-dun" or (method is None and not options and bands_share_a_pattern(camera))
    if wants_starter and (starter := starter_for(camera, device)):
        return starter
    if method in checkpoints.NETWORKS:
        raise ValueError(f"expected weights for {method}, got none, and none that fit this camera are built in")
    return TrainingFree(_settings(method or solvers.DEFAULT_METHOD, options), camera)


def _settings(method: str, options: dict[str, Any]) -> solvers.Method:
    known = [field.name for field in dataclasses.fields(solvers.METHODS[method])]
    if unknown := sorted(options.keys() - known):
        raise TypeError(f"expected options of {method} ({', '.join(known)}), got {', '.join(unknown)}")
    return solvers.METHODS[method](**options)


def _given_model(
    weights: Weights, method: str | None, stages: int | None, camera: CASSI, device: torch.device
) -> Model:
    model: Any = checkpoints.load(weights, stages) if isinstance(weights, str | os.PathLike) else weights
    found = checkpoints.network_name(model)
    if method not in (None, found):
        raise ValueError(f"expected weights for {method}, got weights for {found}")
    if stages not in (None, model.config.stages):
        raise ValueError(f"expected a model with {stages} stages, got one with {model.config.stages}")
    if checkpoints.phase_of(model) == 1:
        raise ValueError("expected phase-2 weights, got a phase-1 model, which takes its prior from the true cube")
    model.config.check(camera)
    if isinstance(weights, nn.Module) and next(model.parameters()).device != device:
        model = copy.deepcopy(model)  # the caller's stays where it is
    return model.to(device)
