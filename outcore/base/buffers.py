"""Reusing large temporaries.

Dask's workers hand freed memory straight back to the system, and faulting it in again takes longer
than reading it from the page cache. A pool holds little more than was once in use together, so a
task's peak stays what it would be without one.
"""

from __future__ import annotations

import math
import threading
import time
import weakref
from collections.abc import Hashable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from typing import Any, NamedTuple

import numpy as np

_SMALLEST = 2**17  # Malloc reuses anything smaller by itself.
_SPARE_SHARE = 1 / 8  # This leaves room for small buffers that are never in use together.
_IDLE_SECONDS = 0.25


class _Buffer(NamedTuple):
    memory: np.ndarray
    use: weakref.ref[np.ndarray]


class _Pool:
    def __init__(self, kind: Hashable) -> None:
        self.kind, self.most_used, self.idle_since = kind, 0, 0.0
        self.buffers: list[_Buffer] = []  # The least recently used comes first.
        self.lock = threading.Lock()  # A task's threads that read ahead share its pool.

    def take(self, count: int, dtype: np.dtype) -> np.ndarray:
        size = count * dtype.itemsize
        fitting = [
            (len(memory), at)
            for at, (memory, use) in enumerate(self.buffers)
            if size <= len(memory) < 2 * size and use() is None
        ]
        memory = self.buffers.pop(min(fitting)[1]).memory if fitting else self._allocate(size)
        # Going through a memoryview makes every later view refer to `array`, and keep it alive.
        array = np.frombuffer(memory.data, dtype, count)
        self.buffers.append(_Buffer(memory, weakref.ref(array)))
        return array

    def _allocate(self, size: int) -> np.ndarray:
        size += size // 64  # The margin lets it serve a slightly fuller sparse tile too.
        used = size + sum(len(memory) for memory, use in self.buffers if use() is not None)
        self.most_used = max(self.most_used, used)
        room = self.most_used * (1 + _SPARE_SHARE) - used
        for at in reversed(range(len(self.buffers))):
            if self.buffers[at].use() is None:
                if len(self.buffers[at].memory) > room:
                    del self.buffers[at]
                else:
                    room -= len(self.buffers[at].memory)
        return np.empty(size, np.uint8)


_pool: ContextVar[_Pool | None] = ContextVar("pool", default=None)
_lock = threading.Lock()
_heap = threading.local()
_idle: list[_Pool] = []
_sweeper: threading.Thread | None = None


def empty(shape: tuple[int, ...], dtype: Any) -> np.ndarray:
    """`np.empty`, but within `reuse` its memory comes back once no view of it is left."""
    count, dtype, pool = math.prod(shape), np.dtype(dtype), _pool.get()
    if pool is None or count * dtype.itemsize < _SMALLEST:
        return np.empty(shape, dtype)
    with pool.lock:
        return pool.take(count, dtype).reshape(shape)


@contextmanager
def reuse(kind: Hashable, gives_away: bool = True) -> Iterator[None]:
    """Pool this context's buffers, starting with those of the last work of the same `kind`.

    Buffers that are still in use at the end leave the pool, if the work `gives_away` its results.
    """
    with _lock:
        _idle.sort(key=lambda each: each.kind == kind)
        pool = _idle.pop() if _idle else _Pool(kind)
    # A pool of another kind is dropped, to make room for this work's buffers.
    pool = pool if pool.kind == kind else _Pool(kind)
    token = _pool.set(pool)
    try:
        yield
    finally:
        _pool.reset(token)
        if gives_away:
            pool.buffers = [each for each in pool.buffers if each.use() is None]
        if pool.buffers:
            _set_aside(pool)


def keep_heap(size: int) -> None:
    """Let this thread make and drop `size` bytes of arrays of its own without page faults.

    The C library gives back only the free end of a heap, and looks for a gap before it asks for
    new memory. So this leaves a gap of that size, below one small array that stays.
    """
    arrays = [np.empty(_SMALLEST - 2**12, np.uint8) for _ in range(size // _SMALLEST + 2)]
    _heap.end = max(arrays, key=lambda array: array.ctypes.data)


def release() -> None:
    """Give the idle pools' memory back at once."""
    with _lock:
        _idle.clear()


def _set_aside(pool: _Pool) -> None:
    global _sweeper
    with _lock:
        pool.idle_since = time.monotonic()
        _idle.append(pool)
        if _sweeper is None or not _sweeper.is_alive():
            _sweeper = threading.Thread(target=_sweep, name="outcore-buffers", daemon=True)
            _sweeper.start()


def _sweep() -> None:
    global _sweeper
    while True:
        time.sleep(_IDLE_SECONDS)
        with _lock:
            _idle[:] = [p for p in _idle if time.monotonic() - p.idle_since < _IDLE_SECONDS]
            if not _idle:
                _sweeper = None
                return
