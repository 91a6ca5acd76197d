"""Noticing that an input file is no longer the one that was opened."""

from __future__ import annotations

import os
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any, Self

import xxhash

from outcore.base.errors import InputChangedError
from outcore.base.units import KiB
from outcore.storage.files.local import LocalLocation
from outcore.storage.files.location import Location, Stat

_SAMPLES = 8
_SAMPLE_BYTES = 4 * KiB


def make_change_error(what: object) -> InputChangedError:
    """The error for an input that differs from what was opened."""
    return InputChangedError(f"{what} changed after it was opened; open it again and rerun")


def describe_unversioned(location: Location) -> str:
    """Say why data is untracked, if its server does not say when it changes."""
    return f"the server gives no ETag or modification time for {location}"


@dataclass(frozen=True)
class OpenedFile:
    """A file as it was when it was opened. The last three fields are for local files only."""

    location: Location
    stat: Stat
    inode: int = 0
    touched: int = 0  # This is the time of the last change of any kind, which cannot be set.
    sample: str = ""  # This is a digest of a few pieces of the contents.

    @classmethod
    def record(cls, location: Location) -> Self:
        """Note what the file is now. Call this before reading anything from it."""
        stat = location.stat()
        if not isinstance(location, LocalLocation):
            return cls(location, stat)
        status = os.stat(location.path)
        return cls(location, stat, status.st_ino, status.st_ctime_ns, _sample(location, stat.size))

    @property
    def untracked(self) -> str | None:
        """Why `fingerprint` may miss a change, if it may."""
        return describe_unversioned(self.location) if self.stat.version == "" else None

    def check(self) -> None:
        """Raise if the size or the time has changed. This is quick, and holds on any host."""
        try:
            if self.location.stat() != self.stat:
                raise make_change_error(self.location)
        except FileNotFoundError:
            raise make_change_error(self.location) from None

    @contextmanager
    def watch(self) -> Iterator[None]:
        """Check the file after reading it. If the reading failed, a change is the real reason."""
        try:
            yield
        except Exception:
            self.check()
            raise
        self.check()

    def fingerprint(self) -> tuple[Any, ...]:
        """Return what changes with the contents, even if the modification time is put back."""
        self.check()
        if not isinstance(self.location, LocalLocation):
            return *self.stat, self.location.hash_address()
        now = OpenedFile.record(self.location)
        # Neither sign is enough alone: chmod moves the time, and some mounts renumber inodes.
        is_replaced = now.inode != self.inode and now.touched != self.touched
        if is_replaced or now.sample != self.sample:
            raise make_change_error(self.location)
        # What was read on opening, such as an imported table, dates from the earlier time.
        return *self.stat, self.sample, self.touched, now.touched


def _sample(location: Location, size: int) -> str:
    last, digest = max(0, size - _SAMPLE_BYTES), xxhash.xxh3_64()
    starts = sorted({last * at // (_SAMPLES - 1) for at in range(_SAMPLES)})
    with location.ranges() as file:
        for piece in file.read_many([(start, _SAMPLE_BYTES) for start in starts]):
            digest.update(piece.data)
    return digest.hexdigest()
