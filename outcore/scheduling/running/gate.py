"""Admitting tasks by the memory that each needs."""

from __future__ import annotations

import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import NamedTuple

from outcore.scheduling.planning.overlap import Overlap


class Slot(NamedTuple):
    """A task's right to compute. It calls `leave` when it has only its last commit left."""

    overlap: Overlap = Overlap()
    leave: Callable[[], None] = lambda: None


class MemoryGate:
    """Keeps a process's tasks within their room, however many threads it has."""

    def __init__(self) -> None:
        self._turn, self._changed, self._taken = threading.Lock(), threading.Condition(), 0

    @contextmanager
    def admit(
        self, size: int, overlap: Overlap, room: int, free_thread: Callable[[], None]
    ) -> Iterator[Slot]:
        """Wait until a task of `size` bytes fits. `free_thread` lets the next task start."""
        held = size + overlap.ahead

        def leave() -> None:
            nonlocal held
            self._give_back(held - overlap.behind)
            held = overlap.behind
            free_thread()

        # Tasks wait in turn, so that small ones cannot keep a large one out for ever.
        with self._turn, self._changed:
            self._changed.wait_for(lambda: not self._taken or self._taken + held <= room)
            self._taken += held
        try:
            yield Slot(overlap, leave)
        finally:
            self._give_back(held)

    def _give_back(self, size: int) -> None:
        with self._changed:
            self._taken -= size
            self._changed.notify_all()
