"""Reading the next blocks on other threads while a task computes."""

from __future__ import annotations

import contextvars
import time
from collections import deque
from collections.abc import Callable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from typing import Any, Self, TypeVar

from outcore.base.process import read_blocked_clock

T = TypeVar("T")
P = TypeVar("P")

_THREADS = 6
_MOST_STARTED = 256
# A read that is blocked for longer than this is taken to have waited for storage.
_WAIT_SECONDS = 0.002


class ReadAhead:
    """One task's threads for reading, and the bytes that they may still take up.

    Reading ahead begins once a read has had to wait. A read from the page cache never does: it is
    work for the processor, and another thread would only take the cache and a core from a task.
    """

    def __init__(self, size: int = 0) -> None:
        self.free, self.has_waited, self.bytes_read = size, False, 0
        # The task's own thread has spent this long on reads, or waiting for them.
        self.seconds = 0.0
        self._pool: ThreadPoolExecutor | None = None
        self._was_slow = True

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
        # The blocked clock costs as much as a small read, so it is asked only after a slow one.
        started, blocked = time.perf_counter(), self._was_slow and read_blocked_clock()
        result = read(*arguments)
        is_slow = (seconds := time.perf_counter() - started) > _WAIT_SECONDS
        if is_slow and self._was_slow:
            # Decoding is held up now and then too, by other threads that have the GIL.
            self.has_waited |= read_blocked_clock() - blocked > max(_WAIT_SECONDS, seconds / 4)
        self._was_slow = is_slow
        return result

    def follow(
        self, pieces: Iterator[P], fetch: Callable[[P], T], size_of: Callable[[P], int]
    ) -> Iterator[T | None]:
        """Yield for each piece what was fetched for it ahead of time, or None if nothing was.

        `size_of` gives the bytes that fetching a piece holds until its turn comes.
        """
        started, upcoming = deque[tuple[Future[T] | None, int]](), next(pieces, None)
        while started or upcoming is not None:
            if started:
                future, size = started.popleft()
                self.free += size
            else:
                future, upcoming = None, next(pieces, None)
            while self.has_waited and upcoming is not None and len(started) < _MOST_STARTED:
                if (size := size_of(upcoming)) > self.free:
                    break
                self._pool = self._pool or ThreadPoolExecutor(_THREADS, "outcore-reader")
                run = contextvars.copy_context().run
                started.append((self._pool.submit(run, fetch, upcoming) if size else None, size))
                self.free, upcoming = self.free - size, next(pieces, None)
            # The list leaves no name here that would hold a block while the next one is read.
            result, future = [self.wait_for(future.result) if future else None], None
            yield result.pop()
