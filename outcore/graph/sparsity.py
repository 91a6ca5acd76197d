"""Deciding which products are sparse. No other step changes whether a node is sparse.

A product of sparse matrices that fills in is computed as a dense one. The ops that read it were
written for a sparse matrix, so they are changed here to keep their meaning.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import replace

import numpy as np

from outcore.base.pattern import Pattern
from outcore.base.regions import Grid, Region, ceil_div
from outcore.base.traversal import ancestors
from outcore.graph.array.elementwise import STORED, Elementwise, Function, elementwise, ufunc
from outcore.graph.array.thumbnail import Thumbnail
from outcore.graph.array.views import Needs, ToDense
from outcore.graph.core import cost
from outcore.graph.core.lowering import Arrays, Planner
from outcore.graph.core.materialize import materialize
from outcore.graph.core.node import Fused, Node, node
from outcore.graph.custom.ops import MapBlocks
from outcore.graph.linalg.matmul.op import MatMul
from outcore.graph.linalg.matmul.rule import ProductRule
from outcore.graph.linalg.matmul.sparse import SparseProduct
from outcore.graph.linalg.matmul.tiling import dense_product
from outcore.graph.reductions.op import FLOAT64, Reduce
from outcore.graph.selection.sampling.ops import Sample
from outcore.kernels.elementwise import scaled
from outcore.kernels.reductions.declared import SUM
from outcore.kernels.selection import compress_rows
from outcore.storage.source import Block

# Above this share of non-zeros, dense tiles are faster and hardly larger.
_DENSE_FROM = 0.3


def settle_sparsity(
    outputs: Sequence[Node], planner: Planner, lower_inputs: Callable[[Node], Sequence[Node]]
) -> list[Node]:
    """Return the graph in which each node is sparse just if its lowered form will be.

    `lower_inputs` lowers the inputs of an op, and makes it the op that analyses belong to.
    """
    settled: dict[Node, Node] = {}
    for each in ancestors(outputs):
        result = rebuild(each, settled.__getitem__)
        if isinstance(result, MatMul) and result.sparse:
            result = _settle_product(result, planner, lower_inputs)
        settled[each] = result
    return [settled[each] for each in outputs]


def rebuild(op: Node, swap: Callable[[Node], Node]) -> Node:
    """Return `op` over other inputs with the same values, which may be dense in place of sparse."""
    match result := op.rewire(swap):
        case ToDense(operand) if not operand.sparse:
            return operand
        case Sample(matrix, operand) if not matrix.sparse:
            return operand
        case Thumbnail(operand, edge, True) if not operand.sparse:
            return Thumbnail(ufunc(np.not_equal, operand, 0), edge, False)
        case MapBlocks() if result.sparse_blocks != tuple(x.sparse for x in result.operands):
            pairs = zip(result.operands, result.sparse_blocks, strict=True)
            operands = tuple(ToSparse(x) if wanted and not x.sparse else x for x, wanted in pairs)
            return replace(result, operands=operands, sparse_result=result.sparse)
        case Elementwise() if op.sparse and not result.sparse and result.dtype.kind in "fc":
            kinds = [each.sparse for each in op.inputs]
            # Scaling must still leave the matrix's zeros alone.
            if not all(kinds) and op.name in ("multiply", "divide"):
                function = Function(op.name, scaled, temporary_bytes=1, uses_out=True)
                options = ("divide", op.name == "divide"), ("matrix", kinds.index(True))
                return Elementwise(function, result.operands, op.dtype, options)
    return result


def _settle_product(
    product: MatMul, planner: Planner, lower_inputs: Callable[[Node], Sequence[Node]]
) -> Node:
    (rows, inner), columns = product.a.shape, product.shape[1]
    area, is_pinned = rows * columns, product.pinned_sparse
    # Counting the terms stores a vector as long as the inner size.
    if product.a.sparse and product.b.sparse and area and 0 < inner <= max(area, 2**24):
        a, b = lower_inputs(product)
        assert a.pattern is not None and b.pattern is not None  # noqa: PT018
        if is_pinned or a.pattern.total * b.pattern.total / inner <= 4 * area:
            terms = _count_terms(planner, a, b)
            if is_pinned or np.minimum(terms, columns).sum() <= _DENSE_FROM * area:
                return SparseProduct(product.a, product.b, product.name, terms)
    dense = replace(product, pinned_sparse=False)
    return ToSparse(dense, is_stored=True) if is_pinned else dense


def _count_terms(planner: Planner, a: Node, b: Node) -> np.ndarray:
    """Count, for each row of the result, the products of two entries that go into it."""

    def count() -> Arrays:
        lengths = Reduce(elementwise(STORED, b), SUM, (1,), FLOAT64).lower(planner)
        terms = dense_product(planner, elementwise(STORED, a), lengths, ProductRule("count_terms"))
        return {"terms": planner.probe(terms)[:, 0]}

    return planner.analysis("terms", count)["terms"]


@node
class ToSparse(Fused):
    """A dense matrix with its zeros left out. Unlike `DropZeros`, it plans for full tiles."""

    operand: Node
    is_stored: bool = (
        False  # Storing it gives it tiles that suit the budget, which sparse ops need.
    )
    name = "tosparse"
    sparse = True
    cost = cost.SIMPLE

    def __post_init__(self) -> None:
        x = self.operand
        self.shape, self.dtype = x.shape, x.dtype
        grid = Grid.regular(x.shape, [max(512, ceil_div(size, 256)) for size in x.shape])
        self.pattern = Pattern.filled(grid, np.ones(grid.counts))

    def needs(self, region: Region) -> Needs:
        return [(self.operand, region)]

    def working_bytes(self, region: Region) -> int:
        return 4 * self.block_bytes(region)  # The entries are found by 64-bit positions.

    def apply(self, region: Region, blocks: Sequence[Block], out: np.ndarray | None) -> Block:
        return compress_rows(blocks[0])

    def lower(self, planner: Planner) -> Node:
        return materialize(planner, self) if self.is_stored and self.size else self
