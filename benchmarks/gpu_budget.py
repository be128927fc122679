"""``python -m benchmarks.gpu_budget`` counts LDM-DUN's launches, memory traffic and saved activations without a GPU.

The counts come from the Triton launches and PyTorch calls that the code really makes, scratch memory included.
"""

import argparse
from collections import Counter
from collections.abc import Callable
from typing import NamedTuple

import torch
from rich.console import Console
from rich.table import Table
from torch import Tensor, nn

from benchmarks.launches import Launch, recorded
from benchmarks.reference import Reference
from benchmarks.suites.network import scene
from cassi_fast.models.ldm_dun import LDMDUN


class Counts(NamedTuple):
    inference: list[Launch]
    training: list[Launch]  # the loss and its gradients
    saved_bytes: int

    def figures(self) -> dict[str, float]:
        return {
            "inference: launches": len(self.inference),
            "inference: traffic, GB": sum(launch.traffic for launch in self.inference) / 1e9,
            "training: launches": len(self.training),
            "training: traffic, GB": sum(launch.traffic for launch in self.training) / 1e9,
            "training: saved for backward, GB": self.saved_bytes / 1e9,
        }


BUDGET = {"inference: launches": 300, "inference: traffic, GB": 3.5, "training: saved for backward, GB": 1.5}


def _count(model: nn.Module, infer: Callable[[], Tensor], loss: Callable[[], Tensor]) -> Counts:
    with recorded() as inference, torch.no_grad():
        infer()
    saved: set[torch.UntypedStorage] = set()

    def keep(tensor: Tensor) -> Tensor:
        saved.add(tensor.untyped_storage())
        return tensor

    with recorded() as training, torch.autograd.graph.saved_tensors_hooks(keep, lambda tensor: tensor):
        loss().backward()
    saved -= {parameter.untyped_storage() for parameter in model.parameters()}
    return Counts(inference, training, sum(storage.nbytes() for storage in saved))


def count_ours(stages: int = 3, size: int = 256) -> Counts:
    camera, y, truth, _ = scene(1, size, size, torch.device("cpu"))
    model = LDMDUN(stages)
    return _count(model, lambda: model(y, camera), lambda: model.loss(y, camera, truth))


def count_reference(stages: int = 3, size: int = 256) -> Counts:
    camera, *tensors = scene(1, size, size, torch.device("cpu"))
    y, truth, noise, phi = (tensor.to("meta") for tensor in (*tensors, camera.sheared_mask()))
    model = Reference("sim3" if stages == 3 else "simN", stages).to("meta")
    return _count(model, lambda: model(y, phi, noise), lambda: model.loss(y, phi, truth, noise))


def by_kernel(title: str, launches: list[Launch]) -> Table:
    counts, traffic = Counter(launch.name for launch in launches), Counter[str]()
    for launch in launches:
        traffic[launch.name] += int(launch.traffic)
    table = Table("", "launches", "traffic, MB", title=title)
    for name, total in traffic.most_common():
        table.add_row(name, str(counts[name]), f"{total / 1e6:.1f}")
    return table


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.gpu_budget", description=__doc__)
    parser.add_argument("--by-kernel", action="store_true", help="list our kernels too")
    options = parser.parse_args()

    ours, theirs = count_ours(), count_reference().figures()
    if options.by_kernel:
        Console().print(by_kernel("inference", ours.inference), by_kernel("training", ours.training))
    table = Table("", "reference", "cassi_fast", "budget", title="3 stages, 256 × 256 × 28, float32")
    for name, figure in ours.figures().items():
        verdict = f"{BUDGET[name]} {'met' if figure <= BUDGET[name] else 'MISSED'}" if name in BUDGET else ""
        table.add_row(name, f"{round(theirs[name], 2):,g}", f"{round(figure, 2):,g}", verdict)
    Console().print(table)


if __name__ == "__main__":
    main()
