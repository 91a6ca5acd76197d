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
    def __init__(self, dtype: np.dtype, folder: str | None) -> None:
        self.dtype = dtype
        self.file = tempfile.TemporaryFile(dir=folder)  # noqa: SIM115

    def __getitem__(self, position: int) -> int:
        return int(self.read(range(position, position + 1))[0])

    def read(self, span: range) -> np.ndarray:
        out = np.empty(len(span), self.dtype)
        self.file.seek(span.start * self.dtype.itemsize)
        if self.file.readinto(out.view(np.uint8).data) != out.nbytes:
            raise AssertionError(f"{span} was never written")
        return out

    def write(self, position: int, items: np.ndarray) -> None:
        self.file.seek(position * self.dtype.itemsize)
        self.file.write(as_bytes(items.astype(self.dtype, copy=False)).data)


class Spill:
    """`folder` is where the files take their space: the system's temporary folder if None."""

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
        for vector in self._vectors:
            vector.file.close()

    def empty_like(self) -> Spill:
        return Spill(self.shape, self.dtype, self.folder)

    def read(self, span: range) -> Triplets:
        return Triplets(*(vector.read(span) for vector in self._vectors))

    def write(self, position: int, triplets: Triplets) -> None:
        for vector, items in zip(self._vectors, triplets, strict=True):
            vector.write(position, items)
        self.size = max(self.size, position + len(triplets.rows))

    def append(self, triplets: Triplets) -> None:
        self.write(self.size, triplets)

    def row_span(self, rows: range, first: int = 0) -> range:
        """Where `rows` are in a spill that is sorted by row, given that none is before `first`."""
        start = bisect_left(self.rows, rows.start, first, self.size)
        return range(start, bisect_left(self.rows, rows.stop, start, self.size))


def steps(span: range, step: int) -> Iterator[range]:
    return (span[first : first + step] for first in range(0, len(span), step))
