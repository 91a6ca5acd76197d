"""Rectangles of a CSR or CSC block that share its buffers, and bounded conversions of them.

A *line* is a row of a CSR block or a column of a CSC one; an entry's *index* is its place there.
"""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from outcore.base import buffers
from outcore.kernels.jit.compile import Input, Output, jit, jit_helper
from outcore.kernels.jit.vector import allocate_aligned
from outcore.kernels.sparse import strided

# These limit what is converted at a time, and so the memory, however large the blocks are.
_CONVERTED_BYTES = 2**22
MAX_LINES = 2**15
_COMPRESSED_COLUMNS = 2048
_STAGED_ROWS = 64


@dataclass(frozen=True)
class Window:
    """A range of lines of a sparse block, and a range of indices within them."""

    indptr: np.ndarray
    indices: np.ndarray
    data: np.ndarray
    span: range  # The indices that lie inside the window.
    extent: int  # The length of a whole line.
    by_rows: bool

    @classmethod
    def of(cls, block: Any) -> "Window":
        """Return the window that covers a whole CSR or CSC array."""
        by_rows = block.format == "csr"
        extent = int(block.shape[by_rows])
        parts = make_plain(block.indices), make_plain(block.data)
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
        """Share the entries among non-empty windows with a 64-bit indptr. Yield (lines, window)."""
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

    def densify(self, buffer: np.ndarray) -> np.ndarray:
        """Return the window as a dense matrix that lives in the flat `buffer`."""
        dense = buffer[: self.lines * len(self.span)].reshape(self.lines, len(self.span))
        _densify(self.indptr.astype(np.int64), self.indices, self.data, self.span.start, dense)
        return dense if self.by_rows else dense.T


def make_plain(vector: np.ndarray) -> np.ndarray:
    """Return `vector` as the compiled loops need it, copying only if it is strided or unaligned."""
    return np.require(np.asarray(vector), requirements=["C", "A"])


def max_entries(dtype: np.dtype) -> int:
    """Return how many entries to convert at a time, each with a 32-bit index."""
    return _CONVERTED_BYTES // (max(4, dtype.itemsize) + 4)


def is_well_formed(block: Any) -> bool:
    """Return whether the indices are sorted and in range, which the loops take on trust."""
    window = Window.of(block)
    if len(block.indptr) != block.shape[not window.by_rows] + 1:
        return False
    entries = min(len(window.indices), len(window.data))
    return _is_well_formed(make_plain(block.indptr), window.indices[:entries], window.extent)


@jit
def _is_well_formed(indptr: Input, indices: Input, extent: int) -> bool:
    if not 0 <= indptr[0] <= indptr[-1] <= len(indices):
        return False
    # An index may fall only at the start of a line. Counting all the falls at once vectorises.
    falls = 0
    for entry in range(np.uint64(indptr[0] + 1), np.uint64(indptr[-1])):
        falls += indices[entry] < indices[entry - np.uint64(1)]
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
    """Return the step that cuts `total` into the fewest near-equal parts of at most `most`."""
    return -(-total // -(-total // most))


def cuts(total: int, most: int) -> Iterator[slice]:
    """Cut `range(total)` into slices of at most `most`."""
    return (slice(start, min(start + most, total)) for start in range(0, total, most))


@jit_helper
def first_at_least(indices: np.ndarray, start: int, stop: int, index: int) -> int:
    """Return where `index` belongs in the sorted indices[start:stop]."""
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


@jit
def _densify(indptr: Input, indices: Input, data: Input, low: int, dense: Output) -> None:
    for line in range(len(dense)):
        for index in range(dense.shape[1]):
            dense[line, index] = 0
        start = first_at_least(indices, indptr[line], indptr[line + 1], low)
        stop = first_at_least(indices, start, indptr[line + 1], low + dense.shape[1])
        for entry in range(np.uint64(start), np.uint64(stop)):
            dense[line, np.uint64(indices[entry] - low)] += data[entry]


def compress(matrix: np.ndarray) -> Iterator[tuple[slice, slice, Window]]:
    """Yield the non-zeros of a dense matrix as CSR windows, each valid until the next is made."""
    height, width = min(len(matrix), MAX_LINES), min(matrix.shape[1], _COMPRESSED_COLUMNS)
    indptr = np.zeros(height + 1, np.int64)
    indices = buffers.empty((min(max_entries(matrix.dtype), height * width),), np.int32)
    data = buffers.empty(indices.shape, matrix.dtype)
    uses_vectors = strided.is_vectorised(matrix.dtype)
    is_staged = uses_vectors and matrix.strides[1] != matrix.itemsize
    staged_rows = min(_STAGED_ROWS, height) if is_staged else 0
    step = (width + 8) * matrix.itemsize  # The padding spreads the rows over the cache's sets.
    staging = allocate_aligned(staged_rows * step)
    room = (staging.ctypes.data, step, matrix.itemsize), staged_rows
    loop = strided.make_compressor(uses_vectors, is_staged)
    for columns in cuts(matrix.shape[1], width):
        first, span = 0, range(columns.stop - columns.start)
        while first < len(matrix):
            rest = matrix[first : first + height, columns]
            done = loop(strided.view_of(rest), *rest.shape, indptr, indices, data, *room)
            if count := indptr[done]:
                parts = indptr[: done + 1], indices[:count], data[:count]
                yield slice(first, first + done), columns, Window(*parts, span, len(span), True)
            first += done
