"""``cassi-fast info``."""

import platform
from importlib import metadata
from typing import Annotated

import typer


def _version(package: str) -> str:
    try:
        return metadata.version(package)
    except metadata.PackageNotFoundError:
        return "not installed"


def info(
    check: Annotated[bool, typer.Option(help="Compare the kernels with their plain PyTorch definitions.")] = True,
    training: Annotated[bool, typer.Option("--training", help="Check the networks' gradients too.")] = False,
    network: Annotated[
        list[str] | None, typer.Option(help="Check only this network (default: all of ours).", metavar="NAME")
    ] = None,
) -> None:
    """Show the versions, the hardware and the backends in use, and check each backend on this machine."""
    import torch

    from cassi_fast.ops import backends
    from cassi_fast.ops.gpu import records
    from cassi_fast.ops.physics.launch import cuda_module_problem
    from cassi_fast.workflows.self_check import gpu, run_checks

    lines = {package: _version(package) for package in ("cassi-fast", "torch", "triton", "numpy")}
    lines["python"] = f"{platform.python_version()} on {platform.system()} {platform.machine()}"
    lines["CPU"] = f"C++ kernels for {backends.instruction_sets()[0]}, {torch.get_num_threads()} threads"
    lines["GPU"] = "none found"
    if card := gpu():
        problem = cuda_module_problem(card.index or 0)
        camera = f"also for the camera, since {problem}" if problem else "and CUDA kernels for the camera"
        lines["GPU"] = f"{torch.cuda.get_device_name(card)}: Triton kernels, compiled at their first use, {camera}"
        lines["records"] = str(records.folder())
    for name, value in lines.items():
        print(f"{name:12}{value}", flush=True)

    failed = []
    for result in run_checks(training=training, networks=network) if check else ():
        verdict = "ok" if result.passed else "FAILED"
        print(f"{verdict:12}{result.work}, {result.kernels} kernels: {result.finding}", flush=True)
        if not result.passed:
            failed.append(f"{result.work} ({result.kernels})")
    if failed:
        raise ValueError(f'these kernels fail here: {", ".join(failed)}; cf.backend("torch") avoids all kernels')
