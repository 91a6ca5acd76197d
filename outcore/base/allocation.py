"""The memory and the cores that this process has been given by a batch system or a container."""

from __future__ import annotations

import os
import re
import sys
from collections.abc import Iterator
from contextlib import suppress
from functools import cache
from pathlib import Path, PurePosixPath

import psutil
from dask.system import CPU_COUNT

from outcore.base.units import MiB

_MEMBERSHIPS, _CGROUPS = Path("/proc/self/cgroup"), Path("/sys/fs/cgroup")


def find_memory_limit() -> int:
    """Return this process's share of the least limit in bytes, or a huge number if none is set."""
    cores = _read_count("SLURM_CPUS_ON_NODE") or 1
    # If both are set, one was inherited from the job that submitted this one.
    granted = max(_read_count("SLURM_MEM_PER_NODE"), _read_count("SLURM_MEM_PER_CPU") * cores)
    # A batch script may start its tasks without srun, so it too takes only one task's share.
    tasks = _count_tasks("SLURM_STEP_TASKS_PER_NODE") or _count_tasks("SLURM_TASKS_PER_NODE")
    tasks = tasks or _read_count("SLURM_NTASKS_PER_NODE") or _read_count("SLURM_NTASKS")
    machine = psutil.virtual_memory().total if tasks > 1 else sys.maxsize
    return min(granted * MiB or machine, _find_cgroup_limit()) // max(1, tasks)


def name_allocation() -> str:
    """Return a name that those processes of a host have in common which share one memory limit."""
    task = (os.environ.get(f"SLURM_{name}", "") for name in ("JOB_ID", "STEP_ID", "PROCID"))
    return " ".join([*task, _read_memberships()])


def count_cores() -> int:
    """Count the cores. Slurm does not always confine a job to those that it has asked for."""
    tasks = _count_tasks("SLURM_STEP_TASKS_PER_NODE") or 1
    share = max(1, (_read_count("SLURM_CPUS_ON_NODE") or CPU_COUNT) // tasks)
    return min(CPU_COUNT, _read_count("SLURM_CPUS_PER_TASK") or share)


def _count_tasks(name: str) -> int:
    """Return this node's count in a list such as "2(x3),1", or 0 if it is not there."""
    groups = re.findall(r"(\d+)(?:\(x(\d+)\))?", os.environ.get(name, ""))
    counts = [int(count) for count, nodes in groups for _ in range(int(nodes or 1))]
    node = _read_count("SLURM_NODEID")
    return counts[node] if node < len(counts) else 0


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


def _read_memberships() -> str:
    return _MEMBERSHIPS.read_text() if _MEMBERSHIPS.exists() else ""


def _list_limit_files() -> Iterator[Path]:
    for line in _read_memberships().splitlines():
        _, controllers, name = line.split(":", 2)
        group = PurePosixPath(name.lstrip("/"))
        for folder in (group, *group.parents):
            if not controllers:
                yield _CGROUPS / folder / "memory.max"
            elif "memory" in controllers.split(","):
                yield _CGROUPS / "memory" / folder / "memory.limit_in_bytes"
