"""Running a schedule on Dask's local scheduler, with this process's threads."""

from __future__ import annotations

import queue
import threading
from collections import deque
from collections.abc import Callable, Collection, Mapping
from concurrent.futures import CancelledError, Future, ThreadPoolExecutor
from contextlib import ExitStack
from functools import partial
from typing import Any

import dask.local
from dask.callbacks import Callback

from outcore.base import buffers
from outcore.base.heap import MOST_KEPT_BYTES, lean_heap
from outcore.base.process import process_memory
from outcore.base.units import MiB
from outcore.graph.core import cost
from outcore.scheduling.planning.overlap import TaskMemory
from outcore.scheduling.planning.schedule import Schedule, Step
from outcore.scheduling.running.blas_threads import limit_this_thread, serial_blas
from outcore.scheduling.running.dask_graph import Key, dask_tasks, task_keys
from outcore.scheduling.running.executor import Executor
from outcore.scheduling.running.gate import MemoryGate
from outcore.scheduling.running.progress import Progress
from outcore.scheduling.running.task import make_tiles, retry
from outcore.storage.files.location import Location

# Starting threads costs more than they gain on less work than this.
_THREADS_FROM_SECONDS = 0.002


class ThreadExecutor(Executor):
    """Runs tasks in this process."""

    def check_visible(self, inputs: Collection[Location], marks: Collection[Location]) -> None:
        """Threads see whatever this process sees."""

    def run(self, schedule: Schedule, memory: TaskMemory, progress: Progress) -> None:
        run = ThreadedRun(schedule, memory, progress, self.checkpoint)
        with serial_blas(), ExitStack() as stack:
            # Each slot has two threads, and what the allocator keeps for them must fit the budget.
            kept = 2 * min(memory.room, self.budget.threads * MOST_KEPT_BYTES)
            slack = progress.plan.memory - progress.plan.peak_memory
            if kept > max(slack, 16 * MiB):
                stack.enter_context(lean_heap(slack // 2))
            stack.callback(buffers.release)
            if progress.tasks < 2 or _busy_seconds(schedule) < _THREADS_FROM_SECONDS:
                for step in schedule.steps:
                    run.perform(step, lambda: None)
            else:
                run.perform_all(self.budget.threads)


class ThreadedRun:
    """What the threads of one run share."""

    def __init__(
        self,
        schedule: Schedule,
        memory: TaskMemory,
        progress: Progress,
        checkpoint: Callable[[], None],
    ) -> None:
        self.schedule, self.memory, self.progress = schedule, memory, progress
        self.checkpoint, self.stopping = checkpoint, threading.Event()
        # Asking for the process's size takes a tenth of a tiny run, so it is done only for views.
        self.gauge: Callable[[], int] = process_memory if progress.is_watched else int
        self.gate, self.baseline = MemoryGate(), self.gauge()

    def carry_on(self) -> None:
        """Raise if the run was cancelled, or another task has failed."""
        self.checkpoint()
        if self.stopping.is_set():
            raise CancelledError

    def perform(self, step: Step, free_thread: Callable[[], None]) -> None:
        """Do one step on the calling thread."""
        self.carry_on()
        stage, places = step.stage, self.schedule.places
        if stage is not None and step.kind == "release":
            retry(places[stage].retire)
        elif stage is not None:
            overlap = self.memory.overlap_of(stage)
            with self.gate.admit(step.memory, overlap, self.memory.room, free_thread) as slot:
                self.carry_on()
                self.progress.record(step.position, None)
                receipt = make_tiles(stage, step.coords, places, self.carry_on, slot, self.gauge)
            growth = receipt.memory - self.baseline
            self.progress.record(step.position, receipt._replace(memory=growth))

    def perform_all(self, threads: int) -> None:
        """Let Dask follow the dependencies, and run the most urgent of the tasks that are ready."""
        steps, keys, end = self.schedule.steps, task_keys(self.schedule, self.progress.id), ("end",)
        ranks = zip(keys, steps, self.schedule.priorities, strict=True)
        priorities = {key: rank for key, step, rank in ranks if step.kind == "tiles"}
        with _UrgentFirst(threads, priorities, self.stopping) as pool:

            def perform(position: int, *_: Any) -> None:
                self.perform(steps[position], pool.free_slot)

            tasks = dask_tasks(self.schedule, keys, end, lambda step: (perform, step.position))
            callbacks = [(None, None, pool.announce, None, None), *Callback.active]
            try:
                dask.local.get_async(
                    pool.start, len(tasks), tasks, end, callbacks=callbacks, chunksize=1
                )
            finally:
                self.stopping.set()


def _busy_seconds(schedule: Schedule) -> float:
    tiles = (step for step in schedule.steps if step.kind == "tiles")
    return sum(step.seconds - cost.TASK_SECONDS for step in tiles)


class _UrgentFirst(ThreadPoolExecutor):
    """Takes every task as soon as it is ready, and gives each free slot to the most urgent.

    Dask's local scheduler has no priorities. It announces each task to a callback and then submits
    it, in the same order, which is how a task's priority is known here.
    """

    def __init__(self, slots: int, priorities: Mapping[Key, int], failed: threading.Event) -> None:
        # Each slot has a second thread, for a task that has left the slot and is committing.
        super().__init__(2 * slots, "outcore", limit_this_thread)
        self._priorities, self._failed = priorities, failed
        self._error: BaseException | None = None
        self._announced: deque[Key] = deque()
        self._ready: queue.PriorityQueue[tuple[int, Future[Any], Any]] = queue.PriorityQueue()
        self._slots, self._thread = threading.Semaphore(slots), threading.local()

    def announce(self, key: Key, *_: Any) -> None:
        self._announced.append(key)

    def start(self, function: Callable[..., Any], *arguments: Any) -> Future[Any]:
        future, call = Future[Any](), partial(function, *arguments)
        priority = self._priorities.get(self._announced.popleft())
        if priority is None:  # A step that makes no tile needs no slot.
            self._settle(future, call)
        else:
            self._ready.put((-priority, future, call))
            self.submit(self._run_most_urgent)
        return future

    def free_slot(self) -> None:
        if self._thread.has_slot:
            self._thread.has_slot = False
            self._slots.release()

    def _run_most_urgent(self) -> None:
        self._thread.has_slot = self._slots.acquire()
        try:
            self._settle(*self._ready.get()[1:])
        finally:
            self.free_slot()

    def _settle(self, future: Future[Any], call: Callable[[], Any]) -> None:
        try:
            future.set_result(call())
        except BaseException as error:
            # Later tasks fail only because the run is stopping, and Dask may see them first.
            self._error = self._error or error
            self._failed.set()
            future.set_exception(self._error)
