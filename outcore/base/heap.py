"""Keeping glibc's allocator from holding on to what tasks have freed.

By default it learns to keep blocks of up to 32 MiB, and to leave 64 MiB free at the end of each
thread's arena. That saves page faults, but a few threads then hold more than a small budget.
"""

import ctypes
import platform
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from functools import cache
from pathlib import Path

from outcore.base.process import process_memory
from outcore.base.units import MiB

MOST_KEPT_BYTES = 64 * MiB
_LEAN_KEPT_BYTES = 8 * MiB
_M_TRIM_THRESHOLD, _M_MMAP_THRESHOLD = -1, -3


@cache
def _find_glibc() -> ctypes.CDLL | None:
    """Return None for another C library, or if the allocator is tuned, as on Dask's workers."""
    if platform.libc_ver()[0] != "glibc":
        return None
    # Starting a local cluster sets the variable in `os.environ` too, where it has no effect.
    is_tuned = b"MALLOC_TRIM_THRESHOLD_=" in Path("/proc/self/environ").read_bytes()
    return None if is_tuned else ctypes.CDLL(None)


def _keep_at_most(libc: ctypes.CDLL, size: int) -> None:
    libc.mallopt(_M_TRIM_THRESHOLD, size)
    libc.mallopt(_M_MMAP_THRESHOLD, size // 2)


class _LeanHeap:
    """The setting is the whole process's, so the last of overlapping users lifts it."""

    def __init__(self) -> None:
        self._lock, self._users = threading.Lock(), 0
        self._least = 0  # This is the process's smallest size since the last trim.

    @contextmanager
    def __call__(self, slack: int) -> Iterator[None]:
        """Hand freed memory back at once, and first what is kept, if that may be over `slack`."""
        if (libc := _find_glibc()) is None:
            yield
            return
        with self._lock:
            self._users += 1
            _keep_at_most(libc, _LEAN_KEPT_BYTES)
            self._least = min(self._least, size := process_memory())
            if size - self._least > slack:
                libc.malloc_trim(ctypes.c_size_t(0))
                self._least = process_memory()
        try:
            yield
        finally:
            with self._lock:
                self._users -= 1
                if not self._users:
                    _keep_at_most(libc, MOST_KEPT_BYTES)


lean_heap = _LeanHeap()
