"""``cassi-fast demo``."""

import time
from pathlib import Path
from typing import NamedTuple

import torch
from PIL import Image

from cassi_fast import metrics, plots
from cassi_fast.io import BENCHMARK_WAVELENGTHS
from cassi_fast.io.atomic import check_free, check_suffix
from cassi_fast.io.reading import Source
from cassi_fast.physics.camera import CASSI
from cassi_fast.physics.masks import random_mask

from .batch import log
from .methods import Method
from .still_life import still_life

TITLE = "cassi-fast demo"
SIZES = range(16, 1025)


class Demo(NamedTuple):
    method: str
    seconds: float
    psnr: float
    picture: Path


def demo(
    out: Source = "cassi-fast-demo.png",
    *,
    size: int = 256,
    method: str | None = None,
    device: str | None = None,
    overwrite: bool = False,
) -> Demo:
    """Make a scene, measure it, reconstruct it and draw the result. An earlier demo's picture is replaced."""
    path = Path(out)
    check_suffix(path, [".png"])
    overwrite = overwrite or _is_earlier_demo(path)
    check_free(path, overwrite)
    if size not in SIZES:
        raise ValueError(f"expected a size from {SIZES[0]} to {SIZES[-1]}, got {size}")

    mask = random_mask((size, size), generator=torch.Generator().manual_seed(0))
    camera = CASSI(mask, wavelengths=BENCHMARK_WAVELENGTHS)
    reconstructor = Method(None, None, method=method, device=device)(camera)
    truth = torch.from_numpy(still_life(size, BENCHMARK_WAVELENGTHS))
    frame = camera(truth)
    log.info("measured a %d × %d × %d scene in one %d × %d frame", size, size, camera.bands, *frame.shape)
    start = time.perf_counter()
    cube = reconstructor(frame)
    result = Demo(reconstructor.methods_used[0], time.perf_counter() - start, float(metrics.psnr(cube, truth)), path)

    title = f"{TITLE}: {result.method}, PSNR {result.psnr:.1f} dB"
    (report,) = reconstructor.reports
    sheet = plots.sheet(cube, camera.wavelengths, measurement=frame, residual=report.residual, truth=truth, title=title)
    plots.save(sheet, path, overwrite=overwrite)
    scores = f"PSNR {result.psnr:.2f} dB, residual {report.misfit:.1%}"
    log.info("reconstructed in %.2f s, %s, picture: %s", result.seconds, scores, path.resolve())
    return result


def _is_earlier_demo(path: Path) -> bool:
    if not path.is_file():
        return False
    try:
        with Image.open(path) as picture:
            return picture.info.get("Title", "").startswith(f"{TITLE}:")
    except OSError:
        return False
