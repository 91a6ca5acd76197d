"""Triangular solves."""

from __future__ import annotations

import math
from collections.abc import Iterable, Iterator
from dataclasses import replace
from typing import Any

import numpy as np
import scipy.sparse as sp

from outcore.base.dtypes import LINALG, check_dtype, promote
from outcore.base.errors import InvalidArgumentError
from outcore.base.pattern import Pattern
from outcore.base.regions import (
    Coord,
    Grid,
    Region,
    Shape,
    ceil_div,
    index,
    round_up,
    split,
    volume,
    whole,
)
from outcore.graph.array.elementwise import adjoint, cast, ufunc
from outcore.graph.array.views import (
    broadcast_shape,
    broadcast_to,
    dense,
    matrix_transpose,
    unbroadcast,
    undo_dense,
    unit_axes,
)
from outcore.graph.core import cost
from outcore.graph.core.footprint import footprint
from outcore.graph.core.leaves import Full
from outcore.graph.core.lowering import SLAB_EDGE, Planner, matrix_slab
from outcore.graph.core.materialize import choose_streaming_stage, is_light
from outcore.graph.core.needs import CACHED_BYTES
from outcore.graph.core.node import Node, Read, Stage, Waits, Work, node
from outcore.graph.core.reader import Reader
from outcore.graph.core.reads import Pieces, Reads, Slabs
from outcore.graph.linalg.checks.blocks import check_pivots
from outcore.graph.linalg.checks.scan import scan_triangles
from outcore.graph.linalg.matmul.op import matmul
from outcore.graph.linalg.matmul.terms import inner_runs
from outcore.graph.linalg.matmul.thin import MOST_VECTORS
from outcore.graph.linalg.matrices import Tril, check_matrices, triu
from outcore.graph.linalg.solve_batches import Triangle, stream_solve
from outcore.kernels.dense import products as dense_products
from outcore.kernels.dense import triangular
from outcore.storage.source import Block
from outcore.storage.tiles.layout import Layout

_NAME = "solve_triangular"
_ROWS_TILE = 8192


