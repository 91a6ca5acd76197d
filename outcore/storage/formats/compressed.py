"""SciPy's sparse layouts, streamed from their arrays and checked on the way."""

from __future__ import annotations

import math
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager
from typing import Any

import numpy as np

from outcore.base import buffers
from outcore.base.dtypes import as_dtype, widen
from outcore.base.errors import FormatError
from outcore.base.regions import Shape, meet, round_up, split
from outcore.storage.files.location import Location
from outcore.storage.source import Entries, Source, Triplets, check_matrix_shape
from outcore.storage.triplets.sort import taken

Take = Callable[[int], np.ndarray]


class StoredVector(ABC):
    """One index or value array of a sparse matrix in a file. It is read in order."""

    label: str
    size: int
    dtype: np.dtype
    grain: int  # To start reading at an element may mean decoding this many before it.
    overhead = 0  # Reading holds this many bytes besides the elements that were asked for.
    untracked: str | None = None

    @abstractmethod
    def fingerprint(self) -> str:
        """A text that changes when the elements do."""

    @abstractmethod
    def reading(self, first: int = 0) -> AbstractContextManager[Take]:
        """Open the vector at `first`, and give a function that returns the next `count` items."""

    def read(self, span: range) -> np.ndarray:
        """The elements in `span`, as a new array."""
        with self.reading(span.start) as take:
            return take(len(span))

    def verify(self) -> None:  # noqa: B027
        """Make any check that reading the vector in parts leaves out."""


class SourceVector(StoredVector):
    """A one-dimensional source, read so that each of its chunks is decoded once."""

    def __init__(self, source: Source) -> None:
        if len(source.shape) != 1:
            raise FormatError(f"{source.label} has shape {source.shape}, and must be a vector")
        self.source, self.label, self.untracked = source, source.label, source.untracked
        self.size, self.dtype = source.shape[0], source.dtype
        self.grain = min(source.grain[0], self.size)
        self.overhead = 2 * self.grain * self.dtype.itemsize

    def fingerprint(self) -> str:
        return self.source.fingerprint()

    def read(self, span: range) -> np.ndarray:
        return self.source.read((span,), buffers.empty((len(span),), self.dtype))

    @contextmanager
    def reading(self, first: int = 0) -> Iterator[Take]:
        held, position = np.empty(0, self.dtype), first

        def take(count: int) -> np.ndarray:
            nonlocal held, position
            out, filled = np.empty(count, self.dtype), min(count, len(held))
            out[:filled], held = held[:filled], held[filled:]
            if missing := count - filled:
                stop = min(round_up(position + missing, self.source.grain[0]), self.size)
                held, position = self.source.read((range(position, stop),)), stop
                out[filled:], held = held[:missing], held[missing:]
            return out

        yield take


