"""Saves and loads models: our own safetensors files, and the checkpoints that LDM-DUN's authors released."""

import json
import os
import pickle
from dataclasses import asdict
from pathlib import Path
from typing import Any

import safetensors
import safetensors.torch
import torch
from torch import Tensor

from cassi_fast.io.atomic import atomic_write
from cassi_fast.models.ldm_dun import LDMDUN
from cassi_fast.models.ldm_dun.published import from_published
from cassi_fast.models.tep_net import TEPNet

FORMAT_VERSION = 1
Model = LDMDUN | TEPNet
NETWORKS: dict[str, type[Model]] = {"ldm-dun": LDMDUN, "tep-net": TEPNet}
SUFFIX = ".safetensors"


def network_name(model: Model) -> str:
    for name, network in NETWORKS.items():
        if isinstance(model, network):
            return name
    raise TypeError(f"expected the model to be an LDMDUN or a TEPNet, got {type(model).__name__}")


def phase_of(model: Model) -> int:
    """1 while an LDM-DUN learns its prior from the true cube. A model with one phase has only the last, 2."""
    return model.config.phase if isinstance(model, LDMDUN) and model.config.prior != "none" else 2


def assemble(network: str, config: dict[str, Any], weights: dict[str, Tensor]) -> Model:
    """The model with this configuration and these weights."""
    with torch.random.fork_rng(devices=[]):  # its first weights are discarded, so they should not use up random numbers
        model = NETWORKS[network](**config)
    model.load_state_dict(weights)
    return model


def save(model: Model, path: str | os.PathLike[str]) -> None:
    """Write ``model``'s weights and configuration to a .safetensors file. A failed write leaves the old file intact."""
    header = {"format_version": FORMAT_VERSION, "network": network_name(model), "config": asdict(model.config)}
    if Path(path).suffix.lower() != SUFFIX:
        raise ValueError(f"expected a file name ending in {SUFFIX}, got {os.fspath(path)}")
    weights = {name: tensor.contiguous() for name, tensor in model.state_dict().items()}
    with atomic_write(path) as partial:
        partial.write_bytes(safetensors.torch.save(weights, {"cassi_fast": json.dumps(header)}))


def load(path: str | os.PathLike[str], stages: int | None = None) -> Model:
    """The float32 model in a file written by `save`, or in a published checkpoint, on the CPU and ready for inference.

    ``stages`` is needed for published files whose middle stages share weights. Loading never runs code from the file.
    """
    path = Path(path)
    if not path.is_file():
        raise FileNotFoundError(f"{path}: expected a checkpoint file, found {'a folder' if path.is_dir() else 'none'}")
    try:
        ours = path.suffix.lower() == SUFFIX
        model = _load_ours(path, stages) if ours else from_published(read_pickle(path), stages)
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


def _load_ours(path: Path, stages: int | None) -> Model:
    try:
        with safetensors.safe_open(path, "pt") as file:
            metadata, names = file.metadata() or {}, file.keys()
            weights = {name: file.get_tensor(name) for name in names}
    except safetensors.SafetensorError as error:
        raise ValueError(f"expected a safetensors file, got one that is cut short or damaged ({error})") from error
    if "cassi_fast" not in metadata:
        raise ValueError("expected a model saved by cassi_fast, got tensors without a configuration")
    header = json.loads(metadata["cassi_fast"])
    try:
        if header["format_version"] != FORMAT_VERSION:
            raise ValueError(
                f"expected format version {FORMAT_VERSION}, got {header['format_version']}; update cassi_fast"
            )
        if stages not in (None, header["config"]["stages"]):
            raise ValueError(f"this checkpoint has {header['config']['stages']} stages, got stages={stages}")
        return assemble(header["network"], header["config"], weights)
    except (KeyError, TypeError, RuntimeError) as error:
        problem = str(error).splitlines()[-1].strip()[:200]
        raise ValueError(f"expected a known model with weights that fit its configuration: {problem}") from error
