"""How much memory tasks may use, here or on each worker."""

from __future__ import annotations

import math
import sys
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import psutil

from outcore.base.allocation import count_cores, find_memory_limit
from outcore.base.process import find_worker, process_memory
from outcore.base.units import MiB
from outcore.scheduling.options import Options

# Dask starts spilling at 0.70 of a worker's limit.
WORKER_SHARE = 0.70
# The rest is for a small task graph and for what the allocator does not hand back at once.
_PROCESS_SHARE = 0.90
# On Linux, a worker that has imported outcore takes the first size, and Numba adds the second.
_WORKER_BYTES = 110 * MiB
_NUMBA_BYTES = 120 * MiB
# Importing Numba takes this part of that, and loading the first kernel takes the rest.
_NUMBA_IMPORT_BYTES = 45 * MiB


class Worker(NamedTuple):
    """What one worker of a cluster reports about itself."""

    limit: int  # It is 0 if the worker has no limit.
    used: int
    threads: int
    numba: int  # A compiled kernel would add this to `used`.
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

    def count_slots(self, threads: int) -> int:
        """Return how many tasks run at once in all, if `threads` do in the largest process."""
        return max(1, self.slots * threads // self.threads)


def count_unloaded_numba() -> int:
    """Return the bytes by which the first compiled kernel would still make this process grow."""
    if "numba.np.arraymath" in sys.modules:  # Loading the first kernel imports it.
        return 0
    return _NUMBA_BYTES - _NUMBA_IMPORT_BYTES * ("numba" in sys.modules)


def free_memory() -> int:
    """Return the bytes that this process can safely take within its container or batch job."""
    from distributed.system import MEMORY_LIMIT

    within_limit = max(MiB, min(MEMORY_LIMIT, find_memory_limit()) - process_memory())
    return int(0.8 * min(psutil.virtual_memory().available, within_limit))


def find_worker_limit(dask_worker: Any) -> int:
    """Return the lower of Dask's limit and the container's or batch job's, or 0 for neither."""
    limit, granted = dask_worker.memory_manager.memory_limit, find_memory_limit()
    if limit:
        return min(limit, granted)
    return granted if granted < psutil.virtual_memory().total else 0


def _find_task_share(worker: Any) -> int:
    """Return the memory of a call that is made inside one of a worker's tasks."""
    limit = find_worker_limit(worker)
    free = int(WORKER_SHARE * limit) - process_memory() if limit else sys.maxsize
    numba = count_unloaded_numba()  # The tasks of one worker load it only once.
    return max(MiB, min(free, numba + (min(free, free_memory()) - numba) // worker.state.nthreads))


def for_this_process(options: Options) -> Budget:
    """Return the budget for a run on threads, which limits how much this process grows."""
    worker = find_worker()
    memory = options.memory or (free_memory() if worker is None else _find_task_share(worker))
    threads = options.threads or (count_cores() if worker is None else 1)
    return Budget(memory, _PROCESS_SHARE, 0, count_unloaded_numba(), 0, threads, threads)


def for_imagined_cluster(options: Options) -> Budget:
    """Return the budget for planning with `workers` workers that are not started."""
    assert options.workers
    limit, threads = options.memory or free_memory(), options.threads or 1
    worker = Worker(limit, _WORKER_BYTES, threads, _NUMBA_BYTES, False)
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
            return Budget(memory, share, 0, worker.numba, count, slots, slots)
        return Budget(memory, share, worker.used, worker.numba, count, threads, slots)

    return min(map(budget, set(workers)), key=lambda each: each.room(compiled=True))
