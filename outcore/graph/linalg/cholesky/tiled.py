"""Left-looking tiled Cholesky.

    C       = A[i, j] - L[i, :j] L[j, :j]ᴴ        (update, slab by slab)
    L[j, j] = chol(C)                             (on the diagonal)
    L[i, j] = C L[j, j]⁻ᴴ                         (below it)

A long update is cut into a chain of partials, each of which is C with some columns subtracted.
"""

from __future__ import annotations

import itertools
import math
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from operator import itemgetter
from typing import Any

import numpy as np

from outcore.base.pattern import Pattern
from outcore.base.regions import Coord, Grid, Region, split, whole
from outcore.graph.array.views import undo_dense
from outcore.graph.core.chain import Link, make_chain
from outcore.graph.core.footprint import footprint
from outcore.graph.core.lowering import SLAB_EDGE, matrix_slab
from outcore.graph.core.node import Node, Read, Stage, Waits, Work, node
from outcore.graph.core.reader import Reader
from outcore.graph.core.reads import Bound, Reads, Slabs
from outcore.graph.linalg.checks import blocks as triangles
from outcore.graph.linalg.checks.scan import TriangleScan
from outcore.graph.linalg.cholesky.batched import not_positive_definite
from outcore.graph.linalg.cholesky.checks import Checks, find_bad_pivot, find_floors, find_singular
from outcore.kernels.dense import blas, triangular
from outcore.kernels.dense import products as dense_products
from outcore.storage.source import Block
from outcore.storage.tiles.layout import Layout


@dataclass(eq=False, frozen=True)
class TiledFactorization:
    """What the stages of one factorization share."""

    a: Node
    pattern: Pattern  # These are the tiles of the factor that are not zero.
    depth: int  # This many columns are read at a time.
    cuts: Sequence[Sequence[int]]  # For each tile column, these say where its partials end.
    strict: bool
    checks: Checks
    scan: Stage | None = None  # This checks the whole matrix before the first tile is made.
    search: TriangleScan | None = None  # The first tile's task looks for a lower entry with it.
    tiles_per_task: int = 1
    recent_tiles: int = 0

    @cached_property
    def grid(self) -> Grid:
        edge = self.pattern.grid.tile[0]
        return Grid.regular(self.a.shape, (*(1,) * (self.a.ndim - 2), edge, edge))

    @cached_property
    def is_full(self) -> bool:
        count = self.pattern.grid.counts[0]
        return self.pattern.counts.nnz == count * (count + 1) // 2

    @cached_property
    def chains(self) -> list[list[Link]]:
        """For each tile column, the links that subtract the tile columns to its left."""
        ends = (itertools.pairwise([0, *cuts, j]) for j, cuts in enumerate(self.cuts))
        return [make_chain(itertools.starmap(range, each)) for each in ends]

    @cached_property
    def partials(self) -> list[CholeskyTiles]:
        return [CholeskyTiles(self, level) for level in range(max(map(len, self.cuts)))]

    @cached_property
    def factor(self) -> CholeskyTiles:
        return CholeskyTiles(self, None)


