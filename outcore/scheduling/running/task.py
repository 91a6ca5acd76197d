"""What a task does: make its tiles unless they are there, and commit them."""

from __future__ import annotations

import errno
import os
import threading
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager, nullcontext
from functools import cache
from typing import Any, NamedTuple

import numpy as np
import psutil

from outcore.base import buffers
from outcore.base.errors import OutcoreError
from outcore.base.regions import Coord
from outcore.base.warning import collect_warnings
from outcore.graph.core.node import Stage
from outcore.graph.core.reader import Reader
from outcore.scheduling.running.write_behind import WriteBehind
from outcore.storage.source import Block
from outcore.storage.tiles.layout import Tiles

# Seconds to wait before each new attempt after an I/O error that may pass.
RETRY_PAUSES = (0.1, 0.5, 2.0, 5.0)
_LASTING = {errno.ENOSPC, errno.EDQUOT, errno.EROFS, errno.EFBIG}

_thread = threading.local()


class Receipt(NamedTuple):
    tiles: int  # computed, rather than found committed
    bytes_read: int
    bytes_written: int
    memory: int  # the most that the process was seen to hold
    warnings: tuple[str, ...] = ()


def inside_task() -> bool:
    return getattr(_thread, "busy", False)


def make_tiles(
    stage: Stage,
    coords: Sequence[Coord],
    places: Mapping[Stage, Tiles],
    checkpoint: Callable[[], None] = lambda: None,
) -> Receipt:
    place, gauge = places[stage], _MemoryGauge()

    def before_read() -> None:
        checkpoint()
        gauge.sample_now_and_then()

    @contextmanager
    def unless_overtaken(coord: Coord) -> Iterator[None]:
        try:
            yield
        except (OutcoreError, OSError):
            # A twin of this task may have finished, and the scratch that it read been freed.
            if not place.has(coord) and not place.is_retired():
                raise

    def commit(coord: Coord, block: Block) -> None:
        with unless_overtaken(coord):
            retry(place.write, coord, block)

    def make(coord: Coord) -> bool:
        if place.has(coord) or place.is_retired():
            return False
        with unless_overtaken(coord):
            with np.errstate(all="ignore"):
                block = stage.compute(coord, reader, place.buffer(coord))
            gauge.sample()
            (behind or place).write(coord, block)
        return True

    chained = stage.recent_tiles and place.location is not None
    behind = WriteBehind(place, stage.recent_tiles, commit) if chained else None
    reader = Reader(lambda each: behind if behind and each is stage else places[each], before_read)
    was_busy, _thread.busy = inside_task(), True
    try:
        with buffers.reuse(id(stage)), behind or nullcontext(), collect_warnings() as warned:
            made = [coord for coord in coords if retry(make, coord)]
    finally:
        _thread.busy = was_busy
    written = sum(map(place.tile_bytes, made))
    return Receipt(len(made), reader.bytes_read, written, gauge.most, tuple(warned))


def retry(action: Callable[..., Any], *arguments: Any) -> Any:
    for pause in RETRY_PAUSES:
        try:
            return action(*arguments)
        except OSError as error:
            settled = OutcoreError | FileNotFoundError | PermissionError
            if isinstance(error, settled) or error.errno in _LASTING:
                raise
        time.sleep(pause)
    return action(*arguments)


_process = cache(psutil.Process)


def process_memory() -> int:
    return _process(os.getpid()).memory_info().rss


class _MemoryGauge:
    def __init__(self) -> None:
        self.most, self._last = 0, time.monotonic()

    def sample(self) -> None:
        self.most, self._last = max(self.most, process_memory()), time.monotonic()

    def sample_now_and_then(self) -> None:
        if time.monotonic() - self._last > 0.05:
            self.sample()
