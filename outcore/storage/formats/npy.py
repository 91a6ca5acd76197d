"""Uncompressed arrays in a file (headerless or .npy), read by short-lived maps or by rows."""

from __future__ import annotations

import io
import math
import mmap
import os
from contextlib import suppress
from dataclasses import dataclass, field
from tokenize import TokenError
from typing import BinaryIO

import numpy as np
from numpy.lib import format as npy

from outcore.base import buffers
from outcore.base.dtypes import as_dtype
from outcore.base.errors import FormatError, InputChangedError, MissingFileError
from outcore.base.regions import Region, Shape, boxes, extent, index, volume
from outcore.base.units import KiB, MiB
from outcore.storage.files.local import LocalLocation
from outcore.storage.files.location import Location, Stat
from outcore.storage.source import Source

# Mapped pages count as the process's memory, so no more than this is mapped to copy a region.
_WINDOW = 4 * MiB
# Rows this long are worth a system call each, which fetches nothing that lies between them.
_LONG_ROW = 2 * KiB


@dataclass(eq=False)
class FlatFile(Source):
    location: Location = field()  # or it would inherit None as its default
    shape: Shape
    stored_dtype: np.dtype
    offset: int
    strides: Shape
    stat: Stat

    def __post_init__(self) -> None:
        self.dtype = as_dtype(self.stored_dtype, str(self.location))
        self.label = str(self.location)

    def fingerprint(self) -> str:
        self._check_unchanged()
        return repr((tuple(self.stat), self.stored_dtype.str, self.offset, self.strides))

    def _check_unchanged(self) -> None:
        try:
            unchanged = self.location.stat() == self.stat
        except FileNotFoundError:
            unchanged = False
        if not unchanged:
            raise self._changed()

    def _changed(self) -> InputChangedError:
        return InputChangedError(
            f"{self.label} changed after it was opened; open it again and rerun"
        )

    @property
    def overhead(self) -> int:
        return min(_WINDOW, self.stat.size)

    def working_bytes(self, region: Region) -> int:
        return min(self.overhead, max(64 * KiB, self.fetched_bytes(region)))

    @property
    def grain(self) -> Shape:
        # Fetching less than this much in a row costs as much as fetching it all.
        return tuple(max(1, 1024 // abs(stride or 1024)) for stride in self.strides)

    def fetched_bytes(self, region: Region) -> int:
        return volume(region) * self.dtype.itemsize

    def read(self, region: Region, out: np.ndarray | None = None) -> np.ndarray:
        if isinstance(self.location, LocalLocation):
            self._check_unchanged()
            contiguous = self._bytes(region)[1] == self.fetched_bytes(region)
            if out is None and contiguous and self.stored_dtype == self.dtype:
                view = self._view(region)
                if view.flags.aligned:
                    return view
        if out is None:
            out = self._empty_like_file(extent(region))
        fits = out.dtype == self.stored_dtype and out.strides[-1:] == (out.itemsize,)
        if fits and (offsets := self._long_rows(region)):
            self._read_rows(offsets, out[(0,) * (out.ndim - 2)].view(np.uint8))
            return out
        for part in boxes(region, self._window(region)):
            out[index(part, region)] = self._view(part)
        return out

    def _long_rows(self, region: Region) -> range:
        """Where the rows of a region of one matrix start, if they are long and far apart."""
        size = self.stored_dtype.itemsize
        if len(region) < 2 or volume(region[:-2]) > 1 or self.strides[-1] != size:
            return range(0)
        length, step = len(region[-1]) * size, self.strides[-2]
        if not isinstance(self.location, LocalLocation) or not _LONG_ROW <= length <= step // 2:
            return range(0)
        start = self._bytes(region)[0]
        return range(start, start + len(region[-2]) * step, step)

    def _read_rows(self, offsets: range, rows: np.ndarray) -> None:
        with self.location.ranges() as file:
            if not all(file.fill(zip(offsets, zip(rows), strict=True))):
                raise self._changed()

    def prefetch(self, region: Region) -> None:
        start, length = self._bytes(region)
        if offsets := self._long_rows(region):
            length = len(region[-1]) * self.stored_dtype.itemsize
        elif isinstance(self.location, LocalLocation) and length <= 16 * self.fetched_bytes(region):
            offsets = range(start, start + 1)
        else:
            return
        # If the file is gone, the read that follows says so.
        with suppress(FileNotFoundError), self.location.ranges() as file:
            for offset in offsets:
                file.prefetch(offset, length)

    def _empty_like_file(self, shape: Shape) -> np.ndarray:
        fortran = len(shape) > 1 and abs(self.strides[0]) < abs(self.strides[-1])
        return (
            buffers.empty(shape[::-1], self.dtype).T
            if fortran
            else buffers.empty(shape, self.dtype)
        )

    def _window(self, region: Region) -> Shape:
        """A box whose first and last bytes are no further apart than the workspace."""
        box, spanned = list(self.shape), self.stored_dtype.itemsize
        for axis in sorted(range(len(box)), key=lambda axis: abs(self.strides[axis])):
            step = abs(self.strides[axis])
            fitting = max(0, self.working_bytes(region) - spanned) // max(step, 1) + 1
            if fitting < len(region[axis]):
                box[axis] = fitting
            spanned += (min(fitting, len(region[axis])) - 1) * step
        return tuple(box)

    def _bytes(self, region: Region) -> tuple[int, int]:
        """The offset and length of the bytes between a region's lowest and highest element."""
        ends = [(s[0] * step, s[-1] * step) for s, step in zip(region, self.strides, strict=True)]
        low, high = sum(map(min, ends)), sum(map(max, ends))
        return self.offset + low, high - low + self.stored_dtype.itemsize

    def _view(self, region: Region) -> np.ndarray:
        start, length = self._bytes(region)
        buffer: mmap.mmap | np.ndarray
        if isinstance(self.location, LocalLocation):
            slack = start % mmap.ALLOCATIONGRANULARITY
            start, length = start - slack, length + slack
            descriptor = os.open(self.location.path, os.O_RDONLY)
            try:
                buffer = mmap.mmap(descriptor, length, access=mmap.ACCESS_READ, offset=start)
            finally:
                os.close(descriptor)
        else:
            with self.location.ranges() as file:
                buffer = file.read(start, length)
        first = sum(span[0] * step for span, step in zip(region, self.strides, strict=True))
        return np.ndarray(
            extent(region), self.stored_dtype, buffer, self.offset + first - start, self.strides
        )


def open_flat(
    location: Location, dtype: np.dtype, shape: Shape, offset: int = 0, fortran: bool = False
) -> FlatFile:
    if not location.exists():
        raise MissingFileError(f"{location} does not exist; check the path")
    if location.is_folder():
        raise FormatError(f"{location} is a folder; name the file that holds the elements")
    stat, needed = location.stat(), offset + math.prod(shape) * dtype.itemsize
    if stat.size < needed:
        raise FormatError(
            f"{location} has {stat.size} bytes, but shape {shape} of {dtype.name} from byte "
            f"{offset} needs {needed}; check the shape, the dtype and that the file is complete"
        )
    faster = [shape[:axis] if fortran else shape[axis + 1 :] for axis in range(len(shape))]
    strides = tuple(math.prod(sizes) * dtype.itemsize for sizes in faster)
    return FlatFile(location, shape, dtype, offset, strides, stat)


def read_npy_header(file: BinaryIO | io.BufferedIOBase, label: str) -> tuple[Shape, bool, np.dtype]:
    """The shape, whether it is in Fortran order, and the dtype."""
    try:
        old = npy.read_magic(file) == (1, 0)
        return (npy.read_array_header_1_0 if old else npy.read_array_header_2_0)(file)
    except (ValueError, SyntaxError, TokenError) as error:
        raise FormatError(
            f"{label} is not a .npy file ({error}); write it again with np.save"
        ) from None


def open_npy(location: Location) -> FlatFile:
    with location.open() as file:
        shape, fortran, dtype = read_npy_header(file, str(location))
        return open_flat(location, dtype, shape, file.tell(), fortran)


def npy_header(shape: Shape, dtype: np.dtype) -> bytes:
    header = io.BytesIO()
    npy.write_array_header_1_0(header, {"descr": dtype.str, "fortran_order": False, "shape": shape})
    return header.getvalue()


def file_behind(array: np.ndarray) -> FlatFile | None:
    """The file that `array` views through an `np.memmap`, if the file holds the same values."""
    root = array
    while isinstance(root.base, np.ndarray):
        root = root.base
    if not isinstance(root, np.memmap) or not isinstance(root.base, mmap.mmap):
        return None
    if root.mode == "c" or root.filename is None or not os.path.isfile(root.filename):
        return None
    location = LocalLocation(os.fspath(root.filename))
    offset = root.offset + array.ctypes.data - root.ctypes.data
    return FlatFile(location, array.shape, array.dtype, offset, array.strides, location.stat())
