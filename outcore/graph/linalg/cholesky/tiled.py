"""Left-looking tiled Cholesky.

    C       = A[i, j] - L[i, :j] L[j, :j]ᴴ        (update, slab by slab)
    L[j, j] = chol(C)                             (on the diagonal)
    L[i, j] = C L[j, j]⁻ᴴ                         (below it)

A long update would keep other workers waiting, so `cuts` can divide it into a chain of tasks. Each
task but the last stores a *partial*, which is C with some of the columns subtracted. Most of the
update can then run early, and only its last step lies on the critical path.
"""

from __future__ import annotations

import itertools
import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from outcore.base.pattern import Pattern
from outcore.base.regions import Coord, Grid, Region, split, whole
from outcore.graph.core.lowering import SLAB_EDGE, matrix_slab
from outcore.graph.core.node import Node, Read, Stage, Work
from outcore.graph.core.reader import Reader, footprint
from outcore.graph.linalg.cholesky.batched import not_positive_definite
from outcore.graph.linalg.triangles import warn_if_asymmetric
from outcore.kernels.dense import blas, triangular
from outcore.kernels.dense import products as dense_products
from outcore.storage.source import Block
from outcore.storage.tiles.layout import Layout


@dataclass(eq=False)
class Factorization:
    """What the stages of one factorization share."""

    a: Node
    pattern: Pattern  # The tiles of the factor that are not zero.
    depth: int  # How many columns are read at a time.
    cuts: Sequence[Sequence[int]]  # For each tile column, where each of its partials ends.
    strict: bool

    def __post_init__(self) -> None:
        edge, count = self.pattern.grid.tile[0], self.pattern.grid.counts[0]
        self.grid = Grid.regular(self.a.shape, (*(1,) * (self.a.ndim - 2), edge, edge))
        self.is_full = self.pattern.counts.nnz == count * (count + 1) // 2
        self.partials = [CholeskyTiles(self, at) for at in range(max(map(len, self.cuts)))]
        self.factor = CholeskyTiles(self, None)
        for stage in (*self.partials, self.factor):
            stage.inputs = (self.a, *self.partials, self.factor)


