"""Reading the uncompressed chunks of a local Zarr array straight into place.

zarr hands every chunk to its event loop and copies it three times, which takes ten times as long.
"""

from __future__ import annotations

import math
from dataclasses import dataclass
from typing import Any, Self

import numpy as np

from outcore.base.regions import Region, Shape, boxes, index
from outcore.storage.files.location import Location
from outcore.storage.files.strided import read_strided
from outcore.storage.formats.flat import LOCAL, find_strides


@dataclass(frozen=True)
class PlainChunks:
    """Files in `folder` that each hold the elements of one chunk, and nothing else."""

    folder: Location
    name: str  # Formatting this with a chunk's position gives the name of its file.
    chunk: Shape
    stored_dtype: np.dtype
    strides: Shape
    fill: Any

    @classmethod
    def describe(cls, folder: Location, array: Any) -> Self | None:
        """Return the chunks of zarr's `array`, or None if only zarr can decode them."""
        metadata, dtype = array.metadata, np.dtype(array.dtype)
        if array.shards or array.filters or array.compressors or not array.size or not array.ndim:
            return None
        if metadata.zarr_format == 3:
            serializer = array.serializer.to_dict()
            is_known = metadata.chunk_key_encoding.name in ("default", "v2")
            if serializer["name"] != "bytes" or not is_known:
                return None
            is_big = serializer.get("configuration", {}).get("endian") == "big"
            dtype = dtype.newbyteorder(">" if is_big else "<")
        is_fortran = metadata.zarr_format == 2 and metadata.order == "F"
        name = metadata.encode_chunk_key((0,) * array.ndim).replace("0", "{}")
        strides = find_strides(array.chunks, dtype, is_fortran)
        fill = 0 if metadata.fill_value is None else metadata.fill_value
        return cls(folder, name, tuple(array.chunks), dtype, strides, fill)

    def read(self, region: Region, out: np.ndarray) -> None:
        """Fill `out`. Raise ValueError or EOFError if a file is not the size of a chunk."""
        size = math.prod(self.chunk) * self.stored_dtype.itemsize
        for part in boxes(region, self.chunk):
            starts = (divmod(span.start, n) for span, n in zip(part, self.chunk, strict=True))
            position, within = zip(*starts, strict=True)
            path, place = self.folder / self.name.format(*position), out[index(part, region)]
            first = sum(at * step for at, step in zip(within, self.strides, strict=True))
            try:
                if (found := path.stat().size) != size:
                    raise ValueError(f"{path} has {found} bytes, and should have {size}")
                with path.ranges() as file:
                    read_strided(file, place, self.stored_dtype, first, self.strides, LOCAL)
            except (FileNotFoundError, NotADirectoryError):
                place[...] = self.fill
