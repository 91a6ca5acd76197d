"""Sparse times sparse with a sparse result, tiled by a bound on each row's entries."""

from __future__ import annotations

from typing import Any

import numpy as np
import scipy.sparse as sp

from outcore.base.pattern import MAX_SPARSE_EDGE, Pattern, balanced_starts
from outcore.base.regions import Coord, Grid, Region, index, meet
from outcore.graph.array.elementwise import STORED, elementwise
from outcore.graph.array.reduce import FLOAT64, Reduce
from outcore.graph.core import cost
from outcore.graph.core.footprint import tile_footprint
from outcore.graph.core.lowering import Arrays, Planner
from outcore.graph.core.node import Node, Read, Stage, Work, node
from outcore.graph.core.reader import Reader
from outcore.graph.linalg.matmul.dense import inner_spans
from outcore.graph.linalg.matmul.rule import ProductRule
from outcore.graph.linalg.matmul.tiling import dense_product
from outcore.kernels.reductions.declared import SUM
from outcore.kernels.sparse import products as sparse_products
from outcore.storage.source import Block
from outcore.storage.tiles.layout import Layout
from outcore.storage.tiles.sparse import assemble

# Above this share of non-zeros, dense tiles are faster and hardly larger.
_DENSE_FROM = 0.3


def sparse_product(planner: Planner, a: Node, b: Node, rule: ProductRule) -> Node | None:
    """The stage for `a @ b`, or None if the result is better dense."""
    assert a.pattern is not None and b.pattern is not None  # noqa: PT018
    (rows, inner), columns = a.shape, b.shape[1]
    area = rows * columns
    expected_terms = a.pattern.total * b.pattern.total / max(1, inner)
    if not a.size or not b.size or expected_terms > 4 * area or inner > max(area, 2**24):
        return None
    row_bounds = np.minimum(_count_terms(planner, a, b), columns)
    if row_bounds.sum() > _DENSE_FROM * area:
        return None
    cumulative = np.concatenate([[0], row_bounds.cumsum()])

    def candidate(most: int, width: int) -> SparseProductTiles:
        balanced = balanced_starts(cumulative, most, planner.cap(MAX_SPARSE_EDGE))
        row_starts = tuple(sorted({*balanced, *a.pattern.grid.starts[0]}))  # type: ignore[union-attr]
        grid = Grid((rows, columns), (row_starts, range(0, columns, planner.cap(width))))
        counts = np.diff(cumulative[grid.edges(0)])[:, None].repeat(grid.counts[1], axis=1)
        layout = Layout(grid, a.dtype, True, Pattern.of(grid, counts))
        return SparseProductTiles(a, b, rule.name, layout, planner.limits.sparse_kernel)

    largest = int(min(2**22, max(2**16, cumulative[-1] // (4 * planner.slots))))
    sizes, fullest = [largest >> halvings for halvings in range(8)], int(row_bounds.max())
    # Cutting the columns for the sake of a few full rows multiplies the work of all the others.
    tilings = [(most, columns) for most in sizes] + [
        (most, most) for most in sizes if most < fullest
    ]
    return planner.first_fitting(candidate(*tiling) for tiling in tilings)


def _count_terms(planner: Planner, a: Node, b: Node) -> np.ndarray:
    """Count, for each row of the result, the products of two entries that go into it."""

    def count() -> Arrays:
        lengths = Reduce(elementwise(STORED, b), SUM, (1,), FLOAT64).lower(planner)
        terms = dense_product(planner, elementwise(STORED, a), lengths, ProductRule("count_terms"))
        return {"terms": planner.probe(terms)[:, 0]}

    return planner.analysis("terms", count)["terms"]


@node
class SparseProductTiles(Stage):
    """The sparse tiles of a product of two sparse matrices."""

    a: Node
    b: Node
    name: str
    layout: Layout
    kernel: str
    compiled = estimated = True

    def __post_init__(self) -> None:
        self.set_layout(self.layout)

    def _spans(self, region: Region) -> list[range]:
        return inner_spans(self.a.pattern, self.b.pattern, region, self.a.shape[1])

    def work(self, coord: Coord) -> Work:
        assert self.pattern is not None
        rows, columns = region = self.layout.grid.region(coord)
        reads = [
            read
            for span in self._spans(region)
            for read in (Read(self.a, (rows, span)), Read(self.b, (span, columns)))
        ]
        return Work(2.0 * self.pattern.count(coord), reads, 10 * cost.SPARSE_TERM)

    def working_bytes(self) -> int:
        operands = tile_footprint(self.a, 5) + tile_footprint(self.b, 7)
        return 4 * self.tile_bytes + operands + min(2**21, 8 * self.shape[1])

    def compute(self, coord: Coord, reader: Reader, out: Any) -> Block:
        pattern = self.b.pattern
        assert pattern is not None
        rows, all_columns = region = self.layout.grid.region(coord)
        totals: dict[range, sp.csr_array] = {}
        for span in self._spans(region):
            left, used = _drop_empty_columns(reader.read(self.a, (rows, span)))
            for _, j in pattern.occupied((span, all_columns)) if left.nnz else ():
                stored = pattern.grid.span(1, j)
                # The few rows that matter are picked first, which makes all the rest cheap.
                right = reader.read(self.b, (span, stored)).tocsr()[used]
                if (columns := meet(stored, all_columns)) != stored:
                    right = right[:, index((columns,), (stored,))[0]]
                term = sparse_products.sparse_product(left, right, kernel=self.kernel)
                totals[columns] = totals[columns] + term if columns in totals else term
        return assemble(region, [((rows, c), total) for c, total in totals.items()], self.dtype)


def _drop_empty_columns(block: Block) -> tuple[sp.csr_array, np.ndarray]:
    block = block.tocsr()
    used, indices = np.unique(block.indices, return_inverse=True)
    parts = block.data, indices.astype(block.indptr.dtype), block.indptr
    return sp.csr_array(parts, shape=(block.shape[0], len(used))), used
