"""Reusing large temporaries.

Dask's workers hand freed memory straight back to the system, and faulting it in again takes longer
than reading it from the page cache. A pool holds only what was once in use together, so a task's
peak is what it would be without one.
"""

from __future__ import annotations

import math
import threading
import time
import weakref
from collections.abc import Hashable, Iterator
from contextlib import contextmanager
from typing import Any

import numpy as np

_SMALLEST = 2**17  # malloc reuses anything smaller by itself
_IDLE_SECONDS = 0.25

_Pool = list[tuple[np.ndarray, "weakref.ref[np.ndarray]"]]  # memory, and its last use

_thread = threading.local()
_lock = threading.Lock()
_idle: list[tuple[Hashable, float, _Pool]] = []
_sweeper: threading.Thread | None = None


def empty(shape: tuple[int, ...], dtype: Any) -> np.ndarray:
    """`np.empty`, but within `reused` its memory comes back once no view of it is left."""
    size, pool = math.prod(shape) * np.dtype(dtype).itemsize, getattr(_thread, "pool", None)
    if pool is None or size < _SMALLEST:
        return np.empty(shape, dtype)
    free = (
        at for at, (raw, use) in enumerate(pool) if size <= len(raw) < 2 * size and use() is None
    )
    if (best := min(free, key=lambda at: len(pool[at][0]), default=None)) is None:
        pool[:] = [each for each in pool if each[1]() is not None]
    raw = np.empty(size, np.uint8) if best is None else pool.pop(best)[0]
    use = np.frombuffer(raw.data, np.uint8, size)  # through a memoryview, so views refer to `use`
    pool.append((raw, weakref.ref(use)))
    return use.view(dtype).reshape(shape)


@contextmanager
def reused(kind: Hashable) -> Iterator[None]:
    """Pool this thread's buffers, starting with those of the last work of the same `kind`."""
    global _sweeper
    with _lock:
        _idle.sort(key=lambda each: each[0] == kind)
        last = _idle.pop() if _idle else None  # a pool of another kind makes way
    outer, _thread.pool = (
        getattr(_thread, "pool", None),
        last[2] if last and last[0] == kind else [],
    )
    del last
    try:
        yield
    finally:
        pool, _thread.pool = [each for each in _thread.pool if each[1]() is None], outer
        with _lock:
            if pool:
                _idle.append((kind, time.monotonic(), pool))
            if pool and (_sweeper is None or not _sweeper.is_alive()):
                _sweeper = threading.Thread(target=_sweep, name="outcore-buffers", daemon=True)
                _sweeper.start()


def release() -> None:
    with _lock:
        _idle.clear()


def _sweep() -> None:
    global _sweeper
    while True:
        time.sleep(_IDLE_SECONDS)
        with _lock:
            _idle[:] = [each for each in _idle if time.monotonic() - each[1] < _IDLE_SECONDS]
            if not _idle:
                _sweeper = None
                return
