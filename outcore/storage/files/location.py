"""Paths and URLs behind one small interface: ranged reads, atomic puts, listing, removal."""

from __future__ import annotations

import re
from abc import ABC, abstractmethod
from collections.abc import Iterable, Iterator, Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass, replace
from typing import Any, BinaryIO, NamedTuple, Self

import numpy as np

PARTIAL_SUFFIX = ".partial"
JOB_SUFFIX = ".outcore-job"


class Stat(NamedTuple):
    size: int
    version: int | str  # the modification time in nanoseconds, or an ETag


FillRequest = tuple[int, Sequence[np.ndarray]]  # an offset, and byte arrays for what follows it


class RangeReader(ABC):
    """An open file. Offsets below zero count from its end."""

    @abstractmethod
    def read_many(self, ranges: Sequence[tuple[int, int]]) -> Iterator[np.ndarray]:
        """The bytes of each (offset, length), short at the end of the file.

        Each array is valid only until the next is asked for.
        """

    def read(self, offset: int, length: int) -> np.ndarray:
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

    def prefetch(self, offset: int, length: int) -> None:  # noqa: B027
        """Say that a range will be read soon."""


@dataclass(frozen=True, repr=False)
class Location(ABC):
    """A file or folder. Its text form never shows credentials."""

    path: str

    def __truediv__(self, name: str) -> Self:
        return replace(self, path=f"{self.path}/{name}")

    def __repr__(self) -> str:
        return re.sub(r"(?<=://)[^/]*@|\?.*", "", self.path) if "://" in self.path else self.path

    @property
    def name(self) -> str:
        return repr(self).rpartition("/")[2]

    @property
    def parent(self) -> Self:
        return replace(self, path=self.path.rpartition("/")[0] or "/")

    def with_suffix(self, suffix: str) -> Self:
        return replace(self, path=self.path + suffix)

    def resolve(self) -> Self:
        """The same place, with symbolic links followed."""
        return self

    def read_bytes(self) -> bytes:
        with self.open() as file:
            return file.read()

    @abstractmethod
    def exists(self) -> bool: ...

    @abstractmethod
    def is_folder(self) -> bool: ...

    @abstractmethod
    def stat(self) -> Stat: ...

    @abstractmethod
    def files(self) -> dict[str, Stat]:
        """Every file below this folder, by relative path; none if there is no folder."""

    @abstractmethod
    def children(self) -> list[str]: ...

    @abstractmethod
    def open(self) -> BinaryIO: ...

    @abstractmethod
    def ranges(self) -> AbstractContextManager[RangeReader]: ...

    @abstractmethod
    def make_folder(self) -> None: ...

    @abstractmethod
    def put(self, name: str, parts: Iterable[Any], size: int = 0) -> None:
        """Make the file `name` below this folder from buffers, all at once or not at all.

        `size`, if given, is no more than the buffers' total.
        """

    @abstractmethod
    def remove(self) -> None:
        """Remove this file or folder, if it exists."""
