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
from functools import cached_property
from operator import itemgetter
from typing import Any

import numpy as np

from outcore.base.pattern import Pattern
from outcore.base.regions import Coord, Grid, Region, split, whole
from outcore.graph.array.views import undo_dense
from outcore.graph.core.footprint import footprint
from outcore.graph.core.lowering import SLAB_EDGE, matrix_slab
from outcore.graph.core.node import Node, Read, Stage, Waits, Work, node
from outcore.graph.core.reader import Reader
from outcore.graph.core.stream import cut_into_slabs
from outcore.graph.linalg import triangles
from outcore.graph.linalg.cholesky.batched import not_positive_definite
from outcore.graph.linalg.cholesky.checks import Checks, find_bad_pivot, find_floors
from outcore.graph.linalg.triangle_scan import TriangleScan
from outcore.kernels.dense import blas, triangular
from outcore.kernels.dense import products as dense_products
from outcore.storage.source import Block
from outcore.storage.tiles.layout import Layout


@dataclass(eq=False, frozen=True)
class Factorization:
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
    def partials(self) -> list[CholeskyTiles]:
        return [CholeskyTiles(self, level) for level in range(max(map(len, self.cuts)))]

    @cached_property
    def factor(self) -> CholeskyTiles:
        return CholeskyTiles(self, None)


@node
class CholeskyTiles(Stage):
    """The tiles of the factor or, given a `level`, the partial of that number for each tile."""

    shared: Factorization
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

    def _update_reads(self, coord: Coord) -> list[list[Read]]:
        """For each span of columns to subtract, the reads of L[i] and, off the diagonal, L[j]."""
        *batch, rows, columns = self.shared.grid.region(coord)
        sides, factor = dict.fromkeys([rows, columns]), self.shared.factor
        return [
            [Read(factor, (*batch, s, span)) for s in sides] for span in self._spans(*coord[-2:])
        ]

    def _list_squares(self, region: Region) -> list[Read]:
        """The reads that give a diagonal tile the diagonal of A, if it starts from a partial."""
        *batch, rows, columns = region
        a, j = self.shared.a, rows.start // self.shared.grid.tile[-1]
        if rows != columns or self.level is not None or self._link(j)[0] is a:
            return []
        edge = min(self.shared.depth, max(64, min(a.grain[-2:])))
        return [Read(a, (*batch, span, span)) for span in split(rows, edge) if self.shared.strict]

    def _list_check_reads(self, coord: Coord) -> list[Read]:
        """What the checks of a diagonal tile read."""
        region, scan, search = self.shared.grid.region(coord), self.shared.scan, self.shared.search
        if coord[-1] == 0 and scan:
            return [Read(scan, whole(scan.shape), 0)]
        if coord[-1] == 0 and search:
            return [Read(search.matrix, (*region[:-2], *whole(self.shape[-2:])), 0)]
        return self._list_squares(region)

    def _solve_reads(self, region: Region) -> list[Read]:
        """The slabs of L[j, j], each from the diagonal down."""
        *batch, rows, columns = region
        spans = split(columns, self.shared.depth) if self.level is None and rows != columns else []
        return [Read(self.shared.factor, (*batch, range(s.start, columns.stop), s)) for s in spans]

    def work(self, coord: Coord) -> Work:
        *batch, rows, columns = region = self.shared.grid.region(coord)
        diagonal, updates = rows == columns, self._update_reads(coord)
        reads = [Read(self._link(coord[-1])[0], region), *itertools.chain(*updates)]
        reads += self._list_check_reads(coord) if diagonal else []
        flops = (
            len(rows)
            * len(columns)
            * sum(len(each[0].region[-1]) for each in updates)
            * (1 if diagonal else 2)
        )
        if self.level is None:
            flops += len(rows) * len(columns) ** 2 // (3 if diagonal else 1)
            if not diagonal:
                share = 0.5 + min(0.5, SLAB_EDGE / len(columns) / 2)
                reads.append(Read(self.shared.factor, (*batch, columns, columns), share))
        return Work(flops * (4 if self.dtype.kind == "c" else 1), reads)

    def waits_for(self, coord: Coord) -> Waits:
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
        checked = self._list_check_reads(coord) if i == j else []
        if start is self.shared.a:
            return Waits([Read(start, self.shared.grid.region(coord)), *checked], waits)
        assert isinstance(start, Stage)
        return Waits(checked, [*waits, (start, coord)])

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
        updates, tile = self._update_reads(coord), out[(0,) * len(batch)]
        reads = [r for each in updates for r in cut_into_slabs(each, (-1, -1), self.shared.depth)]
        solves = self._solve_reads(region)
        reader.read_into(self._link(j)[0], region, out)
        if i == j and self._link(j)[0] is self.shared.a:
            self._check_triangles(reader, region, tile)
        diagonal = self._read_diagonal(reader, region, tile) if i == j else tile[0]
        slabs = map(itemgetter((0,) * len(batch)), reader.stream([*reads, *solves]))
        for _ in range(len(reads) if i == j else len(reads) // 2):
            _subtract(tile, next(slabs), None if i == j else next(slabs))
        if self.level is not None:
            return out
        if i != j:
            for read in solves:
                _divide(tile, read.region[-1].start - region[-1].start, next(slabs))
        else:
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

    def _read_diagonal(self, reader: Reader, region: Region, tile: np.ndarray) -> np.ndarray:
        squares = [read[:2] for read in self._list_squares(region)]
        parts = [reader.read(*square).diagonal(0, -2, -1).flatten() for square in squares]
        return np.concatenate(parts or [tile.diagonal()])

    def _factor_diagonal(
        self, tile: np.ndarray, diagonal: np.ndarray, batch: Coord, rows: range
    ) -> None:
        failed, checks = triangular.factor(tile), self.shared.checks
        if not self.shared.strict:
            if failed:
                triangular.fill_failed(tile)
            return
        floors = 0 if checks.allow_singular else find_floors(np.array(rows), self.dtype)
        if bad := find_bad_pivot(tile.diagonal(), diagonal, failed, floors):
            raise not_positive_definite(checks.op, batch, rows[bad[0]], bad[1], self.dtype)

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
