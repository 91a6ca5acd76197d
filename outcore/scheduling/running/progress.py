"""The state of a run, for whoever watches it."""

from __future__ import annotations

import itertools
import os
import threading
import time
from collections.abc import Callable, Collection, Sequence
from contextlib import AbstractContextManager
from datetime import UTC, datetime
from enum import IntEnum
from functools import cached_property
from typing import Any, Literal, NamedTuple

import numpy as np

from outcore.base.regions import whole
from outcore.base.traversal import ancestors
from outcore.graph.core import cost
from outcore.graph.core.node import Leaf, Stage
from outcore.graph.core.traffic import plan_reads
from outcore.scheduling.planning.budget import Budget
from outcore.scheduling.planning.schedule import Schedule
from outcore.scheduling.planning.summary import NOTHING_TO_DO, PlanData
from outcore.scheduling.running.task import Receipt
from outcore.scheduling.running.timing import Times, Timesheet

# A run has stalled once it is quiet for this long, and for this many times its tasks' planned time.
STALL_SECONDS = 30.0
_STALL_FACTOR = 3


class Stall(NamedTuple):
    """How long a run has been quiet, and how many tasks of which stages are running."""

    seconds: float
    tasks: int
    stages: Sequence[str]


class TileState(IntEnum):
    """What the views show for a tile."""

    ZERO = 0  # The tile is known to be zero, or is not needed.
    WAITING = 1
    RUNNING = 2
    DONE = 3
    RESUMED = 4