@node
class CholeskyTiles(Stage):
    """The tiles of the factor or, given a `level`, the partial of that number for each tile."""

    shared: TiledFactorization
    level: int | None
    op_name = "cholesky"

    def __post_init__(self) -> None:
        shared, level = self.shared, self.level
        self.exhaustive = level is None
        self.inputs = (shared.a, *shared.partials[::-1]) if level is None else (shared.a,)
        self.inputs += (shared.scan,) if shared.scan else ()
        self.inputs += (shared.search.matrix,) if shared.search else ()
        self.tiles_per_task, self.recent_tiles = shared.tiles_per_task, shared.recent_tiles
        self.estimated = shared.recent_tiles > 0  # The tiles that a task keeps are not read again.
        self.name = "cholesky" if level is None else "cholesky_partial"
        pattern = shared.pattern
        if level is not None:
            has_level = np.array([len(cuts) > level for cuts in shared.cuts])
            pattern = Pattern.of(pattern.grid, pattern.counts * has_level)
        slab = (*matrix_slab(shared.a.ndim)[:-1], shared.depth)
        self.set_layout(Layout(shared.grid, shared.a.dtype, pattern=pattern, slab=slab))

    @property
    def peers(self) -> Sequence[Stage]:
        return (*self.shared.partials, self.shared.factor)

    def tiles(self) -> list[Coord]:
        return sorted(self.layout.tiles(), key=lambda tile: (tile[:-2], tile[-1], tile[-2]))

    def _link(self, j: int) -> tuple[Node, range]:
        """What a tile in column `j` starts from, and the tile columns that it subtracts."""
        terms, start = self.shared.chains[j][-1 if self.level is None else self.level]
        return self.shared.a if start is None else self.shared.partials[start], terms

    def _spans(self, i: int, j: int) -> list[range]:
        """The columns, in elements, where both L[i] and L[j] have tiles to subtract."""
        pattern, columns = self.shared.pattern, self._link(j)[1]
        edge = pattern.grid.starts[1].step  # type: ignore[attr-defined]
        if self.shared.is_full:
            return [range(columns.start * edge, columns.stop * edge)] if columns else []
        common = sorted(set(pattern.row(i, columns)).intersection(pattern.row(j, columns)))
        return [range(k * edge, (k + 1) * edge) for k in common]

    def reads(self, coord: Coord) -> Reads:
        shared, region, (i, j) = self.shared, self.shared.grid.region(coord), coord[-2:]
        (*batch, rows, columns), start, factor = region, self._link(j)[0], shared.factor
        sides = dict.fromkeys([rows, columns])

        def list_sides(span: range) -> list[Read]:
            return [Read(factor, (*batch, side, span)) for side in sides]

        def list_lower(span: range) -> list[Read]:
            share = 0.5 + min(0.5, SLAB_EDGE / len(columns) / 2)
            return [Read(factor, (*batch, range(span.start, columns.stop), span), share)]

        yield Read(start, region)
        yield from (Slabs(list_sides, span, shared.depth) for span in self._spans(i, j))
        if i == 0 and shared.scan:
            yield Bound(shared.scan, whole(shared.scan.shape), 0)
        elif i == 0 and shared.search:
            yield Bound(shared.search.matrix, (*batch, *whole(self.shape[-2:])), 0)
        elif self.level is None and i != j:
            yield Slabs(list_lower, columns, shared.depth)
        elif self.level is None and start is not shared.a and shared.strict:
            # The pivots are checked against the diagonal of A, which a partial no longer has.
            edge = min(shared.depth, max(64, min(shared.a.grain[-2:])))
            yield from (Read(shared.a, (*batch, span, span)) for span in split(rows, edge))

    def work(self, coord: Coord) -> Work:
        (*_, rows, columns), (i, j) = self.shared.grid.region(coord), coord[-2:]
        flops = len(rows) * len(columns) * sum(map(len, self._spans(i, j))) * (1 if i == j else 2)
        if self.level is None:
            flops += len(rows) * len(columns) ** 2 // (3 if i == j else 1)
        return Work(flops * (4 if self.dtype.kind == "c" else 1))

    def waits_for(self, coord: Coord) -> Waits:
        # Each tile of the factor waits for the one to its left. So waiting for the last tile that
        # is read in a row is enough to wait for all of them.
        *batch, i, j = coord
        columns = self._link(j)[1]
        pattern, earlier = self.shared.pattern, range(columns.stop)
        if self.shared.is_full:
            tiles = [(row, columns.stop - 1) for row in {i, j}] if columns.stop else []
        else:
            tiles = [(row, k) for row in {i, j} for k in pattern.row(row, earlier)[-1:]]
        if self.level is None and i != j:
            tiles = [*(tile for tile in tiles if tile[0] == i), (j, j)]
        return Waits(self.shared.factor, [(*batch, *tile) for tile in tiles])

    def working_bytes(self) -> int:
        tile = self.shared.grid.tile
        slab = tile[-1] * min(tile[-1], self.shared.depth) * self.dtype.itemsize
        # Complex slabs are conjugated, and the blocks inside a diagonal tile too.
        conjugates = max(slab, self.tile_bytes // 4) if self.dtype.kind == "c" else 0
        # The solve holds one slab, and an inverted block with its temporaries fits in the other.
        streaming = 2 * slab + conjugates + min(2**20, self.tile_bytes)
        reading = footprint(self.shared.a, whole(tile), into=True)
        searching = self.shared.search.working_bytes() if self.shared.search else 0
        return max(streaming, reading, searching) + dense_products.packing_bytes(slab)

    def compute(self, coord: Coord, reader: Reader, out: Any) -> Block:
        region, (*batch, i, j) = self.shared.grid.region(coord), coord
        tile, first = reader.take(out)[(0,) * len(batch)], region[-1].start
        if i == j and self._link(j)[0] is self.shared.a:
            self._check_triangles(reader, region, tile)
        slabs, diagonal = map(itemgetter((0,) * len(batch)), reader), tile.diagonal().copy()
        for *_, span in reader.regions():
            if span.start < first:
                _subtract(tile, next(slabs), None if i == j else next(slabs))
            elif i != j:
                _divide(tile, span.start - first, next(slabs))
            else:
                diagonal[span.start - first : span.stop - first] = next(slabs).diagonal()
        if i == j and self.level is None:
            self._factor_diagonal(tile, diagonal, tuple(batch), region[-1])
        return out

    def _check_triangles(self, reader: Reader, region: Region, tile: np.ndarray) -> None:
        checks, search, (*batch, rows, _) = self.shared.checks, self.shared.search, region
        if checks.form and checks.extent == "sample":
            triangles.check_hermitian(checks.op, checks.form, tile, rows, self.shape[-1])
        if checks.form or checks.extent == "nothing":
            return
        if not rows.start and search and not tile.diagonal(-1).any():
            search.refuse_upper_only(reader, tuple(batch))
        elif not rows.start and not search and not undo_dense(self.shared.a).sparse:
            triangles.refuse_upper_only(tile)
        triangles.warn_if_asymmetric(tile)

    def _factor_diagonal(
        self, tile: np.ndarray, diagonal: np.ndarray, batch: Coord, rows: range
    ) -> None:
        failed, checks = triangular.factor(tile), self.shared.checks
        if not self.shared.strict:
            if failed:
                triangular.fill_failed(tile)
            return
        floors = 0 if checks.allow_singular else find_floors(np.array(0), self.dtype)
        if bad := find_bad_pivot(tile.diagonal(), diagonal, failed, floors):
            raise not_positive_definite(checks.op, batch, rows[bad[0]], bad[1], self.dtype)
        if not checks.allow_singular and (found := find_singular(tile, diagonal, rows.start)):
            raise not_positive_definite(checks.op, batch, rows[found[1]], found[2], self.dtype)

    def remark(self, bytes_read: int) -> str | None:
        size, edge = self.shape[-1], self.shared.grid.tile[-1]
        if self.level is not None or not self.shared.is_full or not bytes_read or size < 4 * edge:
            return None
        working_set = edge * (edge + 2 * self.shared.depth)
        least = math.prod(self.shape[:-2]) * size**3 / (3 * math.sqrt(2 * working_set))
        ratio = bytes_read / self.dtype.itemsize / least
        return f"cholesky reads {ratio:.2f} times the lower bound for its working set"


def _subtract(tile: np.ndarray, left: np.ndarray, right: np.ndarray | None) -> None:
    """C -= L[i, k] L[j, k]ᴴ, for one slab. On the diagonal, there is no `right`."""
    left = left[: triangular.used_rows(left)]
    if right is None:
        blas.rank_update(tile[: len(left), : len(left)], left, -1, conjugate=True)
    else:
        blas.gemm(tile[: len(left)], left, triangular.adjoint(right), -1)


def _divide(tile: np.ndarray, start: int, slab: np.ndarray) -> None:
    """One step of C L[j, j]⁻ᴴ, with the slab of L[j, j] that begins at column `start`."""
    depth = slab.shape[1]
    used = tile[: triangular.used_rows(tile[:, start : start + depth])]
    solved, rest = used[:, start : start + depth], used[:, start + depth :]
    triangular.divide_by_adjoint(solved, slab[:depth])
    blas.gemm(rest, solved, triangular.adjoint(slab[depth:]), -1)
