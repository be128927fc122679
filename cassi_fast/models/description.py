"""What a checkpoint or a run records of a model besides its weights, and the way back to the model."""

import json
from dataclasses import asdict, dataclass
from typing import Any, Self

import torch
from torch import Tensor, nn

from cassi_fast.models.budget import NoLargerThan
from cassi_fast.models.config import ModelConfig
from cassi_fast.models.interface import GEOMETRY, SETTINGS, Network, check_model, config_of, settings_of, uncompiled
from cassi_fast.models.registry import NETWORKS, build, check_settings, takes
from cassi_fast.models.warm_start import WarmStarted

FORMAT_VERSION = 2
# Version 1 recorded only the iterations of a warm start.
VERSION_1_WARM_START = {
    **{"tolerance": 0.0, "weight": 0.08, "decay": 0.06, "penalty": 0.0, "dim": 0.015, "components": None},
    **{"share": 0.35, "fewest": 8, "momentum": 0.8, "gain": 0.8, "hardest_pull": 90.0, "noise": 0.005},
    **{"noise_patch": 16, "growth": 0.6, "shrinkage": 7e-5, "cycles": [0.132, 0.205, 0.664] * 2},
}

Into = nn.Module | type[nn.Module]


@dataclass(frozen=True)
class Description:
    """Plain values only.

    Attributes:
        network: a name in `NETWORKS`. Any other class, and a model that was changed after it was built, has its
            ``module:Class`` here, which is shown and compared but never imported.
        config: the fields of the model's configuration, or of the geometry that it was trained for.
        settings: the keywords that such a class was built with, as far as they are known.
        warm_start: the solver's settings, if the network is inside a `WarmStarted`.
    """

    network: str
    config: dict[str, Any] | None
    settings: dict[str, Any]
    warm_start: dict[str, Any] | None

    @classmethod
    def of(cls, model: nn.Module) -> Self:
        solver = asdict(model.solver) if isinstance(model, WarmStarted) else None
        model = model.network if type(model) is WarmStarted else model
        config = config_of(model)
        name = next((name for name, network in NETWORKS.items() if _is_as_built(model, network)), None)
        settings = {} if name else {key: value for key, value in settings_of(model).items() if _is_plain(value)}
        name = name or f"{type(model).__module__}:{type(model).__qualname__}"
        return cls(name, *json.loads(json.dumps([config and asdict(config), settings, solver])))

    @classmethod
    def from_header(cls, header: dict[str, Any]) -> Self:
        if header["format_version"] == 1:
            config = dict(header["config"])
            iterations = config.pop("warm_start", 0)
            solver = {"iterations": iterations, **VERSION_1_WARM_START} if iterations else None
            return cls(header["network"], json.loads(json.dumps(config)), {}, solver)
        if header["format_version"] != FORMAT_VERSION:
            raise ValueError(
                f"expected format version {FORMAT_VERSION} or older, got {header['format_version']}; update cassi_fast"
            )
        return cls(str(header["network"]), header["config"], dict(header["settings"]), header["warm_start"])

    def header(self) -> dict[str, Any]:
        return {"format_version": FORMAT_VERSION, **asdict(self)}

    def renamed_from_version_1(self, by_name: dict[str, Any]) -> dict[str, Any]:
        """Then, the warm start was a part of the network."""
        return {f"network.{name}" if self.warm_start else name: value for name, value in by_name.items()}

    def assemble(self, weights: dict[str, Tensor], into: Into | None = None, **settings: Any) -> nn.Module:
        """The model with these weights. ``into`` is the model itself, or its class, which ``settings`` go to."""
        if into is None and self.network not in NETWORKS:
            raise ValueError(
                f"expected a known model ({', '.join(NETWORKS)}), got the weights of {self.network}; "
                "name that class with --network, or pass a model as into="
            )
        with NoLargerThan(weights):
            model = into if isinstance(into, nn.Module) else self._built(into or NETWORKS[self.network], settings)
        if into is not None:
            self._check_fits(uncompiled(model))
        load_weights(model, weights)
        if not isinstance(target := uncompiled(model), Network):
            vars(target)[GEOMETRY] = self._geometry()
            vars(target).setdefault(SETTINGS, self.settings)
        return model

    def _built(self, network: type[nn.Module], settings: dict[str, Any]) -> nn.Module:
        recorded = self.settings
        if self.network in NETWORKS:
            config = self.config or {}
            check_settings(NETWORKS[self.network].Config, config)
            recorded = {name: value for name, value in config.items() if takes(network, name)}
            settings = {name: value for name, value in settings.items() if name not in (*recorded, "step")}
        model = unseeded(network, recorded | settings)
        return WarmStarted(model, **self.warm_start) if self.warm_start and isinstance(model, Network) else model

    def _geometry(self) -> ModelConfig | None:
        return ModelConfig.create(**self.config) if self.config else None

    def _check_fits(self, model: nn.Module) -> None:
        """Weights of the right shapes are not enough: with other code or settings they give other cubes."""
        given, inner = Description.of(model), model.network if type(model) is WarmStarted else model
        saved = NETWORKS[self.network].__qualname__ if self.network in NETWORKS else self.network.partition(":")[2]
        is_heir = saved in (kind.__qualname__ for kind in type(inner).__mro__)
        if not is_heir or (given.network in NETWORKS and given.network != self.network):
            raise ValueError(f"expected a model like the saved {self.network}, got a plain {type(inner).__name__}")
        if given.warm_start != self.warm_start:
            raise ValueError(f"expected a model with the warm start {self.warm_start}, got {given.warm_start}")
        for name, value in (self.config or {}).items() if isinstance(model, Network) else ():
            found = (given.config or {}).get(name)
            if found != value and not (name == "wavelengths" and None in (found, value)):
                raise ValueError(f"expected a model with the saved {name} = {value}, got {found}")