class _VectorEntries(Entries):
    sparse = True

    def __init__(
        self,
        location: Location,
        label: str,
        shape: Shape,
        values: StoredVector,
        *indices: StoredVector,
    ) -> None:
        check_matrix_shape(shape, label)
        self.location, self.label, self.shape = location, label, shape
        # SciPy's sparse arrays have no 16-bit floats.
        self.dtype = widen(as_dtype(values.dtype, label))
        self.values, self.indices, self.count = values, indices, values.size
        self.overhead = sum(vector.overhead for vector in (values, *indices))
        self.untracked = next(
            filter(None, (vector.untracked for vector in (values, *indices))), None
        )
        for vector in indices:
            if vector.dtype.kind not in "iu" and vector.size:
                raise self._make_error(
                    f"{vector.label} holds {vector.dtype}, and indices are integers"
                )

    def fingerprint(self) -> str:
        return repr((self.shape, [v.fingerprint() for v in (self.values, *self.indices)]))

    def _make_error(self, problem: str) -> FormatError:
        return FormatError(f"{self.label} is not a valid sparse matrix: {problem}; write it again")

    def _check_size(self, vector: StoredVector, size: int) -> None:
        if vector.size != size:
            raise self._make_error(f"{vector.label} has {vector.size} elements and needs {size}")

    def check_indices(
        self, found: np.ndarray, size: int, vector: StoredVector, first: int, dtype: Any = np.int64
    ) -> np.ndarray:
        """Return the elements of `vector` from `first` on as `dtype`, if all are below `size`."""
        if found.size and not 0 <= found.min() <= found.max() < size:
            at = int(((found < 0) | (found >= size)).argmax())
            raise self._make_error(
                f"element {first + at} of {vector.label} is {found[at]}, outside 0 to {size - 1}"
            )
        return found.astype(dtype, copy=False)

    def _can_split(self, most: int) -> bool:
        return all(vector.grain <= most for vector in (self.values, *self.indices))

    def _verify_if_first(self, part: range) -> None:
        # The other parts are read meanwhile.
        if not part.start and part.stop < self.indices[0].size:
            for vector in (self.values, *self.indices):
                vector.verify()

    def _batch_size(self, memory: int) -> int:
        return min(max(memory // (96 + 4 * self.dtype.itemsize), 1024), 2**19)


class Coordinates(_VectorEntries):
    """The COO layout. Its index vectors are the rows and the columns."""

    def split(self, most: int) -> Sequence[range]:
        return split(range(self.count), most) if self._can_split(most) else ()

    def batches(self, memory: int, part: range | None = None) -> Iterator[Triplets]:
        (rows, columns), part = self.indices, part or range(self.count)
        self._check_size(rows, self.count)
        self._check_size(columns, self.count)
        at = part.start
        with rows.reading(at) as i, columns.reading(at) as j, self.values.reading(at) as values:
            for span in split(part, self._batch_size(memory)):
                yield Triplets(
                    self.check_indices(i(len(span)), self.shape[0], rows, span.start),
                    self.check_indices(j(len(span)), self.shape[1], columns, span.start),
                    values(len(span)).astype(self.dtype, copy=False),
                )
        self._verify_if_first(part)


class Compressed(_VectorEntries):
    """The CSR layout if `axis` is 0, or CSC if it is 1. In BSR, an index stands for a `block`."""

    def __init__(
        self,
        location: Location,
        label: str,
        shape: Shape,
        values: StoredVector,
        indices: StoredVector,
        offsets: StoredVector,
        axis: int,
        block: Shape = (1, 1),
    ) -> None:
        super().__init__(location, label, shape, values, indices, offsets)
        if len(block) != 2 or not all(block) or shape[0] % block[0] or shape[1] % block[1]:
            raise self._make_error(f"blocks of {block} do not tile shape {shape}")
        self.axis, self.block = axis, block
        self.is_csr = not axis and block == (1, 1)
        self._check_size(offsets, shape[axis] // block[axis] + 1)
        self._check_size(values, indices.size * math.prod(block))

    def split(self, most: int) -> Sequence[tuple[range, range]]:
        """A part is a span of the indices, and the rows (columns, if CSC) that hold those."""
        if not self._can_split(most):
            return ()
        spans = split(range(self.indices[0].size), max(1, most // math.prod(self.block)))
        ends = np.array([(span.start, span[-1]) for span in spans]).reshape(-1)
        lines = np.zeros(len(ends), np.int64)
        for _, edges in self.read_offsets(None, self._batch_size(32 * most)):
            lines += edges[1:].searchsorted(ends, "right")
        return list(zip(spans, map(range, lines[::2], lines[1::2] + 1), strict=True))

    def batches(self, memory: int, part: tuple[range, range] | None = None) -> Iterator[Triplets]:
        indices, area = self.indices[0], math.prod(self.block)
        limit = self.shape[1 - self.axis] // self.block[1 - self.axis]
        own, lines = part or (range(indices.size), None)
        step = max(1, self._batch_size(memory) // area)
        with (
            indices.reading(own.start) as take_indices,
            self.values.reading(own.start * area) as take_values,
        ):
            for span, major in self._expand_offsets(own, lines, step):
                minor = self.check_indices(take_indices(len(span)), limit, indices, span.start)
                rows, columns = (minor, major) if self.axis else (major, minor)
                if area > 1:
                    down, across = np.indices(self.block).reshape(2, -1)
                    rows = (rows[:, None] * self.block[0] + down).ravel()
                    columns = (columns[:, None] * self.block[1] + across).ravel()
                values = take_values(len(rows)).astype(self.dtype, copy=False)
                yield Triplets(rows, columns, values)
        self._verify_if_first(own)

    def _expand_offsets(
        self, own: range, lines: range | None, step: int
    ) -> Iterator[tuple[range, np.ndarray]]:
        """Consecutive runs of the `own` entries, each with its entries' rows (columns, if CSC)."""
        for line, edges in self.read_offsets(lines, step):
            for span in split(meet(own, range(edges[0], edges[-1])), step):
                first, last = edges.searchsorted([span.start, span[-1]], "right") - 1
                counts = np.diff(edges[first : last + 2].clip(span.start, span.stop))
                yield span, np.repeat(np.arange(first, last + 1) + line, counts)

    def read_offsets(self, lines: range | None, step: int) -> Iterator[tuple[int, np.ndarray]]:
        """Yield a line's number, and the checked edges of `step` lines from there. None is all."""
        total, offsets = self.indices[0].size, self.indices[1]
        with offsets.reading(lines.start if lines else 0) as take:
            reached = int(take(1)[0])
            if reached and not lines:
                raise self._make_error(f"{offsets.label} starts at {reached} and must start at 0")
            for some in split(lines or range(offsets.size - 1), step):
                ends = self.check_indices(take(len(some)), total + 1, offsets, some.start + 1)
                edges = np.append(reached, ends)
                if (falls := np.flatnonzero(edges[1:] < edges[:-1])).size:
                    at = some.start + 1 + falls[0]
                    raise self._make_error(f"{offsets.label} decreases at element {at}")
                yield some.start, edges
                reached = int(edges[-1])
        if reached != total and not lines:
            raise self._make_error(
                f"{offsets.label} ends at {reached}, and there are {total} entries"
            )


class Diagonals(_VectorEntries):
    """The DIA layout. Its index vector has each diagonal's offset, and its values a row each."""

    fortran = False  # If true, the values are stored column after column.

    def batches(self, memory: int, part: None = None) -> Iterator[Triplets]:
        diagonals = self.indices[0].size
        with self.indices[0].reading() as take:
            offsets = take(diagonals).astype(np.int64)
        with self.values.reading() as take:
            for span in split(range(self.count), self._batch_size(memory)):
                which, columns = np.unravel_index(
                    np.arange(span.start, span.stop),
                    (diagonals, self.count // diagonals),
                    order="F" if self.fortran else "C",
                )
                rows, values = columns - offsets[which], take(len(span)).astype(self.dtype)
                inside = (rows >= 0) & (rows < self.shape[0]) & (columns < self.shape[1])
                # This layout cannot tell a stored zero from padding.
                yield taken(Triplets(rows, columns, values), inside & (values != 0))
