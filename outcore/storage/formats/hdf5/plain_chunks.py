"""Reading any part of HDF5's uncompressed chunks straight into place, on any number of threads."""

from __future__ import annotations

import math
from dataclasses import dataclass
from typing import Any, Self

import numpy as np

from outcore.base.regions import Region, Shape, band, boxes, ceil_div, index
from outcore.base.units import KiB
from outcore.storage.files.strided import read_strided
from outcore.storage.files.unchanged import OpenedFile
from outcore.storage.formats.flat import LOCAL, find_strides

# A smaller part of a chunk takes less time to copy than to find. h5py reads smaller chunks quicker.
_LEAST_PART_BYTES = 64 * KiB
_MOST_CHUNKS = 2**16  # Their offsets are listed on opening, and sent to every worker.


@dataclass(frozen=True, eq=False)
class ChunkOffsets:
    """Where in a local `file` each chunk of a dataset starts."""

    file: OpenedFile
    shape: Shape
    chunk: Shape
    stored_dtype: np.dtype
    offsets: np.ndarray

    @classmethod
    def describe(cls, file: OpenedFile, dataset: Any) -> Self | None:
        """Return the chunks of h5py's `dataset`, or None if h5py had better read them."""
        shape, chunk, dtype = dataset.shape, dataset.chunks, dataset.dtype
        counts, size = tuple(map(ceil_div, shape, chunk)), math.prod(chunk) * dtype.itemsize
        is_plain = (
            not dataset.id.get_create_plist().get_nfilters() and not dataset.file.userblock_size
        )
        is_listed = hasattr(dataset.id, "chunk_iter") and 0 < math.prod(counts) <= _MOST_CHUNKS
        if not (is_plain and is_listed and size >= _LEAST_PART_BYTES):
            return None
        offsets = np.full(counts, -1)

        def note(found: Any) -> None:
            at = tuple(start // edge for start, edge in zip(found.chunk_offset, chunk, strict=True))
            is_sound = found.size == size and found.byte_offset + size <= file.stat.size
            if is_sound and all(map(int.__lt__, at, counts)):
                offsets[at] = found.byte_offset

        dataset.id.chunk_iter(note)
        return cls(file, shape, chunk, dtype, offsets) if offsets.min() >= 0 else None

    @property
    def grain(self) -> Shape:
        """The smallest box that is worth reading alone."""
        return band(self.chunk, _LEAST_PART_BYTES // self.stored_dtype.itemsize)

    def read(self, region: Region, out: np.ndarray) -> np.ndarray:
        """Fill and return `out`."""
        strides = find_strides(self.chunk, self.stored_dtype, False)
        with self.file.watch(), self.file.location.ranges() as file:
            for part in boxes(region, self.chunk):
                starts = (divmod(span.start, n) for span, n in zip(part, self.chunk, strict=True))
                position, within = zip(*starts, strict=True)
                first = int(self.offsets[position]) + sum(
                    map(int.__mul__, map(int, within), strides)
                )
                read_strided(
                    file, out[index(part, region)], self.stored_dtype, first, strides, LOCAL
                )
        return out
