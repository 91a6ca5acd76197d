"""Following a cluster's workers during a run: those that are lost, and those that join late."""

from __future__ import annotations

import time
from collections.abc import Callable, Collection, Mapping
from contextlib import suppress
from typing import Any

from outcore.scheduling.running.dask_graph import Key
from outcore.scheduling.running.preflight import check_newcomers
from outcore.scheduling.running.programs import Fit
from outcore.scheduling.running.progress import Progress
from outcore.storage.files.location import Location

_POLL_SECONDS = 1.0
_ANSWER_SECONDS = 5


class Roster:
    """Follows the workers during one run, starting from those in `limits`, which were checked.

    A worker that joins must see the `visible` inputs and folders. `sizes` has each task's bytes.
    """

    def __init__(
        self,
        progress: Progress,
        limits: dict[str, int],
        visible: tuple[Collection[Location], Collection[Location]],
        fit: Fit,
        sizes: list[tuple[Key, int]],
    ) -> None:
        self._progress, self._visible, self._fit, self._sizes = progress, visible, fit, sizes
        self._limits, self._known = limits, set(limits)
        self._has_small, self._asked = False, time.monotonic()

    def poll(self) -> None:
        """Refresh, unless that was done a moment ago."""
        if time.monotonic() - self._asked > _POLL_SECONDS:
            self.refresh()

    def refresh(self) -> None:
        """Count the lost workers, check the new ones, and keep large tasks from small ones."""
        client, progress = self._progress.client, self._progress
        try:
            workers, lost = self._ask(_list_workers, list(self._known), progress.seconds)
        except (TimeoutError, OSError, AttributeError):  # The run's own waiting names the cause.
            return
        finally:
            self._asked = time.monotonic()
        progress.count_workers(lost, sum(threads for _, threads in workers.values()))
        if workers.keys() == self._known:
            return
        joined, self._known = sorted(workers.keys() - self._known), set(workers)
        if joined and client.status == "running":
            # A batch job or a container may grant less than the limit that the scheduler knows.
            self._limits |= check_newcomers(client, joined, *self._visible)
        rooms = {
            address: self._fit.find_room(self._limits.get(address, limit))
            for address, (limit, _) in workers.items()
        }
        has_small = any(room is not None for room in rooms.values())
        if has_small or self._has_small:
            with suppress(TimeoutError, OSError):
                self._ask(_restrict_tasks, self._sizes, rooms)
        self._has_small = has_small

    def _ask(self, question: Callable[..., Any], *arguments: Any) -> Any:
        client = self._progress.client
        return client.run_on_scheduler(question, *arguments, callback_timeout=_ANSWER_SECONDS)


def _list_workers(
    known: Collection[str], seconds: float, dask_scheduler: Any
) -> tuple[dict[str, tuple[int, int]], int]:
    """Give each worker's limit and threads, and count those lost in the last `seconds`."""
    from distributed.metrics import time as read_clock

    workers = {at: (w.memory_limit or 0, w.nthreads) for at, w in dask_scheduler.workers.items()}
    removals = (
        event
        for address in set(known) - workers.keys()
        for at, event in dask_scheduler.get_events(address)
        if at > read_clock() - seconds and isinstance(event, dict)
    )
    # An adaptive cluster retires idle workers, and Dask expects those to leave.
    lost = sum(e.get("action") == "remove-worker" and not e.get("expected") for e in removals)
    return workers, lost


def _restrict_tasks(
    sizes: list[tuple[Key, int]], rooms: Mapping[str, int | None], dask_scheduler: Any
) -> None:
    """Let each task run only on the workers that have room for it. None means room for any."""
    allowed: dict[int, set[str]] = {}
    tasks = [
        (dask_scheduler.tasks[key], size) for key, size in sizes if key in dask_scheduler.tasks
    ]
    for task, size in tasks:
        if size not in allowed:
            allowed[size] = {at for at, room in rooms.items() if room is None or size <= room}
        # To Dask an empty set means any worker, so a task that fits none names one that is absent.
        names = allowed[size] or {"a worker with more memory"}
        task.worker_restrictions = None if len(allowed[size]) == len(rooms) else names
    stranded = {task.key: "processing" for task, _ in tasks if task.state == "no-worker"}
    dask_scheduler.transitions(stranded, f"outcore-restrict-{time.time()}")
