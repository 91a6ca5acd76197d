"""Where the threads of a run have spent their time, stage by stage."""

from __future__ import annotations

from typing import NamedTuple

import numpy as np

from outcore.scheduling.running.task import Receipt


class Times(NamedTuple):
    """Seconds, added up over all threads."""

    computing: float
    reading: float
    committing: float
    idle: float


class Timesheet:
    """Adds up the times that tasks report. The rest of the threads' time counts as idle.

    Idle time before a task starts or ends is charged to that task's stage.
    """

    def __init__(self, stages: int, threads: int, now: float) -> None:
        self.threads = threads
        self._spent = np.zeros((stages, 4))  # The columns are those of `Receipt.seconds`.
        self._waited, self._offered, self._last = np.zeros(stages), 0.0, now
        self._running: dict[int, float] = {}  # This holds the start of each running step.

    def begin(self, now: float) -> None:
        """Leave out the time before the tasks were handed over."""
        self._last = now

    def record(self, step: int, stage: int, receipt: Receipt | None, now: float) -> None:
        """Note that a step has started or, with a receipt, ended."""
        passed, self._last = now - self._last, now
        self._offered += passed * self.threads
        self._waited[stage] += passed * max(0, self.threads - len(self._running))
        if receipt is None:
            self._running[step] = now
        else:
            self._running.pop(step, None)
            self._spent[stage] += receipt.seconds

    def list_times(self) -> list[Times]:
        """Return each stage's times. A task counts once it has ended."""
        computing, reading, committing, trailing = self._spent.T
        under_way = sum(self._last - since for since in self._running.values())
        free = max(0.0, self._offered - under_way - self._spent[:, :3].sum())
        # A task's last commit runs beside the next task, and costs time only if threads stand free.
        held_up = trailing * min(1, free / (trailing.sum() or 1))
        idle = max(0.0, free - held_up.sum()) * self._waited / (self._waited.sum() or 1)
        table = np.stack([computing, reading, committing + held_up, idle], 1)
        return [Times(*row) for row in table.tolist()]
