"""Uncompressed arrays in a file: headerless, .npy, a stored member of a .npz, or a memory map."""

from __future__ import annotations

import math
from collections.abc import Callable
from contextlib import nullcontext, suppress

import numpy as np

from outcore.base import buffers
from outcore.base.dtypes import as_dtype
from outcore.base.errors import FormatError, MissingFileError
from outcore.base.regions import Region, Shape, extent, volume
from outcore.base.units import KiB, MiB
from outcore.storage.files.local import LocalLocation
from outcore.storage.files.location import Location
from outcore.storage.files.mapped import find_memmap, record_flushed, record_mapped
from outcore.storage.files.strided import (
    Medium,
    estimate_fetch,
    list_offsets,
    measure_span,
    read_strided,
)
from outcore.storage.files.unchanged import OpenedFile, make_change_error
from outcore.storage.source import Source, check_shape

_REMOTE = Medium(latency=256 * KiB, window=4 * MiB, in_place=False)
LOCAL = Medium(latency=16 * KiB, window=512 * KiB, in_place=True)  # This window stays in cache.
_PREFETCHED_FROM = 2**22
_SHORTEST_PREFETCH = 2 * KiB


class FlatFile(Source):
    """Element (i, j, ...) is at byte `offset + i * strides[0] + j * strides[1] + ...`."""

    location: Location
    verify: Callable[[], None] | None = None  # This checks the checksum, if the file has one.

    def __init__(
        self, file: OpenedFile, shape: Shape, stored_dtype: np.dtype, offset: int, strides: Shape
    ) -> None:
        self.file, self.location, self.label = file, file.location, str(file.location)
        self.shape, self.offset, self.strides = shape, offset, strides
        self.stored_dtype, self.dtype = stored_dtype, as_dtype(stored_dtype, self.label)
        self.is_column_major = len(shape) > 1 and abs(strides[0]) < abs(strides[-1])
        self.untracked, self._is_local = file.untracked, isinstance(file.location, LocalLocation)

    def fingerprint(self) -> str:
        return repr((self.file.fingerprint(), self.stored_dtype.str, self.offset, self.strides))

    @property
    def overhead(self) -> int:
        return min(_REMOTE.window, self.file.stat.size)

    def working_bytes(self, region: Region) -> int:
        return min(self.overhead, max(64 * KiB, self.fetched_bytes(region)))

    @property
    def grain(self) -> Shape:
        # Fetching less than this much in a row costs as much as fetching it all.
        grain = [max(1, 1024 // abs(stride or 1024)) for stride in self.strides]
        if not self._is_local and sum(size > 1 for size in self.shape) > 1:
            axis = min(range(len(grain)), key=lambda a: abs(self.strides[a]))
            fitting = _REMOTE.latency // abs(self.strides[axis] or _REMOTE.latency)
            grain[axis] = max(grain[axis], min(self.shape[axis], fitting))
        return tuple(grain)

    def fetched_bytes(self, region: Region) -> int:
        if self._is_local or not volume(region):
            return volume(region) * self.dtype.itemsize
        return estimate_fetch(extent(region), self.strides, self.dtype.itemsize, _REMOTE)[0]

    def count_requests(self, region: Region) -> int:
        return estimate_fetch(extent(region), self.strides, self.dtype.itemsize, _REMOTE)[1]

    def read(self, region: Region, out: np.ndarray | None = None) -> np.ndarray:
        if out is None:
            out = self._allocate_like_file(extent(region))
        first, is_local = self._locate([span[0] for span in region]), self._is_local
        size, span = self.fetched_bytes(region), (extent(region), self.strides, self.dtype.itemsize)
        # One stretch of the file is a single request, which the system reads ahead by itself.
        if size >= _PREFETCHED_FROM and len(region) > 1 and measure_span(*span) > size:
            self.prefetch(region)
        medium = LOCAL if is_local else _REMOTE
        medium = medium._replace(window=min(medium.window, self.working_bytes(region)))
        try:
            # A remote file is checked only around the run, since each check is a request.
            with self.file.watch() if is_local else nullcontext(), self.location.ranges() as file:
                if self.verify is not None:
                    self.verify()
                read_strided(file, out, self.stored_dtype, first, self.strides, medium)
        except (EOFError, FileNotFoundError):
            raise make_change_error(self.label) from None
        return out

    def prefetch(self, region: Region) -> None:
        """Ask the system for all of a region's rows at once, as the disk would seek for each."""
        if not self._is_local:
            return
        pairs = zip(region, self.strides, strict=True)
        start = self._locate([span[-1 if step < 0 else 0] for span, step in pairs])
        shape, size = extent(region), self.dtype.itemsize
        offsets, length = [start], measure_span(shape, self.strides, size)
        has_long_rows = self.strides[-1:] == (size,) and shape[-1] * size >= _SHORTEST_PREFETCH
        if has_long_rows and length > 1.5 * self.fetched_bytes(region):
            offsets = list_offsets(start, shape[:-1], tuple(map(abs, self.strides[:-1])))
            length = shape[-1] * size
        elif length > 16 * self.fetched_bytes(region):
            return
        # If the file is gone, the read that follows says so.
        with suppress(FileNotFoundError), self.location.ranges() as file:
            for offset in offsets:
                file.prefetch(offset, length)

    def _locate(self, position: list[int]) -> int:
        return self.offset + sum(at * n for at, n in zip(position, self.strides, strict=True))

    def _allocate_like_file(self, shape: Shape) -> np.ndarray:
        if self.is_column_major:
            return buffers.empty(shape[::-1], self.dtype).T
        return buffers.empty(shape, self.dtype)


def record_flat(location: Location) -> OpenedFile:
    """Record the file that holds an array's elements, or say why there is none."""
    if not location.resolve().exists():
        raise MissingFileError(f"{location} does not exist; check the path")
    if location.is_folder():
        raise FormatError(f"{location} is a folder; name the file that holds the elements")
    return record_flushed(location)


def view_flat(
    file: OpenedFile, dtype: np.dtype, shape: Shape, offset: int = 0, fortran: bool = False
) -> FlatFile:
    """Return the contiguous array that starts at byte `offset` of a recorded file."""
    check_shape(shape, dtype, str(file.location))
    needed = offset + math.prod(shape) * dtype.itemsize
    if file.stat.size < needed:
        raise FormatError(
            f"{file.location} has {file.stat.size} bytes, but shape {shape} of {dtype.name} from "
            f"byte {offset} needs {needed}; check the shape, the dtype and that the file is "
            "complete"
        )
    return FlatFile(file, shape, dtype, offset, find_strides(shape, dtype, fortran))


def find_strides(shape: Shape, dtype: np.dtype, fortran: bool) -> Shape:
    """Return the strides of a contiguous array."""
    faster = [shape[:axis] if fortran else shape[axis + 1 :] for axis in range(len(shape))]
    return tuple(math.prod(sizes) * dtype.itemsize for sizes in faster)


def open_memmap(array: np.ndarray) -> FlatFile | None:
    """Return the file that `array` views through an `np.memmap`, if it holds the same values."""
    if (root := find_memmap(array)) is None or (file := record_mapped(root)) is None:
        return None
    offset = root.offset + array.ctypes.data - root.ctypes.data
    return FlatFile(file, array.shape, array.dtype, offset, array.strides)
