"""Tiles that are kept in memory. As on a disk, a tile can be read only once it is committed."""

from __future__ import annotations

import numpy as np

from outcore.base.errors import IntegrityError
from outcore.base.regions import Coord, Region, extent, index, overlap
from outcore.storage.source import Block, Source
from outcore.storage.tiles.layout import Layout, Tiles
from outcore.storage.tiles.sparse import assemble


class _InMemory(Tiles):
    def __init__(self, layout: Layout) -> None:
        super().__init__(layout)
        self.blocks: dict[Coord, Block] = {}

    def fetched_bytes(self, region: Region) -> int:
        return 0

    def has(self, coord: Coord) -> bool:
        return coord in self.blocks

    def retire(self) -> None:
        self.blocks.clear()

    def _require_committed(self, region: Region) -> list[Coord]:
        coords = list(self.layout.tiles(region))
        for coord in coords:
            if coord not in self.blocks:
                raise IntegrityError(
                    f"tile {coord} of an intermediate of shape {self.shape} was read while it was "
                    "not committed. This is a fault in outcore; please report it"
                )
        return coords


class SharedArray(_InMemory):
    """One dense array, in which the threads of a process each compute their own tiles."""

    array: np.ndarray

    def prepare(self) -> None:
        self.array = (np.empty if self.pattern is None else np.zeros)(self.shape, self.dtype)

    def buffer(self, coord: Coord) -> np.ndarray:
        return self.array[index(self.layout.grid.region(coord))]

    def write(self, coord: Coord, block: Block) -> None:
        if not np.may_share_memory(block, self.array):
            self.buffer(coord)[...] = block
        self.blocks[coord] = None  # The elements are in the array.

    def read(self, region: Region, out: np.ndarray | None = None) -> np.ndarray:
        self._require_committed(region)
        return self.array[index(region)]

    def retire(self) -> None:
        super().retire()
        self.array = np.empty(0, self.dtype)  # A stage that no task needs has never had one.


class HeldTiles(_InMemory):
    """Tiles as separate blocks: sparse or scattered ones, and those that workers pass on."""

    def write(self, coord: Coord, block: Block) -> None:
        self.blocks[coord] = block

    def read(self, region: Region, out: np.ndarray | None = None) -> Block:
        coords, parts = self._require_committed(region), []
        if self.layout.fields:
            return [self.blocks[coord] for coord in coords]
        for coord in coords:
            tile, block = self.layout.grid.region(coord), self.blocks[coord]
            part = overlap(tile, region)
            parts.append((part, block if part == tile else block[index(part, tile)[:-1]]))
        if self.sparse:
            return assemble(region, parts, self.dtype)
        if [part for part, _ in parts] == [region]:
            return parts[0][1]
        result = np.zeros(extent(region), self.dtype)
        for part, block in parts:
            result[index(part, region)] = block
        return result


class AlreadyThere(_InMemory):
    """Data in this process's memory, standing in for the copy that a cluster would need."""

    def __init__(self, layout: Layout, source: Source) -> None:
        super().__init__(layout)
        self.source = source

    def write(self, coord: Coord, block: Block) -> None:
        raise AssertionError("every tile is there already")

    def read(self, region: Region, out: np.ndarray | None = None) -> Block:
        return self.source.read(region, out)
