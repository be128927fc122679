"""Saves and loads models: our own safetensors files, and the checkpoints that the networks' authors released."""

import json
import os
import pickle
from collections.abc import Mapping
from dataclasses import asdict
from pathlib import Path
from typing import Any

import safetensors
import safetensors.torch
import torch
from torch import Tensor, nn

from cassi_fast.io.atomic import atomic_write
from cassi_fast.io.cameras import View, holds_camera, read_views, write_camera
from cassi_fast.models.budget import NoLargerThan
from cassi_fast.models.description import Description, Into, load_weights, unseeded
from cassi_fast.models.interface import Network, check_model, config_of, uncompiled
from cassi_fast.models.registry import GEOMETRY_KEYWORDS, NETWORKS, check_settings

SUFFIX = ".safetensors"


def save(model: nn.Module | list[View] | tuple[View, ...], path: str | os.PathLike[str]) -> None:
    """Write ``model``'s weights and configuration to a .safetensors file. A failed write leaves the old file intact.

    It may be any module with ``forward(y, camera)``. Unless it is one of ours, unchanged, `load` will need ``into=``.
    A `CASSI`, a `SideCamera` or a list of them is written as a camera file.
    """
    if isinstance(model, View | list | tuple):
        return write_camera(path, model, overwrite=True)
    check_model(model)
    if Path(path).suffix.lower() != SUFFIX:
        raise ValueError(f"expected a file name ending in {SUFFIX}, got {os.fspath(path)}")
    model = uncompiled(model)
    state = model.state_dict()
    if others := [name for name, value in state.items() if not isinstance(value, Tensor)]:
        raise TypeError(f"expected a state_dict of tensors, got a {type(state[others[0]]).__name__} as {others[0]}")
    # Copies, since the format refuses tied weights.
    weights = {name: tensor.to("cpu", copy=True).contiguous() for name, tensor in state.items()}
    with atomic_write(path) as partial:
        partial.write_bytes(safetensors.torch.save(weights, {"cassi_fast": json.dumps(Description.of(model).header())}))


def load(path: str | os.PathLike[str], stages: int | None = None, *, into: Into | None = None, **settings: Any) -> Any:
    """The float32 model in a file written by `save`, or in a published checkpoint, on the CPU and ready for inference.

    A camera file gives its camera or its list. Loading never runs code from the file, and imports nothing it names.

    Args:
        stages: needed for published files whose middle stages share weights.
        into: for a network of your own, a model to fill and return, or its class, which is then built with the keywords
            that the file records. The file may also be a bare ``state_dict``.
        settings: keywords of the model's constructor that the file does not record.
    """
    path = Path(path)
    if not path.is_file():
        raise FileNotFoundError(f"{path}: expected a checkpoint file, found {'a folder' if path.is_dir() else 'none'}")
    if into is not None and not (isinstance(into, type) and issubclass(into, nn.Module)):
        check_model(into)
    settings |= {} if stages is None else {"stages": stages}
    if path.suffix.lower() == SUFFIX and holds_camera(path):
        if into is not None or settings:
            raise ValueError(f"{path}: expected a model's file to go with {next(iter(settings), 'into')}, got a camera")
        return read_views(path)
    try:
        header, contents = _read_safetensors(path) if path.suffix.lower() == SUFFIX else (None, read_pickle(path))
        model = _load_ours(header, contents, into, settings) if header else _load_foreign(contents, into, settings)
        _check_agrees(model, settings, is_closed=into is None)
        if not all(weight.isfinite().all() for weight in model.parameters()):
            raise ValueError("expected finite weights, got NaN or inf")
    except ValueError as error:
        raise ValueError(f"{path}: {error}") from error
    return model.eval()


def read_pickle(path: Path) -> Any:
    """What ``torch.save`` wrote, provided that it is only tensors and plain values."""
    with path.open("rb") as stream:
        try:
            return torch.load(stream, map_location="cpu", weights_only=True)
        except pickle.UnpicklingError as error:
            raise ValueError("expected a checkpoint of tensors and plain values, got other contents") from error
        except (RuntimeError, EOFError, OSError, LookupError) as error:
            raise ValueError("expected a checkpoint, got a file that is cut short or of another format") from error


def _read_safetensors(path: Path) -> tuple[str | None, dict[str, Tensor]]:
    try:
        with safetensors.safe_open(path, "pt") as file:
            metadata, names = file.metadata() or {}, file.keys()
            return metadata.get("cassi_fast"), {name: file.get_tensor(name) for name in names}
    except safetensors.SafetensorError as error:
        raise ValueError(f"expected a safetensors file, got one that is cut short or damaged ({error})") from error


def _load_ours(text: str, weights: dict[str, Tensor], into: Into | None, settings: dict[str, Any]) -> nn.Module:
    header = json.loads(text)
    try:
        description = Description.from_header(header)
    except (KeyError, TypeError) as error:
        raise ValueError(f"expected a whole description of the model, got a damaged one ({error})") from error
    weights = description.renamed_from_version_1(weights) if header["format_version"] == 1 else weights
    return description.assemble(weights, into, **{} if into is None else settings)


def _load_foreign(contents: Any, into: Into | None, settings: dict[str, Any]) -> nn.Module:
    for network in NETWORKS.values():
        with NoLargerThan(contents):
            model = network.from_published(contents, **settings)
        if model is not None:
            return model if into is None else Description.of(model).assemble(model.state_dict(), into, **settings)
    if not (isinstance(contents, Mapping) and all(isinstance(value, Tensor) for value in contents.values())):
        raise ValueError("expected a published checkpoint or a state_dict, got a file with other contents")
    if into is None:
        raise ValueError(
            "expected a model saved by cassi_fast, got tensors without a configuration; "
            "name their class with --network, or pass a model as into="
        )
    filled = into if isinstance(into, nn.Module) else unseeded(into, settings)
    load_weights(filled, dict(contents))
    return filled


def _check_agrees(model: nn.Module, settings: dict[str, Any], is_closed: bool) -> None:
    """``is_closed`` says that the model has no keywords besides its configuration."""
    if not settings or (config := config_of(model)) is None:
        return
    if is_closed:
        check_settings(type(config), settings)
    kept = asdict(config) | ({"offsets": None} if "step" in settings else {})
    known = (*kept, "step") if isinstance(model, Network) else GEOMETRY_KEYWORDS
    asked = {name: value for name, value in settings.items() if name in known}
    if asked.get("stages", kept.get("stages")) != kept.get("stages"):
        raise ValueError(f"this checkpoint has {kept['stages']} stages, got stages={asked['stages']}")
    if config.create(**kept | asked) != config:
        raise ValueError(f"expected model settings that agree with the checkpoint's {config}, got {asked}")