def unseeded(network: type[nn.Module], settings: dict[str, Any]) -> nn.Module:
    """A model whose first weights are going to be discarded, so they should not use up random numbers."""
    with torch.random.fork_rng(devices=[]):
        return build(network, settings)


def load_weights(model: nn.Module, weights: dict[str, Tensor]) -> None:
    check_model(model)
    try:
        uncompiled(model).load_state_dict(weights)
    except RuntimeError as error:
        problem = str(error).splitlines()[-1].strip()[:200]
        raise ValueError(f"expected a model with weights that fit its configuration: {problem}") from error


def _is_as_built(model: Any, network: type[Network]) -> bool:
    """Whether the configuration alone gives ``model`` back: no subclass, and no part replaced or set otherwise."""
    if type(model) is not network:
        return False
    with torch.random.fork_rng(devices=[]):
        fresh = network(**asdict(model.config))
    ours, theirs = (dict(whole.named_modules(remove_duplicate=False)) for whole in (fresh, model))
    same_parts = ours.keys() == theirs.keys() and all(_is_like(ours[name], theirs[name]) for name in ours)
    return same_parts and _shapes(fresh) == _shapes(model)


def _is_like(fresh: nn.Module, part: nn.Module) -> bool:
    settings = {name: value for name, value in vars(fresh).items() if isinstance(value, int | float | str)}
    same = all(
        getattr(part, name) == value for name, value in settings.items() if name[0] != "_" and name != "training"
    )
    return type(part) is type(fresh) and "forward" not in vars(part) and same


def _shapes(model: nn.Module) -> dict[str, torch.Size]:
    return {name: tensor.shape for name, tensor in model.state_dict().items()}


def _is_plain(value: Any) -> bool:
    if isinstance(value, dict):
        return all(isinstance(key, str) and _is_plain(entry) for key, entry in value.items())
    return (
        all(map(_is_plain, value)) if isinstance(value, list | tuple) else isinstance(value, int | float | str | None)
    )
