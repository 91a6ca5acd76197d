"""Scattered rows of a flat file on a local disk, read straight into their places."""

from __future__ import annotations

import math
import time
from typing import TypeGuard

import numpy as np

from outcore.base import buffers
from outcore.base.regions import Region, Shape, index, whole
from outcore.base.units import KiB
from outcore.storage.files.location import RangeReader
from outcore.storage.files.unchanged import make_change_error
from outcore.storage.formats.flat import FlatFile
from outcore.storage.formats.in_memory.arrays import hash_arrays
from outcore.storage.source import Source

_PAGE_BYTES = 4 * KiB
_FIRST_BATCH, _LARGEST_BATCH = 8, 1024
# A row that takes longer than this, besides its copying, has come from the disk.
_WAIT_SECONDS, _BYTES_PER_SECOND = 4e-5, 2e9


def has_plain_rows(source: Source) -> TypeGuard[FlatFile]:
    """Whether each row of `source` is one run of bytes in a local file, as an array has it."""
    if type(source) is not FlatFile or source.is_on_server or source.stored_dtype != source.dtype:
        return False
    shape, size = source.shape, source.dtype.itemsize
    return all(source.strides[a] == size * math.prod(shape[a + 1 :]) for a in range(1, len(shape)))


class TakenRows(Source):
    """The `rows` of a file that `has_plain_rows`, in any order. Each takes one request."""

    def __init__(self, file: FlatFile, rows: np.ndarray) -> None:
        self.file, self.rows = file, rows
        self.shape, self.dtype = (len(rows), *file.shape[1:]), file.dtype
        self.label, self.location, self.untracked = file.label, file.location, file.untracked
        self._row_bytes = math.prod(file.shape[1:]) * file.dtype.itemsize

    def fingerprint(self) -> str:
        return self.file.fingerprint() + hash_arrays(self.rows)

    @property
    def grain(self) -> Shape:
        return 1, *self.shape[1:]

    def working_bytes(self, region: Region) -> int:
        is_cut = region[1:] != whole(self.shape[1:])
        return 256 * _LARGEST_BATCH + is_cut * len(region[0]) * self._row_bytes

    def fetched_bytes(self, region: Region) -> int:
        return len(region[0]) * max(self._row_bytes, _PAGE_BYTES)

    def read(self, region: Region, out: np.ndarray | None = None) -> np.ndarray:
        file, shape = self.file, (len(region[0]), *self.shape[1:])
        fits = out is not None and out.shape == shape and out.flags.c_contiguous
        rows = out if fits and out is not None else buffers.empty(shape, self.dtype)
        try:
            with file.file.watch(), file.location.ranges() as reader:
                if file.verify is not None:
                    file.verify()
                self._fill(reader, self.rows[index(region[:1])], rows)
        except (EOFError, FileNotFoundError):
            raise make_change_error(self.label) from None
        if rows.shape[1:] == tuple(map(len, region[1:])):
            return rows
        return np.array(rows[:, *index(region[1:])])  # A view would keep the whole rows alive.

    def _fill(self, reader: RangeReader, rows: np.ndarray, out: np.ndarray) -> None:
        targets, file = out.reshape(len(out), -1).view(np.uint8), self.file
        slow = _WAIT_SECONDS + self._row_bytes / _BYTES_PER_SECOND
        start, count, has_waited = 0, _FIRST_BATCH, False
        while len(some := rows[start : start + count].astype(np.int64)):
            offsets, started = (file.offset + file.strides[0] * some).tolist(), time.perf_counter()
            for offset in offsets if has_waited else ():  # The disk then seeks them all at once.
                reader.prefetch(offset, self._row_bytes)
            if not reader.fill_rows(offsets, targets[start : start + count]):
                raise EOFError
            has_waited |= time.perf_counter() - started > slow * len(some)
            start, count = start + count, min(4 * count, _LARGEST_BATCH)