@node
class Solve(Node):
    """`matrix`⁻¹ `rhs`, for one triangle of `matrix`. See `solve` for the checks."""

    matrix: Node
    rhs: Node
    lower_triangle: bool
    checked_as: str | None = None
    checks_triangle: bool = False
    name = _NAME

    def __post_init__(self) -> None:
        self.shape, self.dtype = self.rhs.shape, self.rhs.dtype

    def lower(self, planner: Planner) -> Node:
        if not self.size:
            return Full(self.shape, self.dtype, 0)

        def candidates(matrix: Node) -> Iterator[SolveTiles]:
            if self._is_for_rows(matrix):
                tile = planner.cap(_ROWS_TILE), planner.cap(self.shape[1])
                rows = CACHED_BYTES // self.dtype.itemsize // _ROWS_TILE
                depth = planner.cap(round_up(rows, matrix.grain[0]))
                grid, checked_as = Grid.regular(self.shape, tile), self.checked_as
                yield RowSolveTiles(matrix, self.rhs, self.lower_triangle, grid, depth, checked_as)
            for grid, depth in self._list_tilings(planner):
                if self.rhs.pattern is not None:  # The fill is worked out for every tile.
                    planner.check_room(_NAME, 40 * grid.counts[-2] * grid.counts[-1])
                yield SolveTiles(
                    matrix, self.rhs, self.lower_triangle, grid, depth, self.checked_as
                )

        def passes(stage: SolveTiles) -> list[tuple[float, Shape]]:
            return [(stage.grid.counts[-1] / 2, stage.slab_shape[-self.matrix.ndim :])]

        stage = choose_streaming_stage(planner, candidates, [self.matrix], passes)
        if not self.checks_triangle:
            return stage
        matrix = undo_dense(stage.matrix)
        matrix = matrix if self.lower_triangle else matrix_transpose(matrix)
        return replace(stage, scan=scan_triangles(planner, matrix, str(self.checked_as), "lower"))

    def _is_for_rows(self, matrix: Node) -> bool:
        """Whether reading the matrix takes most of the time, and is quickest along its rows."""
        is_thin = self.ndim == 2 and self.shape[1] <= MOST_VECTORS and self.shape[0] > SLAB_EDGE
        is_plain = not (matrix.pattern or self.rhs.pattern or matrix.is_column_major)
        return is_thin and is_plain and matrix.grain[0] <= 4 * SLAB_EDGE and is_light(matrix)

    def _list_tilings(self, planner: Planner) -> Iterator[tuple[Grid, int]]:
        *batch, size, columns = self.shape
        # Tiles in one column wait for each other, so the columns are shared out first.
        shared = max(SLAB_EDGE, ceil_div(columns, 2 * planner.slots))
        if cost.seconds(size * size * columns) < 0.02:
            shared = columns
        largest = min(max(size, columns), 2048)
        if self.rhs.pattern is not None and 2 * columns > size:
            # Only whole tiles of zeros are skipped, and an inverse is half zeros.
            largest = min(largest, round_up(size // 9 + 1, SLAB_EDGE))
        for edge in planner.edges(largest):
            height, depth = min(size, edge), planner.cap(min(size, edge, SLAB_EDGE))
            width = planner.cap(min(shared, max(edge, edge * edge // height)))
            width = next(each for each in planner.edges(columns) if each <= max(32, width))
            for elements in (2**20, 2**18, 2**16, 2**14) if batch else (1,):
                box = next(planner.bands(tuple(batch), max(1, elements // (size * (size + width)))))
                yield Grid.regular(self.shape, (*box, height, width)), depth

    def stream(self, planner: Planner, grain: Shape) -> Iterable[Node]:
        triangle = Triangle(self.lower_triangle, self.checked_as, self.checks_triangle)
        return stream_solve(planner, self.matrix, triangle, self.rhs)

    def gradient(self, upstream: Node, position: int) -> Node:
        checks = self.checked_as, self.checks_triangle
        for_rhs = solve(adjoint(self.matrix), upstream, not self.lower_triangle, *checks)
        if position == 1:
            return for_rhs
        full = ufunc(np.negative, matmul(for_rhs, adjoint(self)))
        return Tril(full) if self.lower_triangle else triu(full)


@node
class SolveTiles(Stage):
    """X[i] = T[i, i]⁻¹ (B[i] - Σ T[i, k] X[k]), over the tiles k that are solved before i."""

    matrix: Node
    rhs: Node
    lower_triangle: bool
    grid: Grid
    depth: int
    checked_as: str | None = None
    scan: Node | None = None  # No tile waits for it, but the run fails if it does.
    name = _NAME

    def __post_init__(self) -> None:
        square = min(self.grid.tile[-2:]) >= SLAB_EDGE
        slab = matrix_slab(self.rhs.ndim) if square else None
        self.set_layout(Layout(self.grid, self.rhs.dtype, pattern=self._find_fill(), slab=slab))
        self.exhaustive = self.grid.counts[-2] > 1

    def _find_fill(self) -> Pattern | None:
        """Return the pattern, which is zero up to the first non-zero of the right-hand side."""
        grid = self.grid.select((-2, -1))
        if self.rhs.pattern is None or math.prod(grid.counts) == 1:
            return None
        order = slice(None, None, 1 if self.lower_triangle else -1)
        occupied = self.rhs.pattern.regrid(grid).counts.toarray()[order] > 0
        return Pattern.filled(grid, sp.csr_array(np.logical_or.accumulate(occupied)[order]))

    @property
    def slab_shape(self) -> Shape:
        """The largest part of the matrix that is read at once."""
        return (*self.grid.tile[:-1], self.depth)

    def tiles(self) -> list[Coord]:
        return sorted(self.layout.tiles(), key=lambda c: c[-2] * (1 if self.lower_triangle else -1))

    def _locate_in_matrix(self, region: Region, rows: range, columns: range) -> Region:
        return (*unbroadcast(region[:-2], self.matrix.shape[:-2]), rows, columns)

    def _find_earlier(self, rows: range, within: range) -> range:
        if self.lower_triangle:
            return range(within.start, rows.start)
        return range(rows.stop, within.stop)

    def _list_spans(self, region: Region) -> list[range]:
        before = self._find_earlier(region[-2], range(self.shape[-2]))
        return inner_runs(self.matrix.pattern, self.pattern, region, before)

    def reads(self, coord: Coord) -> Reads:
        *batch, rows, columns = region = self.grid.region(coord)
        box, is_lower = (*self.matrix.shape[:-1], self.depth), self.lower_triangle

        def list_pair(span: range) -> list[Read | Pieces]:
            left = Pieces(self.matrix, self._locate_in_matrix(region, rows, span), box)
            return [left, Read(self, (*batch, span, columns))]

        yield Read(self.rhs, region)
        yield from (Slabs(list_pair, span, self.depth) for span in self._list_spans(region))
        # The slabs of T[i, i] come in the order of solving, each from the diagonal outward.
        for span in split(rows, self.depth)[:: 1 if is_lower else -1]:
            reach = range(span.start, rows.stop) if is_lower else range(rows.start, span.stop)
            yield Read(self.matrix, self._locate_in_matrix(region, reach, span))

    def work(self, coord: Coord) -> Work:
        region = self.grid.region(coord)
        flops = volume(region) * (len(region[-2]) + 2 * sum(map(len, self._list_spans(region))))
        return Work(flops * (4 if self.dtype.kind == "c" else 1))

    def waits_for(self, coord: Coord) -> Waits:
        *batch, i, j = coord
        i += -1 if self.lower_triangle else 1
        exists = 0 <= i < self.grid.counts[-2] and (not self.pattern or self.pattern.count((i, j)))
        region = self.grid.region(coord)
        # The tiles of a row then wait for the same part of the matrix, through one shared step.
        rows = region[-2]
        reach = range(rows.stop) if self.lower_triangle else range(rows.start, self.shape[-2])
        others = [
            Read(self.rhs, region),
            Read(self.matrix, self._locate_in_matrix(region, rows, reach)),
        ]
        return Waits(self, [(*batch, i, j)] if exists else [], others)

    def working_bytes(self) -> int:
        *batch, _, columns = tile = whole(self.grid.tile)
        left = self._locate_in_matrix(tile, *whole(self.slab_shape[-2:]))
        right = volume((*batch, left[-1], columns)) * self.dtype.itemsize
        slabs = self.matrix.block_bytes(left) + right
        product = dense_products.working_bytes(self.grid.tile, self.dtype, slabs)
        streaming = footprint(self.matrix, left) + 2 * right + product + min(2**20, self.tile_bytes)
        return max(streaming, footprint(self.rhs, tile, into=True))

    def compute(self, coord: Coord, reader: Reader, out: Any) -> Block:
        region = self.grid.region(coord)
        reader.take(out)
        for part in reader.regions():
            if part[-1].start in region[-2]:
                self._solve_rows(out, region, part, next(reader))
            else:
                dense_products.add_product(out, next(reader), -next(reader), None)
        return out

    def _solve_rows(self, out: np.ndarray, region: Region, part: Region, slab: np.ndarray) -> None:
        """Solve the rows that a slab's columns stand for, and take them off those still to do."""
        (*batch, rows, columns), inner = region, part[-1]
        rest = (
            range(inner.stop, rows.stop) if self.lower_triangle else range(rows.start, inner.start)
        )
        square = self._locate_in_matrix(region, inner, inner)
        diagonal = slab[index(square, part)]
        if self.checked_as:
            check_pivots(self.checked_as, diagonal, square)
        solved = out[index((*batch, inner, columns), region)]
        triangular.solve_stack(diagonal, solved, lower=self.lower_triangle)
        if rest:
            beside = slab[index(self._locate_in_matrix(region, rest, inner), part)]
            remaining = out[index((*batch, rest, columns), region)]
            dense_products.add_product(remaining, beside, -solved, None)


@node
class RowSolveTiles(SolveTiles):
    """The same for a few vectors, with the matrix read `depth` rows at a time."""

    @property
    def slab_shape(self) -> Shape:
        return self.depth, self.grid.tile[0]

    def _list_earlier_tiles(self, rows: range) -> list[range]:
        return split(self._find_earlier(rows, range(self.shape[0])), self.grid.tile[0])

    def reads(self, coord: Coord) -> Reads:
        rows, columns = region = self.grid.region(coord)
        yield Read(self.rhs, region)
        for span in self._list_earlier_tiles(rows):
            yield Read(self, (span, columns))
            yield Pieces(self.matrix, (rows, span), self.slab_shape)
        for span in split(rows, self.depth)[:: 1 if self.lower_triangle else -1]:
            ends = (rows.start, span.stop) if self.lower_triangle else (span.start, rows.stop)
            yield Read(self.matrix, (span, range(*ends)))

    def compute(self, coord: Coord, reader: Reader, out: Any) -> Block:
        rows = self.grid.span(0, coord[0])
        reader.take(out)
        for _ in self._list_earlier_tiles(rows):
            negated = -next(reader)
            for span in split(rows, self.depth):
                dense_products.add_product(
                    out[index((span,), (rows,))], next(reader), negated, None
                )
        for part in reader.regions():
            self._finish_rows(out, rows, part, next(reader))
        return out

    def _finish_rows(self, out: np.ndarray, rows: range, part: Region, slab: np.ndarray) -> None:
        """Take the tile's solved rows off those of a slab, and solve these."""
        span, before = part[0], self._find_earlier(part[0], rows)
        unsolved, diagonal = out[index((span,), (rows,))], slab[index((span, span), part)]
        if self.checked_as:
            check_pivots(self.checked_as, diagonal, (span, span))
        if before:
            beside, solved = slab[index((span, before), part)], out[index((before,), (rows,))]
            dense_products.add_product(unsolved, beside, -solved, None)
        triangular.solve_stack(diagonal, unsolved, lower=self.lower_triangle)


def solve(
    matrix: Node,
    rhs: Node,
    lower: bool,
    checked_as: str | None = None,
    checks_triangle: bool = False,
) -> Node:
    """Return `matrix`⁻¹ `rhs`, for a stack of right-hand sides or one vector.

    `checked_as` names the function that the user called. With it, a zero on the diagonal is an
    error, and if it `checks_triangle`, so is an entry in the triangle that is not used.
    """
    check_matrices(_NAME, matrix, square=True)
    vector = rhs.ndim == 1
    columns = unit_axes(rhs, (*rhs.shape, 1)) if vector else rhs
    if columns.ndim < 2 or columns.shape[-2] != matrix.shape[-1]:
        raise InvalidArgumentError(
            f"{_NAME}: the matrix has shape {matrix.shape} and the right-hand side {rhs.shape}; "
            "they need the same number of rows"
        )
    dtype = promote(matrix.dtype, rhs.dtype)
    dtype = np.dtype("float64") if dtype.kind in "biu" else dtype
    check_dtype(_NAME, "the operands' dtype", dtype, LINALG)
    shape = (*broadcast_shape(_NAME, matrix.shape[:-2], columns.shape[:-2]), *columns.shape[-2:])
    operands = dense(cast(matrix, dtype)), broadcast_to(dense(cast(columns, dtype)), shape)
    solution = Solve(*operands, lower, checked_as, checks_triangle)
    return unit_axes(solution, shape[:-1]) if vector else solution
