"""What is worked out from a low-rank factor's tiles alone: L, and the diagonal of the inverse."""

from __future__ import annotations

from typing import Any

import numpy as np

from outcore.base import buffers
from outcore.base.dtypes import real_of
from outcore.base.pattern import Pattern
from outcore.base.regions import Coord, Grid, Region, index, meet, overlap, shift, split
from outcore.graph.core.lowering import matrix_slab
from outcore.graph.core.node import Node, Stage, Work, node
from outcore.graph.core.reader import Reader
from outcore.graph.core.reads import Bound, FieldRead, Reads, bound_records, get_fields
from outcore.graph.core.records import RecordStage
from outcore.graph.linalg.cholesky.low_rank.records import TileReader, Tiling, count_reading_bytes
from outcore.kernels.dense.triangular import adjoint
from outcore.storage.source import Block
from outcore.storage.tiles.layout import Layout


@node
class ExpandedTiles(Stage):
    """L as a dense matrix. A store's tiles are all alike, so one may span four of the factor's."""

    factor: Node
    tiling: Tiling
    name = "lower"
    estimated = True

    def __post_init__(self) -> None:
        self._parts = self.tiling.grid
        grid = Grid.regular(self._parts.shape, (self.tiling.edge,) * 2)
        pattern = Pattern.filled(grid, np.tri(grid.counts[0], dtype=bool))
        self.set_layout(Layout(grid, self.factor.dtype, pattern=pattern, slab=matrix_slab(2)))

    def _list_parts(self, region: Region) -> list[tuple[int, int]]:
        rows, columns = self._parts.touching(region)
        return [(i, j) for i in rows for j in columns if j <= i]

    def reads(self, coord: Coord) -> Reads:
        for i, j in self._list_parts(self.layout.grid.region(coord)):
            at, listed = self.tiling.find_record(i, j), self.tiling.list_reads(self.factor, i, j)
            yield Bound(self.factor, (range(at, at + 1),), listed=listed)

    def work(self, coord: Coord) -> Work:
        parts = self._list_parts(self.layout.grid.region(coord))
        records = [self.tiling.find_record(*part) for part in parts]
        entries = get_fields(self.factor).likely_bytes[records].max() / self.dtype.itemsize
        return Work(self.tiling.edge * min(float(entries), self.tiling.edge**2 / 4))

    def working_bytes(self) -> int:
        return self.tile_bytes + count_reading_bytes(self.factor, self.tiling, self.dtype)

    def compute(self, coord: Coord, reader: Reader, out: Any) -> Block:
        region = self.layout.grid.region(coord)
        source = TileReader(reader, self.tiling, self.factor)

        def place(block: np.ndarray, top: int, left: int) -> None:
            at = shift(range(block.shape[0]), top), shift(range(block.shape[1]), left)
            if all(part := overlap(at, region)):
                out[index(part, region)] = block[index(part, at)]

        out[...] = 0
        for i, j in self._list_parts(region):
            top, left = self.tiling.starts[i], self.tiling.starts[j]
            if i == j:
                for columns, slab in source.stream_diagonal(j):
                    place(slab, top + columns.start, left + columns.start)
            elif (thin := source.read_thin(i, j)) is None:
                for own, slab in source.stream_rows(i, j):
                    place(adjoint(slab), top, left + own.start)
            elif thin.rows.size:
                wanted = shift(meet(region[1], self.tiling.get_span(j)), -left)
                weights, rows = thin
                place(adjoint(rows) @ adjoint(weights[index((wanted,))]), top, left + wanted.start)
        return out


@node
class InverseDiagonal(RecordStage):
    """A record has the squared norms of up to `width` columns of L⁻¹, which its task holds."""

    factor: Node
    tiling: Tiling
    width: int
    name = "inverse_diagonal"
    estimated = True

    def __post_init__(self) -> None:
        spans = (range(self.tiling.get_height(j)) for j in range(self.tiling.count))
        self.runs = [(j, run) for j, span in enumerate(spans) for run in split(span, self.width)]
        self.set_fields({"result": real_of(self.factor.dtype)}, [len(run) for _, run in self.runs])
        columns = self.tiling.places[:, 1]
        sizes = np.bincount(columns, get_fields(self.factor).likely_bytes)
        self._bytes_from = sizes[::-1].cumsum()[::-1]

    @property
    def starts(self) -> np.ndarray:
        """Each record's first row in the factor, and then the number of rows."""
        return np.cumsum([0, *(len(run) for _, run in self.runs)])

    def reads(self, coord: Coord) -> Reads:
        (j, run), tiling, factor = self.runs[coord[0]], self.tiling, self.factor
        tiles = ((i, k) for i in range(j, tiling.count) for k in range(j, i + 1))
        listed = (read for tile in tiles for read in tiling.list_reads(factor, *tile))
        yield bound_records(factor, range(factor.size), self._bytes_from[j], listed)
        yield FieldRead(factor, tiling.find_record(j, j), {"users": run})

    def work(self, coord: Coord) -> Work:
        j, run = self.runs[coord[0]]
        size, dtype = float(self._bytes_from[j]), self.factor.dtype
        flops = 2 * len(run) * size / dtype.itemsize * (4 if dtype.kind == "c" else 1)
        return Work(flops, 1 + 16 / len(run))

    def working_bytes(self) -> int:
        tiling, dtype = self.tiling, self.factor.dtype
        columns = (tiling.size + 3 * tiling.edge) * self.width * dtype.itemsize
        return columns + count_reading_bytes(self.factor, tiling, dtype) + 16 * tiling.edge

    def compute(self, coord: Coord, reader: Reader, out: Any) -> Block:
        (j, run), tiling = self.runs[coord[0]], self.tiling
        source, top = TileReader(reader, tiling, self.factor), tiling.starts[j]
        columns = buffers.empty((tiling.size - top, len(run)), self.factor.dtype)
        columns[...] = 0
        columns[run, range(len(run))] = 1
        blocks = dict(
            enumerate(np.split(columns, np.array(tiling.starts[j + 1 : -1], int) - top), j)
        )
        squares = np.zeros(len(run))
        for i, block in blocks.items():
            for k in range(j, i):
                source.add_product(block, i, k, blocks[k], False, -1)
            source.divide(block, i)
            squares += np.square(abs(block)).sum(axis=0, dtype=np.float64)
        by_user = np.argsort(next(reader)[0])
        return {"result": squares[by_user].astype(real_of(self.factor.dtype))}
