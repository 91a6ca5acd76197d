"""Triangular solves of dense matrices, for one batch of columns at a time."""

from __future__ import annotations

import math
from collections.abc import Iterable, Iterator
from functools import partial
from typing import Any, NamedTuple

from outcore.base.regions import Coord, Region, index, split, volume, whole
from outcore.graph.array.views import matrix_transpose, undo_dense
from outcore.graph.core.footprint import footprint
from outcore.graph.core.lowering import SLAB_EDGE, Planner
from outcore.graph.core.materialize import store_if_cheaper
from outcore.graph.core.node import Node, Read, Work, node
from outcore.graph.core.reader import Reader
from outcore.graph.core.reads import Bound, Reads
from outcore.graph.core.streamed import InBatches, Streamed
from outcore.graph.linalg.batches import ColumnBatches, stream_columns
from outcore.graph.linalg.checks.blocks import check_pivots
from outcore.graph.linalg.checks.scan import scan_triangles
from outcore.graph.linalg.matmul.terms import inner_runs
from outcore.kernels.dense import blas, triangular
from outcore.kernels.dense.products import packing_bytes
from outcore.storage.source import Block


class Triangle(NamedTuple):
    """Which triangle of a matrix is solved with, and how it is checked. See `solve`."""

    is_lower: bool
    checked_as: str | None
    is_scanned: bool


@node
class SolveBatches(ColumnBatches):
    """`operand` solved with each of `matrices` in turn, which are read in squares of `edge`."""

    matrices: tuple[Node, ...]
    triangles: tuple[Triangle, ...]
    scans: tuple[Node, ...]  # The run fails if one of these does.
    operand: Node
    edge: int
    width: int
    name = "solve_triangular"

    def _list_squares(self, matrix: Node, is_lower: bool) -> Iterator[Region]:
        """Yield the blocks of a triangle in the order of solving. Each row ends on the diagonal."""
        size = self.shape[0]
        for rows in split(range(size), self.edge)[:: 1 if is_lower else -1]:
            solved = range(rows.start) if is_lower else range(rows.stop, size)
            for run in inner_runs(matrix.pattern, None, (rows, rows), solved):
                yield from ((rows, columns) for columns in split(run, self.edge))
            yield rows, rows

    def _count_entries(self, matrix: Node) -> float:
        """Estimate the entries of a triangle that are read."""
        half = self.shape[0] * min(2 * self.shape[0], self.shape[0] + self.edge) / 2
        if matrix.pattern is None:
            return half
        return min(half, _count_area(matrix) + self.shape[0] * self.edge)

    def reads(self, coord: Coord) -> Reads:
        yield self.declare_operand(coord)
        for matrix, (is_lower, _, _) in zip(self.matrices, self.triangles, strict=True):
            squares = map(partial(Read, matrix), self._list_squares(matrix, is_lower))
            share = self._count_entries(matrix) / (_count_area(matrix) or matrix.size)
            yield Bound(matrix, whole(matrix.shape), share, (self.edge,) * 2, listed=squares)

    def work(self, coord: Coord) -> Work:
        skipped = self.shape[0] * min(self.shape[0], self.edge) / 2
        entries = sum(self._count_entries(each) - skipped for each in self.matrices)
        return Work(self.count_flops(coord, entries))

    def working_bytes(self) -> int:
        square = whole((min(self.edge, self.shape[0]),) * 2)
        slabs = (volume(square) + len(square[0]) * self.width) * self.dtype.itemsize
        # BLAS takes a copy of a block whose strides do not suit it.
        solving = max(footprint(each, square) for each in self.matrices) + slabs
        return max(solving, self.count_loading_bytes()) + packing_bytes(slabs)

    def compute(self, coord: Coord, reader: Reader, out: Any) -> Block:
        for piece in self.list_piece_rows():
            out[piece] = next(reader)
        for matrix, (is_lower, checked_as, _) in zip(self.matrices, self.triangles, strict=True):
            for rows, columns in self._list_squares(matrix, is_lower):
                block, own = next(reader), out[index((rows,))]
                if rows != columns:
                    blas.gemm(own, block, out[index((columns,))], -1)
                else:
                    if checked_as:
                        check_pivots(checked_as, block, (rows, rows))
                    triangular.solve(block, own, lower=is_lower, left=True)
                del block
        return out


def _count_area(matrix: Node) -> int:
    """Count the elements of the tiles that are not known to be zero."""
    if (pattern := matrix.pattern) is None:
        return matrix.size
    if undo_dense(matrix) is matrix:
        return pattern.total
    return min(matrix.size, pattern.counts.nnz * math.prod(pattern.grid.tile))


def stream_solve(planner: Planner, matrix: Node, triangle: Triangle, rhs: Node) -> Iterable[Node]:
    """Return the streamed forms of a solve. One that follows another shares its batch."""
    if rhs.ndim > 2 or rhs.pattern is not None:  # Only stored tiles skip the zeros of `rhs`.
        return ()
    edge = max(1, math.isqrt(planner.memory // (24 * rhs.dtype.itemsize)))
    edge = planner.cap(min(4 * SLAB_EDGE, 2 ** int(math.log2(edge))))
    matrix = store_if_cheaper(planner, matrix, rhs.shape[1] / (4 * SLAB_EDGE))
    matrices, triangles, scans = (matrix,), (triangle,), tuple[Node, ...]()
    if triangle.is_scanned:
        lower = undo_dense(matrix) if triangle.is_lower else matrix_transpose(undo_dense(matrix))
        scans = (scan_triangles(planner, lower, str(triangle.checked_as), "lower"),)
    match rhs:
        case InBatches(Streamed(SolveBatches() as first)):
            make = partial(SolveBatches, first.matrices + matrices, first.triangles + triangles)
            rhs, scans = first.operand, first.scans + scans
        case _:
            make = partial(SolveBatches, matrices, triangles)
    return stream_columns(planner, rhs, partial(make, scans, rhs, edge))
