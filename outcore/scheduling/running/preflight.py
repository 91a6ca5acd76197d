"""Checking, before any work, that a cluster can run the job."""

from __future__ import annotations

import importlib
import math
import multiprocessing
import os
import signal
import socket
import threading
from collections import Counter
from collections.abc import Callable, Collection, Iterator
from contextlib import contextmanager
from typing import Any

from outcore.base import buffers
from outcore.base.allocation import find_memory_limit, name_allocation
from outcore.base.errors import ClusterError
from outcore.base.process import process_memory
from outcore.base.retrying import retry
from outcore.base.version import __version__
from outcore.scheduling.planning.budget import Worker, count_unloaded_numba, find_worker_limit
from outcore.scheduling.running.waiting import name_lost_cluster, report_activity
from outcore.storage.files.location import Location
from outcore.storage.files.shared_disk import wait_to_see
from outcore.storage.formats.tables.names import release_arrow_memory

_ANSWER_SECONDS = 30
_FEW_WORKERS = 8


def survey(client: Any, patience: float, libraries: Collection[str] = ()) -> dict[str, Worker]:
    """Each worker's size, once all of them and the scheduler are known to have this outcore.

    The workers first import `libraries`, which then count in their size.
    """
    if client.status != "running" or client.asynchronous:
        state = "asynchronous" if client.status == "running" else client.status
        raise ClusterError(f"the client is {state}; give a blocking client that is connected")
    here = _name_process(os.getpid())
    with _expect_answer():
        for _ in range(3):  # Every worker that was there may leave before it answers.
            _wait_for_a_worker(client, patience)
            _check_versions(client, None)
            if facts := _ask_workers(client, _describe_worker, here, libraries):
                return _share_grants(facts)
    raise ClusterError("the workers do not answer; look in their logs for the cause")


