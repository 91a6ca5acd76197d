"""A .npy or headerless file, written in tiles that are each one run of its bytes.

The file has no room for checksums, so a tile is committed by a marker beside it that holds one.
"""

from __future__ import annotations

import math
import os

import numpy as np

from outcore.base.errors import IntegrityError
from outcore.base.regions import Coord, Region, volume
from outcore.storage import shards
from outcore.storage.location import LocalLocation
from outcore.storage.source import Block
from outcore.storage.tiles import Layout, Tiles


class FlatTiles(Tiles):
    location: LocalLocation

    def __init__(self, location: LocalLocation, layout: Layout, header: bytes) -> None:
        super().__init__(layout)
        self.location, self.header, self.label = location, header, str(location)
        self.file = location / "data"

    def prepare(self) -> None:
        self.location.make_folder()
        with open(self.file.path, "r+b" if self.file.exists() else "wb") as file:
            file.write(self.header)
            file.truncate(len(self.header) + math.prod(self.shape) * self.dtype.itemsize)

    def _offset(self, coord: Coord) -> int:
        starts = [span.start for span in self.layout.grid.region(coord)]
        elements = sum(at * math.prod(self.shape[axis + 1 :]) for axis, at in enumerate(starts))
        return len(self.header) + elements * self.dtype.itemsize

    def _marker(self, coord: Coord) -> str:
        return f"{self._offset(coord)}.crc"

    def tile_bytes(self, coord: Coord) -> int:
        return volume(self.layout.grid.region(coord)) * self.dtype.itemsize

    def write(self, coord: Coord, block: Block) -> None:
        data = shards.as_bytes(block)
        with open(self.file.path, "r+b") as file:
            file.seek(self._offset(coord))
            file.write(data.data)
            file.flush()
            os.fsync(file.fileno())  # other hosts must see it, and nothing checks it later
        self.location.put(self._marker(coord), [shards.checksum(data)])

    def has(self, coord: Coord) -> bool:
        return (self.location / self._marker(coord)).exists()

    def committed(self) -> set[Coord]:
        names = set(self.location.children())
        return {coord for coord in self.layout.tiles() if self._marker(coord) in names}

    def check(self, coord: Coord) -> None:
        if self.file.exists():
            with self.file.ranges() as file:
                found = shards.checksum(file.read(self._offset(coord), self.tile_bytes(coord)))
            if found == (self.location / self._marker(coord)).read_bytes():
                return
        raise IntegrityError(f"{self.file}: the bytes from {self._offset(coord)} are damaged")

    def discard(self, coord: Coord) -> None:
        (self.location / self._marker(coord)).remove()

    def read(self, region: Region, out: np.ndarray | None = None) -> Block:
        raise AssertionError("a flat output is read only once it is finished")
