"""Networks by name: the package's own, and anyone's as ``module:Class``."""

import importlib
import inspect
import sys
from dataclasses import fields
from pathlib import Path
from typing import Any

from torch import nn

from cassi_fast.models.anycam import AnyCam
from cassi_fast.models.config import ModelConfig
from cassi_fast.models.interface import SETTINGS, Network, check_model
from cassi_fast.models.ldm_dun import LDMDUN
from cassi_fast.models.lrdun import LRDUN
from cassi_fast.models.tep_net import TEPNet

NETWORKS: dict[str, type[Network]] = {
    "ldm-dun": LDMDUN,
    "tep-net": TEPNet,
    "lrdun": LRDUN,
    "anycam": AnyCam,
}
GEOMETRY_KEYWORDS = ("bands", "step", "offsets", "axis", "wavelengths")


def find_network(name: str) -> type[nn.Module]:
    """The class with this name. It imports the module, so the name has to come from the user, never from weights."""
    if name in NETWORKS:
        return NETWORKS[name]
    if ":" not in name:
        raise ValueError(f"expected the network {', '.join(NETWORKS)} or MODULE:CLASS, got {name!r}")
    module, _, path = name.partition(":")
    if module.endswith(".py") or not all(part.isidentifier() for part in f"{module}.{path}".split(".")):
        raise ValueError(f"expected MODULE:CLASS, such as models.my_net:MyNet for models/my_net.py, got {name!r}")
    if module not in sys.modules and (folder := str(Path.cwd())) not in sys.path:
        sys.path.insert(0, folder)  # as `python -m` does, unlike an installed command
    found: Any = importlib.import_module(module)
    for part in path.split("."):
        found = getattr(found, part, None)
    if not (isinstance(found, type) and issubclass(found, nn.Module)):
        raise ValueError(f"expected {path} in {module} to be a subclass of torch.nn.Module, got {found!r}")
    return found


def keywords_of(network: type[nn.Module]) -> dict[str, Any]:
    """The keywords that the constructor names, with their defaults."""
    named = (inspect.Parameter.POSITIONAL_OR_KEYWORD, inspect.Parameter.KEYWORD_ONLY)
    return {parameter.name: parameter.default for parameter in _parameters(network) if parameter.kind in named}


def takes(network: type[nn.Module], keyword: str) -> bool:
    """Only a `Network` is sure to know what to do with the geometry among its ``**keywords``."""
    is_open = any(parameter.kind is parameter.VAR_KEYWORD for parameter in _parameters(network))
    is_meant = keyword not in GEOMETRY_KEYWORDS or issubclass(network, Network)
    return keyword in keywords_of(network) or (is_open and is_meant)


def build(network: type[nn.Module], settings: dict[str, Any]) -> nn.Module:
    """``network(**settings)``, without the geometry that it does not ask for."""
    if issubclass(network, Network) and network in NETWORKS.values():
        check_settings(network.Config, settings)
    keywords = {name: value for name, value in settings.items() if takes(network, name)}
    named = keywords_of(network)
    if unknown := sorted(settings.keys() - keywords.keys() - {*GEOMETRY_KEYWORDS}):
        raise ValueError(f"expected keywords of {network.__name__} ({', '.join(named)}), got {unknown[0]}")
    if missing := [name for name in named if named[name] is inspect.Parameter.empty and name not in keywords]:
        raise ValueError(f"expected --model {missing[0]}=VALUE for {network.__name__}, got none")
    model = network(**keywords)
    check_model(model)
    vars(model)[SETTINGS] = keywords
    return model


def check_settings(config: type[ModelConfig], settings: dict[str, Any]) -> None:
    kinds = {field.name: field.type for field in fields(config)} | {"step": float}
    for name, value in settings.items():
        if name not in kinds:
            raise ValueError(f"expected model settings among {', '.join(kinds)}, got {name}")
        if (kind := kinds[name]) in (int, bool) and type(value) is not kind and not (kind is bool and value in (0, 1)):
            raise ValueError(f"expected {name} to be {'an integer' if kind is int else 'true or false'}, got {value!r}")


def _parameters(network: type[nn.Module]) -> list[inspect.Parameter]:
    if network.__init__ is nn.Module.__init__:  # its signature takes anything, but it does not
        return []
    return list(inspect.signature(network.__init__).parameters.values())[1:]
