"""Paths and URLs behind one small interface: ranged reads, atomic puts, listing, removal."""

from __future__ import annotations

import json
import math
from abc import ABC, abstractmethod
from collections.abc import Callable, Collection, Iterable, Iterator, Sequence
from contextlib import AbstractContextManager, nullcontext, suppress
from dataclasses import dataclass, replace
from typing import Any, BinaryIO, ClassVar, NamedTuple, Self

import numpy as np

from outcore.base.redaction import redact_url

PARTIAL_SUFFIX = ".partial"
JOB_SUFFIX = ".outcore-job"
ZARR_METADATA_NAMES = ("zarr.json", ".zarray", ".zgroup")


class Stat(NamedTuple):
    """A file's size, and a version that changes when the file is written.

    On a disk the version is the modification time in nanoseconds. On a server it is an ETag or a
    time, and it is empty if the server gives neither. A change can then go unnoticed.
    """

    size: int
    version: int | str


# A request is an offset, and byte arrays for what follows it.
FillRequest = tuple[int, Sequence[np.ndarray]]


class RangeReader(ABC):
    """An open file. Offsets below zero count from its end."""

    @abstractmethod
    def read_many(self, ranges: Sequence[tuple[int, int]]) -> Iterator[np.ndarray]:
        """Yield the bytes of each (offset, length). Only the end of the file cuts one short.

        Each array is valid only until the next is asked for.
        """

    def read(self, offset: int, length: int) -> np.ndarray:
        """Read one range."""
        return next(self.read_many([(offset, length)]))

    def fill(self, requests: Iterable[FillRequest]) -> Iterator[bool]:
        """Fill each request's arrays in turn, and say whether the file reached that far."""
        requests = list(requests)
        ranges = [(offset, sum(map(len, arrays))) for offset, arrays in requests]
        for (_, arrays), data in zip(requests, self.read_many(ranges), strict=True):
            is_whole = len(data) == sum(map(len, arrays))
            for array in arrays if is_whole else ():
                array[...], data = data[: len(array)], data[len(array) :]
            yield is_whole

    def fill_rows(self, offsets: Sequence[int], rows: np.ndarray) -> bool:
        """Fill each row of a matrix of bytes from its offset, and say whether all are whole."""
        return all(self.fill(zip(offsets, zip(rows), strict=True)))

    def prefetch(self, offset: int, length: int) -> None:  # noqa: B027
        """Say that a range will be read soon."""


