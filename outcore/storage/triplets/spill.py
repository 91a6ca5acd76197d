"""Triplets in nameless temporary files, which vanish even if the process is killed."""

from __future__ import annotations

import tempfile
from bisect import bisect_left
from collections.abc import Iterator
from typing import Self

import numpy as np

from outcore.base.regions import Shape
from outcore.storage.source import Triplets
from outcore.storage.tiles.shards import as_bytes
from outcore.storage.tiles.sparse import index_dtype


class DiskVector:
    """A vector in a temporary file. It can be indexed, so `bisect` can search it."""

    def __init__(self, dtype: np.dtype, folder: str | None) -> None:
        self.dtype = dtype
        self.file = tempfile.TemporaryFile(dir=folder)  # noqa: SIM115

    def __getitem__(self, position: int) -> int:
        return int(self.read(range(position, position + 1))[0])

    def read(self, span: range) -> np.ndarray:
        """Read the elements at the positions in `span`."""
        out = np.empty(len(span), self.dtype)
        self.file.seek(span.start * self.dtype.itemsize)
        if self.file.readinto(out.view(np.uint8).data) != out.nbytes:
            raise AssertionError(f"{span} was never written")
        return out

    def write(self, position: int, items: np.ndarray) -> None:
        """Write elements from `position` on."""
        self.file.seek(position * self.dtype.itemsize)
        self.file.write(as_bytes(items.astype(self.dtype, copy=False)).data)


class Spill:
    """Triplets on disk, in `folder` or else in the system's temporary folder."""

    def __init__(self, shape: Shape, dtype: np.dtype, folder: str | None) -> None:
        self.shape, self.dtype, self.folder = shape, dtype, folder
        self.rows, self.columns = (DiskVector(index_dtype(size), folder) for size in shape)
        self.values = DiskVector(dtype, folder)
        self._vectors = self.rows, self.columns, self.values
        self.size = 0

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def close(self) -> None:
        """Close the files, which frees their space."""
        for vector in self._vectors:
            vector.file.close()

    def empty_like(self) -> Spill:
        """Make an empty spill for the same matrix, in the same folder."""
        return Spill(self.shape, self.dtype, self.folder)

    def read(self, span: range) -> Triplets:
        """Read the triplets at the positions in `span`."""
        return Triplets(*(vector.read(span) for vector in self._vectors))

    def write(self, position: int, triplets: Triplets) -> None:
        """Write triplets from `position` on."""
        for vector, items in zip(self._vectors, triplets, strict=True):
            vector.write(position, items)
        self.size = max(self.size, position + len(triplets.rows))

    def append(self, triplets: Triplets) -> None:
        """Write triplets at the end."""
        self.write(self.size, triplets)

    def row_span(self, rows: range, first: int = 0) -> range:
        """Where `rows` are in a spill that is sorted by row, given that none is before `first`."""
        start = bisect_left(self.rows, rows.start, first, self.size)
        return range(start, bisect_left(self.rows, rows.stop, start, self.size))


def steps(span: range, step: int) -> Iterator[range]:
    """Cut `span` into pieces of `step` positions, counted from its start."""
    return (span[first : first + step] for first in range(0, len(span), step))
