"""Brings the state of a run from an older format version to the present one."""

from typing import Any

import torch

from cassi_fast.models.description import Description


def from_version_1(state: dict[str, Any]) -> dict[str, Any]:
    """Version 1 kept the optimisers' state by position.

    Its averaged weights have names and are in the order that the optimisers were given, so the file itself tells what
    each position means. Every weight of its networks had a gradient in every step.
    """
    stepper = state["stepper"]
    adam, *muon = stepper["optimisers"]
    for_adam: list[str] = []
    for_muon: dict[torch.Size, list[str]] = {}
    for name, weight in stepper["average"].items():
        suited = muon and weight.ndim >= 2 and min(weight.shape[:2]) >= 16
        (for_muon.setdefault(weight.shape, []) if suited else for_adam).append(name)

    optimisers = {for_adam[place]: saved for place, saved in adam.items()}
    place = 0
    for names in for_muon.values():  # the first weight of each shape held the momentum of them all
        stacked = muon[0][place]["momentum"]
        optimisers |= {name: {"momentum": row.clone()} for name, row in zip(names, stacked, strict=True)}
        place += len(names)

    model = Description.from_header(state)
    named = {"weights": stepper["weights"], "average": stepper["average"], "optimisers": optimisers}
    stepper = stepper | {part: model.renamed_from_version_1(by_name) for part, by_name in named.items()}
    return {"model": model.header(), "step_samples": state["step_samples"], "stepper": stepper}
