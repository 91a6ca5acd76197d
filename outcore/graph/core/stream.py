"""Reading the next blocks on other threads while a task computes."""

from __future__ import annotations

import contextvars
import time
from collections import deque
from collections.abc import Callable, Iterable, Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from typing import Any, Self, TypeVar

from outcore.base.process import read_blocked_clock
from outcore.base.regions import split
from outcore.graph.core.node import Read

T = TypeVar("T")

_THREADS = 6
# A read that is blocked for longer than this is taken to have waited for storage.
_WAIT_SECONDS = 0.002


class ReadAhead:
    """One task's threads for reading, and the bytes that they may still take up.

    Reading ahead begins once a read has had to wait. A read from the page cache never does: it is
    work for the processor, and another thread would only take the cache and a core from a task.
    """

    def __init__(self, size: int = 0) -> None:
        self.free, self.has_waited = size, False
        # The task's own thread has spent this long on reads, or waiting for them.
        self.seconds = 0.0
        self._pool: ThreadPoolExecutor | None = None

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        if self._pool is not None:
            self._pool.shutdown(cancel_futures=True)

    def wait_for(self, read: Callable[..., T], *arguments: Any) -> T:
        """Call `read` on the task's own thread, and count its time."""
        started = time.perf_counter()
        result = read(*arguments)
        self.seconds += time.perf_counter() - started
        return result

    def time_read(self, read: Callable[..., T], *arguments: Any) -> T:
        """Call `read`, and note whether it had to wait."""
        if self.has_waited or not self.free:
            return read(*arguments)
        started = read_blocked_clock()
        result = read(*arguments)
        self.has_waited |= read_blocked_clock() - started > _WAIT_SECONDS
        return result

    def follow(
        self, pieces: Iterable[Read], fetch: Callable[[Read], T], size_of: Callable[[Read], int]
    ) -> Iterator[T | None]:
        """Yield for each piece what was fetched for it ahead of time, or None if nothing was.

        `size_of` gives the bytes that fetching a piece holds until its turn comes.
        """
        unstarted, started = deque(pieces), deque[tuple[Future[T] | None, int]]()

        def start_more() -> None:
            while self.has_waited and unstarted and (size := size_of(unstarted[0])) <= self.free:
                self._pool = self._pool or ThreadPoolExecutor(_THREADS, "outcore-reader")
                run, piece = contextvars.copy_context().run, unstarted.popleft()
                started.append((self._pool.submit(run, fetch, piece) if size else None, size))
                self.free -= size

        def take(future: Future[T] | None, size: int) -> T | None:
            self.free += size
            start_more()
            return self.wait_for(future.result) if future else None

        while started or unstarted:
            if not started:
                unstarted.popleft()
                started.append((None, 0))
            yield take(*started.popleft())


def cut_into_slabs(reads: Sequence[Read], axes: Sequence[int], depth: int) -> Iterator[Read]:
    """Cut reads that cover one span, each along its axis, and yield a slab of each in turn."""
    for span in split(reads[0].region[axes[0]], depth):
        for read, axis in zip(reads, axes, strict=False):
            region = list(read.region)
            region[axis] = span
            yield Read(read.node, tuple(region))
