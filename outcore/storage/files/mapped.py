"""Files that this process has mapped into memory.

A write to a page that is already dirty does not move a file's modification time. Flushing makes
the pages clean, so that the next write does move it.
"""

from __future__ import annotations

import mmap
import os
from pathlib import Path
from typing import Any

import numpy as np
import xxhash

from outcore.base.errors import InputChangedError
from outcore.base.temporary import is_in_memory
from outcore.base.units import KiB, MiB
from outcore.storage.files.descriptors import sync_path
from outcore.storage.files.local import LocalLocation
from outcore.storage.files.location import Location
from outcore.storage.files.unchanged import OpenedFile, make_change_error

_MAPS = Path("/proc/self/maps")  # Only Linux has it.


class _FlushedFile(OpenedFile):
    """A file that was opened by name while this process could write to it through a map."""

    def fingerprint(self) -> tuple[Any, ...]:
        return *super().fingerprint(), *_hash_if_in_memory(self.location)


class _WritableMap(OpenedFile):
    """The file behind a writable `np.memmap`. Like any array, it may change between runs."""

    def check(self) -> None:
        try:
            status = os.stat(self.location.path)
        except FileNotFoundError:
            raise make_change_error(self.location) from None
        if status.st_size < self.stat.size:
            raise make_change_error(self.location)

    def fingerprint(self) -> tuple[Any, ...]:
        self.check()
        sync_path(self.location.path)
        now = OpenedFile.record(self.location)
        if now.inode != self.inode:
            raise make_change_error(self.location)
        return *now.stat, now.touched, now.sample, *_hash_if_in_memory(self.location)


def record_flushed(location: Location) -> OpenedFile:
    """Record a file, after flushing it if this process has a writable map of it."""
    if isinstance(location, LocalLocation) and any(b"w" in m[1] for m in _find_maps(location)):
        sync_path(location.path)
        return _FlushedFile.record(location)
    return OpenedFile.record(location)


def find_memmap(array: np.ndarray) -> np.memmap | None:
    """The `np.memmap` that `array` views, if any. Raise if touching it would be a bus error."""
    root: Any = array
    while hasattr(root.base, "base"):  # NumPy's stride tricks put other objects in the chain.
        root = root.base
    if not isinstance(root, np.memmap) or not isinstance(root.base, mmap.mmap):
        return None
    is_short = root.base.closed or root.base.size() < root.offset + root.nbytes
    if is_short and not Path(root.filename or "").is_block_device():  # A device reports no size.
        raise InputChangedError(
            f"{root.filename} was cut short or closed after it was mapped; map it again"
        )
    return root


def record_mapped(root: np.memmap) -> OpenedFile | None:
    """Record the file that holds a map's values. Return None if no path leads to them."""
    if root.mode == "c" or root.filename is None or not os.path.isfile(root.filename):
        return None
    location = LocalLocation(os.fspath(root.filename))
    file = record_flushed(location) if root.mode == "r" else _WritableMap.record(location)
    return file if _is_map_of(root, location) else None


def _is_map_of(root: np.memmap, location: Location) -> bool:
    if _MAPS.exists():
        spans = ([int(end, 16) for end in each[0].split(b"-")] for each in _find_maps(location))
        return any(start <= root.ctypes.data < stop for start, stop in spans)
    head = np.ravel(root, "K").view(np.uint8)[: 64 * KiB]
    with location.ranges() as file:
        return np.array_equal(file.read(root.offset, head.size), head)


def _find_maps(location: Location) -> list[list[bytes]]:
    """The addresses and permissions of each shared map of the file that is now at `location`."""
    lines = _MAPS.read_bytes().splitlines() if _MAPS.exists() else []
    # The kernel follows renames, and appends " (deleted)" to the path of a replaced file.
    path = os.fsencode(location.resolve().path)
    maps = (line.split(maxsplit=5) for line in lines if line.endswith(path))
    return [fields for fields in maps if fields[5] == path and fields[1].endswith(b"s")]


def _hash_if_in_memory(location: Location) -> list[str]:
    """A file system in memory never makes pages clean, so only the contents show a change."""
    if not is_in_memory(location.resolve().parent.path):
        return []
    digest = xxhash.xxh3_128()
    with open(location.path, "rb") as file:
        while piece := file.read(MiB):
            digest.update(piece)
    return [digest.hexdigest()]