class CholeskyTiles(Stage):
    """The tiles of the factor or, given a `level`, the partial of that number for each tile."""

    def __init__(self, shared: Factorization, level: int | None) -> None:
        self.shared, self.level, self.exhaustive = shared, level, level is None
        self.name = "cholesky" if level is None else "cholesky_partial"
        pattern = shared.pattern
        if level is not None:
            has_level = np.array([len(cuts) > level for cuts in shared.cuts])
            pattern = Pattern.of(pattern.grid, pattern.counts * has_level)
        slab = (*matrix_slab(shared.a.ndim)[:-1], shared.depth)
        self.set_layout(Layout(shared.grid, shared.a.dtype, pattern=pattern, slab=slab))

    def tiles(self) -> list[Coord]:
        return sorted(self.layout.tiles(), key=lambda tile: (tile[:-2], tile[-1], tile[-2]))

    def _link(self, j: int) -> tuple[Node, range]:
        """What a tile in column `j` starts from, and the tile columns that it subtracts."""
        ends = [0, *self.shared.cuts[j], j]
        at = len(ends) - 2 if self.level is None else self.level
        return self.shared.partials[at - 1] if at else self.shared.a, range(ends[at], ends[at + 1])

    def _spans(self, i: int, j: int) -> list[range]:
        """The columns, in elements, where both L[i] and L[j] have tiles to subtract."""
        pattern, columns = self.shared.pattern, self._link(j)[1]
        edge = pattern.grid.starts[1].step  # type: ignore[attr-defined]
        if self.shared.is_full:
            return [range(columns.start * edge, columns.stop * edge)] if columns else []
        common = sorted(set(pattern.row(i, columns)).intersection(pattern.row(j, columns)))
        return [range(k * edge, (k + 1) * edge) for k in common]

    def work(self, coord: Coord) -> Work:
        *batch, rows, columns = region = self.shared.grid.region(coord)
        factor, diagonal, spans = self.shared.factor, rows == columns, self._spans(*coord[-2:])
        reads = [Read(self._link(coord[-1])[0], region)]
        reads += [Read(factor, (*batch, r, span)) for span in spans for r in {rows: 0, columns: 0}]
        flops = len(rows) * len(columns) * sum(map(len, spans)) * (1 if diagonal else 2)
        if self.level is None:
            flops += len(rows) * len(columns) ** 2 // (3 if diagonal else 1)
            if not diagonal:
                share = 0.5 + min(0.5, SLAB_EDGE / len(columns) / 2)
                reads.append(Read(factor, (*batch, columns, columns), share))
        return Work(flops * (4 if self.dtype.kind == "c" else 1), reads)

    def waits_for(self, coord: Coord) -> tuple[Sequence[Read], Sequence[tuple[Stage, Coord]]]:
        # Each tile of the factor waits for the one to its left. So waiting for the last tile that
        # is read in a row is enough to wait for all of them.
        *batch, i, j = coord
        start, columns = self._link(j)
        pattern, earlier = self.shared.pattern, range(columns.stop)
        if self.shared.is_full:
            tiles = [(row, columns.stop - 1) for row in {i, j}] if columns.stop else []
        else:
            tiles = [(row, k) for row in {i, j} for k in pattern.row(row, earlier)[-1:]]
        if self.level is None and i != j:
            tiles = [*(tile for tile in tiles if tile[0] == i), (j, j)]
        waits = [(self.shared.factor, (*batch, *tile)) for tile in tiles]
        if start is self.shared.a:
            return [Read(start, self.shared.grid.region(coord))], waits
        assert isinstance(start, Stage)
        return [], [*waits, (start, coord)]

    def working_bytes(self) -> int:
        tile = self.shared.grid.tile
        slab = tile[-1] * min(tile[-1], self.shared.depth) * self.dtype.itemsize
        # Complex slabs are conjugated, and the blocks inside a diagonal tile too.
        conjugates = max(slab, self.tile_bytes // 4) if self.dtype.kind == "c" else 0
        # The solve holds one slab, and an inverted block with its temporaries fits in the other.
        streaming = 2 * slab + conjugates + min(2**20, self.tile_bytes)
        reading = footprint(self.shared.a, whole(tile), into=True)
        return max(streaming, reading) + dense_products.packing_bytes(slab)

    def compute(self, coord: Coord, reader: Reader, out: Any) -> Block:
        region, (*batch, i, j) = self.shared.grid.region(coord), coord
        spans, tile = self._spans(i, j), out[(0,) * len(batch)]
        if self.tiles_per_task == 1:
            reader.ahead(self._link(j)[0], region)
        self._read_ahead(reader, region, spans[0] if spans else None)
        reader.read_into(self._link(j)[0], region, out)
        if i == j and self.shared.strict and self._link(j)[0] is self.shared.a:
            warn_if_asymmetric(tile)
        self._update(tile, region, spans, reader)
        if self.level is not None:
            return out
        if i != j:
            self._solve(tile, region, reader)
        elif pivot := triangular.factor(tile):
            if self.shared.strict:
                raise not_positive_definite(tuple(batch), region[-1].start + pivot)
            triangular.fill_failed(tile)
        return out

    def _read_slab(self, reader: Reader, region: Region, rows: range, columns: range) -> np.ndarray:
        block = reader.read(self.shared.factor, (*region[:-2], rows, columns))
        return block[(0,) * (len(region) - 2)]

    def _read_ahead(self, reader: Reader, region: Region, columns: range | None) -> None:
        if columns and self.tiles_per_task == 1:
            for rows in set(region[-2:]):
                reader.ahead(self.shared.factor, (*region[:-2], rows, columns[:1]))

    def _update(self, tile: np.ndarray, region: Region, spans: list[range], reader: Reader) -> None:
        rows, columns = region[-2:]
        stored = [part for span in spans for part in split(span, self.shared.grid.tile[-1])]
        for part, following in itertools.zip_longest(stored, stored[1:]):
            self._read_ahead(reader, region, following)
            for inner in split(part, self.shared.depth):
                left = self._read_slab(reader, region, rows, inner)
                left = left[: triangular.used_rows(left)]
                if rows == columns:
                    blas.rank_update(tile[: len(left), : len(left)], left, -1, conjugate=True)
                else:
                    right = triangular.adjoint(self._read_slab(reader, region, columns, inner))
                    blas.gemm(tile[: len(left)], left, right, -1)
                    del right
                del left

    def _solve(self, tile: np.ndarray, region: Region, reader: Reader) -> None:
        """Divide the tile by L[j, j]ᴴ. That is read in slabs, so no second tile is held."""
        columns = region[-1]
        for inner in split(columns, self.shared.depth):
            slab = self._read_slab(reader, region, range(inner.start, columns.stop), inner)
            start = inner.start - columns.start
            used = tile[: triangular.used_rows(tile[:, start : start + len(inner)])]
            solved, rest = used[:, start : start + len(inner)], used[:, start + len(inner) :]
            triangular.divide_by_adjoint(solved, slab[: len(inner)])
            blas.gemm(rest, solved, triangular.adjoint(slab[len(inner) :]), -1)
            del slab

    def remark(self, bytes_read: int) -> str | None:
        size, edge = self.shape[-1], self.shared.grid.tile[-1]
        if self.level is not None or not self.shared.is_full or not bytes_read or size < 4 * edge:
            return None
        working_set = edge * (edge + 2 * self.shared.depth)
        least = math.prod(self.shape[:-2]) * size**3 / (3 * math.sqrt(2 * working_set))
        ratio = bytes_read / self.dtype.itemsize / least
        return f"cholesky reads {ratio:.2f} times the lower bound for its working set"
