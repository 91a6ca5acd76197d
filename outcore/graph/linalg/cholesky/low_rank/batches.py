"""Sweeping one batch of columns with a low-rank factor.

A thin tile alone has too few flops to repay a pass over the rows that it changes. So tiles are
taken in square blocks, and those of one row or column of a block are stacked into one product.
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from typing import NamedTuple

import numpy as np

from outcore.base import buffers
from outcore.graph.core.node import node
from outcore.graph.core.reader import Reader
from outcore.graph.core.reads import FieldRead, get_fields
from outcore.graph.linalg.cholesky.batches import SweepBatches
from outcore.graph.linalg.cholesky.low_rank.records import (
    TileReader,
    count_reading_bytes,
    find_structure,
)
from outcore.kernels.dense import blas, triangular
from outcore.kernels.dense.products import packing_bytes


class _Update(NamedTuple):
    """The product `outer`ᵀ `inner` takes the rows of tile `source` to those of tile `target`."""

    target: int
    source: int
    outer: np.ndarray
    inner: np.ndarray


def _order_tiles(span: range, step: int) -> Iterator[tuple[int, int]]:
    """Yield the tiles of a triangle: one half, the block between the halves, and the other half."""
    if len(span) == 1:
        yield span[0], span[0]
        return
    left, right = span[: len(span) // 2], span[len(span) // 2 :]
    first, second = (left, right)[::step]
    yield from _order_tiles(first, step)
    yield from _order_block(right, left)
    yield from _order_tiles(second, step)


def _order_block(rows: range, columns: range) -> Iterator[tuple[int, int]]:
    """Yield the tiles of a block in Z order, in which any run of them is nearly a square."""
    if len(rows) == len(columns) == 1:
        yield rows[0], columns[0]
    elif len(rows) >= len(columns):
        for half in (rows[: len(rows) // 2], rows[len(rows) // 2 :]):
            yield from _order_block(half, columns)
    else:
        for half in (columns[: len(columns) // 2], columns[len(columns) // 2 :]):
            yield from _order_block(rows, half)


@node
class LowRankBatches(SweepBatches):
    """Batches that are swept with a low-rank factor."""

    estimated = True

    def __post_init__(self) -> None:
        super().__post_init__()
        self._tiling = find_structure(self.factor)[0]

    def list_diagonal_records(self) -> Sequence[int]:
        return self._tiling.diagonal_records.tolist()

    def _list_tiles(self, adjoint: bool) -> Iterator[tuple[int, int]]:
        return _order_tiles(range(self._tiling.count), self.find_step(adjoint))

    def list_sweep_reads(self, adjoint: bool) -> Iterable[FieldRead]:
        for i, j in self._list_tiles(adjoint):
            yield from self._tiling.list_reads(self.factor, i, j, self.solves and adjoint)

    def count_entries(self) -> float:
        return get_fields(self.factor).likely_bytes.sum() / self.factor.dtype.itemsize

    def count_sweeping_bytes(self) -> int:
        edge, rank, itemsize = self._tiling.edge, self._tiling.most_rank, self.dtype.itemsize
        # The tiles have two factors each, in buffers that may be half empty, and one stack is made.
        stacked = (5 * edge + 3 * self.width) * rank * itemsize
        rows = edge * self.width * itemsize
        reading = count_reading_bytes(self.factor, self._tiling, self.dtype)
        return reading + stacked + rows * (not self.solves) + packing_bytes(rows)

    def sweep(self, x: np.ndarray, reader: Reader, adjoint: bool) -> None:
        tiling, sign = self._tiling, -1 if self.solves else 1
        source, parts = TileReader(reader, tiling, self.factor), np.split(x, tiling.starts[1:-1])
        updates, rank = list[_Update](), 0
        for i, j in self._list_tiles(adjoint):
            thin = source.read_thin(i, j) if i != j else None
            if i == j or (thin and rank + len(thin.rows) > tiling.most_rank):
                _add_updates(parts, updates, sign)
                updates, rank = [], 0
            if i == j and self.solves:
                source.divide(parts[i], i, adjoint)
            elif i == j:
                given, parts[i][...] = parts[i].copy(), 0
                source.add_product(parts[i], i, i, given, adjoint, 1)
                del given
            elif thin is None:
                target, known = (j, i) if adjoint else (i, j)
                source.add_dense_product(parts[target], i, j, parts[known], adjoint, sign)
            elif len(thin.rows) and adjoint:
                updates.append(_Update(j, i, thin.weights.T, thin.rows))
            elif len(thin.rows):
                updates.append(_Update(i, j, thin.rows.conj(), triangular.adjoint(thin.weights)))
            rank += len(thin.rows) if thin else 0
            del thin


def _add_updates(parts: Sequence[np.ndarray], updates: Sequence[_Update], sign: int) -> None:
    """Apply `updates` to `parts`, with one product for each source and one for each target."""
    by_source, by_target = defaultdict(list), defaultdict(list)
    for each in updates:
        by_source[each.source].append(each)
    for source, group in by_source.items():
        inner, first = _stack([each.inner for each in group]), 0
        products = np.zeros((len(inner), parts[source].shape[1]), parts[source].dtype)
        blas.gemm(products, inner, parts[source])
        for each in group:
            by_target[each.target].append((each.outer, products[first : first + len(each.inner)]))
            first += len(each.inner)
        del inner
    for target, pairs in by_target.items():
        outers, coefficients = zip(*pairs, strict=True)
        blas.gemm(parts[target], _stack(outers).T, _stack(coefficients), sign)


def _stack(matrices: Sequence[np.ndarray]) -> np.ndarray:
    """Join matrices along their first axis, in the memory order that they have."""
    if len(matrices) == 1:
        return matrices[0]
    shape = sum(map(len, matrices)), matrices[0].shape[1]
    is_by_row = all(each.flags.c_contiguous for each in matrices)
    out = buffers.empty(shape if is_by_row else shape[::-1], matrices[0].dtype)
    return np.concatenate(matrices, out=out if is_by_row else out.T)
