"""How much memory tasks may use, here or on each worker."""

from __future__ import annotations

import math
import sys
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple

import psutil

from outcore.base.allocation import count_cores, find_memory_limit
from outcore.base.process import process_memory
from outcore.base.units import MiB
from outcore.scheduling.options import Options

# Dask starts spilling at 0.70 of a worker's limit.
WORKER_SHARE = 0.70
# The rest is for the task graph and for what the allocator does not hand back at once.
_PROCESS_SHARE = 0.90
# On Linux, a worker that has imported outcore takes the first size, and Numba adds the second.
_WORKER_BYTES = 110 * MiB
_NUMBA_BYTES = 120 * MiB


class Worker(NamedTuple):
    """What one worker of a cluster reports about itself."""

    limit: int  # It is 0 if the worker has no limit.
    used: int
    threads: int
    has_numba: bool
    is_this_process: bool


@dataclass(frozen=True)
class Budget:
    """The memory and threads of one process, which is the smallest worker or this process."""

    memory: int
    share: float  # This part of `memory` is planned for.
    baseline: int
    numba: int  # A compiled kernel adds this to the baseline.
    workers: int  # It is 0 without a cluster.
    threads: int  # No process has more.
    slots: int  # This counts the threads of all processes.

    def fixed(self, compiled: bool) -> int:
        """Return the bytes that the interpreter and its libraries take."""
        return self.baseline + self.numba * compiled

    def room(self, compiled: bool) -> int:
        """Return the bytes that are left for tasks and their results."""
        return int(self.memory * self.share) - self.fixed(compiled)

    def needed(self, data: int, compiled: bool) -> int:
        """Return a budget that would leave room for `data` bytes."""
        return math.ceil((self.fixed(compiled) + 1.25 * data) / self.share / MiB) * MiB

    def resize(self, memory: int) -> Budget:
        """Return the budget that the same processes would have with another `memory`."""
        numba = self.numba if self.workers else _reserve_for_numba(memory)
        return replace(self, memory=memory, numba=numba)

    def count_slots(self, threads: int) -> int:
        """Return how many tasks run at once in all, if `threads` do in the largest process."""
        return max(1, self.slots * threads // self.threads)


def _reserve_for_numba(memory: int) -> int:
    # A budget that is too small to hold Numba's code is taken to be meant for data alone.
    return 0 if memory < 2 * _NUMBA_BYTES else _NUMBA_BYTES


def has_numba() -> bool:
    """Whether this process has loaded a compiled kernel already."""
    return "numba.np.arraymath" in sys.modules  # Loading the first kernel imports it.


def free_memory() -> int:
    """Return the bytes that this process can safely take within its container or batch job."""
    from distributed.system import MEMORY_LIMIT

    within_limit = max(MiB, min(MEMORY_LIMIT, find_memory_limit()) - process_memory())
    return int(0.8 * min(psutil.virtual_memory().available, within_limit))


def for_this_process(options: Options) -> Budget:
    """Return the budget for a run on threads, which limits how much this process grows."""
    memory, threads = options.memory or free_memory(), options.threads or count_cores()
    numba = 0 if has_numba() else _reserve_for_numba(memory)
    return Budget(memory, _PROCESS_SHARE, 0, numba, 0, threads, threads)


def for_imagined_cluster(options: Options) -> Budget:
    """Return the budget for planning with `workers` workers that are not started."""
    assert options.workers
    worker = Worker(
        options.memory or free_memory(), _WORKER_BYTES, options.threads or 1, False, False
    )
    return for_workers(options, [worker] * options.workers)


def for_workers(options: Options, workers: Sequence[Worker], awaited: int = 0) -> Budget:
    """Return the budget of the worker that has the least room. `awaited` more are to come."""
    threads, count = max(each.threads for each in workers), len(workers) + awaited
    slots = sum(each.threads for each in workers) + awaited * threads

    def budget(worker: Worker) -> Budget:
        memory, share = worker.limit or free_memory() // len(workers), WORKER_SHARE
        if options.memory and (not worker.limit or options.memory <= memory):
            share = min(_PROCESS_SHARE, share * (worker.limit or math.inf) / options.memory)
            memory = options.memory
        if worker.is_this_process:  # Its size is the user's session, not a worker's baseline.
            return Budget(memory, share, 0, 0, count, slots, slots)
        numba = 0 if worker.has_numba else _NUMBA_BYTES
        return Budget(memory, share, worker.used, numba, count, threads, slots)

    return min(map(budget, set(workers)), key=lambda each: each.room(compiled=True))
