"""A file object made of ranged reads.

Unlike fsspec's files, it has a position of its own on every file system, and its reads get the
checks and the error messages of `Location.ranges`.
"""

from __future__ import annotations

import io
from typing import Any

from outcore.base.units import KiB, MiB
from outcore.storage.files.location import Location


def read_ahead(location: Location) -> int:
    """The bytes fetched at once. Remote requests are slow to start, so they are larger."""
    return 16 * KiB if location.is_local else MiB


def open_ranged(location: Location, size: int, buffer: int | None = None) -> io.BufferedReader:
    """Open a file of `size` bytes. By default it has a buffer of `read_ahead(location)` bytes."""
    return io.BufferedReader(_RangedFile(location, size), buffer or read_ahead(location))


class _RangedFile(io.RawIOBase):
    def __init__(self, location: Location, size: int) -> None:
        self.location, self.size, self.position = location, size, 0

    def readable(self) -> bool:
        return True

    def seekable(self) -> bool:
        return True

    def seek(self, offset: int, whence: int = io.SEEK_SET) -> int:
        position = offset + (0, self.position, self.size)[whence]
        if position < 0:
            raise OSError(f"{self.location} has no byte {position}")
        self.position = position
        return position

    def readall(self) -> bytes:
        return self.read(max(0, self.size - self.position)) or b""

    def readinto(self, buffer: Any) -> int:
        wanted = min(len(buffer), self.size - self.position)
        if wanted <= 0:
            return 0
        with self.location.ranges() as file:
            data = file.read(self.position, wanted)
            buffer[: data.size] = data.data
        self.position += data.size
        return data.size


def read_start(location: Location, count: int) -> bytes:
    """Read the first `count` bytes of a file, or all of a shorter one."""
    with open_ranged(location, location.stat().size) as file:
        return file.read(count)
