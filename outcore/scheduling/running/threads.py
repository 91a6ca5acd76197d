"""Running a schedule on Dask's threaded scheduler."""

from __future__ import annotations

import bisect
import threading
from collections.abc import Callable, Mapping
from concurrent.futures import CancelledError, ThreadPoolExecutor
from contextlib import ExitStack
from typing import Any

import dask.threaded
from dask.callbacks import Callback

from outcore.base import buffers
from outcore.graph.core.cost import TASK_SECONDS
from outcore.scheduling.planning.schedule import Schedule, Step
from outcore.scheduling.running.blas_threads import limit_this_thread, serial_blas
from outcore.scheduling.running.dask_graph import Key, dask_tasks, task_keys
from outcore.scheduling.running.progress import Progress
from outcore.scheduling.running.task import make_tiles, process_memory, retry

# Starting threads costs more than they gain on less work than this.
_THREADS_FROM_SECONDS = 0.002


def run_on_threads(
    schedule: Schedule, progress: Progress, threads: int, checkpoint: Callable[[], None]
) -> None:
    stopping, baseline = threading.Event(), process_memory()

    def carry_on() -> None:
        checkpoint()
        if stopping.is_set():
            raise CancelledError

    def perform(position: int, *_: Any) -> None:
        step = schedule.steps[position]
        carry_on()
        if step.stage is not None and step.kind == "release":
            retry(schedule.places[step.stage].retire)
        elif step.stage is not None:
            progress.record(position, None)
            receipt = make_tiles(step.stage, step.coords, schedule.places, carry_on)
            progress.record(position, receipt._replace(memory=receipt.memory - baseline))

    with serial_blas(), ExitStack() as stack:
        stack.callback(buffers.release)
        if progress.tasks < 2 or _busy_seconds(schedule) < _THREADS_FROM_SECONDS:
            for step in schedule.steps:
                perform(step.position)
            return
        keys, end = task_keys(schedule, progress.id), ("end",)
        tasks = dask_tasks(schedule, keys, end, lambda step: (perform, step.position))
        order = _ByPriority({end: -1, **dict(zip(keys, schedule.priorities, strict=True))})
        with ThreadPoolExecutor(threads, "outcore", limit_this_thread) as pool:
            try:
                dask.threaded.get(tasks, end, pool=pool, callbacks=[order.hooks, *Callback.active])
            finally:
                stopping.set()


def _busy_seconds(schedule: Schedule) -> float:
    def busy(step: Step) -> float:
        return step.seconds - TASK_SECONDS if step.kind == "tiles" else 0

    return sum(map(busy, schedule.steps))


class _ByPriority:
    """The threaded scheduler takes the last ready task, so its list is kept sorted."""

    def __init__(self, priorities: Mapping[Key, int]) -> None:
        self._priority, self._sorted = priorities.__getitem__, 0
        self.hooks = None, self._start, self._before, self._after, None

    def _start(self, graph: Any, state: Any) -> None:
        state["ready"].sort(key=self._priority)

    def _before(self, key: Any, graph: Any, state: Any) -> None:
        self._sorted = len(state["ready"])

    def _after(self, key: Any, result: Any, graph: Any, state: Any, worker: Any) -> None:
        ready = state["ready"]
        for new in [ready.pop() for _ in range(len(ready) - self._sorted)]:
            bisect.insort(ready, new, key=self._priority)
        self._sorted = len(ready)
