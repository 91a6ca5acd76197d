"""What this process is doing, and how large it is."""

import os
import sys
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from contextvars import ContextVar
from functools import cache
from typing import Any, Generic, TypeVar

import psutil

T = TypeVar("T")

# This is true for code that runs as part of a task, such as a user's function.
IS_INSIDE_TASK = ContextVar("is_inside_task", default=False)

_find_process = cache(psutil.Process)


class SharedSetting(Generic[T]):
    """A context that gives a setting of the process a `value`. The last to leave restores it."""

    def __init__(self, read: Callable[[], T], write: Callable[[T], None], value: T) -> None:
        self._read, self._write, self._value = read, write, value
        self._lock, self._users = threading.Lock(), 0

    def __enter__(self) -> None:
        with self._lock:
            if not self._users:
                self._original = self._read()
            self._write(self._value)  # Each user writes, since OpenMP keeps a value per thread.
            self._users += 1

    def __exit__(self, *_: object) -> None:
        with self._lock:
            self._users -= 1
            if not self._users:
                self._write(self._original)


def find_worker() -> Any:
    """The Dask worker whose task this thread runs, or None."""
    if (distributed := sys.modules.get("distributed")) is not None:  # It is slow to import.
        with suppress(ValueError):
            return distributed.get_worker()
    return None


@contextmanager
def lend_thread() -> Iterator[None]:
    """While a worker's task waits, let other tasks have its thread, which may be the only one."""
    with ExitStack() as stack:
        if find_worker() is not None:
            with suppress(KeyError):  # The task has given up its thread already.
                sys.modules["distributed"].secede()
                stack.callback(sys.modules["distributed"].rejoin)
        yield


def process_memory() -> int:
    """This process's resident bytes."""
    return _find_process(os.getpid()).memory_info().rss


def read_blocked_clock() -> float:
    """Read a clock that runs only while this thread is neither on a core nor queued for one."""
    try:
        with open("/proc/thread-self/schedstat", "rb", buffering=0) as file:
            queued = int(file.read(128).split()[1]) / 1e9
    except OSError:  # Only Linux says how long a thread has queued.
        queued = 0
    return time.perf_counter() - time.thread_time() - queued
