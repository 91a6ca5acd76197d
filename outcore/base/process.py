"""What this process is doing, and how large it is."""

import os
from contextvars import ContextVar
from functools import cache

import psutil

# This is true for code that runs as part of a task, such as a user's function.
IS_INSIDE_TASK = ContextVar("is_inside_task", default=False)

_find_process = cache(psutil.Process)


def process_memory() -> int:
    """This process's resident bytes."""
    return _find_process(os.getpid()).memory_info().rss
