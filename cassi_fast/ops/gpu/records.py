"""What is known about an operation on a card, in a small file for each fact. Losing one only costs time."""

import contextlib
import functools
import hashlib
import importlib
import json
import os
import tempfile
from pathlib import Path

import torch

from .operation import Operation


def folder() -> Path:
    """That of verdicts and of tuned choices."""
    caches = Path(os.environ.get("XDG_CACHE_HOME") or os.path.expanduser("~/.cache"))  # noqa: PTH111 (never raises)
    return Path(os.environ.get("CASSI_FAST_CACHE_DIR") or caches / "cassi_fast")


@functools.cache
def _sources() -> bytes:
    homes = Path(__file__).parents[1], *map(Path, importlib.import_module("cassi_fast_kernels").__path__)
    files = [file for home in homes for pattern in ("*.py", "_cuda*.so") for file in sorted(home.rglob(pattern))]
    return hashlib.sha256(b"".join(file.read_bytes() for file in files)).digest()


@functools.cache
def _setting(device: torch.device, with_triton: bool) -> str:
    """A name for all that a verdict depends on, apart from the operation."""
    facts = [
        torch.cuda.get_device_name(device),
        torch.cuda.get_device_capability(device),
        torch.__version__,
        _sources(),
    ]
    if with_triton:
        import triton
        from triton._C.libtriton import get_cache_invalidating_env_vars

        assemblers = {name: value for name, value in os.environ.items() if name.startswith("TRITON_PTXAS")}
        facts += [triton.__version__, sorted((get_cache_invalidating_env_vars() | assemblers).items())]
    return _digest(facts)


def _digest(value: object) -> str:
    return hashlib.sha256(repr(value).encode()).hexdigest()[:24]


def _path(home: Path, operation: Operation, device: torch.device, fact: str) -> Path:
    return home / _setting(device, operation.needs_triton) / f"{_digest((operation, fact))}.json"


def verdict(operation: Operation, tiling: str, device: torch.device) -> Path:
    """It holds what the check found wrong, or an empty text."""
    return _path(folder(), operation, device, f"checked {tiling}")


def compilation(operation: Operation, tiling: str, device: torch.device) -> Path:
    """It holds the compiler's complaint, or an empty text. It lies in Triton's cache, to be lost with the kernels."""
    import triton

    return _path(Path(triton.knobs.cache.dir, "cassi_fast"), operation, device, f"compiled {tiling}")


def fastest(operation: Operation, device: torch.device) -> Path:
    """It holds the choice that tuning made."""
    return _path(folder(), operation, device, "fastest")


def read(path: Path) -> str | None:
    """None if the file is missing or damaged."""
    try:
        text = json.loads(path.read_bytes())
    except (OSError, ValueError):
        return None
    return text if isinstance(text, str) else None


def write(path: Path, text: str | None) -> None:
    """Other processes see the old file or the new one. A folder that cannot be written to is left at that."""
    with contextlib.suppress(OSError):
        path.parent.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(dir=path.parent) as partial:
            Path(partial, path.name).write_text(json.dumps(text))
            Path(partial, path.name).replace(path)


def summary(error: BaseException) -> str:
    """One line. Triton wraps an error in one for each calling function, and ends it with the point."""
    while error.__cause__ is not None:
        error = error.__cause__
    return f"{type(error).__name__}: {' '.join(str(error).split())[-300:]}"
