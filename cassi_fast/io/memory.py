"""How much more memory this process may take."""

import functools
import math
from contextlib import suppress
from pathlib import Path

import psutil

GROUPS = Path("/sys/fs/cgroup")
MEMBERSHIP = Path("/proc/self/cgroup")


def free_memory() -> tuple[float, str]:
    """In bytes, with what sets it: the machine, ``ulimit -v``, or the cap of a container or a scheduler's job."""
    process = psutil.Process()
    used = process.memory_info()
    rooms = [
        (psutil.virtual_memory().available, "of memory is free"),
        (_group_limit() - used.rss, "is left under the memory cap of this job or container"),
    ]
    if psutil.LINUX and (limit := process.rlimit(psutil.RLIMIT_AS)[0]) != psutil.RLIM_INFINITY:
        rooms.append((limit - used.vms, "is left under this process's memory cap (ulimit -v)"))
    room, cause = min(rooms)
    return max(room, 0), cause


@functools.cache
def _group_limit() -> float:
    """The tightest limit of the process's control group and those above it, in either version of their layout."""
    limits = [math.inf]
    for line in MEMBERSHIP.read_text().splitlines() if MEMBERSHIP.exists() else ():
        _, controller, group = line.split(":", 2)
        if name := {"": "memory.max", "memory": "memory.limit_in_bytes"}.get(controller):
            for level in (Path(group.lstrip("/")), *Path(group.lstrip("/")).parents):
                with suppress(OSError, ValueError):  # no such level within a container, or "max"
                    limits.append(int((GROUPS / controller / level / name).read_text()))
    return min(limits)
