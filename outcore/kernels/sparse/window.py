"""Rectangles of a CSR or CSC block that share its buffers, and bounded conversions of them.

A *line* is a row of a CSR block or a column of a CSC one; an entry's *index* is its place there.
"""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from outcore.base import buffers
from outcore.kernels.sparse import strided
from outcore.kernels.sparse.strided import compiled, read_only

# What is converted at a time. These bound the workspace, however large the blocks are.
_CONVERTED_BYTES = 2**22
MAX_LINES = 2**15
_COMPRESSED_COLUMNS = 2048
_STAGED_ROWS = 64


@dataclass(frozen=True)
class Window:
    indptr: np.ndarray
    indices: np.ndarray
    data: np.ndarray
    span: range  # The indices that lie inside the window.
    extent: int  # The length of a whole line.
    by_rows: bool

    @classmethod
    def of(cls, block: Any) -> "Window":
        by_rows = block.format == "csr"
        extent = int(block.shape[by_rows])
        parts = read_only(block.indices), read_only(block.data)
        return cls(block.indptr, *parts, range(extent), extent, by_rows)

    @property
    def lines(self) -> int:
        return len(self.indptr) - 1

    @property
    def shape(self) -> tuple[int, int]:
        return (self.lines, len(self.span)) if self.by_rows else (len(self.span), self.lines)

    @property
    def stored(self) -> int:
        """The entries of the window's lines, inside its span or not."""
        return int(self.indptr[-1] - self.indptr[0])

    @property
    def density(self) -> float:
        return self.stored / max(1, self.lines * self.extent)

    @property
    def T(self) -> "Window":
        return replace(self, by_rows=not self.by_rows)

    def __getitem__(self, key: tuple[slice, slice]) -> "Window":
        lines, span = key if self.by_rows else key[::-1]
        first, last, _ = lines.indices(self.lines)
        return replace(self, indptr=self.indptr[first : last + 1], span=self.span[span])

    def pieces(self, entries: int | None = None) -> Iterator[tuple[slice, "Window"]]:
        """Non-empty windows with a 64-bit indptr that share out the entries, and their lines."""
        for band in range(0, self.lines, MAX_LINES):
            indptr = self.indptr[band : band + MAX_LINES + 1].astype(np.int64)
            begin, end = int(indptr[0]), int(indptr[-1])
            if begin == end:
                continue
            if entries is None or end - begin <= entries:
                yield slice(band, band + len(indptr) - 1), replace(self, indptr=indptr)
                continue
            step = even_step(end - begin, entries)
            for start in range(begin, end, step):
                stop = min(start + step, end)
                first = int(indptr.searchsorted(start, "right")) - 1
                last = int(indptr.searchsorted(stop))
                clipped = indptr[first : last + 1].clip(start, stop)
                yield slice(band + first, band + last), replace(self, indptr=clipped)

    def densified(self, buffer: np.ndarray) -> np.ndarray:
        """The window as a dense matrix that lives in the flat `buffer`."""
        dense = buffer[: self.lines * len(self.span)].reshape(self.lines, len(self.span))
        _densify(self.indptr.astype(np.int64), self.indices, self.data, self.span.start, dense)
        return dense if self.by_rows else dense.T


def max_entries(dtype: np.dtype) -> int:
    """How many entries to convert at a time, each with a 32-bit index."""
    return _CONVERTED_BYTES // (max(4, dtype.itemsize) + 4)


def is_well_formed(block: Any) -> bool:
    """Whether the indices are sorted and in range: the loops follow them without checking."""
    window = Window.of(block)
    if len(block.indptr) != block.shape[not window.by_rows] + 1:
        return False
    entries = min(len(window.indices), len(window.data))
    return _is_well_formed(read_only(block.indptr), window.indices[:entries], window.extent)


@compiled
def _is_well_formed(indptr: np.ndarray, indices: np.ndarray, extent: int) -> bool:
    if indptr[0] < 0 or indptr[-1] > len(indices):
        return False
    # One vectorised count of the places where an index falls; each must be the start of a line.
    falls, stored = 0, indices[indptr[0] : indptr[-1]]
    for entry in range(len(stored) - 1):
        falls += stored[entry + 1] < stored[entry]
    for line in range(len(indptr) - 1):
        start, stop = indptr[line], indptr[line + 1]
        if not start <= stop <= indptr[-1]:
            return False
        if start < stop:
            if indices[start] < 0 or indices[stop - 1] >= extent:
                return False
            falls -= start > indptr[0] and indices[start] < indices[start - 1]
    return falls == 0


def even_step(total: int, most: int) -> int:
    """The step that cuts `total` into the fewest parts of at most `most`, all about equal."""
    return -(-total // -(-total // most))


def cuts(total: int, most: int) -> Iterator[slice]:
    return (slice(start, min(start + most, total)) for start in range(0, total, most))


@compiled
def first_at_least(indices: np.ndarray, start: int, stop: int, index: int) -> int:
    """Where `index` belongs in the sorted indices[start:stop]."""
    if start == stop or indices[start] >= index:
        return start
    if indices[stop - 1] < index:
        return stop
    count = stop - start
    while count > 1:
        half = count >> 1
        start += half * (indices[np.uint64(start + half)] < index)
        count -= half
    return start + 1


@compiled
def _densify(
    indptr: np.ndarray, indices: np.ndarray, data: np.ndarray, low: int, dense: np.ndarray
) -> None:
    for line in range(len(dense)):
        target = dense[line]
        target[:] = 0
        start = first_at_least(indices, indptr[line], indptr[line + 1], low)
        stop = first_at_least(indices, start, indptr[line + 1], low + len(target))
        for entry in range(np.uint64(start), np.uint64(stop)):
            target[np.uint64(indices[entry] - low)] += data[entry]


def compressed_parts(matrix: np.ndarray) -> Iterator[tuple[slice, slice, Window]]:
    """The non-zeros of a dense matrix as CSR windows, each valid until the next is made."""
    height, width = min(len(matrix), MAX_LINES), min(matrix.shape[1], _COMPRESSED_COLUMNS)
    indptr = np.zeros(height + 1, np.int64)
    indices = buffers.empty((min(max_entries(matrix.dtype), height * width),), np.int32)
    data = buffers.empty(indices.shape, matrix.dtype)
    compress, extra = strided.compress_scalars, []
    if strided.is_vectorised(matrix.dtype):
        staged_rows = 0 if matrix.strides[1] == matrix.itemsize else min(_STAGED_ROWS, height)
        # The padding keeps the staged rows from falling in one cache set.
        step = (width + 8) * matrix.itemsize
        staging = strided.aligned_zeros(staged_rows * step)
        compress = strided.compress_floats
        extra = [(staging.ctypes.data, step, matrix.itemsize), staged_rows]
    for columns in cuts(matrix.shape[1], width):
        first, span = 0, range(columns.stop - columns.start)
        while first < len(matrix):
            rest = matrix[first : first + height, columns]
            done = compress(strided.view_of(rest), *rest.shape, indptr, indices, data, *extra)
            if count := indptr[done]:
                parts = indptr[: done + 1], read_only(indices[:count]), read_only(data[:count])
                yield slice(first, first + done), columns, Window(*parts, span, len(span), True)
            first += done
