"""``cassi-fast tune``."""

from collections.abc import Iterator
from typing import Any

import torch

from cassi_fast.models import checkpoints
from cassi_fast.models.interface import config_of, loss_of
from cassi_fast.models.registry import build, find_network
from cassi_fast.ops import backends
from cassi_fast.ops.gpu.tuning import Tuned, tune
from cassi_fast.physics.camera import CASSI
from cassi_fast.physics.dispersion import DEFAULT_BANDS
from cassi_fast.physics.masks import random_mask
from cassi_fast.reconstruction import Reconstructor


def tune_method(
    *,
    method: str | None = None,
    weights: Any = None,
    stages: int | None = None,
    network: str | None = None,
    model: dict[str, Any] | None = None,
    device: str = "cuda",
    precision: str | None = None,
    size: int = 256,
    batch: int = 1,
    training: bool = False,
) -> Iterator[Tuned]:
    """Tunes what `reconstruct` runs with these options on made-up frames, and with ``training`` the gradients too."""
    card = backends.existing_device(device)
    if not backends.is_on_gpu(torch.empty(0, device=card)):
        raise ValueError(f"expected an NVIDIA GPU to tune on, got {card}")
    kind = find_network(network) if network else None
    settings = (model or {}) | ({} if stages is None else {"stages": stages})
    if weights is not None:
        weights = checkpoints.load(weights, into=kind, **settings)
    elif kind is not None:
        weights = build(kind, settings)
    elif settings:
        raise ValueError(f"expected --weights or --network to go with {next(iter(settings))}, got neither")

    mask = random_mask((size, size), generator=torch.Generator().manual_seed(0)).to(card)
    config = None if weights is None else config_of(weights)
    geometry: dict[str, Any] = (
        {"bands": DEFAULT_BANDS} if config is None else {"offsets": config.offsets, "axis": config.axis}
    )
    camera = CASSI(mask, **geometry)
    reconstructor = Reconstructor(camera, method=method, weights=weights, device=card, precision=precision, check=False)
    if training and reconstructor.model is None:
        raise ValueError(f"expected a network to go with --training, got the method {reconstructor.method}")
    truth = torch.linspace(0.1, 0.5, size, device=card).expand(batch, camera.bands, size, size).contiguous()

    def work() -> None:
        reconstructor(y := camera(truth))
        if training and reconstructor.model is not None:
            with reconstructor.autocast():
                loss = loss_of(reconstructor.model.train())(y, camera, truth)
            loss.backward()

    return tune(work)
