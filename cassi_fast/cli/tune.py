"""``cassi-fast tune``."""

from collections import Counter
from typing import Annotated, Any

import typer

from . import options as o


def tune(
    method: o.Method = None,
    weights: o.Weights = None,
    stages: o.Stages = None,
    scaling: o.Scaling = None,
    network: Annotated[
        str | None, o.option(o.METHOD, "One of ours, such as ldm-dun, or MODULE:CLASS; it needs no weights.", "NAME")
    ] = None,
    model: Annotated[list[str] | None, o.option(o.METHOD, "A keyword of that network.", "NAME=VALUE")] = None,
    device: Annotated[str, o.option(o.METHOD, "cuda, cuda:1…", "NAME")] = "cuda",
    precision: o.Precision = None,
    size: Annotated[int, typer.Option(help="The height and width of the scenes to time.", min=8)] = 256,
    batch: Annotated[int, typer.Option(help="How many of them at once.", min=1)] = 1,
    training: Annotated[bool, typer.Option("--training", help="Tune the network's gradients too.")] = False,
) -> None:
    """Time each operation's tilings, and its plain PyTorch definition, on your GPU, and keep the fastest."""
    arguments: dict[str, Any] = locals() | {"model": o.keywords(model, scaling)}
    del arguments["scaling"]
    from cassi_fast.ops.gpu import records
    from cassi_fast.ops.gpu.operation import DEFAULT, PLAIN
    from cassi_fast.workflows.tuning import tune_method

    totals: dict[str, float] = dict.fromkeys(("kept", DEFAULT, PLAIN), 0.0)
    choices: Counter[str] = Counter()
    for tuned in tune_method(**arguments):
        times = [f"{name} {1e6 * seconds:.0f} µs" for name, seconds in tuned.seconds.items()]
        times += [f"{name} set aside ({problem})" for name, problem in tuned.problems.items()]
        print(f"{tuned.choice:11}{tuned.name} × {tuned.calls}: {', '.join(times)}", flush=True)
        choices[tuned.choice] += 1
        for name in totals:
            totals[name] += tuned.calls * tuned.seconds.get(
                tuned.choice if name == "kept" else name, tuned.seconds[PLAIN]
            )
    print("in all:", ", ".join(f"{name} {1e3 * seconds:.3g} ms" for name, seconds in totals.items()))
    print(f"kept in {records.folder()}:", ", ".join(f"{count} × {name}" for name, count in choices.most_common()))
