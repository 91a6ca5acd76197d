"""What this process is doing, and how large it is."""

import os
import sys
import time
from contextlib import suppress
from contextvars import ContextVar
from functools import cache
from typing import Any

import psutil

# This is true for code that runs as part of a task, such as a user's function.
IS_INSIDE_TASK = ContextVar("is_inside_task", default=False)

_find_process = cache(psutil.Process)


def find_worker() -> Any:
    """The Dask worker whose task this thread runs, or None."""
    if (distributed := sys.modules.get("distributed")) is not None:  # It is slow to import.
        with suppress(ValueError):
            return distributed.get_worker()
    return None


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
