"""Reads the files that LRDUN's authors released. They hold tensors and no configuration."""

import hashlib
import re
from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor

from cassi_fast.models.config import Scaling
from cassi_fast.models.description import unseeded
from cassi_fast.models.registry import GEOMETRY_KEYWORDS

from .network import LRDUN

# The files for simulated and for real frames have one layout, so only their weights tell them apart.
KNOWN: dict[str, Scaling] = {
    "2128184a0a98c1bbacbb4b5189ee9432": "none",
    "4d265a6a04662fc2ddcc9f340f3d944d": "peak",
}
LARGEST_KNOWN = 10**6  # weights

_START = {
    "mix": "init_x",
    "local": "init_A.net.0",
    "project": "init_A.net.2",
    "hidden": "init_E.conv.0",
    "to_spectra": "init_E.conv.2",
}
_SPECTRAL_PRIOR = {"norm": "net.0", "expand": "net.1", "local": "net.3", "project": "net.5"}
_ATTENTION = {
    "norm": "norm",
    "to_weights": "fn.to_a.0",
    "window": "fn.to_a.1",
    "to_values": "fn.to_v",
    "project": "fn.to_out",
}
_FEED_FORWARD = {"norm": "norm", "expand": "fn.net.0", "local": "fn.net.2", "project": "fn.net.4"}
_BLOCK = {"WSA": _ATTENTION, "FFN_1": _FEED_FORWARD, "SWSA": _ATTENTION, "FFN_2": _FEED_FORWARD}
_SPATIAL_PRIOR = {
    "embedding": "embedding",
    "first_down": "downsample1",
    "second_down": "downsample2",
    "first_up.grow": "upsample2",
    "first_up.fusion": "fusion2",
    "second_up.grow": "upsample1",
    "second_up.fusion": "fusion1",
    "mapping": "out",
    **{
        f"blocks.{i}.{j}.{ours}": f"{block}.{part}.{theirs}"
        for i, block in enumerate(("down1", "down2", "bottleneck", "up2", "up1"))
        for j, (part, layers) in enumerate(_BLOCK.items())
        for ours, theirs in layers.items()
    },
}
_RATES = {"spectral_rate": "eta_Es", "spatial_rate": "eta_As"}


def published_names(model: LRDUN) -> dict[str, str]:
    """For each of ``model``'s parameters, its name in the published files. There, all stages' rates share a vector."""
    layers = {f"start.{ours}": theirs for ours, theirs in _START.items()}
    for i in range(model.config.stages):
        layers |= {f"stages.{i}.spectral_prior.{a}": f"proxy_net_Es.{i}.{b}" for a, b in _SPECTRAL_PRIOR.items()}
        layers |= {f"stages.{i}.spatial_prior.{a}": f"proxy_net_As.{i}.{b}" for a, b in _SPATIAL_PRIOR.items()}

    def translate(name: str) -> str:
        if name.endswith("_rate"):
            return _RATES[name.rpartition(".")[2]]
        return f"{layers[re.sub(r'([.]weight|[._]bias)$', '', name)]}.{'bias' if name.endswith('bias') else 'weight'}"

    return {name: translate(name) for name, _ in model.named_parameters()}


def fingerprint(tensors: Mapping[str, Tensor]) -> str:
    """Of the weights that are used, whatever the file's name, order or metadata."""
    used = [
        tensors[name].detach().flatten().float().cpu() for name in sorted(tensors) if not name.startswith("para_nets.")
    ]
    return hashlib.sha256(torch.cat(used).numpy().astype("<f4").tobytes()).hexdigest()[:32]


def _fitted(tensor: Tensor, name: str, shape: torch.Size) -> Tensor:
    tensor = tensor[int(name.split(".")[1])] if name.endswith("_rate") else tensor
    if tensor.squeeze().shape != tuple(size for size in shape if size != 1):
        raise ValueError(f"expected a published LRDUN checkpoint, got one with {tuple(tensor.shape)} for {name}")
    return tensor.reshape(shape)


def from_published(tensors: Mapping[str, Tensor], **settings: Any) -> LRDUN:
    """The model in a published file. ``settings`` give what its shapes do not: the scaling, rank and dispersion."""
    try:
        known = sum(map(Tensor.numel, tensors.values())) < LARGEST_KNOWN and KNOWN.get(fingerprint(tensors))
        if not (scaling := known or settings.get("scaling")):
            raise ValueError(
                "LRDUN's files do not say how their frames are scaled, and this is not one that we know: pass "
                'scaling="none" to cf.load (--scaling none) if it was trained on simulated frames, or "peak" if for '
                "real ones"
            )
        width, bands = tensors["init_A.net.2.weight"].shape[:2]
        found = {"stages": len(tensors["eta_As"]), "bands": bands, "width": width, "scaling": scaling}
        fixed = found | ({"rank": LRDUN.Config.rank} if known else {})
        given = {name: settings[name] for name in (*GEOMETRY_KEYWORDS, "rank", "spectral_step") if name in settings}
        model = unseeded(LRDUN, {"spectral_step": "sum"} | given | fixed)
        assert isinstance(model, LRDUN)
        names, weights = published_names(model), model.state_dict()
        if unused := [name for name in tensors.keys() - names.values() if not name.startswith("para_nets.")]:
            raise ValueError(f"expected a published LRDUN checkpoint, got one that also has {min(unused)}")
        model.load_state_dict({ours: _fitted(tensors[name], ours, weights[ours].shape) for ours, name in names.items()})
    except KeyError as error:
        raise ValueError(f"expected a published LRDUN checkpoint, got one without {error}") from error
    except (TypeError, AttributeError, IndexError) as error:
        raise ValueError("expected a published LRDUN checkpoint, got one with other contents or shapes") from error
    return model.eval()
