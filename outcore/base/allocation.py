"""The memory and the cores that this process has been given by a batch system or a container."""

from __future__ import annotations

import os
import sys
from collections.abc import Iterator
from contextlib import suppress
from functools import cache
from pathlib import Path, PurePosixPath

from dask.system import CPU_COUNT

from outcore.base.units import MiB

_MEMBERSHIPS, _CGROUPS = Path("/proc/self/cgroup"), Path("/sys/fs/cgroup")


def find_memory_limit() -> int:
    """Return the least of the limits in bytes, or a huge number if there is none."""
    cores = _read_count("SLURM_CPUS_ON_NODE") or 1
    # If both are set, one was inherited from the job that submitted this one.
    granted = max(_read_count("SLURM_MEM_PER_NODE"), _read_count("SLURM_MEM_PER_CPU") * cores)
    return min(granted * MiB or sys.maxsize, _find_cgroup_limit())


def count_cores() -> int:
    """Count the cores. Slurm does not always confine a job to those that it has asked for."""
    granted = _read_count("SLURM_CPUS_PER_TASK") or _read_count("SLURM_CPUS_ON_NODE")
    return min(CPU_COUNT, granted or CPU_COUNT)


def _read_count(name: str) -> int:
    text = os.environ.get(name, "")
    return int(text) if text.isdecimal() else 0


@cache
def _find_cgroup_limit() -> int:
    """Dask reads only the root's limit, which is a container's. A batch job's group lies below."""
    least = sys.maxsize
    for path in _list_limit_files():
        with suppress(OSError, ValueError):  # A group with no limit has no file, or says "max".
            least = min(least, int(path.read_text()))
    return least


def _list_limit_files() -> Iterator[Path]:
    for line in _MEMBERSHIPS.read_text().splitlines() if _MEMBERSHIPS.exists() else ():
        _, controllers, name = line.split(":", 2)
        group = PurePosixPath(name.lstrip("/"))
        for folder in (group, *group.parents):
            if not controllers:
                yield _CGROUPS / folder / "memory.max"
            elif "memory" in controllers.split(","):
                yield _CGROUPS / "memory" / folder / "memory.limit_in_bytes"
