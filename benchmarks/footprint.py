"""``python -m benchmarks.footprint``: LDM-DUN's first call, warm time and peak memory on a CPU, as users meet them.

Each row is a fresh process with the system's default allocator.
"""

import multiprocessing
import resource
import statistics
from concurrent.futures import ProcessPoolExecutor

import torch

import cassi_fast as cf
from benchmarks.timing import timed

# size, stages, warm calls
ROWS = [(64, 3, 9), (256, 3, 9), (660, 3, 3), (660, 9, 1), (1024, 3, 1), (2048, 3, 1)]


def measure(size: int, stages: int, calls: int) -> str:
    camera, model = cf.CASSI(torch.rand(size, size)), cf.LDMDUN(stages)
    y = torch.rand(1, *camera.detector_shape)
    with torch.no_grad():
        first, *warm = (timed(lambda: model(y, camera))[0] for _ in range(1 + calls))
    peak, typical = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1e6, statistics.median(warm)
    return (
        f"{size} × {size}, {stages} stages: first call {first:.3f} s, then {typical:.3f} s "
        f"({1e6 * typical / size**2:.1f} µs a pixel), peak {peak:.2f} GB"
    )


def main() -> None:
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn"), max_tasks_per_child=1) as pool:
        for row in ROWS:
            print(pool.submit(measure, *row).result(), flush=True)


if __name__ == "__main__":
    main()
