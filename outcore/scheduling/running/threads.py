"""Running a schedule on this process's threads."""

from __future__ import annotations

import queue
import threading
from collections.abc import Callable, Collection, Mapping
from concurrent.futures import CancelledError, ThreadPoolExecutor
from contextlib import ExitStack, nullcontext, suppress
from dataclasses import dataclass
from functools import partial
from graphlib import TopologicalSorter
from typing import cast

from outcore.base import buffers
from outcore.base.heap import MOST_KEPT_BYTES, lean_heap
from outcore.base.process import process_memory
from outcore.base.retrying import retry
from outcore.base.units import MiB
from outcore.graph.core import cost
from outcore.graph.core.node import Stage
from outcore.scheduling.planning.overlap import TaskMemory
from outcore.scheduling.planning.schedule import Schedule, Step
from outcore.scheduling.planning.summary import PlanData
from outcore.scheduling.running.blas_threads import limit_this_thread, serial_blas
from outcore.scheduling.running.executor import Executor, Runner
from outcore.scheduling.running.gate import MemoryGate, Slot
from outcore.scheduling.running.progress import Progress
from outcore.scheduling.running.task import make_tiles
from outcore.storage.files.location import Location
from outcore.storage.tiles.layout import Tiles

# Starting threads costs more than they gain on less work than this.
_THREADS_FROM_SECONDS = 0.002


class ThreadExecutor(Executor):
    """Runs tasks in this process."""

    def check_visible(self, inputs: Collection[Location], marks: Collection[Location]) -> None:
        """Threads see whatever this process sees."""

    def bind(self, schedule: Schedule, memory: TaskMemory, plan: PlanData) -> Runner:
        # Each slot has two threads, and what the allocator keeps for them must fit the budget.
        kept = 2 * min(memory.room, self.budget.threads * MOST_KEPT_BYTES)
        slack = plan.memory - plan.peak_memory
        is_tight = kept > max(slack, 2 * MiB)
        heap = partial(lean_heap, plan.memory, slack // 2) if is_tight else nullcontext
        work = [s.seconds - cost.TASK_SECONDS for s in schedule.steps if s.kind == "tiles"]
        uses_threads = len(work) > 1 and sum(work) >= _THREADS_FROM_SECONDS

        def run(places: Mapping[Stage, Tiles], progress: Progress) -> None:
            threaded = ThreadedRun(schedule, places, memory, progress, self.checkpoint)
            with serial_blas, heap():
                try:
                    if uses_threads:
                        return threaded.perform_all(self.budget.threads)
                    for step in schedule.steps:
                        threaded.perform(step)
                finally:
                    buffers.release()

        return run


@dataclass
class ThreadedRun:
    """What the threads of one run share."""

    schedule: Schedule
    places: Mapping[Stage, Tiles]
    memory: TaskMemory
    progress: Progress
    checkpoint: Callable[[], None]

    def __post_init__(self) -> None:
        # Asking for the process's size takes a tenth of a tiny run, so it is done only for views.
        self.gauge: Callable[[], int] = process_memory if self.progress.is_watched else int
        self.baseline = self.gauge()

    def perform(self, step: Step, slot: Slot | None = None) -> None:
        """Do one step on the calling thread. A task that runs beside others has a `slot`."""
        stage, places = step.stage, self.places
        if stage is not None and step.kind == "release":
            retry(places[stage].retire)
        elif stage is not None:
            self.checkpoint()
            self.progress.record(step.position, None)
            slot = slot or Slot(self.memory.overlap_of(stage))
            receipt = make_tiles(stage, step.coords, places, self.checkpoint, slot, self.gauge)
            growth = receipt.memory - self.baseline
            self.progress.record(step.position, receipt._replace(memory=growth))

    def perform_all(self, threads: int) -> None:
        """Do every step, giving each free thread to the most urgent task that is ready."""
        steps, priorities = self.schedule.steps, self.schedule.priorities
        order = TopologicalSorter({step: step.after for step in steps})
        order.prepare()
        ready, slots = queue.PriorityQueue[tuple[int, int]](), threading.Semaphore(threads)
        ended = queue.SimpleQueue[Step | BaseException]()
        gate, stopping, check_cancelled = MemoryGate(), threading.Event(), self.checkpoint

        def checkpoint() -> None:
            check_cancelled()
            if stopping.is_set():  # Another task has failed.
                raise CancelledError

        def perform_most_urgent() -> None:
            with ExitStack() as thread:
                thread.enter_context(slots)
                try:
                    step = steps[ready.get()[1]]
                    overlap = self.memory.overlap_of(cast(Stage, step.stage))
                    with gate.admit(step.memory, overlap, self.memory.room, thread.close) as slot:
                        self.perform(step, slot)
                    ended.put(step)
                except BaseException as error:
                    ended.put(error)  # It must come before those of the tasks that it stops.
                    stopping.set()

        self.checkpoint = checkpoint
        # A task gives up its slot before its last commit, so each slot needs two threads.
        with ThreadPoolExecutor(2 * threads, "outcore", limit_this_thread) as pool:
            try:
                while order.is_active():
                    for step in sorted(order.get_ready(), key=lambda s: -priorities[s.position]):
                        if step.kind == "tiles":
                            ready.put((-priorities[step.position], step.position))
                            pool.submit(perform_most_urgent)
                        else:
                            self.perform(step)
                            ended.put(step)
                    with suppress(queue.Empty):  # Windows cannot interrupt an endless wait.
                        if isinstance(outcome := ended.get(timeout=0.2), BaseException):
                            raise outcome
                        order.done(outcome)
            finally:
                stopping.set()
