"""Each network under bfloat16 autocast against itself in float32, and LDM-DUN against its peers in bfloat16."""

import functools
import importlib.util
import sys
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from benchmarks.shifts import GATHERS
from benchmarks.suites import Cases
from benchmarks.suites.network import COMPILED, EAGER, Contest, Work, training_step
from benchmarks.timing import OURS, Comparison, compare, is_gpu
from cassi_fast.models.interface import loss_of
from cassi_fast.models.registry import NETWORKS
from cassi_fast.ops import backends
from cassi_fast.ops.fused.native import gains_from_bfloat16
from tests.tools import scene

FLOAT32, OPENVINO = "cassi_fast, float32", "reference, OpenVINO"
EXPORTED = Path(__file__).parents[2] / "build" / "reference.onnx"  # kept, since exporting takes a minute
TOLERANCE = 0.1  # fresh weights amplify rounding; `benchmarks.precision` judges it with trained ones


def against_float32(name: str, *, network: str, training: bool) -> Comparison:
    camera, y, truth, _ = scene(1, 256, 256, torch.device("cpu"))

    def contender(is_narrow: bool) -> Callable[[], Tensor]:
        torch.manual_seed(0)
        model = NETWORKS[network]()
        narrowed = torch.autocast("cpu", torch.bfloat16, is_narrow)
        if training:
            step = training_step(model, narrowed(lambda: loss_of(model)(y, camera, truth)))
        else:
            step = torch.no_grad()(narrowed(lambda: model(y, camera)))
        return lambda: (torch.default_generator.manual_seed(0), step())[1]  # for the diffusion's noise

    target = 1.4 if gains_from_bfloat16(backends.cpu_kernels()) else 1
    runs = {OURS: contender(True), FLOAT32: contender(False)}
    return compare(name, runs, targets={FLOAT32: target}, tolerance=TOLERANCE, seconds=1, min_rounds=3)


def on_openvino(contest: Contest) -> Callable[[], Any]:
    """The reference through ONNX, with bfloat16 as the precision of inference."""
    sys.modules["openvino_telemetry"] = None  # type: ignore[assignment]  # it would report each import to its makers
    import openvino

    forward, reference = contest.forwards[EAGER], contest.models[EAGER]
    assert isinstance(forward, functools.partial)
    reference.shifts, given = GATHERS, (*forward.args, forward.keywords["noise"])
    if not EXPORTED.exists():
        EXPORTED.parent.mkdir(parents=True, exist_ok=True)
        with torch.no_grad():
            torch.onnx.export(
                reference, forward.args, EXPORTED, kwargs=forward.keywords, external_data=False, optimize=False
            )
    settings = {"INFERENCE_PRECISION_HINT": "bf16", "INFERENCE_NUM_THREADS": torch.get_num_threads()}
    request = openvino.Core().compile_model(EXPORTED, "CPU", settings).create_infer_request()
    arrays = [tensor.contiguous().numpy() for tensor in given]
    return lambda: request.infer(arrays, share_inputs=True, share_outputs=True)[0]


def against_peer(name: str, *, peer: str) -> Comparison:
    work = Work(1, 256, 256, 3, (3, 3))
    contest = Contest(work, torch.device("cpu"), compiled=peer == COMPILED, precision=torch.bfloat16)
    runs = {OURS: contest.forwards[OURS], peer: contest.forwards[peer] if peer == COMPILED else on_openvino(contest)}
    return compare(name, runs, targets={peer: 3}, tolerance=TOLERANCE)


def cases(device: torch.device, compiled: bool) -> Cases:
    """On a GPU, the suite `network` has bfloat16."""
    if is_gpu(device):
        return {}
    found: Cases = {
        f"{network} {'training step' if training else 'inference'} in bfloat16": functools.partial(
            against_float32, network=network, training=training
        )
        for training in (False, True)
        for network in NETWORKS
    }
    for peer in [COMPILED] * compiled + [OPENVINO] * bool(importlib.util.find_spec("openvino")):
        found[f"LDM-DUN against the {peer}"] = functools.partial(against_peer, peer=peer)
    return found