class Progress:
    """The counts and times of one run. Any thread may read them while the run updates them.

    Each task is weighted by its planned seconds. An event is the start or the end of a task.
    """

    def __init__(
        self,
        title: str,
        plan: PlanData,
        schedule: Schedule,
        retired: Collection[Stage],
        client: Any,
        budget: Budget | None = None,
    ) -> None:
        self.id, self.title, self.plan, self.client = os.urandom(6).hex(), title, plan, client
        self.status: Literal["running", "finished", "failed", "cancelled"] = "running"
        self.error: str | None = None
        self.is_resumable: bool | None = None  # Only a failure can have an answer to this.
        self.is_probe = False  # A probe is a small run that planning needs, before the user's own.
        self.is_watched = True
        self.output: str | None = None  # This is the path or URL of a save.
        self.started = datetime.now(UTC).isoformat(timespec="seconds")
        # A bar that redraws itself would erase a warning, and so puts the call that stops it here.
        self.free_terminal: Callable[[], None] = lambda: None
        self.flops = self.bytes_read = self.bytes_written = self.peak_memory = 0
        self.tasks_done = self.tiles_computed = self.tasks_restarted = 0
        self.workers_lost = self.retries = 0
        self.budget = budget
        self.warnings: set[str] = set()
        self.last_event = self._started = time.monotonic()
        self._ended: float | None = None
        self._schedule, self._lock = schedule, threading.Lock()
        self._states = bytearray([TileState.WAITING]) * len(schedule.steps)
        self._ranks: dict[int, Sequence[int]] = {}
        freed = {stage: list(stage.tiles()) for stage in retired if not schedule.by_stage[stage]}
        self._resumed = {**schedule.done, **freed}
        self.tiles_resumed = sum(map(len, self._resumed.values()))
        self._work_done = 0.0
        self._tile_steps: dict[Stage, tuple[np.ndarray, np.ndarray]] = {}
        self._rows = {stage: row for row, stage in enumerate(schedule.places)}
        self._sheet = Timesheet(len(self._rows), budget.slots if budget else 1, self._started)

    @cached_property
    def tasks(self) -> int:
        return sum(stage.tasks for stage in self.plan.stages)

    @cached_property
    def _work(self) -> float:
        return sum(stage.seconds for stage in self.plan.stages)

    @classmethod
    def without_tasks(cls, title: str) -> Progress:
        """Return the state of a call that has nothing to run, or that failed before its run."""
        return cls(title, NOTHING_TO_DO, Schedule({}, ()), (), None)

    def begin_tasks(self) -> None:
        """Note that setting up is over, and that threads count as idle from now on."""
        self._sheet.begin(time.monotonic())

    def count_workers(self, lost: int, threads: int) -> None:
        """Note that more workers were lost, and how many threads the cluster has now."""
        self.workers_lost += lost
        self._sheet.threads = threads

    @property
    def threads(self) -> int:
        """How many tasks could run at once, over all workers."""
        return self._sheet.threads

    def list_times(self) -> list[Times]:
        """Say where each stage's time has gone so far."""
        with self._lock:
            return self._sheet.list_times()

    def count_input_bytes(self) -> int:
        """Return the size of the files that the run reads."""
        leaves = (each for each in ancestors(self._rows) if isinstance(each, Leaf))
        return sum(each.block_bytes(whole(each.shape)) for each in leaves if each.source.location)

    def get_stage(self, position: int) -> Stage:
        """Return the stage that is in this row of the plan."""
        return list(self._schedule.places)[position]

    def record(self, position: int, receipt: Receipt | None) -> None:
        """Note that a step has started or, with a receipt, ended. Replays are counted once."""
        with self._lock:
            self.last_event, step = time.monotonic(), self._schedule.steps[position]
            if self.is_watched and step.stage is not None:
                self._sheet.record(position, self._rows[step.stage], receipt, self.last_event)
            if receipt is not None:
                self.retries += receipt.retries
                self.bytes_read += receipt.bytes_read
                self.bytes_written += receipt.bytes_written
                self.tiles_computed += receipt.tiles
                self.warnings.update(receipt.warnings)
                self.peak_memory = max(self.peak_memory, receipt.memory)
                if receipt.ranks:
                    self._ranks.setdefault(position, receipt.ranks)
            elif self._states[position] == TileState.RUNNING:
                self.tasks_restarted += 1  # Dask does that only when it has lost the worker.
            if self._states[position] != TileState.DONE:
                self._states[position] = TileState.RUNNING if receipt is None else TileState.DONE
                if receipt is not None:
                    self._work_done += step.seconds
                    self.flops += round(step.flops)
                    self.tasks_done += 1

    def end(self, status: Literal["finished", "failed", "cancelled"], error: str | None) -> None:
        """Note how the run ended."""
        with self._lock:
            running, waiting = bytes([TileState.RUNNING]), bytes([TileState.WAITING])
            self._states = self._states.replace(running, waiting)
            self.status, self.error, self._ended = status, error, time.monotonic()

    @cached_property
    def _work_resumed(self) -> float:
        total = 0.0
        for stage, coords in self._resumed.items():
            for coord in coords:
                work, reads = stage.work(coord), plan_reads(stage, coord)
                size = sum(read.node.block_bytes(read.region) * read.times for read in reads)
                total += cost.seconds(work.flops * work.slowness, size, stage.tile_bytes, 1)
        return total

    @property
    def fraction(self) -> float:
        """The share of the whole job that is done, resumed work included."""
        if self.status == "finished" or not self._work:
            return 1.0 if self.plan.stages or not self.error else 0.0
        return min(1.0, (self._work_resumed + self._work_done) / (self._work_resumed + self._work))

    @property
    def seconds(self) -> float:
        return (self._ended or time.monotonic()) - self._started

    @property
    def seconds_left(self) -> float | None:
        if self.status != "running":
            return 0.0 if self.status == "finished" else None
        # The plan's estimate gives way to the measured pace as work is done.
        done, weight = self._work_done, self._work / 50
        pace = self.plan.seconds / self._work if self._work else 0
        pace = (self.last_event - self._started + pace * weight) / (done + weight) if weight else 0
        return max(0.0, (self._work - done) * pace - (time.monotonic() - self.last_event))

    def find_stall(self) -> Stall | None:
        """Say what the run waits for, if no task has started or ended for unusually long."""
        quiet = time.monotonic() - self.last_event
        if self.status != "running" or self.tasks_done == self.tasks or quiet < STALL_SECONDS:
            return None
        positions = np.flatnonzero(
            np.frombuffer(bytes(self._states), np.uint8) == TileState.RUNNING
        )
        running = [self._schedule.steps[position] for position in positions]
        if quiet < _STALL_FACTOR * max((step.seconds for step in running), default=0):
            return None
        return Stall(quiet, len(running), sorted({s.stage.name for s in running if s.stage}))

    def tile_states(self, position: int) -> tuple[tuple[int, ...], np.ndarray, np.ndarray]:
        """Return a stage's tile counts by axis, its non-zero tiles, and a `TileState` for each."""
        stage = self.get_stage(position)
        if stage not in self._tile_steps:
            steps, resumed = self._schedule.by_stage[stage], self._resumed.get(stage, ())
            coords = [*resumed, *itertools.chain.from_iterable(step.coords for step in steps)]
            owners = [-1] * len(resumed) + [step.position for step in steps for _ in step.coords]
            table = np.array(coords, np.int64).reshape(len(coords), stage.ndim)
            self._tile_steps[stage] = table, np.array(owners, np.int64)
        table, owned_by = self._tile_steps[stage]
        states = np.frombuffer(self._states + bytes([TileState.RESUMED]), np.uint8)[owned_by]
        return stage.layout.grid.counts, table, states

    def tile_ranks(self, position: int) -> np.ndarray:
        """The rank of each tile that `tile_states` has listed, or -1 if this run has none."""
        stage = self.get_stage(position)
        ranks = [-1] * len(self._resumed.get(stage, ()))
        for step in self._schedule.by_stage[stage]:
            ranks += self._ranks.get(step.position) or [-1] * len(step.coords)
        return np.array(ranks)


# A watcher's context is entered when a run starts, and left however the run has ended.
Watcher = Callable[[Progress], AbstractContextManager[Any]]
