"""Running a schedule on a `distributed` cluster."""

from __future__ import annotations

import threading
import time
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import CancelledError
from contextlib import contextmanager, suppress
from typing import Any

import distributed
from dask.highlevelgraph import HighLevelGraph, MaterializedLayer

from outcore.base.errors import JobStoppedError
from outcore.scheduling.planning.schedule import Schedule
from outcore.scheduling.running.dask_graph import task_keys
from outcore.scheduling.running.programs import portable_tasks
from outcore.scheduling.running.progress import Progress
from outcore.scheduling.running.task import Receipt

_QUIET_SECONDS = 2.0
# Heartbeats are at most five seconds apart, up to a thousand workers.
_SILENT_SECONDS = 6.0


def run_on_cluster(
    schedule: Schedule,
    progress: Progress,
    room: int,
    patience: float,
    checkpoint: Callable[[], None],
) -> None:
    client, places = progress.client, list(schedule.places.values())
    keys, end = task_keys(schedule, progress.id), (f"outcore-0x{progress.id}", 0)
    priorities = dict(zip(keys, schedule.priorities, strict=True))
    highest = len(keys)
    layer = MaterializedLayer(
        portable_tasks(schedule, keys, end, room),
        annotations={"priority": lambda key: priorities.get(key, highest)},
    )
    held = [s for s in schedule.results if schedule.places[s].location is None]
    wanted = [end, *(keys[step.position] for stage in held for step in schedule.by_stage[stage])]
    futures: list[Any] = []
    with name_lost_cluster(), _listening(progress, end[0]):
        try:
            with distributed.span(f"outcore {progress.title}"):
                graph = HighLevelGraph({end[0]: layer}, {end[0]: set()})
                futures = client.get(graph, wanted, sync=False)
            _wait(client, futures, patience, checkpoint, lambda: progress.last_news)
            for blocks in _gathered(client, futures[1:], patience):
                for (position, coord), block in blocks.items():
                    places[position].write(coord, block)
        finally:
            for future in futures:
                future.release()


def call_on_workers(
    client: Any, calls: Sequence[tuple[Any, ...]], patience: float, checkpoint: Callable[[], None]
) -> list[Any]:
    """The result of each (function, *arguments)."""
    with name_lost_cluster():
        futures = [client.submit(*call, pure=False) for call in calls]
        _wait(client, futures, patience, checkpoint, lambda: 0)
        return _gathered(client, futures, patience)


def _gathered(client: Any, futures: list[Any], patience: float) -> list[Any]:
    async def gather() -> list[Any]:
        return await client.gather(futures, asynchronous=True)

    try:
        return client.sync(gather, callback_timeout=patience) if futures else []
    except TimeoutError:
        raise JobStoppedError(
            f"the workers did not hand over their results within {patience:g} seconds; check that "
            "they are alive, or raise the patience option"
        ) from None


@contextmanager
def name_lost_cluster() -> Iterator[None]:
    try:
        yield
    except distributed.KilledWorker as error:
        raise JobStoppedError(
            f"workers died {error.allowed_failures + 1} times while they held task {error.task}; "
            "look in their logs for the cause"
        ) from None
    except (CancelledError, distributed.comm.CommClosedError, distributed.client.ClosedClientError):
        raise JobStoppedError("the scheduler was lost, or the run was cancelled on it") from None


@contextmanager
def _listening(progress: Progress, topic: str) -> Iterator[None]:
    def hear(event: tuple[float, Sequence[Any]]) -> None:
        position, *receipt = event[1]
        progress.record(position, Receipt(*receipt) if receipt else None)

    progress.client.subscribe_topic(topic, hear)
    try:
        yield
        deadline = time.monotonic() + 1  # the last receipts may still be on their way
        while progress.tasks_done < progress.tasks and time.monotonic() < deadline:
            time.sleep(0.002)
    finally:
        with suppress(Exception):
            progress.client.unsubscribe_topic(topic)


def _wait(
    client: Any,
    futures: list[Any],
    patience: float,
    checkpoint: Callable[[], None],
    last_news: Callable[[], float],
) -> None:
    last_busy = last_asked = time.monotonic()
    for future in futures:
        ended = threading.Event()
        if not future.done():
            future.add_done_callback(lambda _, ended=ended: ended.set())
        while not future.done():
            checkpoint()
            if client.status != "running":
                raise CancelledError
            ended.wait(0.2)
            now = time.monotonic()
            if now - max(last_news(), last_asked) < min(_QUIET_SECONDS, patience / 4):
                continue
            if _is_busy(client, patience):
                last_busy = now
            last_asked = time.monotonic()
            if now - max(last_news(), last_busy) > patience:
                raise JobStoppedError(
                    f"no worker has run a task for {patience:g} seconds; check that the cluster "
                    "has workers that are not paused and a scheduler that answers, or raise the "
                    "patience option"
                )
        if future.status != "finished":
            future.result(timeout=patience)


def _is_busy(client: Any, patience: float) -> bool:
    try:
        busy, silences, ttl = client.run_on_scheduler(activity, callback_timeout=5)
    except (TimeoutError, OSError, AttributeError):
        return False
    # A silent worker is not lost yet: the scheduler hands its tasks on after `worker-ttl`, which
    # it checks only that often.
    for address, seconds in silences.items():
        if not busy and seconds > patience + 2 * ttl:
            raise JobStoppedError(
                f"worker {address} has been silent for {seconds:.0f} seconds; stop it, or set "
                "distributed.scheduler.worker-ttl so that its tasks are handed on"
            )
    return busy or bool(silences)


def activity(dask_scheduler: Any) -> tuple[bool, dict[str, float], float]:
    """Whether a live worker runs a task, how long the others have been silent, and their limit."""
    workers, now = dask_scheduler.workers, distributed.metrics.time()
    ages = {address: now - worker.last_seen for address, worker in workers.items()}
    silences = {address: age for address, age in ages.items() if age > _SILENT_SECONDS}
    live = (worker for address, worker in workers.items() if address not in silences)
    busy = any(worker.metrics.get("task_counts", {}).get("executing") for worker in live)
    return busy, silences, dask_scheduler.worker_ttl or 0
