"""``cassi-fast info``."""

import platform
from importlib import metadata


def _version(package: str) -> str:
    try:
        return metadata.version(package)
    except metadata.PackageNotFoundError:
        return "not installed"


def info() -> None:
    """Show the versions, the hardware and the backends in use."""
    import torch

    from cassi_fast.ops import backends

    lines = {package: _version(package) for package in ("cassi-fast", "torch", "triton", "numpy")}
    lines["python"] = f"{platform.python_version()} on {platform.system()} {platform.machine()}"
    lines["CPU"] = f"native kernels for {backends.instruction_sets()[0]}, {torch.get_num_threads()} threads"
    lines["GPU"] = "none found"
    if torch.cuda.is_available():
        lines["GPU"] = f"{torch.cuda.get_device_name()}, {backends.choose(torch.empty(0, device='cuda'))} kernels"
    for name, value in lines.items():
        print(f"{name:12}{value}")
