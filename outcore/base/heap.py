"""Keeping glibc's allocator from holding on to what tasks have freed.

By default it learns to keep blocks of up to 32 MiB, and to leave 64 MiB free at the end of each
thread's arena. That saves page faults, but a few threads then hold more than a small budget.
"""

import ctypes
import platform
from functools import cache
from pathlib import Path

from outcore.base.process import SharedSetting, process_memory
from outcore.base.units import MiB

MOST_KEPT_BYTES = 64 * MiB
_M_TRIM_THRESHOLD, _M_MMAP_THRESHOLD = -1, -3


@cache
def _find_glibc() -> ctypes.CDLL | None:
    """Return None for another C library, or if the allocator is tuned, as on Dask's workers."""
    if platform.libc_ver()[0] != "glibc":
        return None
    # Starting a local cluster sets the variable in `os.environ` too, where it has no effect.
    is_tuned = b"MALLOC_TRIM_THRESHOLD_=" in Path("/proc/self/environ").read_bytes()
    return None if is_tuned else ctypes.CDLL(None)


def _keep_at_most(size: int) -> None:
    if (libc := _find_glibc()) is not None:
        libc.mallopt(_M_TRIM_THRESHOLD, size)
        libc.mallopt(_M_MMAP_THRESHOLD, size // 2)


_LEAN, _LEANEST = (
    SharedSetting(lambda: MOST_KEPT_BYTES, _keep_at_most, size) for size in (8 * MiB, MiB // 2)
)
_least_size = 0  # This is the process's smallest size since the last trim.


def lean_heap(budget: int, slack: int) -> SharedSetting[int]:
    """Return a context in which freed memory goes back to the system at once.

    What the allocator already holds goes back first, if that may be more than `slack` bytes.
    """
    global _least_size
    if (libc := _find_glibc()) is not None:
        _least_size = min(_least_size, size := process_memory())
        if size - _least_size > slack:
            libc.malloc_trim(ctypes.c_size_t(0))
            _least_size = process_memory()
    return _LEAN if budget >= MOST_KEPT_BYTES else _LEANEST