def _share_grants(facts: dict[str, tuple[Worker, str, int]]) -> dict[str, Worker]:
    """Divide the memory of each container or batch job among the workers that run in it."""
    sharers = Counter(allocation for _, allocation, _ in facts.values())
    return {
        address: worker._replace(limit=min(worker.limit, grant // sharers[allocation]))
        for address, (worker, allocation, grant) in facts.items()
    }


def count_awaited(client: Any, present: int) -> int:
    """Count the workers that the client's cluster has asked for, or may ask for, and lacks."""
    adaptive = getattr(client.cluster, "_adaptive", None)
    most = adaptive.maximum if getattr(adaptive, "periodic_callback", None) else 0  # type: ignore[union-attr]
    asked = max(len(getattr(client.cluster, "plan", ())), most if math.isfinite(most) else 0)
    # Finer tiles are read more often, which would be in vain if the workers never came.
    return max(0, min(int(asked), max(_FEW_WORKERS, 4 * present)) - present)


def check_newcomers(
    client: Any, addresses: list[str], inputs: Collection[Location], folders: Collection[Location]
) -> dict[str, int]:
    """Check workers that have joined during a run as the others were, and return their limits."""
    with _expect_answer():
        _check_versions(client, addresses)
        check_visible(client, inputs, folders, addresses)
        return _ask_workers(client, find_worker_limit, addresses=addresses)


@contextmanager
def _expect_answer() -> Iterator[None]:
    try:
        with name_lost_cluster():
            yield
    except TimeoutError:
        raise ClusterError(
            f"the scheduler did not answer within {_ANSWER_SECONDS} seconds; check that it is alive"
        ) from None


def _wait_for_a_worker(client: Any, patience: float) -> None:
    if not client.nthreads(callback_timeout=_ANSWER_SECONDS):
        try:  # An adaptive cluster starts workers only when it has a task.
            client.submit(int, pure=False).result(timeout=patience)
        except TimeoutError:
            raise ClusterError(
                f"the cluster has had no worker for {patience:g} seconds; start one, or raise the "
                "patience option"
            ) from None


def _check_versions(client: Any, addresses: list[str] | None) -> None:
    # A nested function is sent whole, so a worker needs no outcore to run it.
    def version() -> str | None:
        try:
            from outcore.base.version import __version__ as found
        except ImportError:
            return None
        return found

    answers = _ask_workers(client, version, addresses=addresses)
    versions = {f"worker {address}": found for address, found in answers.items()}
    if addresses is None:
        versions["the scheduler"] = client.run_on_scheduler(
            version, callback_timeout=_ANSWER_SECONDS
        )
    wrong = [
        f"{where} has {f'outcore {found}' if found else 'no outcore'}"
        for where, found in versions.items()
        if found != __version__
    ]
    if wrong:
        raise ClusterError(f"{'; '.join(wrong[:5])}. Install outcore {__version__} there")


def _ask_workers(
    client: Any, question: Callable[..., Any], *arguments: Any, addresses: list[str] | None = None
) -> dict[str, Any]:
    try:
        answers = client.run(
            question,
            *arguments,
            workers=addresses,
            on_error="return",
            callback_timeout=_ANSWER_SECONDS,
        )
    except TimeoutError:
        _, silent, _ = client.run_on_scheduler(report_activity, callback_timeout=5)
        who = f"worker {max(silent, key=silent.get)}" if silent else "a worker"
        raise ClusterError(
            f"{who} did not answer within {_ANSWER_SECONDS} seconds; remove it and try again"
        ) from None
    for address, answer in answers.items():
        if isinstance(answer, Exception) and not isinstance(answer, OSError):
            raise ClusterError(
                f"worker {address} cannot run outcore: {answer!r}; repair its install"
            )
    # A worker that leaves while it is asked answers with a closed connection.
    return {at: each for at, each in answers.items() if not isinstance(each, OSError)}


def _name_process(pid: int | None) -> str:
    return f"{socket.gethostname()}/{pid}"


def _leave_interrupts_to(driver: str) -> None:
    """Jupyter and terminals interrupt the driver's children too, and Dask's then close for good."""
    parent = multiprocessing.parent_process()
    is_child = parent is not None and _name_process(parent.pid) == driver
    if is_child and threading.current_thread() is threading.main_thread():
        signal.signal(signal.SIGINT, signal.SIG_IGN)


def _describe_worker(
    driver: str, libraries: Collection[str], dask_worker: Any
) -> tuple[Worker, str, int]:
    for name in ("scipy.linalg", *libraries):  # Tasks will load these, so they are in the baseline.
        importlib.import_module(name)
    _leave_interrupts_to(driver)
    buffers.release()
    release_arrow_memory()
    limit, threads = find_worker_limit(dask_worker), dask_worker.state.nthreads
    is_driver = _name_process(os.getpid()) == driver
    worker = Worker(limit, process_memory(), threads, count_unloaded_numba(), is_driver)
    return worker, f"{socket.gethostname()} {name_allocation()}", find_memory_limit()


def check_visible(
    client: Any,
    inputs: Collection[Location],
    folders: Collection[Location],
    addresses: list[str] | None = None,
) -> None:
    """Raise unless every worker sees the inputs, and the files that mark this run's folders."""
    remedies = dict.fromkeys(inputs, "put the input on a shared disk or an object store")
    remedies |= dict.fromkeys(folders, "put the output and scratch= where all workers can write")
    if remedies:
        with _expect_answer():
            answers = _ask_workers(client, _find_unseen, list(remedies), addresses=addresses)
        for worker, unseen in answers.items():
            for position, cause in unseen[:1]:
                location, remedy = list(remedies.items())[position]
                if location in inputs and not location.exists():
                    return  # It is gone for everyone, and reading it gives the better message.
                raise ClusterError(f"worker {worker} cannot see {location}{cause}; {remedy}")


def _find_unseen(locations: list[Location]) -> list[tuple[int, str]]:
    for position, location in enumerate(locations):
        try:
            if not retry(wait_to_see, location, location.exists):
                return [(position, "")]
        except (OSError, ImportError) as error:
            return [(position, f" ({error})")]
    return []
