"""A low-rank factor's records: one for each tile of the lower triangle, row by row.

Below the diagonal, L(i, j)ᴴ = V R, where R has a row for each unit of rank. Those are orthonormal
for the scaled matrix. The field `thin` is V and then R. A tile that did not compress has all of
L(i, j)ᴴ in the field `dense` instead, and a tile of rank 0 has neither.

On the diagonal, `dense` holds L(j, j) in slabs of columns, each from the diagonal down. That record
has `users`, the matrix's row for each of its own, and `logdet`, its term of that sum.
"""

from __future__ import annotations

import math
import weakref
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np

from outcore.base import buffers
from outcore.base.regions import Grid, ceil_div, split
from outcore.graph.core.footprint import count_slab_bytes
from outcore.graph.core.node import Leaf, Node
from outcore.graph.core.reader import Reader
from outcore.graph.core.reads import FieldRead
from outcore.graph.linalg.cholesky.parts import check_metadata, describe_damage, read_permutation
from outcore.graph.linalg.cholesky.shuffle import Groups
from outcore.kernels.dense import blas, triangular
from outcore.kernels.dense.kd_order import cut_evenly
from outcore.storage.tiles.layout import Fields


@dataclass(frozen=True)
class Tiling:
    """A matrix of `size` rows, cut into `count` tiles a side. A saved factor depends on it."""

    size: int
    count: int

    @cached_property
    def starts(self) -> list[int]:
        return cut_evenly(self.size, self.count).tolist()

    @property
    def grid(self) -> Grid:
        return Grid((self.size,) * 2, (tuple(self.starts[:-1]),) * 2)

    @property
    def edge(self) -> int:
        """The most rows that a tile has."""
        return ceil_div(self.size, self.count)

    @property
    def depth(self) -> int:
        """The columns of a dense tile that are read at a time."""
        return min(256, ceil_div(self.edge, 4))

    @property
    def most_rank(self) -> int:
        """Above this rank, a tile is as quick to use when it is dense."""
        return min(384, self.edge // 3)

    @cached_property
    def places(self) -> np.ndarray:
        """Each record's row and column."""
        return np.transpose(np.tril_indices(self.count))

    @property
    def diagonal_records(self) -> np.ndarray:
        return np.flatnonzero(self.places[:, 0] == self.places[:, 1])

    def get_span(self, i: int) -> range:
        return range(self.starts[i], self.starts[i + 1])

    def get_height(self, i: int) -> int:
        return self.starts[i + 1] - self.starts[i]

    def find_record(self, i: int, j: int) -> int:
        return i * (i + 1) // 2 + j

    def list_slabs(self, j: int) -> list[tuple[range, range]]:
        """List the columns of each slab of L(j, j), and where it lies in the field `dense`."""
        height, start, found = self.get_height(j), 0, []
        for columns in split(range(height), self.depth):
            stop = start + (height - columns.start) * len(columns)
            found.append((columns, range(start, stop)))
            start = stop
        return found

    def list_reads(self, factor: Node, i: int, j: int, backward: bool = False) -> list[FieldRead]:
        """List what `TileReader` takes for a tile. If that shows a dense one, it reads the rest."""
        record = self.find_record(i, j)
        if i != j:
            return [FieldRead(factor, record, {"thin": None, "dense": range(1)})]
        slabs = self.list_slabs(j)[:: -1 if backward else 1]
        return [FieldRead(factor, record, {"dense": entries}) for _, entries in slabs]

    def describe_fields(self, dtype: np.dtype) -> tuple[dict[str, Any], np.ndarray]:
        """Return the dtypes of the fields, and their greatest lengths in each record."""
        heights, widths = np.diff(self.starts)[self.places.T]
        bounds, diagonal = np.zeros((len(heights), 4), np.int64), self.diagonal_records
        bounds[:, 2], bounds[:, 3] = (heights + widths) * self.most_rank, heights * widths
        bounds[diagonal, 0], bounds[diagonal, 1], bounds[diagonal, 2] = 1, heights[diagonal], 0
        bounds[diagonal, 3] = [self.list_slabs(j)[-1][1].stop for j in range(self.count)]
        return {"logdet": np.float64, "users": np.int64, "thin": dtype, "dense": dtype}, bounds


class Thin(NamedTuple):
    """The V and the R of a tile."""

    weights: np.ndarray
    rows: np.ndarray


def is_low_rank(fields: Fields) -> bool:
    """Whether records with these fields are a low-rank factor's."""
    return "thin" in fields.dtypes


def read_tiling(store: Any) -> Tiling:
    """Return a stored factor's tiling, which must agree with the rest of its metadata."""
    size = int(store.fields.bounds_of("users").sum())
    tiling = Tiling(size, math.isqrt(2 * store.shape[0]))
    bounds = tiling.describe_fields(store.dtype)[1] if 0 < tiling.count <= size else None
    check_metadata(store, size, bounds)
    return tiling


def read_ranks(store: Any) -> np.ndarray:
    """Return the ranks of a stored factor's tiles below the diagonal. A dense one has its width."""
    tiling = read_tiling(store)
    heights, widths = np.diff(tiling.starts)[tiling.places.T]
    entries = store.fields.likely_bytes // store.dtype.itemsize
    ranks = np.where(entries == heights * widths, widths, entries // (heights + widths))
    return np.delete(ranks, tiling.diagonal_records)


_of_stores: weakref.WeakKeyDictionary[Any, tuple[Tiling, Groups]] = weakref.WeakKeyDictionary()


def find_structure(factor: Node) -> tuple[Tiling, Groups]:
    """Return a lowered factor's tiling and order. Those of a stored one are read once."""
    if not isinstance(factor, Leaf):
        return factor.tiling, factor.groups  # type: ignore[attr-defined]
    store: Any = factor.source
    if store not in _of_stores:
        tiling = read_tiling(store)
        starts = np.array(tiling.starts)
        order = read_permutation(store, tiling.diagonal_records, starts)
        _of_stores[store] = tiling, Groups(order, starts)
    return _of_stores[store]


def count_reading_bytes(factor: Node, tiling: Tiling, dtype: np.dtype) -> int:
    """Return the most that a `TileReader` holds while it applies a tile to vectors of `dtype`."""
    entries = 2 * tiling.edge * (tiling.depth + tiling.most_rank)
    copies = (dtype != factor.dtype) + (dtype.kind == "c")
    return entries * (factor.dtype.itemsize + copies * dtype.itemsize) + count_slab_bytes(factor)


class KeptRow:
    """A cache for up to `size` bytes of row j of the tiles, which every tile in column j reads."""

    def __init__(self, row: int, size: int) -> None:
        self.row, self._free, self._vectors = row, size, dict[Any, list[np.ndarray]]()

    def read(self, reader: Reader, read: FieldRead) -> list[np.ndarray]:
        if (key := (read.position, read.spans["dense"], len(read.spans))) in self._vectors:
            return self._vectors[key]
        vectors = next(reader.stream([read]))
        if (size := sum(each.nbytes for each in vectors)) <= self._free:
            # The copy frees the pool's buffer, which may be twice as large.
            self._vectors[key], self._free = [each.copy() for each in vectors], self._free - size
        return vectors


@dataclass
class TileReader:
    """Takes the tiles whose `Tiling.list_reads` come next, and applies them to vectors.

    Those of the `kept` row are not listed. Rows of tiles that have `scales` are multiplied by them.
    """

    reader: Reader
    tiling: Tiling
    factor: Node
    kept: KeptRow | None = None
    scales: Mapping[int, np.ndarray] = field(default_factory=dict)

    def _stream(
        self, i: int, j: int, reads: list[FieldRead] | None = None, backward: bool = False
    ) -> Iterator[list[np.ndarray]]:
        if self.kept and i == self.kept.row:
            reads = reads or self.tiling.list_reads(self.factor, i, j, backward)
            return (self.kept.read(self.reader, read) for read in reads)
        return self.reader.stream(reads) if reads else self.reader

    def _scale(self, i: int, rows: np.ndarray) -> np.ndarray:
        return rows * self.scales[i] if i in self.scales else rows

    def _shape(self, values: np.ndarray, *shape: int) -> np.ndarray:
        """BLAS takes sizes on trust, and a stored record may be shorter than its tile."""
        if isinstance(self.factor, Leaf) and values.size != math.prod(shape):
            raise describe_damage(self.factor.source, "a record does not have its tile's size")
        return values.reshape(shape)

    def read_thin(self, i: int, j: int) -> Thin | None:
        """Return a tile below the diagonal, or None if it is dense."""
        values, dense = next(self._stream(i, j))
        if not values.size and dense.size:
            return None
        height, width = self.tiling.get_height(i), self.tiling.get_height(j)
        rank = len(values) // (height + width)
        weights, rows = values[: width * rank], values[width * rank :]
        return Thin(weights.reshape(width, rank), self._scale(i, self._shape(rows, rank, height)))

    def stream_rows(self, i: int, j: int) -> Iterator[tuple[slice, np.ndarray]]:
        """Yield the adjoint of a dense tile in slabs of rows, each with its place."""
        height, record = self.tiling.get_height(i), self.tiling.find_record(i, j)
        spans = split(range(self.tiling.get_height(j)), self.tiling.depth)
        entries = (range(span.start * height, span.stop * height) for span in spans)
        slabs = self._stream(i, j, [FieldRead(self.factor, record, {"dense": e}) for e in entries])
        for span in spans:
            own = slice(span.start, span.stop)
            yield own, self._scale(i, self._shape(next(slabs)[0], len(span), height))

    def stream_diagonal(self, j: int, backward: bool = False) -> Iterator[tuple[range, np.ndarray]]:
        """Yield the slabs of L(j, j), each with its columns."""
        slabs, scales = self._stream(j, j, backward=backward), self.scales.get(j)
        for columns, entries in self.tiling.list_slabs(j)[:: -1 if backward else 1]:
            slab = self._shape(next(slabs)[0], len(entries) // len(columns), len(columns))
            yield columns, slab if scales is None else slab * scales[columns.start :, None]
            del slab

    def add_product(
        self, out: np.ndarray, i: int, j: int, x: np.ndarray, adjoint: bool, sign: int
    ) -> None:
        """Add to `out` the product of `sign`, L(i, j) or its adjoint, and `x`."""
        if i == j:
            for columns, slab in self.stream_diagonal(j):
                own, below = slice(columns.start, columns.stop), slice(columns.start, None)
                if adjoint:
                    blas.gemm(out[own], triangular.adjoint(slab), x[below], sign)
                else:
                    blas.gemm(out[below], slab, x[own], sign)
        elif (thin := self.read_thin(i, j)) is None:
            self.add_dense_product(out, i, j, x, adjoint, sign)
        else:
            weights, rows = thin
            if adjoint:
                blas.gemm(out, weights, rows @ x, sign)
            else:
                blas.gemm(out, triangular.adjoint(rows), triangular.adjoint(weights) @ x, sign)

    def add_dense_product(
        self, out: np.ndarray, i: int, j: int, x: np.ndarray, adjoint: bool, sign: int
    ) -> None:
        """Do as `add_product` does, for a tile that `read_thin` has found to be dense."""
        for own, slab in self.stream_rows(i, j):
            if adjoint:
                blas.gemm(out[own], slab, x, sign)
            else:
                blas.gemm(out, triangular.adjoint(slab), x[own], sign)

    def divide(self, x: np.ndarray, j: int, adjoint: bool = False) -> None:
        """Replace `x` by L(j, j)⁻¹ `x`, or by L(j, j)⁻ᴴ `x`."""
        for columns, slab in self.stream_diagonal(j, backward=adjoint):
            square, below = slab[: len(columns)], slab[len(columns) :]
            own, rest = x[columns.start : columns.stop], x[columns.stop :]
            if adjoint:
                blas.gemm(own, triangular.adjoint(below), rest, -1)
                triangular.solve(triangular.adjoint(square), own, lower=False, left=True)
            else:
                triangular.solve(square, own, lower=True, left=True)
                blas.gemm(rest, below, own, -1)


def pack_diagonal(tiling: Tiling, j: int, lower: np.ndarray) -> np.ndarray:
    """Return the field `dense` for L(j, j)."""
    slabs = tiling.list_slabs(j)
    packed = buffers.empty((slabs[-1][1].stop,), lower.dtype)
    for columns, entries in slabs:
        slab = lower[columns.start :, columns.start : columns.stop]
        packed[entries.start : entries.stop].reshape(slab.shape)[...] = slab
    return packed
