"""A .npy or headerless file, written a tile at a time.

The file has no room for checksums, so a tile is committed by a marker beside it that holds one.
Two hosts that write to one file can undo each other's writes, since each cache sends back whole
pages or a whole list of blocks. So a task on another host than the driver puts the tile's bytes
into the marker, after the checksum, and the driver moves them into the file at the end.
"""

from __future__ import annotations

import itertools
import math
import operator
import os
from collections.abc import Iterable, Iterator
from contextlib import suppress
from typing import Any

import numpy as np

from outcore.base.errors import IntegrityError
from outcore.base.regions import Coord, Region, split, volume
from outcore.base.units import MiB
from outcore.storage.files.location import Location
from outcore.storage.files.shared_disk import name_cache
from outcore.storage.source import Block
from outcore.storage.tiles import shards
from outcore.storage.tiles.layout import Layout, Tiles

_PIECE_BYTES = 2 * MiB


class FlatTiles(Tiles):
    """The tiles of one file, which is in the local folder `location` with their markers."""

    location: Location

    def __init__(self, location: Location, layout: Layout, header: bytes) -> None:
        super().__init__(layout)
        self.location, self.header, self.label = location, header, str(location)
        self.file, self._writing_cache = location / "data", name_cache(location)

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
        marker: list[Any] = [shards.checksum(data)]
        if name_cache(self.location) == self._writing_cache:
            self._write_pieces(coord, (data[p.start : p.stop] for p in self._cut(coord, True)))
        else:
            marker.append(data.data)
        self.location.put(self._marker(coord), marker)

    def _cut(self, coord: Coord, is_packed: bool) -> Iterator[range]:
        """Cut a tile into short ranges of bytes: of the file or, if packed, of the tile alone."""
        done = 0
        for piece in (piece for run in self._runs(coord) for piece in split(run, _PIECE_BYTES)):
            yield range(done, done + len(piece)) if is_packed else piece
            done += len(piece)

    def _write_pieces(self, coord: Coord, pieces: Iterable[np.ndarray]) -> None:
        try:
            with open(self.file.path, "r+b") as file:
                for span, piece in zip(self._cut(coord, False), pieces, strict=True):
                    file.seek(span.start)
                    file.write(piece.data)
                file.flush()
                os.fsync(file.fileno())  # The marker must not reach the disk before the tile.
        except OSError as error:
            error.filename = self.file.path
            raise

    def _read_pieces(self, coord: Coord, is_in_marker: bool) -> Iterator[np.ndarray]:
        holder = self.location / self._marker(coord) if is_in_marker else self.file
        skipped = shards.CRC_SIZE * is_in_marker
        with holder.ranges() as file:
            spans = self._cut(coord, is_in_marker)
            yield from file.read_many([(skipped + span.start, len(span)) for span in spans])

    def _read_marker(self, coord: Coord) -> tuple[bytes, bool]:
        """Return a tile's checksum, and whether its bytes are still in the marker."""
        with (self.location / self._marker(coord)).open() as file:
            return file.read(shards.CRC_SIZE), bool(file.read(1))

    def assemble(self) -> None:
        """Move the tiles that other hosts have made into the file."""
        for coord in self.layout.tiles():
            crc, is_in_marker = self._read_marker(coord)
            if is_in_marker:
                self.check(coord)
                self._write_pieces(coord, self._read_pieces(coord, True))
                self.location.put(self._marker(coord), [crc])

    def has(self, coord: Coord) -> bool:
        return (self.location / self._marker(coord)).is_file()

    def committed(self) -> set[Coord]:
        names = set(self.location.children())
        return {coord for coord in self.layout.tiles() if self._marker(coord) in names}

    def check(self, coord: Coord) -> None:
        with suppress(FileNotFoundError):
            crc, is_in_marker = self._read_marker(coord)
            if shards.checksum_of(self._read_pieces(coord, is_in_marker)) == crc:
                return
        raise IntegrityError(f"{self.file}: tile {coord} is damaged")

    def discard(self, coord: Coord) -> None:
        (self.location / self._marker(coord)).remove()

    def read(self, region: Region, out: np.ndarray | None = None) -> Block:
        raise AssertionError("a flat output is read only once it is finished")