@dataclass(frozen=True, repr=False)
class Location(ABC):
    """A file or folder. Its text form never shows credentials.

    The methods that have a body give an object store's answer, which a disk improves on.
    """

    path: str
    is_local: ClassVar[bool] = False  # If true, the operating system can open `path`.

    def __truediv__(self, name: str) -> Self:
        return replace(self, path=f"{self.path}/{name}")

    def __repr__(self) -> str:
        return redact_url(self.path) if "://" in self.path else self.path

    @property
    def name(self) -> str:
        """The last part of the path."""
        return repr(self).rpartition("/")[2]

    @property
    def parent(self) -> Self:
        """The folder that holds this."""
        return replace(self, path=self.path.rpartition("/")[0] or "/")

    def parents(self) -> Iterator[Self]:
        """Yield the folders above this, nearest first, as far as the root or the bucket."""
        folder = self
        while "/" in repr(folder).split("://")[-1].strip("/"):
            yield (folder := folder.parent)

    def hash_address(self) -> str:
        """Return what tells this location from others that have the same text form."""
        return ""

    def nearest_existing(self) -> Self:
        """Return this location or, if a disk has nothing here, the nearest folder above it."""
        return self

    def with_suffix(self, suffix: str) -> Self:
        """Return the location beside this one whose name has `suffix` added."""
        return replace(self, path=self.path + suffix)

    def resolve(self) -> Self:
        """Return the same place, with symbolic links followed."""
        return self

    @abstractmethod
    def exists(self) -> bool:
        """Whether anything is here. Storage that is out of reach raises an OSError."""

    def is_file(self) -> bool:
        """Whether this exists, for a path at which no folder can be."""
        return self.exists()

    @abstractmethod
    def is_folder(self) -> bool:
        """Whether this is a folder, or a prefix of objects."""

    @abstractmethod
    def is_empty_folder(self) -> bool:
        """Whether this is a folder that holds nothing."""

    def is_link(self) -> bool:
        """Whether this is a symbolic link."""
        return False

    def is_special(self) -> bool:
        """Whether this is a pipe, a device or a socket."""
        return False

    @abstractmethod
    def stat(self) -> Stat:
        """Return this file's size and version."""

    @abstractmethod
    def files(self) -> dict[str, Stat]:
        """List every file below this folder, by relative path. A missing folder has none."""

    @abstractmethod
    def children(self) -> list[str]:
        """List the names directly below this folder, in order. A missing folder has none."""

    @abstractmethod
    def list_matches(self) -> list[Self]:
        """List what this path matches as a pattern with wildcards, in the order of the names."""

    @abstractmethod
    def open(self) -> BinaryIO:
        """Open this file to read it as a stream."""

    @abstractmethod
    def read_bytes(self) -> bytes:
        """Read all of this file."""

    def read_json(self) -> dict[str, Any]:
        """Read a JSON object. The result is empty if the file is missing or damaged."""
        absences = FileNotFoundError, NotADirectoryError, IsADirectoryError
        with suppress(*absences, ValueError, RecursionError):
            if isinstance(document := json.loads(self.read_bytes()), dict):
                return document
        return {}

    @abstractmethod
    def ranges(self) -> AbstractContextManager[RangeReader]:
        """Open this file to read ranges of it."""

    @abstractmethod
    def make_folder(self) -> None:
        """Make this folder and those above it, unless they exist."""

    def make_private_folder(self) -> None:
        """As `make_folder`, but other users cannot enter this one, if the storage has modes."""
        self.make_folder()

    @abstractmethod
    def put(self, name: str, parts: Iterable[Any], size: int = 0) -> None:
        """Make the file `name` below this folder from buffers, all at once or not at all.

        `size` is a hint for reserving space, and must not exceed the buffers' total.
        """

    @abstractmethod
    def remove(self) -> None:
        """Remove this file or folder, if it exists."""

    def remove_emptied(self) -> None:
        """Remove a folder that the caller has emptied. A disk spares it if a run has moved in."""
        self.remove()

    def lock(self) -> Callable[[], None]:
        """Lock this file, and return the call that unlocks it. An object store has no locks.

        Raises BlockingIOError if the lock is held, by this process or another. Some shared disks
        have no locks either.
        """
        return lambda: None

    def lock_folder(self) -> AbstractContextManager[None]:
        """Wait until no other caller holds this folder, and hold it, if the storage has locks."""
        return nullcontext()

    def sync(self) -> None:  # noqa: B027
        """Make this file, or everything in this folder, survive a power cut."""

    def sync_name(self) -> None:  # noqa: B027
        """Make this name, and the others in its folder, survive a power cut."""

    def inherit_permissions(self, old: Self) -> None:  # noqa: B027
        """Give this the permissions of `old`, which it will replace, if the storage has modes."""

    def device(self) -> int | None:
        """Return the number of the disk that holds this path, or None if there is no disk."""
        return None

    def free_bytes(self) -> float:
        """Return the room that is left for files in this folder."""
        return math.inf

    def read_mark(self) -> bytes | None:
        """Return what `write_mark` attached to this file or folder, if anything."""
        return None

    def write_mark(self, mark: bytes) -> None:  # noqa: B027
        """Attach a few bytes to this file or folder, if the storage has a place for them."""

    @abstractmethod
    def signature(self, markers: Collection[str]) -> object:
        """Return a value that changes when this is replaced, or None if nothing whole is here.

        `markers` are the names of the files whose presence shows that a folder is complete.
        """

    @abstractmethod
    def publish(self, target: Self, aside: Self, markers: Collection[str]) -> None:
        """Put this file or folder at `target`, in steps that can be repeated after a crash.

        What was at `target` is removed, moved to `aside`, or left here in exchange. A reader never
        finds `markers` in an incomplete folder.
        """

    def is_published_at(self, target: Self, markers: Collection[str]) -> bool:
        """Whether `publish` has finished, although this still exists."""
        return self.signature(markers) == target.signature(markers)
