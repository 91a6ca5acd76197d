"""What a task does: make its tiles unless they are there, and commit them."""

from __future__ import annotations

import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any, NamedTuple

import numpy as np

from outcore.base import buffers
from outcore.base.errors import OutcoreError
from outcore.base.process import IS_INSIDE_TASK, process_memory
from outcore.base.regions import Coord
from outcore.base.retrying import call_patiently, collect_retries
from outcore.base.warning import collect_warnings
from outcore.graph.core.node import Stage
from outcore.graph.core.reader import Reader
from outcore.graph.core.stream import ReadAhead
from outcore.scheduling.running.gate import Slot
from outcore.scheduling.running.write_behind import WriteBehind
from outcore.storage.source import Block, Source
from outcore.storage.tiles.layout import Tiles

# These are the seconds to wait before each new attempt after an I/O error that may pass.
RETRY_PAUSES = (0.1, 0.5, 2.0, 5.0)
_SAMPLING_SECONDS = 0.05


class Receipt(NamedTuple):
    """What a task reports when it ends."""

    tiles: int  # Tiles that were found committed do not count.
    bytes_read: int
    bytes_written: int
    memory: int  # This is the most that the process was seen to hold.
    warnings: tuple[str, ...] = ()
    ranks: tuple[int, ...] = ()  # If a stage's tiles have ranks, those made have theirs, others -1.
    # It spent these on computing, reading, committing, and committing after it had left its slot.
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
        with (
            collect_warnings() as messages,
            collect_retries() as retried,
            np.errstate(all="ignore"),
        ):
            receipt = _Task(stage, places, checkpoint, slot, gauge).run(coords)
        return receipt._replace(warnings=tuple(messages), retries=len(retried))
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
        # These seconds went on computing and reading, and the rest on committing.
        self.making = 0.0

    def run(self, coords: Sequence[Coord]) -> Receipt:
        is_stored, overlap = self.place.location is not None, self.slot.overlap
        ahead, started, left = ReadAhead(overlap.ahead), time.perf_counter(), 0.0
        reader = Reader(self._find_source, self._before_read, ahead)
        with ExitStack() as stack:
            if is_stored and (count := self.stage.recent_tiles or int(overlap.behind > 0)):
                self.behind = stack.enter_context(WriteBehind(self.place, count, self._commit))
            with buffers.reuse(id(self.stage), gives_away=not is_stored), ahead:
                made = [coord for coord in coords if retry(self._make, coord, reader)]
            if made and overlap.behind:
                self.slot.leave()
                left = time.perf_counter()
        ended = time.perf_counter()
        left, reading = left or ended, min(ahead.seconds, self.making)
        seconds = self.making - reading, reading, left - started - self.making, ended - left
        written = sum(map(self.place.tile_bytes, made))
        ranks = tuple(self.ranks.get(coord, -1) for coord in coords) if self.ranks else ()
        return Receipt(len(made), reader.bytes_read, written, self.most_memory, (), ranks, seconds)

    def _make(self, coord: Coord, reader: Reader) -> bool:
        if self._is_settled(coord):
            return False
        with self._unless_overtaken(coord):
            started = time.perf_counter()
            try:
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
            retry(self.place.write, coord, block)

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


def retry(action: Callable[..., Any], *arguments: Any) -> Any:
    """Call `action`, and call it again after an I/O error of a kind that may pass."""
    return call_patiently(partial(action, *arguments), RETRY_PAUSES)
