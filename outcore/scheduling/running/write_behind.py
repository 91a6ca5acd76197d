"""Committing a tile on a second thread, while the next one is computed."""

from __future__ import annotations

import contextvars
from collections.abc import Callable, Mapping
from concurrent.futures import Future, ThreadPoolExecutor
from typing import Any, Self

import numpy as np

from outcore.base.regions import Coord, Region, index, volume
from outcore.storage.source import Block, Source
from outcore.storage.tiles.layout import Tiles


class WriteBehind(Source):
    """Holds the last `count` tiles, so that the task can read them before they are committed."""

    def __init__(self, place: Tiles, count: int, commit: Callable[[Coord, Block], None]) -> None:
        self._place, self._count, self._commit = place, count, commit
        self.location = place.location
        self._recent: dict[Coord, tuple[Block, Future[None]]] = {}
        self._writer = ThreadPoolExecutor(1, "outcore-writer")

    def __enter__(self) -> Self:
        return self

    def __exit__(self, kind: Any, *_: Any) -> None:
        with self._writer:
            if kind is None:
                self._flush()
        self._recent.clear()

    def _flush(self) -> None:
        for _, written in self._recent.values():
            written.result()

    def write(self, coord: Coord, block: Block) -> None:
        if len(self._recent) >= self._count:
            oldest = next(iter(self._recent))
            self._recent[oldest][1].result()
            del self._recent[oldest]
        run = contextvars.copy_context().run
        self._recent[coord] = block, self._writer.submit(run, self._commit, coord, block)

    def _holding(self, region: Region) -> Coord | None:
        positions = self._place.layout.grid.touching(region)
        coord = tuple(span.start for span in positions)
        is_held = volume(positions) == 1 and coord in self._recent
        return coord if is_held and isinstance(self._recent[coord][0], np.ndarray) else None

    def read(self, region: Region, out: np.ndarray | None = None) -> Block:
        if (coord := self._holding(region)) is not None:
            return self._recent[coord][0][index(region, self._place.layout.grid.region(coord))]
        self._flush()
        return self._place.read(region, out)

    def read_fields(self, position: int, spans: Mapping[str, range | None]) -> list[np.ndarray]:
        self._flush()
        return self._place.read_fields(position, spans)

    def fetched_bytes(self, region: Region) -> int:
        return self._place.fetched_bytes(region) if self._holding(region) is None else 0

    def fingerprint(self) -> str:
        return self._place.fingerprint()
