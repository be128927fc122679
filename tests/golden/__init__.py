"""LDM-DUN's outputs and gradients as its authors' code computes them in float64, on weights made by a formula.

The numbers come from Zongliang-Wu/LADE-DUN, commit 2d04676. ``layouts.json`` lists the tensors of each kind of
published checkpoint in file order. ``CASE.npz`` holds the output and, in phase 2, the prior. ``CASE.gradients.json``
holds the loss and, for every non-zero gradient, its norm and its product with a fixed random probe.

These weights amplify rounding errors, so they cannot judge TF32 or half precision.
"""

import functools
import json
import math
import zlib
from dataclasses import dataclass
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import torch

from benchmarks.reference import Reference
from benchmarks.shifts import shear
from tests.tools import relative_error

HERE = Path(__file__).parent
LAYOUTS = json.loads((HERE / "layouts.json").read_text())


def uniform(label, shape):
    return torch.from_numpy(np.random.RandomState(zlib.crc32(label.encode())).uniform(-1, 1, tuple(shape)))


def formula(name, shape, salt=""):
    draw = uniform(salt + name, shape)
    for suffix, centre, spread in (("temperature", 3, 1), ("bias", 0, 0.1), ("se.se.3.weight", 0, 8)):
        if name.endswith(suffix):
            return (centre + spread * draw).float()
    return (1 + 0.2 * draw if len(shape) == 1 else 1.6 * draw / math.sqrt(math.prod(shape[1:]))).float()


@functools.cache
def weights(layout):
    """The tensors that the golden values belong to, by published name. Do not change them in place."""
    shapes = LAYOUTS[layout]["tensors"]
    return {name: formula(name, shape) for name, shape in shapes.items() if not name.startswith("diffusion.")}


def checkpoint(layout):
    """A published file's contents. As in a real one, the averaged weights differ from those under "model"."""
    spec, golden = LAYOUTS[layout], weights(layout)
    averaged = {name: t for name, t in golden.items() if spec["phase"] == 1 or not name.startswith("gt_le.")}
    tensors = golden | {name: formula(name, t.shape, "raw") for name, t in averaged.items()}
    tensors |= {name: torch.tensor(values) for name, values in spec["buffers"].items()}
    model = {
        name: tensors[name.replace("diffusion.model.", "net_d.").replace("diffusion.condition.", "net_le_dm.")]
        for name in spec["tensors"]
    }
    ema = {"decay": 0.999, "num_updates": 1000, "shadow_params": [*averaged.values()], "collected_params": None}
    return {"model": model, "ema": ema, "optimizer": {}, "scheduler": {}, "epoch": 1}


@dataclass(frozen=True)
class Case:
    name: str
    variant: str
    stages: int
    phase: int

    def __str__(self):
        return self.name

    @property
    def layout(self):
        return f"{self.variant}-phase{self.phase}"

    def checkpoint(self):
        return checkpoint(self.layout)

    def reference(self, dtype=torch.float32):
        model = Reference(self.variant, self.stages, self.phase)
        model.load_state_dict({name: weights(self.layout)[name] for name in model.state_dict()})
        return model.to(dtype)

    def inputs(self, dtype=torch.float32):
        """``y`` (the plain band sum), ``truth``, ``noise``, ``phi`` (1, L, H, W'), and ``mask`` as a user has it:
        (H, W), or (L, H, W') where ``sheared``."""
        with np.load(HERE / "inputs.npz") as file:
            data = {name: torch.from_numpy(array).to(dtype) for name, array in file.items()}
        sheared = self.variant == "real3"
        mask = data["calibrated" if sheared else "mask"]
        phi = mask[None] if sheared else shear(mask.expand(1, 28, -1, -1), 2)
        return SimpleNamespace(
            y=data["measurement"], truth=data["truth"] / 255, noise=data["noise"], phi=phi, mask=mask, sheared=sheared
        )

    def check_output(self, output):
        self._check("output", output, 1e-3 if self.stages == 9 else 1e-4)

    def check_prior(self, prior):
        self._check("prior", prior, 5e-6)

    def _check(self, name, actual, float32_bound):
        with np.load(HERE / f"{self.name}.npz") as file:
            expected = file[name]
        assert actual.shape == expected.shape
        error = relative_error(actual, expected)
        assert error <= (2e-7 if actual.dtype == torch.float64 else float32_bound), f"the {name} is off by {error:.2g}"

    def check_gradients(self, loss, gradients):
        """``gradients`` maps published names to tensors or None. Nine stages have bounds in float64 only."""
        if loss.dtype == torch.float64:
            check_figures(self.name, loss, gradients, LAYOUTS[self.layout]["tensors"], 2e-7, (1e-6, 0))
        else:
            bounds = None if self.stages == 9 else (1e-3, 1e-5)
            check_figures(self.name, loss, gradients, LAYOUTS[self.layout]["tensors"], 5e-6, bounds)


def check_figures(case, loss, gradients, shapes, loss_bound, bounds):
    """``bounds`` are shares of a gradient's own norm, and of all gradients' norm."""
    golden = json.loads((HERE / f"{case}.gradients.json").read_text())
    assert abs(loss.item() / golden["loss"] - 1) <= loss_bound
    if bounds is None:
        return
    figures = golden["gradients"]
    total = math.hypot(*(norm for norm, _ in figures.values()))
    gradients = {name: g.detach().cpu().double() for name, g in gradients.items() if g is not None}
    assert not figures.keys() - gradients.keys()
    for name, gradient in gradients.items():
        norm, product = figures.get(name, (0, 0))
        bound, probe = bounds[0] * norm + bounds[1] * total, uniform("probe" + name, shapes[name])
        assert abs(gradient.norm() - norm) <= bound, name
        assert abs(gradient.flatten() @ probe.flatten() - product) <= bound, name


CASES = [
    Case("sim3-phase1", "sim3", 3, 1),
    Case("sim3-phase2", "sim3", 3, 2),
    Case("sim5-phase1", "simN", 5, 1),
    Case("sim5-phase2", "simN", 5, 2),
    Case("sim9-phase2", "simN", 9, 2),
    Case("real3-phase2", "real3", 3, 2),
]
