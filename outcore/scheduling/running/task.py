"""What a task does: make its tiles unless they are there, and commit them."""

from __future__ import annotations

import time
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from typing import NamedTuple

import numpy as np

from outcore.base import buffers
from outcore.base.errors import OutcoreError
from outcore.base.process import IS_INSIDE_TASK, process_memory
from outcore.base.regions import Coord
from outcore.base.retrying import retry
from outcore.base.warning import collect_warnings
from outcore.graph.core.node import Stage
from outcore.graph.core.reader import Reader
from outcore.graph.core.stream import ReadAhead
from outcore.scheduling.running.gate import Slot
from outcore.scheduling.running.write_behind import WriteBehind
from outcore.storage.source import Block, Source
from outcore.storage.tiles.layout import Tiles

_SAMPLING_SECONDS = 0.05


class Receipt(NamedTuple):
    """What a task reports when it ends."""

    tiles: int  # Tiles that were found committed do not count.
    bytes_read: int
    bytes_written: int
    memory: int  # This is the most that the process was seen to hold.
    warnings: tuple[str, ...] = ()
    ranks: tuple[int, ...] = ()  # A low-rank stage gives each tile's rank, or -1 if it was there.
    # These went on computing, reading, committing, and committing while the next task computed.
    seconds: tuple[float, ...] = (0.0, 0.0, 0.0, 0.0)
    retries: int = 0


def make_tiles(
    stage: Stage,
    coords: Sequence[Coord],
    places: Mapping[Stage, Tiles],
    checkpoint: Callable[[], None] = lambda: None,
    slot: Slot = Slot(),  # noqa: B008
    gauge: Callable[[], int] = process_memory,
) -> Receipt:
    """Compute and commit those of `coords` that are missing. `checkpoint` may raise to stop."""
    token = IS_INSIDE_TASK.set(True)
    try:
        with collect_warnings() as messages, np.errstate(all="ignore"):
            return _Task(stage, places, checkpoint, slot, gauge).run(coords, messages)
    finally:
        IS_INSIDE_TASK.reset(token)


class _Task:
    def __init__(
        self,
        stage: Stage,
        places: Mapping[Stage, Tiles],
        checkpoint: Callable[[], None],
        slot: Slot,
        gauge: Callable[[], int],
    ) -> None:
        self.stage, self.places, self.place = stage, places, places[stage]
        self.checkpoint, self.slot, self.gauge = checkpoint, slot, gauge
        self.behind: WriteBehind | None = None
        self.most_memory, self.sampled_at = 0, time.monotonic()
        self.ranks: dict[Coord, int] = {}
        self.retried: list[type] = []
        self.making = 0.0  # These seconds went on computing and reading.

    def run(self, coords: Sequence[Coord], warnings: Collection[str]) -> Receipt:
        is_stored, overlap = self.place.location is not None, self.slot.overlap
        ahead, started, left = ReadAhead(overlap.ahead), time.perf_counter(), 0.0
        reader = Reader(self._find_source, self._before_read, ahead)
        with ExitStack() as stack:
            if is_stored and (count := self.stage.recent_tiles or int(overlap.behind > 0)):
                self.behind = stack.enter_context(WriteBehind(self.place, count, self._commit))
            with buffers.reuse(id(self.stage), gives_away=not is_stored), ahead:
                made = [at for at in coords if retry(self._make, at, reader, retried=self.retried)]
            if made and overlap.behind:
                self.slot.leave()
                left = time.perf_counter()
        ended = time.perf_counter()
        left, reading = left or ended, min(ahead.seconds, self.making)
        seconds = self.making - reading, reading, left - started - self.making, ended - left
        written = sum(map(self.place.tile_bytes, made))
        ranks = tuple(self.ranks.get(coord, -1) for coord in coords) if self.ranks else ()
        sizes = len(made), ahead.bytes_read, written, self.most_memory
        return Receipt(*sizes, tuple(warnings), ranks, seconds, len(self.retried))

    def _make(self, coord: Coord, reader: Reader) -> bool:
        if self._is_settled(coord):
            return False
        with self._unless_overtaken(coord):
            started = time.perf_counter()
            try:
                reader = reader.stream(self.stage.reads(coord))
                block = self.stage.compute(coord, reader, self.place.buffer(coord))
            finally:
                self.making += time.perf_counter() - started
            self._sample_memory()
            if (rank := self.stage.find_rank(coord, block)) is not None:
                self.ranks[coord] = rank
            (self.behind or self.place).write(coord, block)
        return True

    def _commit(self, coord: Coord, block: Block) -> None:
        with self._unless_overtaken(coord):
            retry(self.place.write, coord, block, retried=self.retried)

    def _is_settled(self, coord: Coord) -> bool:
        return self.place.has(coord) or self.place.is_retired()

    @contextmanager
    def _unless_overtaken(self, coord: Coord) -> Iterator[None]:
        try:
            yield
        except (OutcoreError, OSError):
            # Dask can run a task twice at once. If the other copy has finished, the scratch that
            # this one was reading may have been freed, and that is no fault.
            if not self._is_settled(coord):
                raise

    def _find_source(self, stage: Stage) -> Source:
        return self.behind if self.behind and stage is self.stage else self.places[stage]

    def _before_read(self) -> None:
        self.checkpoint()
        if time.monotonic() - self.sampled_at > _SAMPLING_SECONDS:
            self._sample_memory()

    def _sample_memory(self) -> None:
        self.most_memory = max(self.most_memory, self.gauge())
        self.sampled_at = time.monotonic()
