"""A .npy or headerless file, written a tile at a time.

The file has no room for checksums, so a tile is committed by a marker beside it that holds one.
"""

from __future__ import annotations

import itertools
import math
import operator
import os
from collections.abc import Iterator
from contextlib import suppress

import numpy as np

from outcore.base.errors import IntegrityError
from outcore.base.regions import Coord, Region, split, volume
from outcore.base.units import MiB
from outcore.storage.files.location import Location
from outcore.storage.source import Block
from outcore.storage.tiles import shards
from outcore.storage.tiles.layout import Layout, Tiles


class FlatTiles(Tiles):
    """The tiles of one file, which is in the local folder `location` with their markers."""

    location: Location

    def __init__(self, location: Location, layout: Layout, header: bytes) -> None:
        super().__init__(layout)
        self.location, self.header, self.label = location, header, str(location)
        self.file = location / "data"

    def prepare(self) -> None:
        self.location.make_folder()
        with open(self.file.path, "r+b" if self.file.exists() else "wb") as file:
            file.write(self.header)
            file.truncate(self.measure_file())

    def measure_file(self) -> int:
        """Return the size of the finished file."""
        return len(self.header) + math.prod(self.shape) * self.dtype.itemsize

    def _runs(self, coord: Coord) -> Iterator[range]:
        """Yield the byte ranges that hold a tile. There is one unless the tile cuts its rows."""
        region, itemsize = self.layout.grid.region(coord), self.dtype.itemsize
        strides = [math.prod(self.shape[axis + 1 :]) * itemsize for axis in range(len(region))]
        cut = max((a for a, span in enumerate(region) if len(span) < self.shape[a]), default=0)
        length = volume(region[cut:]) * itemsize
        for corner in itertools.product(*region[:cut], *(span[:1] for span in region[cut:])):
            start = len(self.header) + sum(map(operator.mul, corner, strides))
            yield range(start, start + length)

    def _marker(self, coord: Coord) -> str:
        return f"{'-'.join(map(str, coord)) or 0}.crc"

    def tile_bytes(self, coord: Coord) -> int:
        return volume(self.layout.grid.region(coord)) * self.dtype.itemsize

    def write(self, coord: Coord, block: Block) -> None:
        data = shards.as_bytes(block)
        try:
            with open(self.file.path, "r+b") as file:
                written = 0
                for run in self._runs(coord):
                    file.seek(run.start)
                    written += file.write(data[written : written + len(run)].data)
                file.flush()
                os.fsync(file.fileno())  # Other hosts must see it, and nothing checks it later.
        except OSError as error:
            error.filename = self.file.path
            raise
        self.location.put(self._marker(coord), [shards.checksum(data)])

    def has(self, coord: Coord) -> bool:
        return (self.location / self._marker(coord)).exists()

    def committed(self) -> set[Coord]:
        names = set(self.location.children())
        return {coord for coord in self.layout.tiles() if self._marker(coord) in names}

    def check(self, coord: Coord) -> None:
        pieces = [piece for run in self._runs(coord) for piece in split(run, MiB)]
        with suppress(FileNotFoundError), self.file.ranges() as file:
            found = shards.checksum_of(file.read_many([(p.start, len(p)) for p in pieces]))
            if found == (self.location / self._marker(coord)).read_bytes():
                return
        raise IntegrityError(f"{self.file}: tile {coord} is damaged")

    def discard(self, coord: Coord) -> None:
        (self.location / self._marker(coord)).remove()

    def read(self, region: Region, out: np.ndarray | None = None) -> Block:
        raise AssertionError("a flat output is read only once it is finished")
