"""The method that a command reconstructs with."""

import os
from typing import Any

import torch

import cassi_fast
from cassi_fast.io.geometry import Geometry
from cassi_fast.models.interface import check_model, config_of
from cassi_fast.models.registry import find_network
from cassi_fast.physics.camera import CASSI
from cassi_fast.reconstruction import Reconstructor, Weights
from cassi_fast.solvers.problem import Camera

from .batch import Fatal, log


class Method:
    """Loads the weights once, before the camera is known, since they can tell its ``geometry``."""

    def __init__(
        self,
        weights: Weights | None,
        stages: int | None,
        network: str | None = None,
        keywords: dict[str, Any] | None = None,
        **settings: Any,
    ) -> None:
        self.weights_file = weights if isinstance(weights, str | os.PathLike) else None
        model: Any = weights
        if self.weights_file:
            into = find_network(network) if network else None
            model = cassi_fast.load(self.weights_file, into=into, **{"stages": stages} | (keywords or {}))
        elif network or keywords:
            raise ValueError(f"expected a --weights file to go with {'--network' if network else '--model'}, got none")
        self.geometry = None
        if model is not None:
            check_model(model)
            if (config := config_of(model)) and not config.ANY_CAMERA:
                self.geometry = Geometry(None, None, config.offsets, config.axis, config.wavelengths, "the weights")
        self._settings = {name: value for name, value in settings.items() if value is not None}
        self._settings |= {"weights": model, "stages": stages}
        if self.weights_file:
            self._settings.setdefault("device", "cuda" if torch.cuda.is_available() else "cpu")
        self._reconstructor: Reconstructor | None = None

    def __call__(self, camera: CASSI | list[Camera]) -> Reconstructor:
        if self._reconstructor is None or self._reconstructor.camera != camera:  # modules are equal if they are one
            try:
                self._reconstructor = Reconstructor(camera, **self._settings)
            except ValueError as error:
                raise Fatal(error) from error
            origin = "training-free"
            if self._reconstructor.model is not None:
                is_given = self._settings["weights"] is not None
                origin = f"weights {self.weights_file or 'as given'}" if is_given else "built-in weights"
            log.info("method: %s (%s) on %s", self._reconstructor.method, origin, self._reconstructor.device)
        return self._reconstructor
