"""Waiting for a cluster's futures, and telling a slow cluster from one that is lost."""

from __future__ import annotations

import threading
import time
from collections.abc import Callable, Iterator
from concurrent.futures import CancelledError
from contextlib import contextmanager
from typing import Any

import distributed

from outcore.base.errors import JobStoppedError
from outcore.base.process import lend_thread

_QUIET_SECONDS = 2.0
# Heartbeats are at most five seconds apart, up to a thousand workers.
_SILENT_SECONDS = 6.0


def gather_results(client: Any, futures: list[Any], patience: float) -> list[Any]:
    """The results of finished futures. `client.gather` alone would wait for ever."""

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
    """Turn Dask's errors for dead workers and a lost scheduler into JobStoppedError."""
    try:
        yield
    except distributed.KilledWorker as error:
        raise JobStoppedError(
            f"workers died {error.allowed_failures + 1} times while they held task {error.task}; "
            "look in their logs for the cause"
        ) from None
    except (CancelledError, distributed.comm.CommClosedError, distributed.client.ClosedClientError):
        raise JobStoppedError("the scheduler was lost, or the run was cancelled on it") from None


@lend_thread()
def wait_for_futures(
    client: Any,
    futures: list[Any],
    patience: float,
    checkpoint: Callable[[], None],
    last_event: Callable[[], float] = lambda: 0,
) -> None:
    """Raise if a future fails, or if no worker does any work for `patience` seconds."""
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
            if now - max(last_event(), last_asked) < min(_QUIET_SECONDS, patience / 4):
                continue
            if _is_busy(client, patience):
                last_busy = now
            last_asked = time.monotonic()
            if now - max(last_event(), last_busy) > patience:
                raise JobStoppedError(
                    f"no worker has run a task for {patience:g} seconds; check that the cluster "
                    "has workers that are not paused and a scheduler that answers, or raise the "
                    "patience option"
                )
        if future.status != "finished":
            future.result(timeout=patience)


def _is_busy(client: Any, patience: float) -> bool:
    try:
        busy, silences, ttl = client.run_on_scheduler(report_activity, callback_timeout=5)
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


def report_activity(dask_scheduler: Any) -> tuple[bool, dict[str, float], float]:
    """Whether a live worker runs a task, how long the others have been silent, and their limit."""
    workers, now = dask_scheduler.workers, distributed.metrics.time()
    ages = {address: now - worker.last_seen for address, worker in workers.items()}
    silences = {address: age for address, age in ages.items() if age > _SILENT_SECONDS}
    live = (worker for address, worker in workers.items() if address not in silences)
    counts = [worker.metrics.get("task_counts", {}) for worker in live]
    busy = any(count.get(state) for count in counts for state in ("executing", "long-running"))
    return busy, silences, dask_scheduler.worker_ttl or 0
