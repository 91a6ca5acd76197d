"""What Zarr's and HDF5's arrays share: they are decoded a few whole chunks at a time."""

from __future__ import annotations

import math
from abc import abstractmethod
from contextlib import AbstractContextManager
from typing import Any

import numpy as np

from outcore.base import buffers
from outcore.base.regions import Grid, Region, Shape, band, boxes, extent, index, volume
from outcore.base.units import MiB
from outcore.storage.source import Source

_BYTES_AT_ONCE = 2 * MiB
_REQUESTS_TO_OPEN = 2  # Each read fetches the metadata, and checks that it has not changed.


class ChunkedArray(Source):
    """An array that another library decodes."""

    chunk: Shape
    chunks_at_once = 64  # Each chunk costs its library some kilobytes, however small it is.
    bookkeeping = 0  # Indices and read-ahead buffers take this many bytes.

    @abstractmethod
    def _open_checked(self) -> AbstractContextManager[Any]:
        """Open the library's array, and check that it is the one that was first opened."""

    @abstractmethod
    def count_written(self) -> int:
        """An upper bound on the elements that are stored. The rest read as the fill value."""

    @property
    def grain(self) -> Shape:
        return self.chunk

    @property
    def _elements_at_once(self) -> int:
        chunk = math.prod(self.chunk)
        chunks = math.prod(-(-n // c) for n, c in zip(self.shape, self.chunk, strict=True))
        fitting = _BYTES_AT_ONCE // (chunk * self.dtype.itemsize)
        return chunk * max(1, min(fitting, self.chunks_at_once, chunks))

    @property
    def overhead(self) -> int:
        # A read holds the stored bytes, two decoding stages, and the library's own result.
        return 4 * self._elements_at_once * self.dtype.itemsize + self.bookkeeping

    def count_requests(self, region: Region) -> int:
        touched = Grid.regular(self.shape, self.chunk).touching(region)
        return volume(touched) + _REQUESTS_TO_OPEN

    def read(self, region: Region, out: np.ndarray | None = None) -> np.ndarray:
        if out is None:
            out = buffers.empty(extent(region), self.dtype)
        # The box is counted in chunks, because one that overhangs the edge is decoded whole.
        touched = tuple(
            span[-1] // size - span.start // size + 1
            for span, size in zip(region, self.chunk, strict=True)
        )
        counts = band(touched, self._elements_at_once // math.prod(self.chunk))
        box = tuple(
            max(size, total) if count == along else count * size
            for count, along, size, total in zip(
                counts, touched, self.chunk, self.shape, strict=True
            )
        )
        with self._open_checked() as array:
            for part in boxes(region, box):
                out[index(part, region)] = self._decode(
                    np.asarray(self._select(array, index(part)[:-1]))
                )
        return out

    def _select(self, array: Any, cuts: tuple[Any, ...]) -> Any:
        return array[cuts]

    def _decode(self, stored: np.ndarray) -> np.ndarray:
        return stored
